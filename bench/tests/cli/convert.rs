//! `convert`.

use crate::{SWAP, Shell, assert_has};

const ADVICE: &str = "`oxccl convert --repair` mends this";

/// Converts, and gives the first line of a result that `check` accepts.
#[track_caller]
fn converted(shell: &Shell, arguments: &str) -> String {
    let text = shell.ok(&format!("convert {arguments}"));
    shell.write("converted.xml", &text);
    shell.ok("check converted.xml");
    text.lines().next().unwrap().to_owned()
}

#[test]
fn check_suggests_a_repair_only_where_it_works() {
    let shell = Shell::new();
    let ring = shell.ok("gen ring reduce_scatter --ranks 3");
    let sums_in_input = ring.replace(
        r#"type="rrs" srcbuf="i" srcoff="1" dstbuf="i" dstoff="-1""#,
        r#"type="rrcs" srcbuf="i" srcoff="1" dstbuf="i" dstoff="1""#,
    );
    shell.write("spoils.xml", &sums_in_input);
    assert!(shell.run("check spoils.xml").stdout.contains(ADVICE));
    shell.fails("convert spoils.xml", 1, ADVICE);
    converted(&shell, "spoils.xml --repair");
    shell.ok("bench reduce_scatter --schedule converted.xml --sizes 3K");

    shell.write_edited("lossy.xml", &sums_in_input, r#"type="rrc""#, r#"type="r""#);
    assert!(!shell.run("check lossy.xml").stdout.contains(ADVICE));
    shell.fails("convert lossy.xml --repair", 1, "--repair cannot mend this");
    assert_eq!(
        shell.ok("convert swap.xml --repair"),
        shell.ok("convert swap.xml")
    );
}

#[test]
fn the_copies_of_a_custom_schedule_are_written_as_steps() {
    let shell = Shell::new();
    let custom = include_str!("fixtures/accumulate.xml");
    let copy = r#"<copy i_off="1" o_off="2"/></gpu>"#;
    shell.write_edited("a.xml", custom, "</gpu>", copy);
    for flags in ["", "--repair", "--dialect microsoft"] {
        let step = r#"type="cpy" srcbuf="i" srcoff="1" dstbuf="o" dstoff="2""#;
        assert!(shell.ok(&format!("convert a.xml {flags}")).contains(step));
    }
    shell.ok("bench custom --schedule a.xml --sizes 3K");
}

#[test]
fn a_dialect_says_what_it_gives_up() {
    let shell = Shell::new();
    shell.write("ring.xml", &shell.ok("gen ring all_reduce --ranks 4"));
    let said = shell.run("convert ring.xml --dialect microsoft").stderr;
    assert_has(&said, &["only calls in place", "NCCL_ALGO"]);
    let header = converted(&shell, "ring.xml --dialect microsoft --placement out");
    assert!(header.contains(r#" inplace="0" minBytes"#), "{header}");
    assert!(converted(&shell, "ring.xml --dialect azure").contains(r#"outofplace="1""#));

    shell.write("custom.xml", &SWAP.replace("allgather", "custom"));
    shell.fails(
        "convert custom.xml --dialect azure",
        1,
        "Azure's runtime cannot run custom.xml",
    );
}

#[test]
fn the_root_is_named_in_every_dialect() {
    let shell = Shell::new();
    for collective in ["broadcast", "reduce"] {
        shell.write(
            "a.xml",
            &shell.ok(&format!("gen ring {collective} --ranks 4 --root 2")),
        );
        for flags in ["", "--dialect microsoft", "--dialect azure"] {
            let said = shell.run(&format!("convert a.xml {flags}")).stderr;
            assert_eq!(said.matches("only for root 2").count(), 1, "{said}");
        }
    }
}

/// Each file is mended if `check` suggests it, and else is right already or stays refused.
#[test]
#[ignore = "needs OXCCL_CORPUS"]
fn the_corpus_converts() {
    let (shell, mut repaired) = (Shell::new(), 0);
    for (file, _) in shell.link_corpus() {
        let checked = shell.run(&format!("check {file}"));
        let is_mendable = checked.stdout.contains(ADVICE);
        repaired += usize::from(is_mendable);
        if checked.status == 0 || is_mendable {
            converted(&shell, &format!("{file} --repair --dialect microsoft"));
        } else {
            shell.fails(&format!("convert {file} --repair"), 1, "cannot mend");
        }
    }
    assert!(repaired >= 2);
}
