//! `check`, `gen` and `emit`.

mod outputs;

use serde_json::{Value, json};

use crate::{SWAP, Shell};

#[test]
fn check_gives_the_numerics_below_the_verdict() {
    let shell = Shell::new();
    let check = |flags| {
        let script = format!("oxccl gen allpairs all_reduce --ranks 8 | oxccl check - {flags}");
        shell.script(&script).success()
    };
    let same = "-: ok\n  all ranks get the same bits\n  all chunks are summed in one order\n";
    let once = "once in floats of 8 and 16 bits, and up to 7 times in wider ones";
    assert_eq!(check(""), format!("{same}  a value is rounded {once}\n"));
    let literal = format!("{same}  a value is rounded up to 7 times\n");
    assert_eq!(check("--literal"), literal);
}

#[test]
fn check_prints_one_json_document_whatever_the_verdicts() {
    let shell = Shell::new();
    shell.write("ring.xml", &shell.ok("gen ring all_reduce --ranks 3"));
    shell.write_edited("odd.xml", SWAP, r#"type="cpy""#, r#"type="c&quot;py""#);
    let outcome = shell.run("check --json ring.xml odd.xml absent.xml swap.xml");
    assert_eq!((outcome.status, &outcome.stderr[..]), (1, ""));
    let printed: Value = serde_json::from_str(&outcome.stdout).unwrap();
    let list = printed["schedules"].as_array().unwrap();
    let verdicts = Vec::from_iter(list.iter().map(|file| &file["verdict"]));
    assert_eq!(verdicts, ["ok", "malformed", "unreadable", "ok"]);
    let example = json!([{ "rank": 0, "chunk": 0 }, { "rank": 0, "chunk": 1 }]);
    let numerics = json!({
        "ranks": { "same_order": true, "same_bits": true, "example": null },
        "chunks": { "same_order": false, "same_bits": false, "example": example },
        "roundings": 2,
        "additions": 2,
    });
    let ring = json!({ "file": "ring.xml", "verdict": "ok", "findings": [], "numerics": numerics });
    assert_eq!(list[0], ring);
    let line = 1 + SWAP.lines().position(|it| it.contains("cpy")).unwrap();
    assert_eq!(list[1]["findings"][0]["line"], line);
    assert!(list[2]["findings"][0]["line"].is_null() && list[3]["numerics"].is_null());
}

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
