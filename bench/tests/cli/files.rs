//! `check`, `gen` and `emit`.

mod outputs;

use crate::{SWAP, Shell};

#[test]
fn check_gives_each_file_a_verdict_and_an_indented_reason() {
    let shell = Shell::new();
    shell.write("cut.xml", &SWAP[..SWAP.len() / 2]);
    let both_receive_first = SWAP
        .replace(r#"s="0" type="s""#, r#"s="0" type="r""#)
        .replace(r#"s="1" type="r""#, r#"s="1" type="s""#);
    shell.write("stuck.xml", &both_receive_first);
    shell.write_edited("lossy.xml", SWAP, r#"type="cpy""#, r#"type="nop""#);

    assert_eq!(shell.ok("check swap.xml"), "swap.xml: ok\n");
    let outcome = shell.run("check cut.xml stuck.xml absent.xml lossy.xml swap.xml");
    assert_eq!(outcome.status, 1);
    let verdicts: Vec<_> = outcome
        .stdout
        .lines()
        .filter(|line| !line.starts_with("  "))
        .collect();
    assert_eq!(
        verdicts,
        [
            "cut.xml: malformed",
            "stuck.xml: deadlock",
            "absent.xml: unreadable",
            "lossy.xml: wrong-result",
            "swap.xml: ok"
        ]
    );
    assert!(outcome.stdout.contains("stuck.xml:5"), "{}", outcome.stdout);
    shell.fails(
        "bench all_gather --schedule stuck.xml",
        1,
        "stuck.xml: deadlock",
    );
    shell.fails("emit lossy.xml", 1, "lossy.xml: wrong-result");
}

#[test]
fn what_gen_prints_is_accepted_and_runs() {
    let shell = Shell::new();
    shell.write(
        "tree.xml",
        &shell.ok("gen tree broadcast --ranks 5 --root 3 --channels 2"),
    );
    assert!(shell.ok("check tree.xml").starts_with("tree.xml: ok\n"));
    let table = shell.ok("bench broadcast --schedule tree.xml --sizes 1000");
    let row = &crate::bench::rows(&table)[0];
    assert!(table.contains("nGpus 5 "), "{table}");
    assert!(row[4] == "3" && table.contains(": tree.xml, "), "{table}");
    shell.fails(
        "bench broadcast --schedule tree.xml --sizes 1000 -r 0",
        1,
        "root",
    );
}

#[test]
fn gen_refuses_what_it_cannot_make() {
    let shell = Shell::new();
    shell.fails("gen star all_reduce --ranks 4", 2, "ring, tree");
    shell.fails("gen tree alltoall --ranks 4", 1, "alltoall");
    shell.fails("gen ring all_reduce --ranks 0", 1, "rank");
    shell.fails("gen ring all_reduce --ranks 4 --root 1", 1, "has no root");
}

#[test]
fn emit_prints_a_kernel_that_depends_on_its_flags() {
    let shell = Shell::new();
    shell.write("ring.xml", &shell.ok("gen ring all_reduce --ranks 4"));
    let plain = shell.ok("emit ring.xml --protocol Simple");
    assert!(plain.contains("__global__"));
    for flags in [
        "--protocol LL",
        "--protocol Simple -d half",
        "--protocol Simple -o max",
    ] {
        assert_ne!(
            shell.ok(&format!("emit ring.xml {flags}")),
            plain,
            "{flags}"
        );
    }
}

#[test]
fn emit_refuses_ranks_whose_tables_would_fill_the_memory() {
    let shell = Shell::new();
    shell.write("wide.xml", &shell.ok("gen tree broadcast --ranks 1025"));
    shell.fails("emit wide.xml", 1, "at most 1024 ranks, not 1025");
}

#[test]
#[ignore = "needs OXCCL_CORPUS"]
fn check_agrees_with_the_corpus() {
    let shell = Shell::new();
    let files = shell.link_corpus();
    assert!(!files.is_empty());
    for (file, verdict) in files {
        let outcome = shell.run(&format!("check {file}"));
        assert_eq!(
            outcome.stdout.lines().next(),
            Some(&*format!("{file}: {verdict}"))
        );
        assert_eq!(outcome.status, i32::from(verdict != "ok"), "{file}");
    }
}
