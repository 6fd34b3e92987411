//! Random schedules that are right, and random damage to them.

mod lowering;
mod mutation;
mod routes;

use fastrand::Rng;
use oxccl::Collective;
use oxccl::algorithms::{Buffer, Program, Protocol, Schedule, SizeRange};

use lowering::Lowering;
pub use mutation::mutate;
use routes::{Routes, Spot};

/// A right schedule whose shares have `share_chunks` chunks, with a random root and placements.
pub fn schedule(collective: Collective, ranks: u32, share_chunks: u32, seed: u64) -> Schedule {
    let mut rng = Rng::with_seed(seed);
    let (in_place, out_of_place) = rng
        .choice([(true, false), (false, true), (true, true)])
        .unwrap();
    let empty = Schedule {
        name: format!("random({collective:?}, {ranks}, {share_chunks}, {seed})"),
        collective,
        protocol: rng
            .choice([Protocol::Ll, Protocol::Ll128, Protocol::Simple])
            .unwrap(),
        chunks: share_chunks * collective.shares(ranks as usize) as u32,
        channels: 1,
        in_place,
        out_of_place,
        sizes: SizeRange::default(),
        programs: vec![Program::default(); ranks as usize],
    };
    let mut lowering = Lowering::new(empty, rng.fork());
    let root = rng.u32(..ranks);
    // Runs that go the same way are what the compiler groups into classes.
    let ways: Vec<Rng> = (0..rng.usize(1..=3)).map(|_| rng.fork()).collect();
    let (longest, mut column, mut free) = (rng.u32(1..=3), 0, 0);
    for way in ways.iter().cycle() {
        if column == share_chunks {
            break;
        }
        let count = way.clone().u32(1..=longest).min(share_chunks - column);
        free *= u32::from(rng.bool());
        let mut routes = Routes {
            lowering: &mut lowering,
            rng: way.clone(),
            count,
            free: &mut free,
        };
        match collective {
            Collective::Custom => stir(&mut routes, share_chunks, rng.fork()),
            _ => serve(&mut routes, column, root),
        }
        column += count;
    }
    lowering.schedule
}

/// Adds the steps for the run that starts at `column` in every share. Nothing is written to an
/// output until the input that shares its memory in place has been read.
fn serve(routes: &mut Routes, column: u32, root: u32) {
    let schedule = &routes.lowering.schedule;
    let (collective, share_chunks) = (schedule.collective, schedule.share_chunks());
    let input = |rank, share| Spot::new(rank, Buffer::Input, share * share_chunks + column);
    let output = |rank, share| Spot::new(rank, Buffer::Output, share * share_chunks + column);
    let ranks = 0..routes.ranks();
    let inputs = |share| ranks.clone().map(|rank| input(rank, share)).collect();
    let outputs = |share| ranks.clone().map(|rank| output(rank, share)).collect();

    if routes.rng.u8(..8) == 0 {
        let unread = routes.rng.u32(ranks.clone());
        let unread = routes.scratch(unread);
        routes.copy(input(root, 0), unread);
    }
    match collective {
        Collective::AllReduce => all_reduce(routes, inputs(0), outputs(0)),
        Collective::Broadcast => routes.spread(input(root, 0), outputs(0)),
        Collective::Reduce => {
            let total = routes.sum(inputs(0));
            routes.copy(total, output(root, 0));
        }
        _ => {}
    }
    for rank in ranks.clone() {
        match collective {
            Collective::AllGather => routes.spread(input(rank, 0), outputs(rank)),
            Collective::Gather => routes.copy(input(rank, 0), output(root, rank)),
            Collective::Scatter => routes.copy(input(root, rank), output(rank, 0)),
            Collective::ReduceScatter => {
                let total = routes.sum(inputs(rank));
                routes.copy(total, output(rank, 0));
            }
            Collective::AllToAll => {
                routes.copy(input(rank, rank), output(rank, rank));
                for peer in 0..rank {
                    let sources = [input(rank, peer), input(peer, rank)];
                    routes.rotate(&sources, &[output(rank, peer), output(peer, rank)]);
                }
            }
            _ => {}
        }
    }
}

/// Groups of ranks each get a sum of their own, so ranks may add in different orders.
fn all_reduce(routes: &mut Routes, inputs: Vec<Spot>, mut outputs: Vec<Spot>) {
    routes.rng.shuffle(&mut outputs);
    let sizes = [outputs.len(), routes.rng.usize(1..=outputs.len())];
    let groups = outputs.chunks(routes.rng.choice(sizes).unwrap());
    let totals: Vec<Spot> = groups.clone().map(|_| routes.sum(inputs.clone())).collect();
    for (total, group) in totals.into_iter().zip(groups) {
        routes.spread(total, group.to_vec());
    }
}

/// Adds copies, sums and permutations of random runs of the inputs and outputs.
fn stir(routes: &mut Routes, chunks: u32, rng: Rng) {
    routes.rng = rng;
    for _ in 0..routes.rng.u32(1..=4) {
        // The runs of one operation are equal or apart, even in place.
        let first = routes.rng.u32(..=chunks % routes.count);
        let (runs, count) = (chunks / routes.count, routes.count);
        let mut ranks: Vec<u32> = (0..routes.ranks()).collect();
        let rng = &mut routes.rng;
        rng.shuffle(&mut ranks);
        ranks.truncate(rng.usize(1..=ranks.len()));
        let operation = rng.u8(..4);
        let mut spot = |rank, in_ten_outputs| {
            let is_output = rng.u8(..10) < in_ten_outputs;
            let buffer = [Buffer::Input, Buffer::Output][usize::from(is_output)];
            Spot::new(rank, buffer, first + rng.u32(..runs) * count)
        };
        let sources: Vec<Spot> = ranks.iter().map(|&rank| spot(rank, 2)).collect();
        let targets: Vec<Spot> = ranks.iter().map(|&rank| spot(rank, 9)).collect();
        let within_one_rank = [0; 3].map(|_| spot(ranks[0], 10));
        match operation {
            0 => routes.spread(sources[0], targets),
            1 => routes.rotate(&within_one_rank, &within_one_rank),
            2 => {
                let in_output = |spot: &Spot| Spot::new(spot.rank, Buffer::Output, spot.at.chunk);
                routes.rotate(&sources, &sources.iter().map(in_output).collect::<Vec<_>>());
            }
            _ => {
                let total = routes.sum(sources);
                routes.spread(total, targets);
            }
        }
    }
}
