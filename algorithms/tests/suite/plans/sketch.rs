//! Plans from shorthand.
//!
//! Blocks are separated by `|`, and operations by `;`. An operation is its name and some words:
//!
//! - `i2`, `1s0`, `*o1`: a chunk of this GPU, of GPU 1, or of all through a switch. Destinations
//!   follow `>`. `x2` is the size, and `1/3` the block's slice.
//! - `1`, `1'`: the first and the second channel to GPU 1. `port` makes them port channels.
//! - `sem_acquire 0`; `barrier ID BLOCKS`; `pipeline UNIT CHUNKS { op, op }`.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Local,
    Remote(usize),
    Switch,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub place: Place,
    /// An index into [`BUFFERS`].
    pub buffer: usize,
    pub index: usize,
}

pub const BUFFERS: [&str; 3] = ["i", "o", "s"];

#[derive(Clone, Debug, Default)]
pub struct Op {
    pub name: String,
    /// Each plain number, and 1 if it has a prime.
    pub numbers: Vec<(usize, usize)>,
    pub is_port: bool,
    pub sources: Vec<Operand>,
    pub destinations: Vec<Operand>,
    pub size: usize,
    pub slice: (usize, usize),
    pub inner: Vec<Op>,
}

#[derive(Clone, Debug)]
pub struct Sketch {
    pub collective: &'static str,
    pub in_place: bool,
    pub is_double: bool,
    /// Of each buffer.
    pub chunks: [usize; 3],
    pub semaphores: [usize; 2],
    /// By GPU and block.
    pub ops: Vec<Vec<Vec<Op>>>,
}

fn parse(text: &str) -> Op {
    let (head, inner) = text.split_once('{').unwrap_or((text, ""));
    let inner = inner.trim_end().trim_end_matches('}').split(',');
    let mut words = head.split_whitespace();
    let mut op = Op {
        name: words.next().unwrap().into(),
        size: 1,
        slice: (0, 1),
        inner: inner.filter(|it| !it.is_empty()).map(parse).collect(),
        ..Op::default()
    };
    let (number, mut is_source) = (|text: &str| text.parse::<usize>().unwrap(), true);
    for word in words {
        let found = (0..3).find_map(|buffer| Some((buffer, word.split_once(BUFFERS[buffer])?)));
        if word == "port" {
            op.is_port = true;
        } else if word == ">" {
            is_source = false;
        } else if let Some(size) = word.strip_prefix('x') {
            op.size = number(size);
        } else if let Some((slice, slices)) = word.split_once('/') {
            op.slice = (number(slice), number(slices));
        } else if let Some((buffer, (place, index))) = found {
            let place = match place {
                "" => Place::Local,
                "*" => Place::Switch,
                rank => Place::Remote(number(rank)),
            };
            let list = if is_source {
                &mut op.sources
            } else {
                &mut op.destinations
            };
            list.push(Operand {
                place,
                buffer,
                index: number(index),
            });
        } else {
            op.numbers.push((
                number(word.trim_end_matches('\'')),
                word.ends_with('\'').into(),
            ));
        }
    }
    op
}

impl Sketch {
    /// In place, with single scratch. `program` is given a GPU and the next two, in a ring.
    pub fn new(
        collective: &'static str,
        ranks: usize,
        chunks: [usize; 3],
        program: impl Fn(usize, usize, usize) -> String,
    ) -> Self {
        let block = |text: &str| {
            Vec::from_iter(
                text.split(';')
                    .filter(|it| !it.trim().is_empty())
                    .map(parse),
            )
        };
        let gpu = |rank| {
            Vec::from_iter(
                program(rank, (rank + 1) % ranks, (rank + 2) % ranks)
                    .split('|')
                    .map(block),
            )
        };
        Self {
            collective,
            in_place: true,
            is_double: false,
            chunks,
            semaphores: [0; 2],
            ops: (0..ranks).map(gpu).collect(),
        }
    }

    pub fn apart(self) -> Self {
        Self {
            in_place: false,
            ..self
        }
    }

    pub fn double(self) -> Self {
        Self {
            is_double: true,
            ..self
        }
    }

    pub fn json(&self) -> String {
        let plan = json!({
            "name": "sketch", "collective": self.collective, "protocol": "LL",
            "inplace": self.in_place, "use_double_scratch_buffer": self.is_double,
            "gpus": Vec::from_iter((0..self.ops.len()).map(|rank| self.gpu(rank))),
        });
        plan.to_string()
    }

    /// Each block lists all channels and buffers backwards, so that no id is its own index.
    fn gpu(&self, rank: usize) -> Value {
        let ranks = Vec::from_iter(0..self.ops.len());
        let peers = Vec::from_iter(ranks.iter().filter(|&&it| it != rank)).repeat(2);
        let backwards = |count| Vec::from_iter((0..count).rev());
        let kinds = ["memory", "port"];
        let mut channels =
            Vec::from(kinds.map(|it| json!({"channel_type": it, "connected_to": peers})));
        let groups = json!([{"ranks": ranks}]);
        let switch =
            |it| json!({"channel_type": "switch", "buffer_type": it, "rank_groups": groups});
        channels.extend(BUFFERS.map(switch));
        let buffers = ranks
            .iter()
            .flat_map(|rank| BUFFERS.map(|it| json!({"rank": rank, "type": it})));
        let listed = [
            ("memory", peers.len()),
            ("port", peers.len()),
            ("switch", 3),
        ]
        .map(|(kind, count)| json!({"channel_type": kind, "channel_ids": backwards(count)}));
        let ids = backwards(3 * ranks.len());
        let references =
            kinds.map(|it| json!({"access_channel_type": it, "remote_buffer_ids": ids}));
        let blocks = self.ops[rank].iter().enumerate().map(|(id, ops)| {
            let ops = Vec::from_iter(ops.iter().map(|op| self.op(rank, op)));
            json!({"id": id, "channels": listed, "remote_buffer_refs": references, "ops": ops})
        });
        let [input, output, scratch] = self.chunks;
        json!({
            "id": rank, "input_chunks": input, "output_chunks": output, "scratch_chunks": scratch,
            "channels": channels, "remote_buffers": Vec::from_iter(buffers),
            "semaphores": self.semaphores.map(|it| json!({"init_value": it})),
            "threadblocks": Vec::from_iter(blocks),
        })
    }

    fn op(&self, rank: usize, op: &Op) -> Value {
        let ranks = self.ops.len();
        let numbers = Vec::from_iter(op.numbers.iter().map(|it| it.0));
        let mut value = match op.name.as_str() {
            "barrier" => json!({"barrier_id": numbers[0], "num_threadblocks": numbers[1]}),
            "sem_acquire" | "sem_release" => json!({"semaphore_ids": numbers}),
            "pipeline" => json!({
                "iter_context": {"unit_size": numbers[0], "num_chunks": numbers[1]},
                "ops": Vec::from_iter(op.inner.iter().map(|op| self.op(rank, op))),
            }),
            _ => {
                let id = |&(peer, second): &(usize, usize)| {
                    (2 - second) * (ranks - 1) - 1 - (peer - usize::from(peer > rank))
                };
                let kind = if op.is_port { "port" } else { "memory" };
                let ids = Vec::from_iter(op.numbers.iter().map(id));
                json!({"channel_type": kind, "channel_ids": ids})
            }
        };
        value["name"] = op.name.as_str().into();
        let operand = |at: &Operand| {
            let (key, id) = match at.place {
                Place::Local => ("type", json!(BUFFERS[at.buffer])),
                Place::Remote(peer) => ("buffer_id", json!(3 * (ranks - peer) - 1 - at.buffer)),
                Place::Switch => ("switch_channel_id", json!(2 - at.buffer)),
            };
            json!({key: id, "index": at.index, "size": op.size})
        };
        if !op.sources.is_empty() {
            value["src_buff"] = op.sources.iter().map(operand).collect();
            value["dst_buff"] = op.destinations.iter().map(operand).collect();
            value["tbg_info"] = json!({"tb_id": op.slice.0, "tbg_size": op.slice.1});
        }
        value
    }
}
