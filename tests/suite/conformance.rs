//! The built-in algorithms against the definitions of the collectives.

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::{Collective, DataType, Protocol};
use oxccl_tests::{
    Backend, Case, Op, Placing, Scope, Setup, Source, Values, built_ins, run_matrix,
};

on_both_backends!(
    every_built_in_protocol_and_rank_count,
    every_type_and_operator,
    tiny_fifos_wrap_many_times,
    default_fifos_wrap,
    block_limits_hold,
    literal_mode,
    the_librarys_own_choices,
);

const RANK_COUNTS: [usize; 6] = [1, 2, 3, 4, 7, 8];

/// Each built-in on each protocol.
fn forced(scope: Scope, rank_counts: &[usize]) -> Vec<Setup> {
    let mut setups = Vec::new();
    for ranks in scope.ranks(rank_counts) {
        for algorithm in Algorithm::ALL {
            let setup = |&protocol| scope.setup(ranks, Source::BuiltIn(algorithm), Some(protocol));
            setups.extend(scope.protocols().iter().map(setup));
        }
    }
    setups
}

fn served(setup: &Setup) -> impl Iterator<Item = Collective> + use<> {
    let source = setup.source.clone();
    Collective::ALL
        .into_iter()
        .filter(move |&each| match source {
            Source::BuiltIn(algorithm) => algorithm.serves(each),
            _ => each != Collective::Custom,
        })
}

/// Each collective that the setup serves at each count, with a random root, placing and alignment.
pub fn row(setup: Setup, counts: &[usize], rng: &mut Rng) -> (Setup, Vec<Case>) {
    let mut cases = Vec::new();
    for collective in served(&setup) {
        for &count in counts {
            let count = count.div_ceil(collective.shares(setup.ranks));
            let root = rng.usize(..setup.ranks);
            cases.push(Case::new(collective, count).varied(rng).with_root(root));
        }
    }
    (setup, cases)
}

fn run_rows(scope: Scope, setups: Vec<Setup>, counts: &[usize], mut rng: Rng) {
    let rows = setups.into_iter().map(|setup| row(setup, counts, &mut rng));
    run_matrix(scope.backend, &rows.collect::<Vec<_>>());
}

pub fn every_built_in_protocol_and_rank_count(scope: Scope) {
    let mut rng = Rng::with_seed(1);
    let mut rows = Vec::new();
    for setup in forced(scope, &RANK_COUNTS) {
        let (setup, mut cases) = row(setup, &[0, 1, 3, 57, 1024, 4099, 20_011], &mut rng);
        for collective in served(&setup) {
            for root in (0..setup.ranks).filter(|&root| root == 0 || collective.has_root()) {
                let case = Case::new(collective, rng.usize(1..700)).with_root(root);
                cases.extend(Placing::ALL.map(|placing| Case { placing, ..case }));
            }
        }
        rows.push((setup, cases));
    }
    run_matrix(scope.backend, &rows);
}

/// Each kernel costs a compilation, so the GPU takes one protocol for each type and operator.
/// Every type, and every operator, still meets every protocol and algorithm.
pub fn every_type_and_operator(scope: Scope) {
    let mut rng = Rng::with_seed(2);
    let mut rows = Vec::new();
    for (t, data_type) in DataType::ALL.into_iter().enumerate() {
        for (o, op) in Op::ALL.into_iter().enumerate() {
            let source = Source::BuiltIn(Algorithm::ALL[(t / 2 + o) % Algorithm::ALL.len()]);
            let ranks = RANK_COUNTS[1 + (t + 2 * o) % 5];
            let protocols = scope.protocols().iter().cycle().skip(t + o);
            let all = scope.backend == Backend::Host && scope.links.is_none();
            for &protocol in protocols.take(if all { 4 } else { 1 }) {
                let setup = scope.setup(ranks, source.clone(), Some(protocol));
                let cases = reductions(&setup, data_type, op, &mut rng);
                rows.push((setup, cases));
            }
        }
    }
    for (data_type, op) in [(DataType::F16, Op::PreMulSum), (DataType::I8, Op::Avg)] {
        let alone = Setup::forced(1, Algorithm::Ring, Protocol::Direct);
        let cases = reductions(&alone, data_type, op, &mut rng);
        rows.push((alone, cases));
    }
    run_matrix(scope.backend, &rows);
}

fn reductions(setup: &Setup, data_type: DataType, op: Op, rng: &mut Rng) -> Vec<Case> {
    let is_order_free = !data_type.is_float() || matches!(op, Op::Sum | Op::Max | Op::Min);
    let plain = if is_order_free {
        Values::Whole
    } else {
        Values::Inexact
    };
    let mut cases = Vec::new();
    for collective in served(setup).filter(|each| each.has_operator()) {
        for (count, values) in [(5, plain), (1024, Values::Inexact), (1531, Values::Extreme)] {
            let root = rng.usize(..setup.ranks);
            cases.push(Case {
                data_type,
                op,
                root,
                values,
                ..Case::new(collective, count).varied(rng)
            });
        }
    }
    cases
}

pub fn tiny_fifos_wrap_many_times(scope: Scope) {
    let mut rng = Rng::with_seed(3);
    let mut setups = forced(scope, &[2, 3, 8]);
    for setup in &mut setups {
        (setup.buffer_bytes, setup.blocks) = (Some(1), Some(rng.u32(1..=3)));
    }
    run_rows(scope, setups, &[65_536, 7, 50_021], rng);
}

pub fn default_fifos_wrap(scope: Scope) {
    let mut setups = forced(scope, &[3]);
    setups.iter_mut().for_each(|setup| setup.blocks = Some(1));
    run_rows(scope, setups, &[700_001], Rng::with_seed(4));
}

pub fn block_limits_hold(scope: Scope) {
    let mut rng = Rng::with_seed(5);
    let mut rows = Vec::new();
    let limits: &[_] = match scope.backend {
        Backend::Gpu if scope.links.is_some() => &[(4, 5)],
        Backend::Host => &[(7, 1), (4, 3), (2, 4), (8, 4)],
        Backend::Gpu => &[(7, 1), (4, 5), (2, 64), (8, 16)],
    };
    for &(ranks, blocks) in limits {
        for setup in forced(scope, &[ranks]) {
            let blocks = Some(blocks);
            rows.push(row(Setup { blocks, ..setup }, &[2, 4096, 30_001], &mut rng));
        }
    }
    run_matrix(scope.backend, &rows);
}

pub fn literal_mode(scope: Scope) {
    let mut setups = forced(scope, &[3, 8]);
    setups.retain(|setup| setup.protocol != Some(Protocol::Direct));
    setups.iter_mut().for_each(|setup| setup.literal = true);
    run_rows(scope, setups, &[1, 960, 20_011], Rng::with_seed(6));
}

pub fn the_librarys_own_choices(scope: Scope) {
    let mut rng = Rng::with_seed(7);
    let mut rows = Vec::new();
    for ranks in scope.ranks(&RANK_COUNTS) {
        let largest = match scope.backend {
            Backend::Host => 1 << 19,
            Backend::Gpu => 1 << 24,
        };
        let counts = [1, 256, 3001, 32_768, 100_003, largest / ranks + 1];
        let setup = scope.setup(ranks, Source::Any, None);
        rows.push(row(setup, &counts, &mut rng));
    }
    run_matrix(scope.backend, &rows);
}

/// The two references agree with each other, and the order of reduction is each built-in's own.
#[test]
fn built_ins_follow_their_steps_bit_for_bit() {
    let mut rng = Rng::with_seed(8);
    let mut rows = Vec::new();
    for (algorithm, collective) in built_ins() {
        for ranks in [3, 8] {
            let cases = [1, 240, 1001].map(|count| Case {
                root: rng.usize(..ranks),
                values: Values::Inexact,
                ..Case::new(collective, count).varied(&mut rng)
            });
            let setup = Setup::new(ranks, Source::BuiltIn(algorithm), None);
            rows.push((setup, cases.to_vec()));
        }
    }
    run_matrix(Backend::Host, &rows);
}
