//! `tune`, and how the library follows what it writes.

use std::fs;

use crate::bench::{rows, what_ran};
use crate::processes::{together, torchrun};
use crate::{SWAP, Shell};

/// A shell whose config file is one that release 0.1 wrote, which every later one must follow.
fn with_old_config() -> Shell {
    let shell = Shell::new().with("MSCCL_CONFIG", "old/config.xml");
    fs::create_dir(shell.path("old")).unwrap();
    shell.write("old/config.xml", include_str!("fixtures/tuned.xml"));
    shell.write("old/swap.xml", SWAP);
    shell.write("swap.xml", "not the one beside the config file");
    shell
}

#[test]
fn the_library_follows_schedule_protocol_and_blocks_by_size() {
    let bench = "bench all_gather -g 2 --sizes 64K,512K,2M,4M -n 1 --placement out";
    let ran = what_ran(&with_old_config().ok(bench));
    let pinned = ["swap.xml LL128 1", "swap.xml LL 2", "swap.xml Direct 3"];
    assert_eq!(ran[..3], pinned);
    assert!(!ran[3].starts_with("swap.xml"));

    let narrowed = with_old_config().with("NCCL_PROTO", "LL");
    let outcome = narrowed.with("NCCL_MAX_CTAS", "1").run(bench);
    assert_eq!(what_ran(&outcome.stdout)[..3], ["swap.xml LL 1"; 3]);
    assert_eq!(outcome.stderr.matches("rule out").count(), 3);
}

#[test]
fn what_is_written_is_what_was_last_measured_and_no_slower() {
    let shell = Shell::new().with("NCCL_MAX_CTAS", "2");
    let sweep = "all_gather --sizes 1K,8K,64K -n 2 --placement out";
    let table = shell.ok(&format!("tune {sweep} swap.xml"));
    for row in rows(&table) {
        let (wrong, ratio, algorithm) = (row[11], row[12], row[13]);
        assert_eq!(wrong, "0");
        assert_eq!(ratio == "same", !algorithm.ends_with(".xml"), "{table}");
        assert!(
            ratio == "same" || ratio.parse::<f64>().unwrap() >= 1.0,
            "{table}"
        );
    }
    fs::rename(shell.path("tuned"), shell.path("moved")).unwrap();
    let shell = shell.with("MSCCL_CONFIG", "moved/config.xml");
    let bench = shell.ok(&format!("bench {sweep} -g 2"));
    assert_eq!(
        (what_ran(&bench), rows(&table).len()),
        (what_ran(&table), 3)
    );
}

#[test]
fn losers_are_listed_by_time_with_a_built_in_that_was_named() {
    let shell = Shell::new().with("NCCL_MAX_CTAS", "1");
    let tune = "tune all_reduce --schedule ring -g 3 --sizes 1K -n 1 --placement out";
    let table = shell.ok(&format!("{tune} --losers -J out.json"));
    let search = shell.json("out.json")["results"][0]["search"].take();
    let search = search.as_array().unwrap();
    let lines = table
        .lines()
        .map(|it| Vec::from_iter(it.split_whitespace()));
    let listed = Vec::from_iter(lines.filter(|words| words.starts_with(&["#", "1024"])));
    assert_eq!((rows(&table).len(), listed.len()), (1, search.len()));
    for (words, attempt) in listed.iter().zip(search) {
        assert_eq!([&attempt["algorithm"], &attempt["protocol"]], words[4..6]);
        assert_eq!(attempt["default"], words.ends_with(&["the", "default"]));
    }
    assert!(search.is_sorted_by_key(|attempt| attempt["time"].as_f64()));
    assert_eq!(search.iter().filter(|it| it["default"] == true).count(), 1);
    for name in ["ring.xml", "oneshot.xml", "allpairs.xml"] {
        assert!(listed.iter().any(|it| it[4].ends_with(name)), "{table}");
    }
    assert!(!table.contains("tree.xml"));
}

#[test]
fn processes_tune_together_and_only_the_first_writes() {
    let shells = [0, 1].map(|rank| torchrun("tune", rank, 2).with("NCCL_MAX_CTAS", "1"));
    let outcomes = together(&shells, |_| "tune reduce -r 1 --sizes 4K -n 2");
    for (rank, outcome) in outcomes.iter().enumerate() {
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
        assert_eq!(shells[rank].path("tuned/config.xml").exists(), rank == 0);
    }
}

#[test]
fn the_report_may_go_into_a_new_folder_but_replaces_none_of_tune_s_files() {
    let shell = Shell::new().with("NCCL_MAX_CTAS", "1");
    let tune = "tune all_gather swap.xml --sizes 1K -n 1 --placement out -J";
    shell.fails(&format!("{tune} tuned/config.xml"), 1, "another output");
    shell.fails(&format!("{tune} swap.xml"), 1, "which this run reads");
    shell.ok(&format!("{tune} new/report.json --folder new"));
    let report = shell.json("new/report.json");
    assert_eq!(report["results"][0]["size"], 1024);
}

#[test]
fn requests_that_cannot_be_tuned_are_refused() {
    let shell = Shell::new();
    for (arguments, words) in [
        ("sendrecv", "no built-in algorithm"),
        ("all_reduce -g 2 -d all", "one type"),
        ("all_reduce", "one rank"),
        ("all_reduce -g 2 --rounds 5", "from luck"),
        ("all_reduce -g 2 -C 1", "leave out -C"),
        ("all_reduce -g 2 --literal", "leave out --literal"),
        ("all_reduce -N 0", "leave out -N"),
        ("all_gather -g 2 --sizes 8", "too small"),
        ("all_reduce swap.xml", "is a schedule for all_gather"),
        ("all_gather swap.xml -g 3", "is for 2 ranks"),
        ("all_gather --schedule swap.xml -g 3", "is for 2 ranks"),
        ("all_gather tree -g 2", "tree does not serve all_gather"),
        ("all_gather -g 2 --folder swap.xml/below", "cannot create"),
    ] {
        shell.fails(&format!("tune {arguments}"), 1, words);
    }
    fs::create_dir(shell.path("taken")).unwrap();
    shell.write("taken/config.xml", SWAP);
    let taken = "tune all_gather -g 2 --folder taken";
    shell.fails(taken, 1, "a schedule and not a config file");
    let shell = shell.with("MSCCL_ALGO_DIR", "./taken");
    shell.fails(taken, 1, "--folder is MSCCL_ALGO_DIR");
    let shell = shell.with("NCCL_ALGO", "Ring");
    shell.fails("tune all_reduce", 1, "leaves out MSCCL");
}
