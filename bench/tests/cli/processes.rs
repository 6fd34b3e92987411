//! `bench` with one process for each rank.

use std::thread;

use crate::bench::{assert_all_right, column, rows};
use crate::{OXCCL, Outcome, Shell, assert_has, free_port};

/// One rank of a job, with the variables that torchrun sets.
pub fn torchrun(job: &str, rank: usize, ranks: usize) -> Shell {
    let shell = Shell::new().with("OXCCL_TIMEOUT", "60");
    shell
        .with("RANK", &rank.to_string())
        .with("LOCAL_RANK", &rank.to_string())
        .with("WORLD_SIZE", &ranks.to_string())
        .with(
            "TORCHELASTIC_RUN_ID",
            &format!("{job} {}", std::process::id()),
        )
}

/// Runs each shell at once, with the arguments for its rank.
pub fn together(shells: &[Shell], arguments: impl Fn(usize) -> &'static str) -> Vec<Outcome> {
    thread::scope(|scope| {
        let threads: Vec<_> = (shells.iter().zip((0..).map(arguments)))
            .map(|(shell, words)| scope.spawn(move || shell.run(words)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// As [`together`], where all must succeed. Gives the first one's table.
#[track_caller]
pub fn succeed_together(shells: &[Shell], arguments: &'static str) -> String {
    let outcomes = together(shells, |_| arguments).into_iter();
    Vec::from_iter(outcomes.map(Outcome::success)).swap_remove(0)
}

/// The table of the first two shells. The third comes between them, and must fail with `words`.
pub fn without_the_stranger(shells: &[Shell; 3], arguments: &str, words: &str) -> String {
    let table = thread::scope(|scope| {
        let first = scope.spawn(|| shells[0].ok(arguments));
        shells[2].fails(arguments, 1, words);
        shells[1].ok(arguments);
        first.join().unwrap()
    });
    assert_all_right(&table, 1);
    table
}

#[test]
fn only_rank_0_reports_and_it_lists_every_process() {
    let shells = [0, 1, 2].map(|rank| torchrun("report", rank, 3));
    let outcomes = together(
        &shells,
        |_| "bench reduce -r all -o mulsum --sizes 12,100K -n 2 -J out.json",
    );
    for (rank, outcome) in outcomes.iter().enumerate() {
        assert_eq!((outcome.status, &outcome.stderr[..]), (0, ""));
        assert_eq!(outcome.stdout.is_empty(), rank > 0);
        assert_eq!(shells[rank].path("out.json").exists(), rank == 0);
    }
    let table = &outcomes[0].stdout;
    assert_all_right(table, 6);
    assert_has(table, &["links: host\n", "# 3 processes"]);
    let report = shells[0].json("out.json");
    let pid = |rank: usize| report["config"]["devices"][rank]["pid"].as_u64().unwrap();
    assert!(pid(0) != pid(1) && pid(1) != pid(2));
}

#[test]
fn wrong_values_on_another_rank_count() {
    // Rank 1 takes its bytes for another type, which spoils its result and rank 2's, but not rank 0's.
    let shells = [0, 1, 2].map(|rank| torchrun("wrong", rank, 3));
    let arguments = [
        "bench sendrecv --sizes 4K -d int32",
        "bench sendrecv --sizes 4K -d int64",
    ];
    let outcomes = together(&shells, |rank| arguments[rank % 2]);
    assert_eq!([0, 1, 2].map(|rank| outcomes[rank].status), [7; 3]);
    assert_eq!(outcomes[0].stderr, "");
    assert!(outcomes[1].stderr.contains("rank 1, output index"));
    assert_ne!(rows(&outcomes[0].stdout)[0][8], "0");
}

#[test]
fn an_agreed_address_admits_only_the_jobs_token() {
    let address = format!("127.0.0.1:{}", free_port());
    let shell = |(job, rank, token): (&str, usize, &str)| {
        let shell = torchrun(job, rank, 2).with("NCCL_COMM_ID", &address);
        shell.with("OXCCL_JOB_TOKEN", token)
    };
    let shells = [("a", 0, "sesame"), ("b", 1, "sesame"), ("c", 1, "barley")].map(shell);
    let table = without_the_stranger(&shells, "bench alltoall --sizes 1K", "OXCCL_JOB_TOKEN");
    assert!(
        table.contains("NCCL_COMM_ID=") && !table.contains("sesame"),
        "{table}"
    );
}

#[test]
fn a_job_on_several_nodes_uses_the_launchers_address_or_says_what_to_set() {
    let port = free_port();
    let shell = |rank: usize| {
        let shell = torchrun("nodes", rank, 3).with("LOCAL_WORLD_SIZE", "2");
        shell.with("NCCL_HOSTID", &(rank / 2).to_string())
    };
    shell(0).fails("bench all_reduce", 1, "Set NCCL_COMM_ID");
    let shells = [0, 1, 2].map(|rank| {
        let shell = shell(rank).with("MASTER_ADDR", "127.0.0.1");
        shell.with("MASTER_PORT", &(port - 1).to_string())
    });
    let Outcome { stdout, stderr, .. } =
        &together(&shells, |_| "bench all_gather --sizes 12,1M -n 2")[0];
    assert_all_right(stdout, 2);
    assert_has(stdout, &["links: host, tcp\n", "rank 0: lo ("]);
    assert!(stderr.contains("nodes talk over tcp links"), "{stderr}");
}

/// Runs `arguments` in so many processes, which must all succeed, and gives the first one's table.
fn table_of(
    processes: usize,
    variables: &[(&'static str, &str)],
    arguments: &'static str,
) -> String {
    let shell = |rank| {
        let shell = torchrun(&format!("{variables:?} {arguments}"), rank, processes);
        shell.with_all(variables)
    };
    let shells = Vec::from_iter((0..processes).map(shell));
    succeed_together(&shells, arguments)
}

/// The numbers after `Group`, as one word.
fn groups(table: &str) -> String {
    let lines = table.lines().filter(|line| line.starts_with("#  Rank"));
    String::from_iter(lines.filter_map(|line| line.split_whitespace().nth(4)))
}

#[test]
fn ranks_are_processes_times_threads_times_gpus() {
    for (arguments, ranks) in [
        ("bench all_gather --sizes 1K -n 2 -g 2", 4),
        ("bench hypercube --sizes 1K -n 2 -g 2 -t 2 -z 1", 8),
        (
            "bench reduce_scatter --sizes 1K -n 2 -t 2 -o mulsum -I 1",
            4,
        ),
    ] {
        let table = table_of(2, &[], arguments);
        assert_eq!(groups(&table), "0".repeat(ranks), "{table}");
        assert_eq!(column(&table, 1), [(256 / ranks).to_string()]);
        assert_eq!(column(&table, 8), ["0"]);
        assert!(table.contains("# 2 processes from torchrun"), "{table}");
    }
}

#[test]
fn each_group_runs_the_collective_on_its_own() {
    let (split, mask) = ("NCCL_TESTS_SPLIT", "NCCL_TESTS_SPLIT_MASK");
    let address = format!("127.0.0.1:{}", free_port());
    let agreed = [("NCCL_COMM_ID", &address[..]), ("NCCL_SOCKET_IFNAME", "lo")];
    for (variables, expected, count) in [
        (&[(split, "MOD2")][..], "0101", "128"),
        (&[(split, "| 1"), agreed[0], agreed[1]], "1133", "128"),
        (&[(split, "DIV 2"), (mask, "13")], "0123", "256"),
    ] {
        let table = table_of(4, variables, "bench all_gather --sizes 1K -n 2");
        assert_eq!(
            (&groups(&table)[..], column(&table, 1)[0]),
            (expected, count)
        );
        assert_all_right(&table, 1);
    }
}

#[test]
fn groups_of_different_sizes_keep_in_step() {
    // The rows have 1,024 bytes on 4 ranks and 1,056 on 2, so the limit allows 3 iterations and 2.
    let arguments = "bench gather -g 2 --sizes 1056 --max-batch-bytes 3K -r -1 -z 3";
    let table = table_of(3, &[("NCCL_TESTS_SPLIT", "MOD 2")], arguments);
    assert_eq!(
        (&groups(&table)[..], column(&table, 4)),
        ("001100", vec!["0", "1"])
    );
    assert_all_right(&table, 2);
}

mod namespaces {
    use super::*;

    #[test]
    #[ignore = "needs root, unshare and ip"]
    fn two_nodes_all_reduce() {
        let mut unshare = std::process::Command::new("unshare");
        unshare
            .args(["--net", "bash", "-c", include_str!("fixtures/two_nodes.sh")])
            .args(["two_nodes", OXCCL])
            .args("bench all_reduce --sizes 8,64K,8M -n 2 --backend host".split(' '));
        let table = Outcome::of(&mut unshare).success();
        assert_all_right(&table, 3);
        assert_has(&table, &["links: host, tcp\n", "rank 0: wire0 ("]);
    }
}

#[test]
fn requests_that_do_not_fit_the_job_are_refused() {
    for (job, arguments, words) in [
        ("root", "bench reduce -g 2 -r 6", "there are 6"),
        (
            "file",
            "bench all_gather --schedule swap.xml",
            "the number of processes is 3",
        ),
    ] {
        let shells = [0, 1, 2].map(|rank| torchrun(job, rank, 3));
        for Outcome { status, stderr, .. } in together(&shells, |_| arguments) {
            assert!(status == 1 && stderr.contains(words), "{stderr}");
        }
    }
    let shells = [0, 1].map(|rank| torchrun("uneven", rank, 2));
    let arguments = ["bench all_reduce", "bench all_reduce -g 2"];
    let outcome = &together(&shells, |rank| arguments[rank])[0];
    let words = "it is 1 in process 0, and 2 in process 1";
    assert_has(&outcome.stderr, &[words]);
    for (rank, missing) in [(0, "for rank 1 to arrive"), (1, "for rank 0 to arrive")] {
        torchrun("alone", rank, 2).fails("bench all_reduce -T 1", 1, missing);
    }
}

mod mpi {
    use std::process::Command;

    use super::*;

    fn runs_four_ranks(launcher: &str) {
        let mut words = launcher.split(' ');
        let program = words.next().unwrap();
        for collective in ["all_reduce", "sendrecv"] {
            // The wrapper gives each rank another parent.
            let mut mpirun = Command::new(program);
            mpirun
                .args(words.clone())
                .args(["-np", "4", "timeout", "60", OXCCL, "bench", collective])
                .args("--sizes 8,64K,1M -n 2 --placement out --backend host".split(' '));
            let table = Outcome::of(&mut mpirun).success();
            assert_eq!(table.matches("#  Rank ").count(), 4, "{table}");
            assert_eq!(column(&table, 8), ["0"; 3]);
        }
    }

    #[test]
    #[ignore = "needs Open MPI"]
    fn open_mpi_runs_four_ranks() {
        runs_four_ranks(crate::OPEN_MPI);
    }

    #[test]
    #[ignore = "needs MPICH"]
    fn mpich_runs_four_ranks() {
        runs_four_ranks(crate::MPICH);
    }
}
