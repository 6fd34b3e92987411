//! From JSON to the operations of one block.

use foldhash::HashMap;

use super::json::{Field, Object};
use super::plan::{
    ChannelType, Counter, CounterId, Extent, Flow, Kind, Op, OpName, Operand, Pipeline, Plan, Port,
};
use super::tables::{Tables, peer_channel_type};
use crate::ir::{Buffer, Protocol, Rank, Refusal, limits};

/// Each operation's name, and for one that moves data, its sources and its destinations.
///
/// An operand is `l`ocal, `r`emote or on a `s`witch, and a capital holds packets. `*` repeats the
/// letter before it any number of times. `=` pairs source k with destination k.
#[rustfmt::skip]
const OPERATIONS: [(&str, &str, &str); 30] = [
    ("nop", "", ""), ("barrier", "", ""), ("pipeline", "", ""), ("flush", "", ""),
    ("signal", "", ""), ("wait", "", ""), ("rlxsignal", "", ""), ("rlxwait", "", ""),
    ("sem_release", "", ""), ("sem_acquire", "", ""),
    ("copy", "l", "l"), ("get", "r=", "l="),
    ("put", "l=", "r="), ("pws", "l=", "r="), ("pwsf", "l=", "r="),
    ("re", "ll*", "l"), ("res", "ll*", "lr*"), ("rre", "lr*", "l"), ("rres", "lr*", "lr*"),
    ("cpkt", "l", "L"), ("upkt", "L", "l"), ("ppkt", "l=", "R="), ("rppkt", "L", "R*"),
    ("repkt", "lL*", "l"), ("respkt", "lL*", "lR*"),
    ("recpkt", "lL*", "lL"), ("recspkt", "lL*", "lLR*"),
    ("glres", "s", "s"), ("gstore", "l", "s"), ("gstorepkt", "L", "S"),
];

/// The counters that operations use, each once.
#[derive(Default)]
pub struct Counters {
    pub list: Vec<Counter>,
    ids: HashMap<Counter, CounterId>,
    /// The operands so far that stand for a rank of a switch, which the limits bound.
    multicast_operands: usize,
}

impl Counters {
    fn id(&mut self, counter: Counter) -> CounterId {
        *self.ids.entry(counter).or_insert_with(|| {
            self.list.push(counter);
            self.list.len() - 1
        })
    }
}

/// What the operations of one block can name.
pub struct Scope<'a> {
    pub plan: &'a Plan,
    pub rank: Rank,
    pub block: u32,
    pub tables: Tables<'a>,
    pub semaphores: &'a [Counter],
    pub counters: &'a mut Counters,
}

impl Scope<'_> {
    /// Reads a block's list of operations, or that of its pipeline at `outer`.
    pub fn read_ops(&mut self, list: &Field, outer: Option<u32>) -> Result<Vec<Op>, Refusal> {
        let read = |(index, op): (u32, Field)| {
            let mut op = op.object()?;
            let (word, sources, destinations) = op.get("name")?.one_of(&OPERATIONS, |it| it.0)?;
            let name = OpName {
                rank: self.rank,
                block: self.block,
                index: outer.unwrap_or(index),
                inner: outer.map(|_| index),
                word,
                line: op.line,
            };
            op.call(format!("{name}: "));
            let kind = match sources {
                "" => self.read_control(&mut op, name)?,
                _ => Kind::Data(self.read_flows(&mut op, word, sources, destinations)?),
            };
            let read = Op { name, kind };
            let (needed, threads) = (read.threads(), self.plan.threads);
            if needed > threads {
                return Err(op.error(format!(
                    "needs a thread for each of its {needed} channels or semaphores, \
                     but num_threads_per_block is {threads}"
                )));
            }
            op.finish(&["channel_type", "channel_ids"]);
            Ok(read)
        };
        (0..).zip(list.list()?).map(read).collect()
    }

    fn read_control(&mut self, op: &mut Object, name: OpName) -> Result<Kind, Refusal> {
        let word = name.word;
        Ok(match word {
            "nop" => Kind::Join,
            "barrier" => Kind::Barrier {
                id: op.get("barrier_id")?.within(0, u32::MAX)?,
                blocks: op.get("num_threadblocks")?.within(1, u32::MAX)?,
            },
            "pipeline" if name.inner.is_some() => return Err(op.error("pipelines cannot nest")),
            "pipeline" => {
                let mut context = op.get("iter_context")?.object()?;
                let pipeline = Pipeline {
                    unit: context.get("unit_size")?.number(1, u32::MAX.into())?,
                    chunks: context.get("num_chunks")?.within(1, limits::CHUNKS)?,
                };
                context.finish(&[]);
                Kind::Pipeline(pipeline, self.read_ops(&op.get("ops")?, Some(name.index))?)
            }
            "flush" => {
                let ports = self.channels(op, ChannelType::Port)?;
                Kind::Flush(ports.into_iter().map(|it| self.counters.id(it)).collect())
            }
            _ => {
                let (listed, is_fenced) = if word.starts_with("sem") {
                    let ids = op.get("semaphore_ids")?.list()?;
                    let find = |id: Field| {
                        id.index_in(self.semaphores, "the GPU's semaphores")
                            .copied()
                    };
                    (ids.map(find).collect::<Result<_, _>>()?, true)
                } else {
                    let kind = peer_channel_type(&op.get("channel_type")?)?;
                    // A port has no relaxed form.
                    let is_fenced = kind == ChannelType::Port || !word.starts_with("rlx");
                    (self.channels(op, kind)?, is_fenced)
                };
                let waits = word.ends_with("wait") || word == "sem_acquire";
                let counters = Vec::from_iter(listed.into_iter().map(|mut counter| {
                    if waits {
                        (counter.from, counter.to) = (counter.to, counter.from);
                    }
                    self.counters.id(counter)
                }));
                match waits {
                    true => Kind::Wait {
                        counters,
                        is_fenced,
                    },
                    false => Kind::Signal {
                        counters,
                        is_fenced,
                    },
                }
            }
        })
    }

    fn channels(&self, op: &mut Object, kind: ChannelType) -> Result<Vec<Counter>, Refusal> {
        let what = format!("the block's {} channels", kind.name());
        let find = |id: Field| {
            id.index_in(&self.tables.channels[kind as usize], &what)
                .copied()
        };
        op.get("channel_ids")?.list()?.map(find).collect()
    }

    fn read_flows(
        &mut self,
        op: &mut Object,
        word: &str,
        sources: &str,
        destinations: &str,
    ) -> Result<Vec<Flow>, Refusal> {
        let allowed: &[_] = match word {
            "put" | "ppkt" | "rppkt" => &[ChannelType::Memory, ChannelType::Port],
            "pws" | "pwsf" => &[ChannelType::Port],
            _ => &[ChannelType::Memory],
        };
        let via = match allowed.contains(&ChannelType::Port) {
            true => op.get("channel_type")?.one_of(allowed, ChannelType::name)?,
            false => ChannelType::Memory,
        };
        // A proxy cannot pack.
        let sources = if (word, via) == ("ppkt", ChannelType::Port) {
            "L="
        } else {
            sources
        };
        if let Some(operator) = op.optional("reduce_op")
            && operator.text()? != "sum"
        {
            op.remark("reduce_op is ignored: each call names its operator");
        }
        let (slice, slices) = read_slice(op)?;
        let from = self.read_operands(op, "src_buff", sources, via)?;
        let to = self.read_operands(op, "dst_buff", destinations, via)?;
        let groups = match sources.ends_with('=') {
            true if from.len() != to.len() => {
                return Err(op.error("src_buff and dst_buff must be equally long"));
            }
            true => Vec::from_iter(from.chunks(1).zip(to.chunks(1))),
            false => vec![(&from[..], &to[..])],
        };
        let mut flows = Vec::new();
        for (from, to) in groups {
            let chunks = from[0].1;
            if let Some((_, other)) = from.iter().chain(to).find(|it| it.1 != chunks) {
                return Err(op.error(format!("one operand's size is {chunks}, another's {other}")));
            }
            let join = |list: &[(Vec<Operand>, u32)]| {
                Vec::from_iter(list.iter().flat_map(|it| it.0.clone()))
            };
            let mut flow = Flow {
                sources: join(from),
                destinations: join(to),
                extent: Extent {
                    chunks,
                    slice,
                    slices,
                    has_packets: word.ends_with("pkt"),
                },
                port: None,
            };
            if sources == "lL*" {
                // MSCCL++ adds the packets first.
                flow.sources.rotate_left(1);
            }
            flows.push(flow);
        }
        match via {
            ChannelType::Port => self.through_ports(op, word, flows),
            _ => Ok(flows),
        }
    }

    /// Hands each destination to the proxy of its channel.
    fn through_ports(
        &mut self,
        op: &mut Object,
        word: &str,
        flows: Vec<Flow>,
    ) -> Result<Vec<Flow>, Refusal> {
        let mut channels = self.channels(op, ChannelType::Port)?.into_iter();
        let mut handed = Vec::new();
        for mut flow in flows {
            let (mut source, extent) = (flow.sources[0], flow.extent);
            source.ignores_half = !source.is_packed;
            let destinations = std::mem::take(&mut flow.destinations);
            if word == "rppkt" {
                // The block awaits the packets first.
                handed.push(flow);
            }
            for destination in destinations {
                let to = destination.rank;
                let channel = channels.next().filter(|channel| channel.to == to);
                let channel = channel.ok_or_else(|| {
                    op.error(format!(
                        "channel_ids has no channel to GPU {to} in the place of that destination"
                    ))
                })?;
                let port = Port {
                    channel: self.counters.id(channel),
                    signals: word.starts_with("pws"),
                    flushes: word == "pwsf",
                };
                handed.push(Flow {
                    sources: vec![source],
                    destinations: vec![destination],
                    extent,
                    port: Some(port),
                });
            }
        }
        Ok(handed)
    }

    /// For each entry of the list `key`, what it names and its size.
    fn read_operands(
        &mut self,
        op: &mut Object,
        key: &'static str,
        pattern: &str,
        via: ChannelType,
    ) -> Result<Vec<(Vec<Operand>, u32)>, Refusal> {
        let list = op.get(key)?;
        let roles = pattern.trim_end_matches(['*', '=']).as_bytes();
        let (repeats, found) = (roles.len() < pattern.len(), list.list()?.len());
        let least = roles.len() - usize::from(repeats);
        if found < least || (found > least && !repeats) {
            let more = if repeats { " or more" } else { "" };
            return Err(list.invalid(format!("its length is {found} and not {least}{more}")));
        }
        let read = |(index, entry): (usize, Field)| {
            self.read_operand(entry.object()?, roles[index.min(roles.len() - 1)], via)
        };
        list.list()?.enumerate().map(read).collect()
    }

    fn read_operand(
        &mut self,
        mut entry: Object,
        role: u8,
        via: ChannelType,
    ) -> Result<(Vec<Operand>, u32), Refusal> {
        let (place, is_packed) = (role.to_ascii_lowercase(), role.is_ascii_uppercase());
        let (ranks, buffer) = match place {
            b'l' => (
                vec![self.rank],
                entry.get("type")?.one_of(&Buffer::ALL, Buffer::name)?,
            ),
            b'r' => {
                let what = format!("the block's remote buffers for {} channels", via.name());
                let known = &self.tables.buffers[via as usize];
                let &(rank, buffer) = entry.get("buffer_id")?.index_in(known, &what)?;
                (vec![rank], buffer)
            }
            _ => {
                let id = entry.get("switch_channel_id")?;
                let switch = id.index_in(&self.tables.switches, "the block's switch channels")?;
                self.counters.multicast_operands += switch.ranks.len();
                if self.counters.multicast_operands > limits::MULTICAST_OPERANDS {
                    return Err(entry.error("the plan's multicasts are beyond the limits"));
                }
                (switch.ranks.clone(), switch.buffer)
            }
        };
        let first = buffer.at(entry.get("index")?.within(0, limits::CHUNKS)?);
        let size = entry.get("size")?.within(1, limits::CHUNKS)?;
        if is_packed && buffer != Buffer::Scratch {
            return Err(entry.error(format!(
                "has packets in {first}, but they must be in scratch"
            )));
        }
        let header = &self.plan.header;
        let is_doubled = header.protocol == Protocol::Ll || self.plan.reuses_resources;
        for &rank in &ranks {
            let scratch = header.programs[rank.index()].scratch_chunks;
            let (what, room) = match buffer {
                Buffer::Input => ("its input has", header.input_chunks()),
                Buffer::Output => ("its output has", header.output_chunks()),
                _ if is_packed && !is_doubled => {
                    ("without LL its scratch has packets for", scratch / 2)
                }
                _ => ("its scratch has", scratch),
            };
            if first.chunk + size > room {
                let text =
                    format!("uses GPU {rank}'s {first} with size {size}, but {what} {room} chunks");
                return Err(entry.error(text));
            }
        }
        entry.finish(&["rank"]);
        let operand = |rank| Operand {
            rank,
            first,
            is_packed,
            ignores_half: place != b'l' && !is_packed,
            is_multicast: place == b's',
        };
        Ok((ranks.into_iter().map(operand).collect(), size))
    }
}

fn read_slice(op: &mut Object) -> Result<(u32, u32), Refusal> {
    let Some(group) = op.optional("tbg_info") else {
        return Ok((0, 1));
    };
    let mut group = group.object()?;
    let slices = group.get("tbg_size")?.within(1, limits::GROUP_BLOCKS)?;
    let slice = group.get("tb_id")?.within(0, slices - 1)?;
    group.finish(&[]);
    Ok((slice, slices))
}
