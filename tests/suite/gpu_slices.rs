//! The safe layer, on memory from cudarc's pool.

use std::error::Error;

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Communicator, Data, DataType, Exchange, Protocol, ReduceOp};
use oxccl_tests::{Backend, Case, Failures, Setup, Source, Team, by_definition};

const RANKS: usize = 3;
const COUNT: usize = 5003;
const ROOT: usize = 1;

type Outcome = Result<(), Box<dyn Error>>;

fn call(
    rank: &mut Communicator,
    collective: Collective,
    data: Data<u8>,
) -> Result<(), oxccl::Error> {
    let (stream, op) = (&Backend::Gpu.streams()[rank.rank()], ReduceOp::Sum);
    match collective {
        Collective::AllReduce => rank.all_reduce(data, op, stream),
        Collective::AllGather => rank.all_gather(data, stream),
        Collective::ReduceScatter => rank.reduce_scatter(data, op, stream),
        Collective::AllToAll => rank.all_to_all(data, stream),
        Collective::Broadcast => rank.broadcast(data, ROOT, stream),
        Collective::Reduce => rank.reduce(data, op, ROOT, stream),
        Collective::Gather => rank.gather(data, ROOT, stream),
        Collective::Scatter => rank.scatter(data, ROOT, stream),
        _ => rank.custom(data, op, stream),
    }
}

fn random_inputs(bytes: usize, rng: &mut Rng) -> [Vec<u8>; RANKS] {
    [0; RANKS].map(|_| (0..bytes).map(|_| rng.u8(..)).collect())
}

fn run(team: &mut Team, case: &Case, in_place: bool, rng: &mut Rng) -> Outcome {
    let (collective, streams) = (case.collective, Backend::Gpu.streams());
    let inputs = random_inputs(COUNT * collective.input_shares(RANKS), rng);
    let expected = by_definition(case, &inputs);
    let starts = |rank| {
        if in_place {
            collective.in_place_starts(rank)
        } else {
            (0, 0)
        }
    };
    let shares = if in_place {
        collective.shares(RANKS)
    } else {
        collective.output_shares(RANKS)
    };
    let mut buffers = Vec::new();
    for (rank, input) in inputs.iter().enumerate() {
        let mut output = vec![0xa5; shares * COUNT];
        if in_place {
            output[starts(rank).0 * COUNT..][..input.len()].copy_from_slice(input);
        }
        buffers.push((
            streams[rank].clone_htod(input)?,
            streams[rank].clone_htod(&output)?,
        ));
    }
    for (rank, (input, output)) in team.ranks.iter_mut().zip(&mut buffers) {
        let data = match in_place {
            true => Data::InPlace(output.as_view_mut()),
            false => Data::Apart(input.as_view(), output.as_view_mut()),
        };
        call(rank, collective, data)?;
    }
    team.finish()?;
    let only_root_receives = matches!(collective, Collective::Reduce | Collective::Gather);
    for rank in (0..RANKS).filter(|&rank| rank == ROOT || !only_root_receives) {
        let output = streams[rank].clone_dtoh(&buffers[rank].1)?;
        if !output[starts(rank).1 * COUNT..].starts_with(&expected[rank]) {
            return Err(format!("rank {rank}'s output is wrong").into());
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn each_collective_is_right_in_both_placements() {
    let setup = Setup::forced(RANKS, Algorithm::AllPairs, Protocol::Direct);
    let named = Collective::ALL
        .into_iter()
        .filter(|&each| each != Collective::Custom);
    let case = |collective| Case {
        data_type: DataType::U8,
        root: ROOT,
        ..Case::new(collective, COUNT)
    };
    let cases: Vec<Case> = named.map(case).collect();
    Backend::Gpu.compile_ahead(&[(setup.clone(), cases.clone())]);
    let mut team = Team::new(Backend::Gpu, &setup);
    let (mut rng, mut failures) = (Rng::with_seed(1), Failures::default());
    for case in &cases {
        for in_place in [false, true] {
            let outcome = run(&mut team, case, in_place, &mut rng);
            let collective = case.collective;
            failures.note(
                outcome.map_err(|error| format!("{collective}, in place {in_place}: {error}")),
            );
        }
    }
    failures.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn an_exchange_passes_slices_round_a_ring() -> Outcome {
    Backend::Gpu.compile_ahead(&[]);
    let mut team = Team::new(Backend::Gpu, &Setup::new(RANKS, Source::Any, None));
    let streams = Backend::Gpu.streams();
    let inputs = random_inputs(1 << 20, &mut Rng::with_seed(2));
    let mut buffers = Vec::new();
    for (stream, input) in streams.iter().zip(&inputs) {
        buffers.push((stream.clone_htod(input)?, stream.clone_htod(input)?));
    }
    let previous = |rank| (rank + RANKS - 1) % RANKS;
    for (rank, (sent, received)) in buffers.iter_mut().enumerate() {
        let mut group = [
            Exchange::Recv(received.as_view_mut(), previous(rank)),
            Exchange::Send(sent.as_view(), (rank + 1) % RANKS),
        ];
        team.ranks[rank].exchange(&mut group, &streams[rank])?;
    }
    team.finish()?;
    for (rank, (_, received)) in buffers.iter().enumerate() {
        assert!(
            streams[rank].clone_dtoh(received)? == inputs[previous(rank)],
            "rank {rank}"
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn lengths_that_do_not_fit_the_collective_are_refused() -> Outcome {
    let mut team = Team::new(Backend::Gpu, &Setup::new(RANKS, Source::Any, None));
    let stream = &Backend::Gpu.streams()[0];
    let (input, mut output) = (
        stream.clone_htod(&[0u8; 10])?,
        stream.clone_htod(&[0u8; 29])?,
    );
    let data = Data::Apart(input.as_view(), output.as_view_mut());
    let error = call(&mut team.ranks[0], Collective::AllGather, data).unwrap_err();
    assert!(error.to_string().contains("3 x 10 elements"), "{error}");
    Ok(())
}
