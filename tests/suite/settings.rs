//! Settings that NCCL runs with: the job runs, and the log says once what is used instead.

use std::fs;

use oxccl::algorithms::Algorithm;
use oxccl::{Allowed, Collective, Communicator, Error, Family, Protocol, Settings, UniqueId};
use oxccl_tests::{Backend, Case, local_settings, pass_in_processes};
use tempfile::NamedTempFile;

use crate::processes::{all_reduce, assert_says, on_threads};

/// Settings that log warnings to `log`, if they are the first of this process.
pub fn logged(log: &NamedTempFile, variables: &[(&str, &str)]) -> Settings {
    let usual = [
        ("NCCL_DEBUG", "WARN"),
        ("NCCL_DEBUG_FILE", log.path().to_str().unwrap()),
        ("NCCL_SOCKET_IFNAME", "lo"),
        ("NCCL_IB_DISABLE", "1"),
    ];
    Settings::from_pairs(usual.iter().chain(variables).copied()).unwrap()
}

fn lines_with(log: &NamedTempFile, words: &str) -> usize {
    let text = fs::read_to_string(log.path()).unwrap();
    text.lines().filter(|line| line.contains(words)).count()
}

#[test]
fn each_warning_comes_once_in_a_process() {
    Backend::Host.in_new_process(|| {
        let log = NamedTempFile::new().unwrap();
        let variables = [
            ("NCCL_DEBUG_SUBSYS", "WARN"),
            ("NCCL_IB_RETRY_CNT", "13"),
            ("NCCL_MIN_NCHANNELS", "8"),
            ("NCCL_ALGO", "COLLNETCHAIN"),
        ];
        UniqueId::new(&logged(&log, &variables)).unwrap();
        assert_eq!(lines_with(&log, "OXCCL WARN"), 2);
        for count in [1, 1000] {
            let ranks = Communicator::on_host(2, &logged(&log, &variables)).unwrap();
            let call = Case::new(Collective::AllReduce, count).call(0);
            ranks[1].explain(&call).unwrap();
        }
        for words in [
            "NCCL_DEBUG_SUBSYS=WARN: ",
            "NCCL_IB_RETRY_CNT=13: expected 0 to 7; using 7",
            "more than a rank can have",
            "using the fastest built-in",
        ] {
            assert_eq!(lines_with(&log, words), 1, "{words}");
        }
    });
}

#[test]
fn nccl_algo_refuses_only_calls_that_nccl_refuses() {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast, Gather, Scatter};
    for (list, ranks, collective, is_served) in [
        ("NVLS", 2, AllToAll, true),
        ("NVLS", 2, Gather, true),
        ("Tree", 2, Scatter, true),
        ("Tree", 1, AllGather, true),
        ("Tree", 2, AllGather, false),
        ("Tree,PAT", 2, AllGather, true),
        ("COLLNETCHAIN", 2, AllReduce, true),
        ("COLLNETCHAIN", 2, Broadcast, true),
        ("NVLS;allgather:Tree", 2, AllGather, false),
        ("MSCCL", 1, AllReduce, false),
    ] {
        let settings = Settings::from_pairs([("NCCL_ALGO", list)]).unwrap();
        let rank = Communicator::on_host(ranks, &settings).unwrap().remove(0);
        match rank.explain(&Case::new(collective, 64).call(0)) {
            Ok(_) => assert!(is_served, "{list}: {collective}"),
            Err(error) => assert!(!is_served && matches!(error, Error::Unserved { .. })),
        }
    }
}

#[test]
fn simple_stands_in_for_flagged_protocols_between_nodes() {
    pass_in_processes(2, 2, |mut place| {
        let log = NamedTempFile::new().unwrap();
        for protocol in ["LL", "LL128"] {
            let variables = [("NCCL_PROTO", protocol), ("NCCL_SHM_DISABLE", "1")];
            let mut rank = place.join(&logged(&log, &variables)).unwrap();
            all_reduce(&mut rank, 1).unwrap();
            let choice = rank.explain(&Case::new(Collective::AllReduce, 1).call(0));
            assert_eq!(choice.unwrap().protocol, Protocol::Simple);
        }
        assert_eq!(lines_with(&log, "using Simple"), 1);
    });
}

#[test]
fn ranks_that_differ_settle_on_what_all_allow() {
    pass_in_processes(3, 1, |mut place| {
        let log = NamedTempFile::new().unwrap();
        let variables: [&[_]; 3] = [
            &[("NCCL_MIN_CTAS", "4"), ("NCCL_BUFFSIZE", "65536")],
            &[
                ("NCCL_MAX_NCHANNELS", "3"),
                ("NCCL_ALGO", "Ring,Tree"),
                ("NCCL_P2P_DISABLE", "1"),
                ("NCCL_P2P_LEVEL", "SYS"),
                ("NCCL_NET", "Socket"),
            ],
            &[
                ("NCCL_BUFFSIZE", "32768"),
                ("NCCL_ALGO", "^Tree"),
                ("NCCL_PROTO", "^LL128"),
                ("NCCL_SHM_DISABLE", "1"),
            ],
        ];
        let mut rank = place.join(&logged(&log, variables[place.rank])).unwrap();
        all_reduce(&mut rank, 1).unwrap();
        let choice = rank.explain(&Case::new(Collective::AllReduce, 1).call(0));
        let choice = choice.unwrap();
        assert_eq!((&*choice.algorithm, choice.blocks), ("ring", 3));
        assert_eq!(rank.link_kinds(), ["tcp"]);
        assert_eq!(rank.settings().buffer_bytes, Some(32768));
        for words in [
            "NCCL_BUFFSIZE: rank 0 has 65536, and rank 1 has none; using 32768",
            "NCCL_MAX_CTAS: rank 0 has none, and rank 1 has 3; using 3",
            "NCCL_MIN_CTAS: rank 0 has 4, and rank 1 has none; using 3",
            "NCCL_P2P_DISABLE: rank 0 has 0, and rank 1 has 1; using 1",
            "NCCL_P2P_LEVEL: rank 0 has none, and rank 1 has SYS; using the default",
            "NCCL_SHM_DISABLE: rank 0 has 0, and rank 2 has 1; using 1",
            "NCCL_NET: rank 0 has none, and rank 1 has SOCKET; using Socket",
            "and rank 1 has [ring,tree]; using [ring]",
            "using [LL,Simple,Direct]",
        ] {
            let expected = usize::from(place.rank == 0);
            assert_eq!(lines_with(&log, words), expected, "{words}");
        }
    });
}

#[test]
fn ranks_with_nothing_in_common_fail_with_both_values() {
    type Change = fn(&mut Settings, usize);
    let cases: [(Change, &str); 3] = [
        (
            |it, rank| it.algorithms = Allowed::only(&[Family::BuiltIn(Algorithm::ALL[rank])]),
            "NCCL_ALGO for all_reduce: rank 0 has [ring], and rank 1 has [tree]",
        ),
        (
            |it, rank| it.protocols = Allowed::only(&[Protocol::ALL[rank]]),
            "NCCL_PROTO for all_reduce: rank 0 has [LL], and rank 1 has [LL128]",
        ),
        (
            |it, rank| it.network = Some(["IB", "Socket"][rank].into()),
            "NCCL_NET: rank 0 has IB, and rank 1 has SOCKET",
        ),
    ];
    for (change, words) in cases {
        let mut parents = Communicator::on_host(2, &local_settings()).unwrap();
        on_threads(&mut parents, |parent| {
            let mut settings = local_settings();
            change(&mut settings, parent.rank());
            assert_says(parent.split_with(Some(0), 0, &settings), words);
        });
    }
}
