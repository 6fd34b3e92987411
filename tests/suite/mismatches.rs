//! Ranks that make different calls.

use std::time::Duration;

use oxccl::algorithms::Algorithm;
use oxccl::{Collective, DataType, Error, Protocol};
use oxccl_tests::{
    Backend, Case, Grouping, Links, Message, Op, PROCESSES, Scope, Setup, Source, Team, Trial,
    as_job, await_failure,
};

mod in_one_process {
    use super::*;

    fn calls_that_differ_fail_every_rank(backend: Backend) {
        all_differences(backend.into());
    }

    on_both_backends!(calls_that_differ_fail_every_rank);
}

fn in_a_job(backend: Backend, links: Links) {
    let links = Some(links);
    as_job(PROCESSES, || all_differences(Scope { backend, links }));
}

#[test]
fn calls_that_differ_fail_every_rank_on_host_links() {
    in_a_job(Backend::Host, Links::Host);
}

#[test]
fn calls_that_differ_fail_every_rank_on_tcp_links() {
    in_a_job(Backend::Host, Links::Tcp);
}

#[test]
fn calls_that_differ_fail_every_rank_on_mixed_links() {
    in_a_job(Backend::Host, Links::Mixed);
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_calls_that_differ_fail_every_rank_on_mixed_links() {
    in_a_job(Backend::Gpu, Links::Mixed);
}

const ODD: usize = 1;

/// What [`ODD`] does, what the others do, and what every rank's error must say.
struct Difference {
    trials: [Trial; 2],
    words: Vec<String>,
    /// The ranks whose results depend on both calls, so that no wait of theirs may end well.
    misled: Vec<usize>,
}

impl Difference {
    /// After one call that all agree on, which also opens the links.
    fn check(&self, backend: Backend, setup: &Setup) {
        let mut team = Team::new(backend, setup);
        let agreed = Case::new(Collective::AllReduce, 100).trial(setup, 1);
        team.run(&[agreed]).unwrap();
        team.await_the_other_processes();
        let addresses = team.load(&self.trials);
        for (stream, rank) in team.ranks.iter_mut().enumerate() {
            let own = usize::from(rank.rank() != ODD);
            // SAFETY: both trials are loaded, and the ranks are waited for next.
            let _ = unsafe {
                Team::issue_on(backend, rank, stream, (&self.trials[own], addresses[own]))
            };
        }
        let name = format!("{setup}, {}", self.trials[0].name);
        for rank in &mut team.ranks {
            let is_trusted = rank.synchronize().is_ok();
            assert!(
                !(is_trusted && self.misled.contains(&rank.rank())),
                "{name}"
            );
            let error = await_failure(rank);
            let says = |words: &String| error.to_string().contains(words);
            assert!(matches!(error, Error::Mismatch { .. }), "{name}: {error}");
            assert!(self.words.iter().all(says), "{name}: {error}");
        }
        team.check_bounds(&self.trials).unwrap();
        team.await_the_other_processes();
    }
}

fn all_differences(scope: Scope) {
    let ring = |protocol| scope.setup(PROCESSES, Source::BuiltIn(Algorithm::Ring), protocol);
    let everyone = || (0..PROCESSES).collect::<Vec<_>>();
    let sum = Case::new(Collective::AllReduce, 1000);
    let (data_type, op, root) = (DataType::I32, Op::Max, ODD);
    let oddities = [
        (Case { count: 1001, ..sum }, "all_reduce(1001 x float, sum)"),
        (
            Case {
                count: 300_000,
                ..sum
            },
            "all_reduce(300000 x float, sum)",
        ),
        (Case { count: 0, ..sum }, "all_reduce(0 x float, sum)"),
        (Case { data_type, ..sum }, "all_reduce(1000 x int32, sum)"),
        (Case { op, ..sum }, "all_reduce(1000 x float, max)"),
        (
            Case::new(Collective::AllGather, 1000),
            "all_gather(1000 x float)",
        ),
    ];
    let of_calls = |setup: &Setup, cases: [(Case, &str); 2], misled| {
        let mut words = vec!["collective 2: ".to_owned()];
        words.extend([
            format!("rank {ODD} calls {}", cases[0].1),
            cases[1].1.into(),
        ]);
        let trials = cases.map(|(case, _)| case.trial(setup, 2));
        let difference = Difference {
            trials,
            words,
            misled,
        };
        difference.check(scope.backend, setup);
    };
    let setups: Vec<_> = scope.protocols().iter().map(|&it| ring(Some(it))).collect();
    let any = scope.setup(PROCESSES, Source::Any, Some(Protocol::Simple));
    let rooted = [Collective::Broadcast, Collective::Gather].map(|it| Case::new(it, 8));
    let mut rows: Vec<_> = (setups.iter()).map(|it| (it.clone(), vec![sum])).collect();
    rows.push((any.clone(), [&rooted[..], &[sum]].concat()));
    scope.backend.compile_ahead(&rows);
    for setup in &setups {
        for odd in oddities {
            // An empty call has no result.
            let mut misled = everyone();
            misled.retain(|&rank| rank != ODD || odd.0.count > 0);
            of_calls(setup, [odd, (sum, "all_reduce(1000 x float, sum)")], misled);
        }
    }
    for case in rooted {
        let says = |root| format!("{}(8 x float, root {root})", case.collective);
        let cases = [(Case { root, ..case }, &*says(root)), (case, &says(0))];
        of_calls(&any, cases, Vec::new());
    }
    // No data crosses any link.
    let (empty, other) = (
        Case { count: 0, ..sum },
        Case::new(Collective::AllGather, 0),
    );
    of_calls(
        &any,
        [(empty, "all_reduce(0 x"), (other, "all_gather(0 x")],
        Vec::new(),
    );

    for (received, sent) in [(8, 12), (12, 8), (0, 8), (8, 0), (1 << 20, 2 << 20)] {
        let trials = [received, sent].map(|bytes| {
            let (from, to, shifted) = (2, ODD, false);
            let message = Message {
                from,
                to,
                bytes,
                shifted,
            };
            Trial::of_messages(PROCESSES, &[message], Grouping::Together, 1)
        });
        let words = vec![
            format!("transfer 1 from rank 2 to rank {ODD}"),
            format!("rank 2 sends {sent} bytes"),
            format!("rank {ODD} receives {received} bytes"),
        ];
        let misled = if received > 0 { vec![ODD] } else { Vec::new() };
        Difference {
            trials,
            words,
            misled,
        }
        .check(scope.backend, &any);
    }
}

#[test]
fn a_rank_that_skips_a_call_is_caught_at_the_next_that_differs() {
    let setup = Setup::new(2, Source::Any, None);
    let trials = [1, 2].map(|count| Case::new(Collective::Scatter, count).trial(&setup, 1));
    let mut team = Team::new(Backend::Host, &setup);
    let addresses = team.load(&trials);
    let outcomes = [(0, 0), (0, 1), (1, 1)].map(|(rank, trial)| {
        let loaded = (&trials[trial], addresses[trial]);
        // SAFETY: both trials are loaded, and the team outlives its calls.
        unsafe { Team::issue_on(Backend::Host, &mut team.ranks[rank], rank, loaded) }
    });
    let [Ok(()), Ok(()), Err(error)] = outcomes else {
        panic!("{outcomes:?}");
    };
    assert_eq!(
        error.to_string(),
        "rank 1 and rank 0 differ in collective 1: rank 1 calls scatter(2 x float, root 0), \
         but rank 0 calls scatter(1 x float, root 0)"
    );
}

/// For a difference that the ledger has not seen. Data with another call's flags is never taken.
pub fn tells_of_a_difference(error: &Error, protocol: Protocol) -> bool {
    match protocol {
        Protocol::Ll | Protocol::Ll128 => matches!(error, Error::Timeout { .. }),
        _ => matches!(error, Error::Mismatch { .. }),
    }
}

/// Rank 0 only sends the first trial, and then makes the third, which is empty, until the ledger has
/// forgotten that. Rank 1 makes the second.
fn a_rank_that_lags_beyond_the_ledger_uses_no_data_of_another_call(backend: Backend) {
    const EMPTY_CALLS: usize = 20_000;
    let check = |setup: &Setup, trials: [Trial; 3], protocol| {
        let mut team = Team::new(backend, setup);
        let addresses = team.load(&trials);
        let before = team.arena.read(0, team.arena.bytes());
        let mut issue = |rank: usize, at: usize| {
            let loaded = (&trials[at], addresses[at]);
            // SAFETY: the trials are loaded, and the team outlives its calls.
            unsafe { Team::issue_on(backend, &mut team.ranks[rank], rank, loaded) }.unwrap();
        };
        issue(0, 0);
        (0..EMPTY_CALLS).for_each(|_| issue(0, 2));
        issue(1, 1);
        let error = team.ranks[1].synchronize().unwrap_err();
        assert!(tells_of_a_difference(&error, protocol), "{setup}: {error}");
        assert!(error.to_string().contains("rank 0"), "{error}");
        let [_, start, end] = [0, 1, 2].map(|at| (addresses[at] - addresses[0]) as usize);
        assert!(
            team.arena.read(start, end - start) == before[start..end],
            "{setup}"
        );
    };
    let setup = |protocol| Setup {
        timeout: Some(Duration::from_millis(200)),
        ..Setup::new(2, Source::BuiltIn(Algorithm::Ring), Some(protocol))
    };
    for protocol in [Protocol::Ll, Protocol::Ll128, Protocol::Simple] {
        let setup = setup(protocol);
        let cases = [2, 1, 0].map(|count| Case::new(Collective::Broadcast, count));
        backend.compile_ahead(&[(setup.clone(), cases.to_vec())]);
        check(&setup, cases.map(|case| case.trial(&setup, 1)), protocol);
    }
    let transfer = |bytes| {
        let (from, to, shifted) = (0, 1, false);
        let message = Message {
            from,
            to,
            bytes,
            shifted,
        };
        Trial::of_messages(2, &[message], Grouping::Together, 1)
    };
    check(&setup(Protocol::Ll), [8, 4, 0].map(transfer), Protocol::Ll);
}

on_both_backends!(a_rank_that_lags_beyond_the_ledger_uses_no_data_of_another_call);
