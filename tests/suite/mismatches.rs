//! Ranks that make different calls.

use oxccl::algorithms::Algorithm;
use oxccl::{Collective, DataType, Error, Protocol};
use oxccl_tests::{Backend, Case, Op, PROCESSES, Scope, Setup, Source, Team, Trial, await_failure};

mod in_one_process {
    use super::all_differences as calls_that_differ_fail_every_rank;

    on_both_backends!(calls_that_differ_fail_every_rank);
}

in_jobs!(all_differences, Host:
    calls_that_differ_fail_every_rank_on_host_links on Host,
    calls_that_differ_fail_every_rank_on_tcp_links on Tcp,
    calls_that_differ_fail_every_rank_on_mixed_links on Mixed,
);

in_jobs!(all_differences, Gpu:
    #[ignore = "needs a GPU and MPS"]
    gpu_mps_calls_that_differ_fail_every_rank_on_mixed_links on Mixed,
);

const ODD: usize = 1;

/// After one call that all agree on, which also opens the links, [`ODD`] makes the first trial and the
/// others the second. Every rank's error must say `words`. The results of the `misled` ranks depend
/// on both calls, so no wait of theirs may end well.
fn differ(backend: Backend, setup: &Setup, trials: &[Trial], words: &[String], misled: &[usize]) {
    let mut team = Team::new(backend, setup);
    let agreed = Case::new(Collective::AllReduce, 100).trial(setup, 1);
    team.run(&[agreed]).unwrap();
    team.await_the_other_processes();
    let addresses = team.load(trials);
    for index in 0..team.ranks.len() {
        let own = usize::from(team.ranks[index].rank() != ODD);
        // SAFETY: both trials are loaded, and the ranks are waited for next.
        let _ = unsafe { team.issue(index, &trials[own], addresses[own]) };
    }
    let name = format!("{setup}, {}", trials[0].name);
    for rank in &mut team.ranks {
        let is_trusted = rank.synchronize().is_ok();
        assert!(!(is_trusted && misled.contains(&rank.rank())), "{name}");
        let error = await_failure(rank);
        let says = |words: &String| error.to_string().contains(words);
        assert!(matches!(error, Error::Mismatch { .. }), "{name}: {error}");
        assert!(words.iter().all(says), "{name}: {error}");
    }
    team.check_bounds(trials).unwrap();
    team.await_the_other_processes();
}

fn all_differences(scope: Scope) {
    let ring = |protocol| scope.setup(PROCESSES, Source::BuiltIn(Algorithm::Ring), protocol);
    let everyone = || (0..PROCESSES).collect::<Vec<_>>();
    let sum_of = |count| Case::new(Collective::AllReduce, count);
    let sum = sum_of(1000);
    let (data_type, op, root) = (DataType::I32, Op::Max, ODD);
    let oddities = [
        (sum_of(1001), "all_reduce(1001 x float, sum)"),
        (sum_of(300_000), "all_reduce(300000 x float, sum)"),
        (sum_of(0), "all_reduce(0 x float, sum)"),
        (Case { data_type, ..sum }, "all_reduce(1000 x int32, sum)"),
        (Case { op, ..sum }, "all_reduce(1000 x float, max)"),
        (
            Case::new(Collective::AllGather, 1000),
            "all_gather(1000 x float)",
        ),
    ];
    let of_calls = |setup: &Setup, cases: [(Case, &str); 2], misled: &[usize]| {
        let mut words = vec!["collective 2: ".to_owned()];
        words.extend([
            format!("rank {ODD} calls {}", cases[0].1),
            cases[1].1.into(),
        ]);
        let trials = cases.map(|(case, _)| case.trial(setup, 2));
        differ(scope.backend, setup, &trials, &words, misled);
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
            of_calls(
                setup,
                [odd, (sum, "all_reduce(1000 x float, sum)")],
                &misled,
            );
        }
    }
    for case in rooted {
        let says = |root| format!("{}(8 x float, root {root})", case.collective);
        let cases = [(Case { root, ..case }, &*says(root)), (case, &says(0))];
        of_calls(&any, cases, &[]);
    }
    // No data crosses any link.
    let other = Case::new(Collective::AllGather, 0);
    let cases = [(sum_of(0), "all_reduce(0 x"), (other, "all_gather(0 x")];
    of_calls(&any, cases, &[]);

    for (received, sent) in [(8, 12), (12, 8), (0, 8), (8, 0), (1 << 20, 2 << 20)] {
        let trials = [received, sent].map(|bytes| Trial::of_message(PROCESSES, 2, ODD, bytes));
        let words = [
            format!("transfer 1 from rank 2 to rank {ODD}"),
            format!("rank 2 sends {sent} bytes"),
            format!("rank {ODD} receives {received} bytes"),
        ];
        let misled: &[_] = if received > 0 { &[ODD] } else { &[] };
        differ(scope.backend, &any, &trials, &words, misled);
    }
}

#[test]
fn a_rank_that_skips_a_call_is_caught_at_the_next_that_differs() {
    let setup = Setup::new(2, Source::Any, None);
    let trials = [1, 2].map(|count| Case::new(Collective::Scatter, count).trial(&setup, 1));
    let mut team = Team::new(Backend::Host, &setup);
    let addresses = team.load(&trials);
    let outcomes = [(0, 0), (0, 1), (1, 1)].map(|(rank, trial)| {
        // SAFETY: both trials are loaded, and the team outlives its calls.
        unsafe { team.issue(rank, &trials[trial], addresses[trial]) }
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

/// For a difference that the call log has not seen. Data with another call's flags is never taken.
pub fn tells_of_a_difference(error: &Error, protocol: Protocol) -> bool {
    match protocol {
        Protocol::Ll | Protocol::Ll128 => matches!(error, Error::Timeout { .. }),
        _ => matches!(error, Error::Mismatch { .. }),
    }
}

/// Rank 0 only sends the first trial, and then makes the third, which is empty, until the call log
/// has forgotten that. Rank 1 makes the second.
fn a_rank_that_lags_beyond_the_call_log_uses_no_data_of_another_call(backend: Backend) {
    const EMPTY_CALLS: usize = 20_000;
    let check = |setup: &Setup, trials: [Trial; 3], protocol| {
        let mut team = Team::new(backend, setup);
        let addresses = team.load(&trials);
        let before = team.arena.read(0, team.arena.bytes());
        let mut issue = |rank: usize, at: usize| {
            // SAFETY: the trials are loaded, and the team outlives its calls.
            unsafe { team.issue(rank, &trials[at], addresses[at]) }
        };
        issue(0, 0).unwrap();
        (0..EMPTY_CALLS).for_each(|_| issue(0, 2).unwrap());
        // The data is there already, so the kernel may fail before its launch has returned.
        let launched = issue(1, 1);
        let error = team.ranks[1].synchronize().unwrap_err();
        launched
            .unwrap_or_else(|early| assert!(tells_of_a_difference(&early, protocol), "{early}"));
        assert!(tells_of_a_difference(&error, protocol), "{setup}: {error}");
        assert!(error.to_string().contains("rank 0"), "{error}");
        let [_, start, end] = [0, 1, 2].map(|at| (addresses[at] - addresses[0]) as usize);
        assert!(
            team.arena.read(start, end - start) == before[start..end],
            "{setup}"
        );
    };
    let setup = |protocol| Setup::forced(2, Algorithm::Ring, protocol).with_timeout_ms(200);
    for protocol in [Protocol::Ll, Protocol::Ll128, Protocol::Simple] {
        let setup = setup(protocol);
        let cases = [2, 1, 0].map(|count| Case::new(Collective::Broadcast, count));
        backend.compile_ahead(&[(setup.clone(), cases.to_vec())]);
        check(&setup, cases.map(|case| case.trial(&setup, 1)), protocol);
    }
    let transfer = |bytes| Trial::of_message(2, 0, 1, bytes);
    check(&setup(Protocol::Ll), [8, 4, 0].map(transfer), Protocol::Ll);
}

on_both_backends!(a_rank_that_lags_beyond_the_call_log_uses_no_data_of_another_call);
