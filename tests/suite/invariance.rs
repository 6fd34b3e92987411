//! With the settings of deterministic inference, a row's bits depend neither on how many rows travel
//! with it nor on where it stands.

use std::collections::BTreeSet;

use half::bf16;
use oxccl::{Call, Collective, Communicator, DataType, Protocol, Settings};
use oxccl_tests::{Arena, Backend, Case, Links, base_settings, in_processes, local_settings};

type Variables<'a> = &'a [(&'a str, &'a str)];

const VLLM: Variables = &[
    ("NCCL_ALGO", "ring,tree;allreduce:tree"),
    ("NCCL_PROTO", "Simple"),
    ("NCCL_LAUNCH_MODE", "GROUP"),
    ("NCCL_COLLNET_ENABLE", "0"),
    ("NCCL_NVLS_ENABLE", "0"),
    ("NCCL_MIN_NCHANNELS", "1"),
    ("NCCL_MAX_NCHANNELS", "1"),
    ("NCCL_NTHREADS", "1"),
    ("NCCL_SOCKET_NTHREADS", "1"),
    ("NCCL_P2P_NET_DISABLE", "1"),
];
const SGLANG: Variables = &[
    ("NCCL_ALGO", "allreduce:tree"),
    ("NCCL_MIN_NCHANNELS", "8"),
    ("NCCL_MAX_NCHANNELS", "8"),
];
const ONLY_TREES: (&str, &str) = ("NCCL_ALGO", "allreduce:tree");

const REDUCTIONS: [Collective; 3] = [
    Collective::AllReduce,
    Collective::ReduceScatter,
    Collective::Reduce,
];
/// Odd, so that rows meet every alignment and straddle chunks and slices.
const WIDTH: usize = 1027;
const BATCHES: [usize; 5] = [1, 2, 7, 32, 300];

on_both_backends!(
    inference_settings_give_one_result,
    trees_on_one_node_give_one_result_with_any_protocol_and_blocks,
);

fn settings(variables: Variables) -> Settings {
    let (mut settings, base) = (
        Settings::from_pairs(variables.to_vec()).unwrap(),
        base_settings(),
    );
    assert_eq!(settings.warnings(), [""; 0]);
    (settings.nvrtc, settings.cache_dir) = (base.nvrtc, base.cache_dir);
    settings.timeout = local_settings().timeout;
    settings
}

/// Values whose sums round, so that another order gives other bits.
fn row(rank: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    (0..WIDTH).map(|_| rng.f32() / 3.0 - 0.1).collect()
}

fn encode(value: f32, data_type: DataType) -> Vec<u8> {
    match data_type {
        DataType::F32 => value.to_ne_bytes().into(),
        _ => bf16::from_f32(value).to_ne_bytes().into(),
    }
}

fn assert_is_the_sum(result: &[u8], data_type: DataType, ranks: usize) {
    let rows: Vec<_> = (0..ranks).map(row).collect();
    for (index, bytes) in result.chunks(result.len() / WIDTH).enumerate() {
        let (value, tolerance) = match data_type {
            DataType::F32 => (f32::from_ne_bytes(bytes.try_into().unwrap()), 1e-6),
            _ => (bf16::from_ne_bytes(bytes.try_into().unwrap()).into(), 0.03),
        };
        let sum: f32 = rows.iter().map(|row| row[index]).sum();
        assert!((value - sum).abs() < tolerance, "{value} is not {sum}");
    }
}

/// The most distinct rows that any of this process's `ranks` gets, over batches of all sizes.
fn distinct_results(
    backend: Backend,
    ranks: &mut [Communicator],
    collective: Collective,
    data_type: DataType,
) -> usize {
    let count = ranks[0].ranks();
    let mut seen = vec![BTreeSet::new(); ranks.len()];
    for rows in BATCHES {
        let load = |rank: &Communicator| {
            let values = row(rank.rank()).into_iter();
            let row: Vec<_> = values.flat_map(|it| encode(it, data_type)).collect();
            let input = row.repeat(rows * collective.shares(count));
            let mut memory = Arena::new(backend, input.len() + rows * row.len());
            memory.write(0, &input);
            (memory, input.len(), row.len())
        };
        let memories: Vec<_> = ranks.iter().map(load).collect();
        for (place, (rank, (memory, start, _))) in ranks.iter_mut().zip(&memories).enumerate() {
            let call = Call {
                input: memory.address(0, 0),
                output: memory.address(*start, 0),
                data_type,
                ..Case::new(collective, rows * WIDTH).call(0)
            };
            // SAFETY: the memory has both buffers, and outlives the wait below.
            unsafe { rank.enqueue(&call, backend.stream(place)) }.unwrap();
        }
        ranks.iter_mut().for_each(|it| it.synchronize().unwrap());
        for ((rank, (memory, start, bytes)), seen) in ranks.iter().zip(&memories).zip(&mut seen) {
            if collective != Collective::Reduce || rank.rank() == 0 {
                let output = memory.read(*start, rows * bytes);
                seen.extend(output.chunks(*bytes).map(Vec::from));
            }
        }
    }
    for result in seen.iter().flatten() {
        assert_is_the_sum(result, data_type, count);
    }
    seen.iter().map(BTreeSet::len).max().unwrap()
}

fn assert_invariant(backend: Backend, ranks: &mut [Communicator], variables: Variables) {
    for collective in REDUCTIONS {
        for data_type in [DataType::F32, DataType::Bf16] {
            let results = distinct_results(backend, ranks, collective, data_type);
            let count = ranks[0].ranks();
            assert!(
                results <= 1,
                "{results} results of {collective} of {data_type} on {count} ranks with {variables:?}"
            );
        }
    }
}

fn connect(backend: Backend, ranks: usize, variables: Variables) -> Vec<Communicator> {
    let settings = settings(variables);
    let made = match backend.streams().first() {
        Some(stream) => Communicator::on_gpus(&vec![stream.context().clone(); ranks], &settings),
        None => Communicator::on_host(ranks, &settings),
    };
    made.unwrap()
}

fn inference_settings_give_one_result(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    for ranks in [1, 2, 3, 4, 7, 8] {
        for variables in [VLLM, SGLANG] {
            assert_invariant(backend, &mut connect(backend, ranks, variables), variables);
        }
    }
    // These inputs do show a change of order.
    let mut ring = connect(backend, 4, &[("NCCL_ALGO", "Ring")]);
    assert!(distinct_results(backend, &mut ring, Collective::AllReduce, DataType::F32) > 1);
}

fn trees_on_one_node_give_one_result_with_any_protocol_and_blocks(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    for (protocol, blocks) in Protocol::ALL.into_iter().zip(["", "3", "", "2"]) {
        let variables = [
            ONLY_TREES,
            ("NCCL_PROTO", protocol.name()),
            ("NCCL_MAX_CTAS", blocks),
        ];
        assert_invariant(backend, &mut connect(backend, 5, &variables), &variables);
    }
}

/// Five processes: on one host, on two hosts, and each on its own.
fn between_processes(backend: Backend) {
    let failed = in_processes(5, 7, |mut place| {
        let mut join = |links: Links, variables| {
            let mut settings = settings(variables);
            links.apply(place.rank, &mut settings);
            [place.join_on(backend, &settings).unwrap()]
        };
        if let Some(stream) = backend.streams().first() {
            stream.context().bind_to_thread().unwrap();
        }
        for links in [Links::P2p, Links::Mixed, Links::Tcp] {
            for variables in [VLLM, SGLANG] {
                assert_invariant(backend, &mut join(links, variables), variables);
            }
        }
        // Between nodes, a job that pins no block count keeps the bandwidth of two trees.
        let mut trees = join(Links::Tcp, &[ONLY_TREES]);
        assert!(distinct_results(backend, &mut trees, Collective::AllReduce, DataType::F32) > 1);
    });
    assert_eq!(failed, []);
}

#[test]
fn processes_get_one_result_on_one_node_or_several() {
    between_processes(Backend::Host);
}

mod gpu_mps {
    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn processes_get_one_result_on_one_node_or_several() {
        super::between_processes(super::Backend::Gpu);
    }
}
