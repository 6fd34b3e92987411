//! Counts beyond 2^32. Buffers repeat a tile, and only windows of them are checked.

use std::error::Error;

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::{Call, Collective, DataType, Protocol};
use oxccl_tests::{Arena, Backend, Case, Failures, Setup, Team};

const COUNT: usize = (1 << 32) + 300_007;
/// A prime, so that an offset that has lost its high bits finds other data.
const TILE: usize = 65_521;
const WINDOW: usize = 1 << 17;
/// Each rank has an input of one share, an output of up to two, and a guard after that.
const SLOT: usize = (COUNT + WINDOW).next_multiple_of(256);
const RANK_BYTES: usize = 3 * SLOT;
const POISON: u8 = 0xa5;

#[test]
#[ignore = "needs a GPU with 26 GB of memory"]
fn all_reduce_and_all_gather_of_more_than_four_billion_bytes() {
    let case = |collective| Case {
        data_type: DataType::U8,
        ..Case::new(collective, COUNT)
    };
    let cases = [Collective::AllReduce, Collective::AllGather].map(case);
    let setup = |protocol| Setup::forced(2, Algorithm::Ring, protocol);
    let rows = Protocol::ALL.map(|protocol| (setup(protocol), cases.to_vec()));
    Backend::Gpu.compile_ahead(&rows);

    let mut rng = Rng::with_seed(1);
    let mut failures = Failures::default();
    for (setup, cases) in &rows {
        let mut team = Team::new(Backend::Gpu, setup);
        team.arena = Arena::new(Backend::Gpu, 2 * RANK_BYTES);
        for case in cases {
            let outcome = run(&mut team, case, &mut rng);
            failures.note(outcome.map_err(|error| format!("{setup}: {case:?}: {error}")));
        }
    }
    failures.finish();
}

fn run(team: &mut Team, case: &Case, rng: &mut Rng) -> Result<(), Box<dyn Error>> {
    let tiles = [0; 2].map(|_| (0..TILE).map(|_| rng.u8(..)).collect::<Vec<u8>>());
    let shares = case.collective.output_shares(2);
    for (rank, tile) in tiles.iter().enumerate() {
        team.arena.tile(rank * RANK_BYTES, COUNT, tile);
        team.arena
            .tile(rank * RANK_BYTES + SLOT, 2 * SLOT, &[POISON; WINDOW]);
    }
    for (rank, communicator) in team.ranks.iter_mut().enumerate() {
        let call = Call {
            input: team.arena.address(rank * RANK_BYTES, COUNT),
            output: team.arena.address(rank * RANK_BYTES + SLOT, shares * COUNT),
            ..case.call(rank)
        };
        // SAFETY: the arena has room for both buffers, and outlives the call.
        unsafe { communicator.enqueue(&call, Backend::Gpu.streams()[rank].cu_stream()) }?;
    }
    team.finish()?;

    let expected = |at: usize| match (at / COUNT, case.collective) {
        (share, _) if share >= shares => POISON,
        (_, Collective::AllReduce) => tiles[0][at % TILE].wrapping_add(tiles[1][at % TILE]),
        (share, _) => tiles[share][at % COUNT % TILE],
    };
    let marks = [WINDOW / 2, 1 << 31, COUNT / 2, 3 << 30, 1 << 32, COUNT];
    for (rank, share) in (0..2).flat_map(|rank| (0..shares).map(move |share| (rank, share))) {
        for start in marks.map(|mark| share * COUNT + mark - WINDOW / 2) {
            let window = team.arena.read(rank * RANK_BYTES + SLOT + start, WINDOW);
            if let Some((at, found)) = (start..)
                .zip(window)
                .find(|&(at, found)| found != expected(at))
            {
                let expected = expected(at);
                return Err(
                    format!("rank {rank}'s output[{at}] is {found}, not {expected}").into(),
                );
            }
        }
    }
    Ok(())
}
