//! `oxccl synth`, and what its schedules do in the other commands.

use serde_json::Value;

use super::{Shell, assert_has};

const IRREGULAR: &str = "version = 2
gpus = 5
switches = 1
links = [[0, 5, 90], [1, 5, 70], [2, 5, 40], [2, 3, 25], [3, 4, 60], [4, 0, 12.5], [1, 3, 30]]
";

#[test]
fn a_synthesized_schedule_is_optimal_and_gives_right_values() {
    let shell = Shell::new();
    shell.write("graph.toml", IRREGULAR);
    for collective in ["all_gather", "reduce_scatter", "all_reduce"] {
        let made = shell.run(&format!("synth {collective} --topology graph.toml"));
        assert_has(
            &made.stderr,
            &["on 5 GPUs, verified", "the optimum", "Bottleneck cut"],
        );
        shell.write("made.xml", &made.success());
        assert_has(&shell.ok("check made.xml"), &["made.xml: ok"]);
        let report = shell.ok("simulate made.xml ring --topology graph.toml --json");
        let report: Value = serde_json::from_str(&report).unwrap();
        let [own, ring] = [0, 1].map(|index| {
            report["schedules"][index]["graph"]["share"]
                .as_f64()
                .unwrap()
        });
        assert!(
            own > 0.98 && own < 1.000_001 && ring < 0.7,
            "{collective}: {own}, {ring}"
        );
        let bench = format!("bench {collective} --schedule made.xml --sizes 80,1000000 -n 1 -w 0");
        assert_has(&shell.ok(&bench), &["Out of bounds values : 0 OK"]);
    }
}

#[test]
fn fewer_chunks_cost_bandwidth() {
    let facts = |flags| {
        Shell::new()
            .run(&format!("synth all_gather --topology torus-4x4 {flags}"))
            .stderr
    };
    assert_has(
        &facts(""),
        &[
            "4 chunks for each GPU",
            "100.0% of the optimum, 106.67 of",
            "--max-chunks 1: 100.00 GB/s",
        ],
    );
    assert_has(
        &facts("--max-chunks 3"),
        &["1 chunk for each GPU", "93.8% of the optimum"],
    );
}

#[test]
fn msccls_runtimes_can_take_the_schedules() {
    for collective in ["all_gather", "reduce_scatter", "all_reduce"] {
        for dialect in ["microsoft", "azure"] {
            let script = format!(
                "oxccl synth {collective} --topology dgx-1 --max-chunks 3 | oxccl convert - --dialect {dialect} | oxccl check -"
            );
            assert_has(&Shell::new().script(&script).success(), &[": ok"]);
        }
    }
}

#[test]
fn every_kind_of_topology_will_do() {
    for topology in [
        "dgx-1",
        "nvswitch --ranks 16",
        "pcie --ranks 8 --ranks-per-node 4",
        "dgx-spark --ranks 3",
    ] {
        let script = format!("oxccl synth reduce_scatter --topology {topology} | oxccl check -");
        assert_has(&Shell::new().script(&script).success(), &[": ok"]);
    }
}

#[test]
fn what_cannot_be_synthesized_is_refused_with_its_cause() {
    let shell = Shell::new();
    shell.write_edited("apart.toml", IRREGULAR, "gpus = 5", "gpus = 6");
    shell.fails("synth all_gather --topology apart.toml", 1, "disconnected");
    shell.fails("synth alltoall --topology dgx-1", 1, "but not alltoall");
    shell.fails(
        "synth all_gather --topology nvswitch --ranks 1024",
        1,
        "2 to 512 GPUs",
    );
    shell.fails(
        "synth all_gather --topology dgx-1 --max-chunks 0",
        2,
        "--max-chunks",
    );
}
