//! What `oxccl::numerics` claims, against the same facts as real calls show them.
//!
//! Each element of a chunk is a *probe*, in which three ranks have an input and the others zero. The
//! probes of all triples tell any two orders of summation apart, and any two sets of rounding points.

use std::sync::Arc;

use oxccl::algorithms::{Algorithm, Builder, Chunk, Verified, verify};
use oxccl::{Agreement, Call, Collective, DataType, Numerics, OutputChunk, Protocol, numerics};
use oxccl_tests::{Arena, Backend, Setup, Team, built_in, from_float, random, to_float};

use crate::corpus::{FILES, case_for};

const REDUCTIONS: [Collective; 3] = [
    Collective::AllReduce,
    Collective::ReduceScatter,
    Collective::Reduce,
];

/// One rank, and two others in rising order.
fn triples(ranks: usize) -> Vec<[usize; 3]> {
    let pairs = (0..ranks).flat_map(|high| (0..high).map(move |low| (low, high)));
    let all = pairs.flat_map(|(low, high)| (0..ranks).map(move |one| [one, low, high]));
    Vec::from_iter(all.filter(|[one, low, high]| one != low && one != high))
}

/// The least number whose last place is worth 2.
fn coarse(data_type: DataType) -> f64 {
    match data_type {
        DataType::Bf16 => 256.0,
        DataType::F16 => 2048.0,
        _ => 16_777_216.0,
    }
}

/// What one rank gives to the probes. In the first kind, the two small terms move the coarse one only
/// if no rounding comes between them. In the second, the small term survives only if the other two
/// cancel before it is added.
fn probes(data_type: DataType, ranks: usize, rank: usize) -> Vec<u8> {
    let kinds = [[coarse(data_type), 0.75, 0.75], [0.0001, 32768.0, -32768.0]];
    let mut bytes = Vec::new();
    for values in kinds {
        for triple in triples(ranks) {
            let place = triple.iter().position(|&it| it == rank);
            let bits = from_float(data_type, place.map_or(0.0, |place| values[place]));
            bytes.extend(&bits.to_le_bytes()[..data_type.size()]);
        }
    }
    // Whole words keep the chunks' borders where the probes' are.
    bytes.resize(bytes.len().next_multiple_of(16), 0);
    bytes
}

/// The most roundings that any input has met, by the results of the first kind of probe.
fn roundings(data_type: DataType, ranks: usize, result: &[u8]) -> u32 {
    let mut shares_a_rounding = vec![vec![false; ranks]; ranks];
    for ([one, _, high], bytes) in triples(ranks)
        .into_iter()
        .zip(result.chunks(data_type.size()))
    {
        let bits = (bytes.iter().rev()).fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        shares_a_rounding[one][high] |= to_float(data_type, bits) > coarse(data_type);
    }
    let first_in_theirs = |others: &Vec<bool>| others.iter().filter(|&&shares| !shares).count() - 1;
    shares_a_rounding.iter().map(first_in_theirs).max().unwrap() as u32
}

/// Sums the probes in every chunk, and gives each output chunk, by rank.
fn run(team: &mut Team, schedule: &Verified, data_type: DataType) -> Vec<(OutputChunk, Vec<u8>)> {
    let (written, ranks) = (schedule.schedule(), team.ranks.len());
    let (chunks, length) = (written.share_chunks(), probes(data_type, ranks, 0).len());
    let (input_bytes, output_bytes) = (written.chunks as usize * length, chunks as usize * length);
    let mut memories = Vec::new();
    for (rank, communicator) in team.ranks.iter_mut().enumerate() {
        let mut memory = Arena::new(Backend::Host, input_bytes + output_bytes);
        memory.write(
            0,
            &probes(data_type, ranks, rank).repeat(written.chunks as usize),
        );
        let call = Call {
            input: memory.address(0, 0),
            output: memory.address(input_bytes, 0),
            data_type,
            ..case_for(schedule, output_bytes / data_type.size()).call(rank)
        };
        // SAFETY: the memory has both buffers, and outlives the wait below.
        unsafe { communicator.enqueue(&call, Backend::Host.stream(rank)) }.unwrap();
        memories.push(memory);
    }
    team.finish().unwrap();
    let mut outputs = Vec::new();
    for (rank, memory) in (0..).zip(memories) {
        if schedule.root().is_none_or(|root| root.0 == rank) {
            let (output, first) = (memory.read(input_bytes, output_bytes), rank * chunks);
            let places = (first % written.chunks..).map(|chunk| OutputChunk { rank, chunk });
            outputs.extend(places.zip(output.chunks(length).map(Vec::from)));
        }
    }
    outputs
}

/// Compares each claim with what calls in each of three types show, and returns the claims.
fn confirmed(name: &str, schedule: &Arc<Verified>, literal: bool, protocol: Protocol) -> Numerics {
    let claims = numerics(schedule, literal).unwrap();
    let (ranks, collective) = (schedule.schedule().ranks(), schedule.schedule().collective);
    let is_all_reduce = collective == Collective::AllReduce;
    assert_eq!(claims.ranks.is_some(), is_all_reduce);
    // Two ranks have no triple, and only one way to add.
    if ranks == 2 {
        assert_eq!((claims.roundings, claims.additions), (1, 1), "{name}");
        assert!(
            claims
                .ranks
                .iter()
                .chain(&claims.chunks)
                .all(|it| it.same_bits)
        );
        return claims;
    }
    let mut setup = Setup::of_schedule(name, schedule, Some(protocol));
    setup.literal = literal;
    let mut team = Team::new(Backend::Host, &setup);
    for data_type in [DataType::Bf16, DataType::F16, DataType::F32] {
        let (outputs, is_narrow) = (run(&mut team, schedule, data_type), data_type.size() == 2);
        let context = format!("{setup}, {data_type}: {claims:?}");
        let first = |is_it: &dyn Fn(&OutputChunk) -> bool| {
            &outputs.iter().find(|output| is_it(&output.0)).unwrap().1
        };
        let confirm = |claim: Agreement, are_peers: &dyn Fn(&OutputChunk, &OutputChunk) -> bool| {
            let agree = (outputs.iter()).all(|(at, bits)| bits == first(&|it| are_peers(it, at)));
            let claimed = claim.same_bits || (claim.same_order && !is_narrow);
            assert_eq!(agree, claimed, "{context}");
            if !agree {
                let [a, b] = claim.example.unwrap();
                assert!(are_peers(&a, &b), "{context}");
                assert!(first(&|it| *it == a) != first(&|it| *it == b), "{context}");
            }
        };
        if let Some(claim) = claims.ranks {
            confirm(claim, &|a, b| a.chunk == b.chunk);
        }
        confirm(claims.chunks.unwrap(), &|a, b| {
            !is_all_reduce || a.rank == b.rank
        });

        let mut distinct = Vec::from_iter(outputs.iter().map(|output| &output.1));
        distinct.sort();
        distinct.dedup();
        let seen = distinct.iter().map(|it| roundings(data_type, ranks, it));
        let claimed = if is_narrow {
            claims.roundings
        } else {
            claims.additions
        };
        assert_eq!(seen.max(), Some(claimed), "{context}");
    }
    claims
}

/// By default and literally: the ranks' and the chunks' agreement, the roundings and the additions.
fn both_ways(schedule: &Arc<Verified>) -> [(&'static str, &'static str, u32, u32); 2] {
    let word = |it: Option<Agreement>| match it.map(|it| (it.same_order, it.same_bits)) {
        None => "-",
        Some((_, true)) => "bits",
        Some((true, false)) => "order",
        Some((false, false)) => "differ",
    };
    [(false, Protocol::Direct), (true, Protocol::Simple)].map(|(literal, protocol)| {
        let it = confirmed(&schedule.schedule().name, schedule, literal, protocol);
        (word(it.ranks), word(it.chunks), it.roundings, it.additions)
    })
}

/// An all-reduce in which each rank swaps its whole sum with one `peer` in each round.
fn exchanges(ranks: u32, peer: impl Fn(u32, u32) -> u32) -> Arc<Verified> {
    let mut builder = Builder::new(ranks);
    let mut sum: fn(u32, u32) -> Chunk = Chunk::input;
    for round in 0..ranks.ilog2() {
        for rank in 0..ranks {
            builder.add(
                sum(peer(rank, round), 0),
                sum(rank, 0),
                Chunk::output(rank, 0),
            );
        }
        builder.end_round();
        sum = Chunk::output;
    }
    Arc::new(
        builder
            .build("exchanges", Collective::AllReduce, 1)
            .unwrap(),
    )
}

/// Latency-optimal Swing: even ranks look 1, -1, 3, -5, ... ahead, and odd ranks as far behind.
fn swing(ranks: u32) -> Arc<Verified> {
    exchanges(ranks, |rank, round| {
        let distance = (1 - (-2i32).pow(round + 1)) / 3;
        let ahead = if rank % 2 == 0 { distance } else { -distance };
        (rank as i32 + ahead).rem_euclid(ranks as i32) as u32
    })
}

#[test]
fn swing_gives_ranks_different_bits_and_recursive_doubling_does_not() {
    assert_eq!(both_ways(&swing(4)), [("bits", "bits", 2, 2); 2]);
    assert_eq!(both_ways(&swing(8)), [("differ", "bits", 3, 3); 2]);
    assert_eq!(both_ways(&swing(16)), [("differ", "bits", 4, 4); 2]);
    let doubling = exchanges(8, |rank, round| rank ^ (1 << round));
    assert_eq!(both_ways(&doubling), [("bits", "bits", 3, 3); 2]);
    assert_eq!(
        numerics(&swing(8), false).unwrap().to_string(),
        "ranks get different bits: ranks 0 and 1 sum chunk 0 in different orders\n\
         each rank sums all chunks in one order\n\
         a value is rounded up to 3 times"
    );
}

#[test]
fn the_built_ins_give_all_ranks_the_same_bits() {
    use Algorithm::{AllPairs, OneShot, Ring, Tree};
    use Collective::{AllGather, AllReduce, ReduceScatter};
    let of = |algorithm, collective, ranks| both_ways(&built_in(algorithm, collective, ranks, 0));
    let at_once = [("bits", "bits", 1, 4), ("bits", "bits", 4, 4)];
    assert_eq!(
        [AllPairs, OneShot].map(|it| of(it, AllReduce, 5)),
        [at_once; 2]
    );
    assert_eq!(of(Ring, AllReduce, 5), [("bits", "differ", 4, 4); 2]);
    assert_eq!(of(Ring, ReduceScatter, 5), [("-", "differ", 4, 4); 2]);
    assert_eq!(of(AllPairs, ReduceScatter, 5)[0], ("-", "bits", 1, 4));
    assert_eq!(of(Tree, AllReduce, 7)[0], ("bits", "differ", 3, 5));
    assert_eq!(numerics(&built_in(Ring, AllGather, 3, 0), false), None);
}

#[test]
fn a_sum_of_over_32_terms_rounds_twice() {
    let schedule = built_in(Algorithm::AllPairs, Collective::Reduce, 34, 0);
    assert_eq!(both_ways(&schedule)[0], ("-", "bits", 2, 33));
}

#[test]
fn one_order_can_round_at_different_points() {
    // Each output is (0 + 1) + 2, but only rank 2's first chunk takes the inner sum from elsewhere.
    let mut builder = Builder::new(3);
    let (input, output) = (Chunk::input, Chunk::output);
    let outputs = (0..3).flat_map(|rank| [(rank, 0), (rank, 1)]);
    for (slot, (rank, chunk)) in (0..).zip(outputs) {
        let inner = Chunk::scratch(if (rank, chunk) == (2, 0) { 1 } else { rank }, slot);
        builder.copy(input(0, chunk), inner);
        builder.end_round();
        builder.add(input(1, chunk), inner, inner);
        builder.end_round();
        builder.copy(inner, output(rank, chunk));
        builder.end_round();
        builder.add(input(2, chunk), output(rank, chunk), output(rank, chunk));
        builder.end_round();
    }
    let schedule = Arc::new(builder.build("relay", Collective::AllReduce, 2).unwrap());
    assert_eq!(
        both_ways(&schedule),
        [("order", "order", 2, 2), ("bits", "bits", 2, 2)]
    );
}

#[test]
fn sums_of_many_shapes_round_sooner() {
    // Chunk c adds two chains, of c + 1 terms and of the rest, all on rank 0.
    let chains = |chunks| {
        let mut builder = Builder::new(12);
        for chunk in 0..chunks {
            let [first, rest] = [Chunk::output(0, chunk), Chunk::scratch(0, chunk)];
            for rank in 0..12 {
                let sum = if rank <= chunk { first } else { rest };
                match rank == 0 || rank == chunk + 1 {
                    true => builder.copy(Chunk::input(rank, chunk), sum),
                    false => builder.add(Chunk::input(rank, chunk), sum, sum),
                }
                builder.end_round();
            }
            builder.add(rest, first, first);
        }
        Arc::new(builder.build("chains", Collective::Reduce, chunks).unwrap())
    };
    assert_eq!([5, 6].map(|chunks| both_ways(&chains(chunks))[0].2), [1, 2]);
}

#[test]
fn claims_hold_for_random_schedules() {
    let mut kinds = std::collections::BTreeSet::new();
    for seed in 0..60 {
        let (collective, ranks) = (REDUCTIONS[seed as usize % 3], 3 + seed % 4);
        let schedule = random::schedule(collective, ranks, 1 + seed % 5, seed.into());
        kinds.insert(both_ways(&Arc::new(verify(schedule).unwrap()))[0].1);
    }
    assert!(kinds.contains("bits") && kinds.contains("differ"));
}

#[test]
#[ignore = "needs OXCCL_CORPUS and OXCCL_PLANS"]
fn claims_hold_for_the_corpus() {
    let reduces = |it: &&(_, Arc<Verified>)| REDUCTIONS.contains(&it.1.schedule().collective);
    let files = Vec::from_iter(FILES.iter().filter(reduces));
    assert!(!files.is_empty());
    for (name, schedule) in files {
        println!("{name}: {:?}", both_ways(schedule));
    }
}
