//! From JSON to a [`Plan`]: the header, the GPUs and their blocks.

use foldhash::HashMap;

use super::json::{Document, Field, Object};
use super::operations::{Counters, Scope};
use super::plan::{Block, ChannelType, Counter, Plan};
use super::tables::{Switch, Tables, block_tables, channel_type};
use crate::formats::xml::{excerpt, is_same_word, suggestion};
use crate::ir::{
    Buffer, Collective, Program, Protocol, Rank, Refusal, Schedule, SizeRange, limits,
};

/// CUDA's limit, and MSCCL++'s default.
const BLOCK_THREADS: u32 = 1024;

pub fn plan(document: &Document) -> Result<Plan, Refusal> {
    let mut root = document.root()?;
    root.call(String::new());
    if !root.has("gpus") {
        return Err(root.error("this is JSON, but not an MSCCL++ plan: it has no gpus"));
    }
    let list = root.get("gpus")?;
    if !(1..=limits::RANKS).contains(&list.list()?.len()) {
        return Err(list.invalid(format!("must hold 1 to {} GPUs", limits::RANKS)));
    }
    let gpus = list.list()?.map(|gpu| gpu.object());
    let mut gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    if gpus[0].has("inputChunks") {
        return Err(root.error(
            "this plan is in the schema of MSCCL++ 0.7 and older, which oxccl does not read; \
             write it with MSCCL++ 0.8 or later",
        ));
    }
    let mut flag = |key| root.optional(key).map_or(Ok(false), |it| it.flag());
    let mut plan = Plan {
        halves: 1 + u32::from(flag("use_double_scratch_buffer")?),
        reuses_resources: flag("reuse_resources")?,
        alignment: (root.optional("buffer_alignment"))
            .map_or(Ok(16), |it| it.number(1, 1 << 30))?,
        threads: (root.optional("num_threads_per_block"))
            .map_or(Ok(BLOCK_THREADS), |it| it.within(1, BLOCK_THREADS))? as usize,
        header: header(&mut root, &mut gpus)?,
        blocks: Vec::new(),
        counters: Vec::new(),
    };
    root.finish(&[]);
    let mut counters = Counters::default();
    for (rank, gpu) in (0..).map(Rank).zip(gpus) {
        let blocks = read_gpu(&plan, rank, gpu, &mut counters)?;
        plan.blocks.extend(blocks);
    }
    plan.counters = counters.list;
    check_scratch(&plan)?;
    Ok(plan)
}

fn header(root: &mut Object, gpus: &mut [Object]) -> Result<Schedule, Refusal> {
    let word = root.get("collective")?.text()?;
    let known = (Collective::ALL.into_iter()).find(|it| is_same_word(it.name(), &word));
    if known.is_none() {
        let hint = suggestion(
            &word,
            ["allreduce", "allgather", "reducescatter", "alltoall"],
        );
        let word = excerpt(&word);
        root.remark(format!(
            "the collective {word} is unknown, so the plan is custom and its result unchecked{hint}"
        ));
    }
    let collective = known.unwrap_or(Collective::Custom);
    let in_place = root.get("inplace")?.flag()?;
    let mut bound = |key, default| {
        let field = root.optional(key);
        field.map_or(Ok(default), |it| it.number(0, u64::MAX))
    };
    // A plan's sizes are of its input, bar an all-gather's. A schedule's are of its larger buffer.
    let scale = match collective {
        Collective::Gather => gpus.len() as u64,
        _ => 1,
    };
    let sizes = SizeRange {
        min: bound("min_message_size", 0)?.saturating_mul(scale),
        max: Some(bound("max_message_size", u64::MAX)?.saturating_mul(scale))
            .filter(|&max| max < u64::MAX),
    };
    let mut header = Schedule {
        name: root.get("name")?.text()?,
        collective,
        protocol: (root.get("protocol")?)
            .one_of(&[Protocol::Simple, Protocol::Ll], Protocol::name)?,
        chunks: 0,
        channels: 1,
        in_place,
        out_of_place: !in_place,
        sizes,
        programs: vec![Program::default(); gpus.len()],
    };
    for (rank, gpu) in (0..).zip(gpus) {
        check_id(gpu, rank)?;
        gpu.call(format!("GPU {rank}: "));
        let mut chunks = |key| gpu.get(key)?.within(0, limits::CHUNKS);
        let (input, output) = (chunks("input_chunks")?, chunks("output_chunks")?);
        header.programs[rank as usize].scratch_chunks = chunks("scratch_chunks")?;
        if rank == 0 {
            header.chunks = input.max(output);
        }
        // A buffer that no operation names may be given as 0.
        let fits = |found, wanted| found == wanted || found == 0;
        let ranks = header.ranks();
        if input.max(output) != header.chunks {
            return Err(gpu.error("its input_chunks or output_chunks are not those of GPU 0"));
        } else if header.chunks == 0
            || !(header.chunks as usize).is_multiple_of(collective.shares(ranks))
            || !(fits(input, header.input_chunks()) && fits(output, header.output_chunks()))
        {
            let (a, b) = (
                collective.input_shares(ranks),
                collective.output_shares(ranks),
            );
            return Err(gpu.error(format!(
                "input_chunks is {input} and output_chunks is {output}, \
                 but {collective} on {ranks} GPUs needs them in the ratio {a} to {b}"
            )));
        }
    }
    Ok(header)
}

fn check_id(object: &mut Object, position: u32) -> Result<(), Refusal> {
    let id = object.get("id")?;
    match id.within(0, u32::MAX)? == position {
        true => Ok(()),
        false => Err(id.invalid(format!("must be its position, {position}"))),
    }
}

fn read_gpu(
    plan: &Plan,
    rank: Rank,
    mut gpu: Object,
    counters: &mut Counters,
) -> Result<Vec<Block>, Refusal> {
    let any_rank = |field: &Field| field.within(0, plan.header.ranks() as u32 - 1).map(Rank);
    let (mut tables, mut switches) = (Tables::default(), Vec::new());
    let mut numbers = HashMap::<_, u32>::default();
    for entry in gpu.get("channels")?.list()? {
        let mut entry = entry.object()?;
        match channel_type(&entry.get("channel_type")?)? {
            ChannelType::Switch => {
                let buffer = (entry.get("buffer_type")?).one_of(&Buffer::ALL, Buffer::name)?;
                for group in entry.get("rank_groups")?.list()? {
                    let list = group.object()?.get("ranks")?;
                    let ranks = list.list()?.map(|it| any_rank(&it));
                    let mut ranks = ranks.collect::<Result<Vec<_>, _>>()?;
                    ranks.sort();
                    if !ranks.contains(&rank) || ranks.windows(2).any(|two| two[0] == two[1]) {
                        return Err(list.invalid("must hold this GPU, and no GPU twice"));
                    }
                    switches.push(Switch { buffer, ranks });
                }
            }
            kind => {
                for peer in entry.get("connected_to")?.list()? {
                    let to = any_rank(&peer)?;
                    if to == rank {
                        return Err(peer.invalid("must be another GPU"));
                    }
                    let earlier = numbers.entry((kind, to)).or_default();
                    tables.channels[kind as usize].push(Counter {
                        channel: Some(kind),
                        from: rank,
                        to,
                        number: *earlier,
                        initial: 0,
                    });
                    *earlier += 1;
                }
            }
        }
        entry.finish(&[]);
    }
    tables.switches = switches.iter().collect();
    let mut buffers = Vec::new();
    for entry in gpu.get("remote_buffers")?.list()? {
        let mut entry = entry.object()?;
        let buffer = entry.get("type")?.one_of(&Buffer::ALL, Buffer::name)?;
        buffers.push((any_rank(&entry.get("rank")?)?, buffer));
        entry.finish(&["access_channel_types"]);
    }
    let mut semaphores = Vec::new();
    for (number, entry) in (0..).zip(gpu.items("semaphores")?) {
        semaphores.push(Counter {
            channel: None,
            from: rank,
            to: rank,
            number,
            initial: (entry.object()?.get("init_value")?).within(0, i32::MAX as u32)?,
        });
    }
    let mut blocks = Vec::new();
    for (id, block) in (0..).zip(gpu.get("threadblocks")?.list()?) {
        let mut block = block.object()?;
        check_id(&mut block, id)?;
        block.call(format!("GPU {rank} block {id}: "));
        let mut scope = Scope {
            plan,
            rank,
            block: id,
            tables: block_tables(&mut block, &tables, &buffers)?,
            semaphores: &semaphores,
            counters,
        };
        let ops = scope.read_ops(&block.get("ops")?, None)?;
        blocks.push(Block {
            rank,
            ops,
            longest_table: scope.tables.longest(),
        });
        block.finish(&[]);
    }
    gpu.finish(&[]);
    Ok(blocks)
}

/// Packets take twice the room, so those of `s[k]` lie where plain `s[2k]` and `s[2k + 1]` do.
/// Plain data there could pass for a flag, and would be no data to a reader of either kind.
fn check_scratch(plan: &Plan) -> Result<(), Refusal> {
    let in_scratch = plan
        .operands()
        .filter(|it| it.2.first.buffer == Buffer::Scratch);
    let mut ranges = Vec::from_iter(in_scratch.map(|(op, flow, at)| {
        let [start, end] = [0, flow.extent.chunks].map(|it| at.first.chunk + it);
        let shift = u32::from(at.is_packed);
        (
            at.rank,
            start << shift,
            end << shift,
            at.is_packed,
            &op.name,
        )
    }));
    ranges.sort_by_key(|&(rank, start, ..)| (rank, start));
    // Of each kind, the range that reaches furthest so far.
    let mut furthest = [None; 2];
    for (rank, start, end, is_packed, name) in ranges {
        if let Some((reach, other)) = furthest[usize::from(!is_packed)]
            && reach > (rank, start)
        {
            let (plain, packed) = if is_packed {
                (other, name)
            } else {
                (name, other)
            };
            let text = format!(
                "{plain} uses GPU {rank}'s s[{start}] for plain data, but {packed:#} keeps the \
                 packets of s[{}] there, since packets take twice the room",
                start / 2
            );
            return Err(Refusal::malformed(plain.line, text));
        }
        let own = &mut furthest[usize::from(is_packed)];
        if own.is_none_or(|(reach, _)| reach < (rank, end)) {
            *own = Some(((rank, end), name));
        }
    }
    Ok(())
}
