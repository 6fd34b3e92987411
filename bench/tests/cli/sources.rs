//! Schedules that come from standard input, from a pipe, or by a built-in's name.

use crate::{SWAP, Shell, assert_has};

const SHORT: &str = "--sizes 1K -n 1 --placement out";

#[test]
fn a_dash_gives_what_the_file_gives() {
    let shell = Shell::new();
    for command in ["check", "show", "simulate", "convert", "emit"] {
        let from_file = shell.ok(&format!("{command} swap.xml"));
        let piped = shell.script(&format!("cat swap.xml | oxccl {command} -"));
        assert_eq!(piped.success(), from_file.replace("swap.xml", "-"));
    }
    let cut = shell.script("head -n 4 swap.xml | oxccl check - swap.xml");
    assert_eq!(cut.status, 1);
    assert_has(&cut.stdout, &["-: malformed\n  -:", "swap.xml: ok"]);
    shell.fails("check - -", 1, "give `-` once");
    shell.fails("compare all_gather --schedule - --schedule -", 1, "once");
}

#[test]
fn no_output_replaces_standard_input() {
    let shell = Shell::new();
    shell.write("notes", "no schedule");
    let outcome = shell.script("oxccl show - --html notes < notes");
    assert_has(&outcome.stderr, &["which this run reads"]);
}

#[test]
fn pipes_and_built_ins_are_compared() {
    let shell = Shell::new();
    let schedules = "--schedule ring --schedule - --schedule <(cat swap.xml) --schedule AllPairs";
    let compare = format!("oxccl compare all_gather {schedules} {SHORT} --rounds 1 < swap.xml");
    let table = shell.script(&compare).success();
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let ran = Vec::from_iter(rows.map(|row| row.split_whitespace().nth_back(2).unwrap()));
    assert_eq!(ran, ["ring", "stdin", "63", "allpairs"], "{table}");
}

#[test]
fn a_built_in_serves_every_root_unless_a_file_has_its_name() {
    let shell = Shell::new().with("MSCCL_XML_FILES", "swap.xml");
    let ran = |arguments: &str| {
        shell.ok(&format!("bench {arguments} {SHORT} -J out.json"));
        let rows = shell.json("out.json")["results"].take();
        let rows = rows.as_array().unwrap().iter();
        Vec::from_iter(rows.map(|row| row["algorithm"].as_str().unwrap().to_owned()))
    };
    assert_eq!(ran("reduce --schedule tree -g 3 -r all"), ["tree"; 3]);
    assert_eq!(ran("all_gather --schedule ring -g 2"), ["ring"]);
    shell.write("tree", SWAP);
    assert_eq!(ran("all_gather --schedule tree"), ["tree"]);
}

#[test]
fn a_name_that_cannot_serve_gets_those_that_can() {
    let shell = Shell::new();
    for (arguments, words) in [
        ("alltoall --schedule ring", "These do: allpairs, hier"),
        ("all_reduce --schedule rnig", "Nor is it a built-in: ring,"),
        ("custom --schedule ring", "give a file"),
        ("sendrecv --schedule ring", "takes no schedule"),
    ] {
        shell.fails(&format!("bench {arguments}"), 1, words);
    }
    assert_has(&shell.run("check ring").stdout, &["oxccl gen ring"]);
}
