//! `simulate` and `show` on topologies that list links.

use std::path::Path;

use oxccl::Collective;
use oxccl::algorithms::Rank;
use oxccl::tools::Cluster;
use serde_json::{Value, json};

use crate::{Shell, assert_has};

const TRIO: &str = "version = 2
gpus = 3
switches = 1
links = [[0, 3, 300], [1, 3, 300], [2, 3, 300], [0, 1, 50]]
";

/// Nodes whose GPUs each have a link to the node's switch, and one to a switch of all.
fn two_levels(nodes: u32, each: u32, [local, global]: [u32; 2]) -> String {
    let gpus = nodes * each;
    let links = (0..gpus).map(|gpu| {
        let (near, far) = (gpus + gpu / each, gpus + nodes);
        format!("[{gpu}, {near}, {local}], {{ ends = [{gpu}, {far}], rate = {global}, kind = 'verbs' }},\n")
    });
    let (switches, links) = (nodes + 1, String::from_iter(links));
    format!("version = 2\ngpus = {gpus}\nswitches = {switches}\nlinks = [{links}]")
}

/// The results for each schedule.
pub fn simulate(shell: &Shell, arguments: &str) -> Value {
    let text = shell.ok(&format!("simulate {arguments} --json"));
    serde_json::from_str::<Value>(&text).unwrap()["schedules"].take()
}

#[track_caller]
pub fn assert_near(value: &Value, expected: f64) {
    let ratio = value.as_f64().unwrap() / expected;
    assert!((0.995..1.005).contains(&ratio), "{value} is not {expected}");
}

#[test]
fn the_optimum_is_that_of_the_narrowest_cut() {
    let shell = Shell::new();
    shell.write("trio.toml", TRIO);
    shell.write("4x8.toml", &two_levels(4, 8, [300, 25]));
    for (topology, nodes, algbw, cut) in [
        ("trio.toml", 1, 3.0 * 300.0 / 2.0, 300.0),
        ("4x8.toml", 4, 32.0 * 200.0 / 24.0, 200.0),
        ("dgx-1", 1, 8.0 * 150.0 / 7.0, 150.0),
        ("torus", 1, 16.0 * 100.0 / 15.0, 100.0),
        ("torus-2x3x3", 1, 18.0 * 150.0 / 17.0, 150.0),
        ("torus --ranks 7", 1, 7.0 * 50.0 / 6.0, 50.0),
        ("nvswitch", 1, 8.0 * 360.0 / 7.0, 360.0),
        ("pcie --ranks 16", 2, 16.0 * 11.5 / 8.0, 11.5),
    ] {
        let arguments = format!("ring --collective all_gather --sizes 1G --topology {topology}");
        let result = &simulate(&shell, &arguments)[0];
        assert_eq!(result["nodes"], nodes, "{topology}");
        assert_near(&result["graph"]["optimum"]["algbw"], algbw);
        assert_near(&result["graph"]["optimum"]["cut"]["rate"], cut);
        let least = (1 << 30) as f64 / 1e3 / algbw;
        assert_near(&result["forecasts"][0]["lower_bound"], least);
    }
}

#[test]
fn files_built_ins_and_standard_input_are_set_side_by_side() {
    let shell = Shell::new();
    let command = "oxccl gen ring all_gather --ranks 8 | oxccl simulate - ring --topology dgx-1";
    let text = shell.script(command).success();
    // The built-in follows the double NVLinks, and a ring in rank order meets single ones.
    assert_has(
        &text,
        &[
            "# ring: all_gather, ranks 8",
            "33.3% of the optimum, 57.14 of 171.43 GB/s",
            "16.7% of the optimum, 28.57 of 171.43 GB/s",
            "Bottleneck cut: 4 links with 150.00 GB/s in all, around GPU 0",
            "Forwarded by other GPUs: the traffic of 2 sender-receiver pairs",
            "of optimum   links, GB/s",
        ],
    );
    for (arguments, cause) in [
        ("swap.xml --ranks 3", "swap.xml is for 2 ranks, not 3"),
        ("swap.xml --collective gather", "not gather"),
        ("ring --topology dgx-spark", "must be given with --ranks"),
        ("ring --topology dgx-1 --ranks 9", "8 GPUs, too few for 9"),
        ("ring --ranks 4000000000", "at most 2048 ranks"),
        ("ring --topology torus-9999x9999", "a torus has 1 to"),
    ] {
        shell.fails(&format!("simulate {arguments}"), 1, cause);
    }
}

#[test]
fn the_summary_calls_a_bound_a_bound() {
    let text = Shell::new()
        .ok("simulate allpairs hierarchical --collective alltoall --topology torus --sizes 1G");
    assert_has(&text, &["of a bound   links, GB/s"]);
    assert!(!text.contains("of optimum"), "{text}");
}

#[test]
fn a_topology_of_any_size_asks_for_the_flag() {
    let synth = "synth all_gather --topology dgx-spark";
    Shell::new().fails(synth, 1, "must be given with --ranks");
}

#[test]
fn a_long_call_takes_the_time_of_its_busiest_link() {
    let shell = Shell::new();
    // A pair spreads over both routes, and ranks 0 and 2 have only rank 1 between them.
    let links = "[[0, 3, 0.5], [3, 1, 0.5], [0, 1, 1.5], [1, 2, 4]]";
    shell.write(
        "t.toml",
        &format!("version = 2\ngpus = 3\nswitches = 1\nlinks = {links}"),
    );
    let result = &simulate(
        &shell,
        "allpairs --collective all_gather --topology t.toml --sizes 3G",
    )[0];
    let graph = &result["graph"];
    assert_near(&graph["algbw"], 3.0);
    assert_near(&graph["single_route_algbw"], 2.25);
    assert_near(&graph["links"][0]["loads"][0], 1.0 / 6.0);
    assert_eq!(graph["forwarded_pairs"], 2);
    let time = &result["forecasts"][0]["schedule"]["microseconds"];
    assert_near(time, (1 << 30) as f64 / 1e3);
}

#[test]
fn latencies_add_up_along_a_route() {
    let shell = Shell::new();
    let time = |latency: u32| {
        let link = |gpu| format!("[[links]]\nends = [{gpu}, 2]\nrate = 9\nlatency = {latency}\n");
        let text = format!(
            "version = 2\ngpus = 2\nswitches = 1\n{}{}",
            link(0),
            link(1)
        );
        shell.write("t.toml", &text);
        let results = simulate(&shell, "oneshot --topology t.toml --sizes 8");
        results[0]["forecasts"][0]["schedule"]["microseconds"]
            .as_f64()
            .unwrap()
    };
    assert_near(&json!(time(100) - time(0)), 200.0);
}

/// Above 128 ranks the library counts the wires of one rail for all, which a graph does not allow.
#[test]
fn a_large_job_meets_a_slow_link_on_any_rail() {
    let shell = Shell::new().with("NCCL_ALGO", "Ring");
    let graph = two_levels(17, 8, [300, 25]);
    let slow = graph.replace("[77, 145, 300]", "[77, 145, 1]");
    shell.write(
        "t.toml",
        &slow.replace("[77, 153], rate = 25", "[77, 153], rate = 1"),
    );
    let result = &simulate(
        &shell,
        "ring --collective all_gather --topology t.toml --sizes 1G",
    )[0];
    let forecast = &result["forecasts"][0];
    let own = forecast["schedule"]["busiest"]["microseconds"].as_f64();
    assert_near(
        &forecast["default"]["busiest"]["microseconds"],
        own.unwrap(),
    );
    assert!(own.unwrap() > 5e5, "{forecast}");
}

#[test]
fn a_large_torus_is_not_routed_for_all_pairs() {
    let shell = Shell::new();
    let text = shell.ok("simulate ring --topology torus-12x12 --sizes 1G");
    assert_has(
        &text,
        &["left out to save time: there are over 128 ranks", "N/A"],
    );
    assert!(!text.contains("allpairs"), "{text}");
    shell.fails(
        "simulate ring --topology torus-32x64",
        1,
        "at most 256 ranks, not 2048",
    );
}

#[test]
fn every_preset_has_a_graph_that_can_be_written_and_read() {
    for name in ["nvswitch", "pcie", "dgx-spark", "one-gpu", "dgx-1", "torus"] {
        let cluster = Cluster::load(Path::new(name)).unwrap();
        for ranks in (1..=20).filter(|&ranks| ranks <= 8 || name != "dgx-1") {
            let fabric = cluster.fabric(ranks).unwrap();
            let again = Cluster::parse("again", &fabric.to_toml()).unwrap();
            let again = again.fabric(ranks).unwrap();
            assert_eq!(again.cables(), fabric.cables(), "{name}, {ranks}");
            assert_eq!(again.nodes(), fabric.nodes(), "{name}, {ranks}");
            assert_eq!(again.graph(), fabric.graph(), "{name}, {ranks}");
        }
    }
}

#[test]
fn a_full_mesh_of_256_gpus_with_every_key_fits() {
    let shell = Shell::new();
    let pairs = (0..256).flat_map(|a| (0..a).map(move |b| (a, b)));
    let links = pairs.map(|(a, b)| {
        format!("[[links]]\r\nends = [{a}, {b}]\r\nrate = 12.5\r\nkind = \"nvlink\"\r\nlatency = 0.25\r\n\r\n")
    });
    shell.write(
        "t.toml",
        &format!("version = 2\ngpus = 256\n{}", String::from_iter(links)),
    );
    let fabric = Cluster::load(&shell.path("t.toml"))
        .unwrap()
        .fabric(256)
        .unwrap();
    let graph = fabric.graph();
    let best = graph.optimum(Collective::AllGather, Rank(0)).unwrap();
    assert_near(&json!(best.algbw), 256.0 * 12.5);
}

#[test]
fn a_bad_graph_is_explained() {
    let shell = Shell::new();
    for (old, new, cause) in [
        ("[2, 3, 300], ", "", "no links lead from GPU 0 to GPU 2"),
        ("switches = 1", "", "link 0 names vertex 3"),
        ("gpus = 3", "gpus = 0", "at least one GPU"),
        ("gpus = 3", "gpus = 4000000000", "above the limit"),
        ("gpus = 3", "", "missing field `gpus`"),
        ("gpus", "gpu", "unknown field `gpu`"),
        ("[0, 1, 50]", "[1, 1, 50]", "joins vertex 1 to itself"),
        (
            "[0, 1, 50]",
            "[0, 1, 50], [1, 0, 50]",
            "links 3 and 4 join vertices 0 and 1 in both orders",
        ),
        ("[0, 1, 50]", "[0, 1, -50]", "link 3 has the rate -50"),
        ("[0, 1, 50]", "[0, 1, 50e9]", "a rate is GB/s"),
        ("[0, 1, 50]", "[0, 1, nan]", "a rate is GB/s"),
        ("[0, 1, 50]", "[0, 1, 2,5]", "link 3: a link is [vertex"),
        ("[0, 1, 50]", "[0, 1, '50G']", "link 3: invalid type"),
        ("[0, 1, 50]", "[0, 1 50]", "line 4: "),
        ("[0, 1, 50]", "{ ends = [0], rate = 1 }", "two vertices"),
        (
            "[0, 1, 50]",
            "{ ends = [0, 1], rate = 1, kind = 'efa' }",
            "`verbs`",
        ),
        (
            "[0, 1, 50]",
            "{ ends = [0, 1], rate = 1, latency = -1 }",
            "microseconds",
        ),
        ("links", "nodes = [[0, 1]]\nlinks", "names GPU 2 0 times"),
        (
            "links",
            "nodes = [[0, 1], [2, 3]]\nlinks",
            "`nodes` names 3",
        ),
        ("links", "names = ['a', 'b']\nlinks", "but 2 names"),
    ] {
        shell.write_edited("bad.toml", TRIO, old, new);
        shell.fails("simulate swap.xml --topology bad.toml", 1, cause);
    }
    shell.write(
        "star.toml",
        "version = 2\ngpus = 3\nlinks = [[0, 2, 1], [1, 2, 1]]",
    );
    shell.fails(
        "simulate swap.xml --topology star.toml",
        1,
        "first 2 of its 3 GPUs",
    );
    shell.fails("simulate swap.xml --topology /dev/zero", 1, "more than");
}

#[test]
fn show_lists_the_loads_and_keeps_the_topology() {
    let shell = Shell::new();
    shell.write("trio.toml", TRIO);
    shell.write("s.xml", &shell.ok("gen allpairs all_gather --ranks 3"));
    let text = shell.ok("show s.xml --topology trio.toml --size 3M");
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    assert_has(
        &words,
        &[
            "100.0% of the optimum",
            "GPU 2 switch 3 nvlink 300 2 MiB 2 MiB 100%",
        ],
    );
    shell.fails(
        "show s.xml --topology trio.toml --html trio.toml",
        1,
        "which this run reads",
    );
}

mod chromium {
    use super::*;

    #[test]
    #[ignore = "needs Chromium"]
    fn the_page_draws_each_link_and_no_vertex_hides_another() {
        let shell = Shell::new();
        let hostile = "names = ['<img src=x onerror=alert(1)>']\nlinks";
        shell.write_edited("trio.toml", TRIO, "links", hostile);
        shell.write("4x8.toml", &two_levels(4, 8, [300, 25]));
        for (topology, ranks, vertices, links, cut) in [
            ("trio.toml", 3, 4, 4, 1),
            ("dgx-1", 8, 8, 16, 4),
            ("torus", 16, 16, 32, 4),
            ("4x8.toml", 32, 37, 64, 8),
        ] {
            shell.write(
                "s.xml",
                &shell.ok(&format!("gen ring all_gather --ranks {ranks}")),
            );
            shell.ok(&format!("show s.xml --topology {topology} --html s.html"));
            let probe = r##"
            const all = (selector) => [...document.querySelectorAll(`#graph ${selector}`)];
            const boxes = all(":is(.gpu, .switch) rect").map((it) => it.getBoundingClientRect());
            const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
            const hidden = boxes.filter((a) => boxes.some((b) => a !== b && meet(a, b)));
            return [boxes, all(".link"), all("path.cut"), hidden, all("img")].map((it) => it.length);"##;
            assert_eq!(
                shell.browse("s.html", probe),
                json!([vertices, links, cut, 0, 0]),
                "{topology}"
            );
        }
    }
}
