//! NCCL's topology XML as a graph, and `doctor --graph`.

use std::path::Path;
use std::process::Command;

use oxccl::tools::{Cluster, Fabric};

use crate::link_graphs::{assert_near, simulate};
use crate::{Shell, assert_has};

/// Two GPUs with a bridge, beside a card on one switch, and a third GPU on another CPU.
const NODE: &str = include_str!("fixtures/node.xml");

fn fabric(text: &str, ranks: u32) -> Fabric {
    Cluster::parse("node", text).unwrap().fabric(ranks).unwrap()
}

/// Each link in words.
fn links(fabric: &Fabric) -> Vec<String> {
    let mut links = Vec::from_iter(fabric.cables().iter().map(|cable| {
        let mut ends = cable.ends.map(|end| fabric.name(end));
        ends.sort();
        format!("{}: {} {}", ends.join(" - "), cable.kind.name(), cable.rate)
    }));
    links.sort();
    links
}

#[test]
fn a_node_has_nccls_rates() {
    let one = fabric(NODE, 3);
    let expected = [
        "GPU 0 - GPU 1: nvlink 82.4",
        "GPU 0 - PCIe 0000:10:00.0: pcie 48",
        "GPU 1 - PCIe 0000:10:00.0: pcie 48",
        "GPU 2 - PCIe 0000:10:00.0: pcie 22",
    ];
    assert_eq!(links(&one), expected);
    assert_eq!(one.assumptions(), ["each pair of NUMA nodes has 22 GB/s"]);

    let three = fabric(NODE, 8);
    assert_eq!(three.nodes(), [&[0, 1, 2][..], &[3, 4, 5], &[6, 7]]);
    let outward = links(&three)
        .into_iter()
        .filter(|it| it.starts_with("network"));
    let expected =
        [0, 1, 2].map(|node| format!("network - node {node} PCIe 0000:10:00.0: verbs 12.5"));
    assert_eq!(Vec::from_iter(outward), expected);
}

#[test]
fn each_gap_is_an_assumption() {
    for (old, new, link, assumption) in [
        (
            "32.0 GT/s PCIe",
            "",
            "pcie 12",
            "without a speed has 8 GT/s",
        ),
        (" sm=\"90\"", "", "nvlink 80", "the NVLinks of an A100"),
        ("100000", "-1", "verbs 1.25", "without a speed has 10 Gb/s"),
        (
            "<net name=\"mlx5_0\"",
            "<other",
            "verbs 24",
            "as fast as its PCIe link",
        ),
        (
            "target=\"0000",
            "target=\"0001",
            "pcie 48",
            "no NVLink is known",
        ),
        (
            "<gpu dev=\"2\" sm=\"90\" rank=\"2\"/>",
            "",
            "pcie 22",
            "order of their PCI addresses",
        ),
    ] {
        let fabric = fabric(&NODE.replace(old, new), 6);
        assert_has(&(links(&fabric).join(";") + ";"), &[&format!("{link};")]);
        assert_has(&fabric.assumptions().join("\n"), &[assumption]);
    }
}

#[test]
fn a_bad_node_is_explained() {
    let shell = Shell::new();
    for (text, cause) in [
        (
            NODE.replace("count=\"4\"", "count=\"four\""),
            "line 6: count=\"four\"",
        ),
        (
            NODE.replace("0000:20", "0000:12"),
            "busid 0000:12:00.0 comes twice",
        ),
        (NODE.replace("</system>", ""), "cut off"),
        (
            NODE.replace("numaid=\"", "host_hash=\"1\" numaid=\"")
                .replacen("\"1\" numa", "\"2\" numa", 1),
            "several nodes",
        ),
        (
            NODE.replace("0x020700", "").replace("nic>", "x>"),
            "no network device",
        ),
        (crate::SWAP.into(), "it has no GPU"),
    ] {
        shell.write("bad.xml", &text);
        shell.fails("simulate ring --ranks 4 --topology bad.xml", 1, cause);
    }
}

#[test]
fn doctor_completes_the_topology_file_from_nvml() {
    Shell::new().fails("doctor --graph", 1, "CUDA shows no GPU");
    let shell = Shell::new().with("NCCL_TOPO_FILE", "node.xml");
    shell.write("node.xml", NODE);
    let source =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../core/src/selection/topology/fake_nvml.c");
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-DLINKS=\".\"", "-o"]);
    assert!(
        cc.args([shell.path("libnvidia-ml.so.1"), source])
            .status()
            .unwrap()
            .success()
    );
    for bus in ["11", "12", "20"] {
        shell.write(&format!("0000:{bus}:00.0"), &"2 0000:07:00.0\n".repeat(10));
    }
    let shell = shell.with("LD_LIBRARY_PATH", ".");
    let text = shell.ok("doctor --graph");
    assert_has(
        &text,
        &["# Assumed: the GPUs are those of the topology file"],
    );
    let nvlinks = links(&fabric(&text, 3))
        .into_iter()
        .filter(|it| it.contains("nvlink"));
    let expected = [0, 1, 2].map(|gpu| format!("GPU {gpu} - NVSwitch: nvlink 206"));
    assert_eq!(Vec::from_iter(nvlinks), expected);

    shell.write("cluster.toml", &shell.ok("doctor --graph --nodes 4"));
    let result = &simulate(&shell, "ring --topology cluster.toml --sizes 1M")[0];
    assert_eq!([&result["ranks"], &result["nodes"]], [12, 4]);
}

#[test]
#[ignore = "needs OXCCL_TOPOLOGIES"]
fn vendors_files_have_graphs() {
    let folder = Path::new(&std::env::var_os("OXCCL_TOPOLOGIES").unwrap()).canonicalize();
    let shell = Shell::new();
    std::os::unix::fs::symlink(folder.unwrap(), shell.path("vendors")).unwrap();
    for (name, ranks, algbw, assumption) in [
        (
            "azure-ncv4-topo",
            4,
            4.0 * 12.0 / 3.0,
            "lead to no other GPU",
        ),
        (
            "azure-ndv4-topo",
            16,
            16.0 * 24.0 / 15.0,
            "no NVLink is known",
        ),
        ("rccl-topo_8p_90a", 8, 8.0 * (3.0 * 36.0 + 24.0) / 7.0, ""),
        ("rccl-topo_8p_90a", 16, 16.0 * 0.125 / 8.0, "2 such nodes"),
    ] {
        let arguments = format!("--collective all_gather --ranks {ranks} --sizes 1M");
        let result = &simulate(
            &shell,
            &format!("ring {arguments} --topology vendors/{name}.xml"),
        )[0];
        assert_near(&result["graph"]["optimum"]["algbw"], algbw);
        assert_has(&result["assumptions"].to_string(), &[assumption]);
    }
}
