//! A row's bits depend neither on how many rows travel with it nor on where it stands: by default on
//! one node, where they are also rounded once, and with the settings of deterministic inference.

use std::collections::BTreeSet;

use oxccl::{Call, Collective, Communicator, DataType, Kernels, Protocol, ReduceOp, Settings};
use oxccl_tests::{
    Arena, Backend, Case, Links, base_settings, from_float, in_processes, local_settings, to_float,
};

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
    the_defaults_round_once_and_give_one_result,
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

/// What a test reduces.
#[derive(Clone, Copy, Debug)]
struct Sum {
    data_type: DataType,
    op: ReduceOp,
    /// About the size of an input.
    size: f64,
}

impl Sum {
    fn of(data_type: DataType) -> Self {
        let (op, size) = (ReduceOp::Sum, 1.0);
        Self {
            data_type,
            op,
            size,
        }
    }

    /// The bits of values whose sums round, so that another order gives other bits.
    fn row(self, rank: usize) -> Vec<u64> {
        let mut rng = fastrand::Rng::with_seed(rank as u64);
        let element = |_| from_float(self.data_type, (rng.f64() / 3.0 - 0.1) * self.size);
        (0..WIDTH).map(element).collect()
    }

    /// For each element of `result`: its error, and that of the float nearest to the float64 result.
    fn errors(self, result: &[u8], ranks: usize) -> Vec<(f64, f64)> {
        let Self { data_type, op, .. } = self;
        let rows: Vec<_> = (0..ranks).map(|rank| self.row(rank)).collect();
        let divisor = if op == ReduceOp::Avg { ranks } else { 1 };
        let errors = |(index, bytes): (usize, &[u8])| {
            let terms = rows.iter().map(|row| to_float(data_type, row[index]));
            let exact = terms.sum::<f64>() / divisor as f64;
            let error = |bits| (to_float(data_type, bits) - exact).abs();
            let found = (bytes.iter().rev()).fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            (error(found), error(from_float(data_type, exact)))
        };
        result
            .chunks(data_type.size())
            .enumerate()
            .map(errors)
            .collect()
    }

    /// Whether all elements are as near as can be, but for the errors of float32.
    fn is_rounded_once(self, result: &[u8], ranks: usize) -> bool {
        let mut errors = self.errors(result, ranks).into_iter();
        errors.all(|(error, least)| error <= least + 1e-7 * ranks as f64 * self.size)
    }
}

/// The distinct rows that each of this process's `ranks` gets, over `batches` of several sizes.
fn results(
    backend: Backend,
    ranks: &mut [Communicator],
    (collective, sum): (Collective, Sum),
    batches: &[usize],
) -> Vec<BTreeSet<Vec<u8>>> {
    let (count, Sum { data_type, op, .. }) = (ranks[0].ranks(), sum);
    let mut seen = vec![BTreeSet::new(); ranks.len()];
    for &rows in batches {
        let load = |rank: &Communicator| {
            let bytes = |bits: u64| bits.to_le_bytes().into_iter().take(data_type.size());
            let row: Vec<_> = sum.row(rank.rank()).into_iter().flat_map(bytes).collect();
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
                op,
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
    seen
}

/// The most distinct rows that any of this process's `ranks` gets, over batches of all sizes.
fn distinct_results(
    backend: Backend,
    ranks: &mut [Communicator],
    collective: Collective,
    data_type: DataType,
) -> usize {
    let sum = Sum::of(data_type);
    let seen = results(backend, ranks, (collective, sum), &BATCHES);
    let tolerance = if data_type == DataType::F32 {
        1e-6
    } else {
        0.03
    };
    for result in seen.iter().flatten() {
        let errors = sum.errors(result, ranks[0].ranks());
        assert!(errors.iter().all(|errors| errors.0 < tolerance));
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

/// All rows that any rank gets from an all-reduce or a reduce-scatter.
fn all_results(
    backend: Backend,
    ranks: &mut [Communicator],
    sum: Sum,
    batches: &[usize],
) -> BTreeSet<Vec<u8>> {
    let of = |&collective| results(backend, ranks, (collective, sum), batches);
    REDUCTIONS[..2].iter().flat_map(of).flatten().collect()
}

/// It takes the general kernel, which saves a hundred compilations. `rounding.rs` shows that the
/// specialised ones give the same bits.
fn the_defaults_round_once_and_give_one_result(backend: Backend) {
    let _turn = backend.reserve_for_processes();
    let average = |data_type, size| Sum {
        data_type,
        op: ReduceOp::Avg,
        size,
    };
    let sums = [
        Sum::of(DataType::Bf16),
        Sum::of(DataType::F32),
        Sum::of(DataType::F8E5M2),
        // Subnormal inputs, and inputs whose sum the type cannot hold.
        average(DataType::F16, 1e-5),
        average(DataType::F16, 2e5),
        average(DataType::F8E4M3, 8.0),
    ];
    let protocols = Protocol::ALL.map(|protocol| ("NCCL_PROTO", protocol.name()));
    let others = [
        ("NCCL_ALGO", "allreduce:oneshot"),
        ("NCCL_ALGO", "allpairs"),
        ("NCCL_ALGO", ""),
    ];
    for count in [2, 3, 4, 7, 8] {
        let mut seen = sums.map(|_| BTreeSet::new());
        for variable in protocols.into_iter().chain(others) {
            let mut ranks = connect(backend, count, &[variable]);
            (ranks.iter_mut()).for_each(|rank| rank.use_kernels(Kernels::General));
            for (&sum, seen) in sums.iter().zip(&mut seen) {
                seen.extend(all_results(backend, &mut ranks, sum, &[1, 19]));
                let is_right = seen.iter().all(|row| sum.is_rounded_once(row, count));
                assert!(
                    is_right && seen.len() == 1,
                    "{} results of {sum:?} on {count} ranks, {variable:?}",
                    seen.len()
                );
            }
        }
    }
    // These inputs do show a second rounding.
    let mut ring = connect(backend, 3, &[("NCCL_ALGO", "Ring")]);
    let rows = all_results(backend, &mut ring, sums[0], &[1]);
    assert!(rows.iter().all(|row| !sums[0].is_rounded_once(row, 3)));
}

#[test]
fn beyond_32_ranks_the_defaults_still_give_one_result() {
    let (mut seen, sum) = (BTreeSet::new(), Sum::of(DataType::Bf16));
    for algorithms in ["", "allreduce:oneshot", "allpairs"] {
        let variables = [("NCCL_ALGO", algorithms), ("NCCL_MAX_CTAS", "1")];
        let mut ranks = connect(Backend::Host, 35, &variables);
        seen.extend(all_results(Backend::Host, &mut ranks, sum, &[1, 3]));
    }
    assert_eq!(seen.len(), 1);
}

#[test]
fn no_size_leads_the_defaults_to_a_ring_or_a_tree_on_one_node() {
    for count in [2, 3, 4, 7, 8] {
        let rank = connect(Backend::Host, count, &[]).remove(0);
        for (collective, power) in
            (0..31).flat_map(|power| [0, 1].map(|it| (REDUCTIONS[it], power)))
        {
            let choice = rank
                .explain(&Case::new(collective, 1 << power).call(0))
                .unwrap();
            assert!(
                ["oneshot", "allpairs"].contains(&&*choice.algorithm),
                "{choice:?}"
            );
        }
    }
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

/// Five processes: on one node, on two nodes, and each on its own.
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
