//! MSCCL++ plans, wherever a schedule is taken.

use std::fs;

use crate::bench::what_ran;
use crate::{Shell, assert_has};

/// An all-gather of 1 to 64 KiB on two ranks.
const PLAN: &str = include_str!("../../../algorithms/tests/fixtures/swap.json");

/// The name has no extension, since the content decides.
fn with_plan() -> Shell {
    let shell = Shell::new();
    shell.write("plan", PLAN);
    shell
}

#[test]
fn every_command_takes_a_plan() {
    let shell = with_plan();
    assert_has(&shell.ok("check plan"), &["plan: ok"]);
    assert_has(&shell.ok("show plan"), &["Schedule \"swap\""]);
    assert_has(&shell.ok("emit plan"), &["oxccl_schedule"]);
    shell.ok("simulate plan");
    let xml = shell
        .script("oxccl convert - < plan | tee plan.xml")
        .success();
    assert_has(
        &xml,
        &[r#"inplace="1" outofplace="0" minBytes="1024" maxBytes="65536""#],
    );
    shell.ok("check plan.xml");
    let sweep = "all_gather --sizes 2K -n 1 --placement out";
    let ran = what_ran(&shell.ok(&format!("bench {sweep} --schedule plan")));
    assert!(ran[0].starts_with("plan "), "{ran:?}");
    shell.ok(&format!(
        "compare {sweep} --schedule plan --schedule swap.xml"
    ));
    shell
        .with("NCCL_MAX_CTAS", "1")
        .ok(&format!("tune {sweep} plan"));
}

#[test]
fn every_variable_takes_a_plan_for_its_sizes() {
    let config =
        r#"<msccl_algos><load path="plan" minbytes="1024" maxbytes="65537"/></msccl_algos>"#;
    for (name, value) in [
        ("MSCCL_XML_FILES", "plan"),
        ("MSCCL_CONFIG", "config.xml"),
        ("MSCCL_ALGO_DIR", "folder"),
    ] {
        let shell = with_plan().with(name, value);
        shell.write("config.xml", config);
        fs::create_dir(shell.path("folder")).unwrap();
        shell.write("folder/plan", PLAN);
        let table = shell.ok("bench all_gather -g 2 --sizes 512,1K,64K,128K -n 1 --placement in");
        let served = Vec::from_iter(what_ran(&table).iter().map(|it| it.starts_with("plan ")));
        assert_eq!(served, [false, true, true, false], "{name}\n{table}");
    }
}

#[test]
fn a_race_is_shown_in_the_terms_of_the_plan() {
    let shell = Shell::new();
    shell.write_edited("racy.json", PLAN, r#""signal""#, r#""rlxsignal""#);
    let finding = "racy.json:17: GPU 0 block 0 op 3 (put) writes GPU 1's o[0]";
    for command in ["check racy.json", "show racy.json --html page.html"] {
        let outcome = shell.run(command);
        assert_eq!(outcome.status, 1);
        assert_has(&outcome.stdout, &["racy.json: race", finding]);
    }
    assert_has(
        &fs::read_to_string(shell.path("page.html")).unwrap(),
        &["op 3 (put)"],
    );
    shell.fails("bench all_gather --schedule racy.json", 1, finding);
}

#[test]
fn no_output_replaces_a_plan() {
    let shell = with_plan().with_all(&[("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", "plan")]);
    let bench = "bench all_gather -g 2 --sizes 1K -n 1";
    shell.fails(&format!("{bench} -J plan"), 1, "it holds a plan");
    shell.fails("show swap.xml --html plan", 1, "it holds a plan");
    assert_has(&shell.ok(bench), &["NCCL_DEBUG_FILE=plan: it holds JSON"]);
    assert_eq!(fs::read_to_string(shell.path("plan")).unwrap(), PLAN);
}
