//! `oxccl simulate`.

use oxccl::Collective;
use oxccl::algorithms::Algorithm;

use crate::{Shell, assert_has};

const GIB: f64 = (1u64 << 30) as f64;

/// What `simulate` prints for a built-in, with these arguments.
fn simulate(shell: &Shell, generate: &str, arguments: &str) -> String {
    shell.write("s.xml", &shell.run(&format!("gen {generate}")).stdout);
    let outcome = shell.run(&format!("simulate s.xml {arguments}"));
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""));
    outcome.stdout
}

/// A column of the table.
fn column(text: &str, title: &str) -> Vec<f64> {
    let mut lines = text.lines().skip_while(|line| !line.contains(" protocol "));
    let mut titles = lines.next().unwrap().split_whitespace().skip(1);
    let index = titles.position(|each| each == title).unwrap();
    let rows = lines.filter(|line| !line.starts_with('#'));
    rows.map(|row| row.split_whitespace().nth(index).unwrap().parse().unwrap())
        .collect()
}

#[test]
fn a_ring_on_a_slow_network_runs_at_its_rate() {
    let shell = Shell::new();
    shell.write(
        "slow.toml",
        "version = 1\nnode.ranks = 2\nnetwork.rate = 0.125",
    );
    let text = simulate(
        &shell,
        "ring all_reduce --ranks 4 --ranks-per-node 2",
        "--topology slow.toml --sizes 1G",
    );
    let on_the_wire = GIB / 125.0;
    assert!(
        (1.0..1.05).contains(&(column(&text, "time")[0] / on_the_wire)),
        "{text}"
    );
    assert_eq!(column(&text, "time"), column(&text, "ring"));
    assert!(
        (column(&text, "bound")[0] - GIB / 125.0).abs() < 0.1,
        "{text}"
    );
    assert_has(&text, &["bytes: network device 0 out of node 0, busy"]);
}

/// The library does not measure its network, so it cuts a call alike however slow that is.
#[test]
fn the_choice_does_not_follow_the_networks_rate() {
    let shell = Shell::new();
    let [fast, slow] = ["2", "0.02"].map(|rate| {
        let topology = format!("version = 1\nnode.ranks = 1\nnetwork.rate = {rate}");
        shell.write("t.toml", &topology);
        simulate(&shell, "ring broadcast --ranks 8", "--topology t.toml")
    });
    assert_eq!(column(&fast, "blocks"), column(&slow, "blocks"));
    assert!(column(&slow, "time")[4] > 50.0 * column(&fast, "time")[4]);
}

/// With one block and one slice, a rank's share crosses PCIe before the network, and again after it.
#[test]
fn without_gpudirect_a_hop_pays_for_both_trips_through_host_memory() {
    let shell = Shell::new();
    let [default, direct, staged] = ["", "gpudirect = true", "gpudirect = false"].map(|key| {
        let node = "node = { ranks = 1, pcie = 0.002 }";
        let network = format!("[network]\nlinks = 'verbs'\nrate = 0.001\n{key}");
        shell.write("t.toml", &format!("version = 1\n{node}\n{network}"));
        let arguments = "--topology t.toml --sizes 1K";
        column(
            &simulate(&shell, "ring all_gather --ranks 2", arguments),
            "time",
        )[0]
    });
    assert_eq!(default, direct);
    assert!((staged - direct - 512.0).abs() < 1.0, "{staged} {direct}");
}

#[test]
fn all_pairs_fit_one_node_and_not_several() {
    let (shell, pairs) = (Shell::new(), "allpairs all_reduce --ranks 8");
    let one = simulate(&shell, pairs, "");
    assert!(
        one.contains("nodes 1") && one.contains("NVLink") && !one.contains("Poor fit"),
        "{one}"
    );
    let two = simulate(&shell, pairs, "--ranks-per-node 4");
    assert_has(
        &two,
        &[
            "nodes 2",
            "4.0 times as long as any link is with hierarchical",
        ],
    );
}

/// The limits are what `algorithms/README.md` states.
#[test]
fn the_defaults_for_large_calls_are_near_the_bound() {
    let shell = Shell::new();
    for (collective, limit) in [
        ("all_reduce", 1.16),
        ("reduce_scatter", 1.16),
        ("all_gather", 1.16),
        ("broadcast", 1.2),
    ] {
        for ranks in (2..=16).map(|nodes| 8 * nodes) {
            let call = format!("--collective {collective} --ranks {ranks} --sizes 1G");
            let text = shell.run(&format!("simulate hierarchical {call}")).stdout;
            let ratio = column(&text, "default")[0] / column(&text, "bound")[0];
            assert!(ratio <= limit, "{text}");
        }
    }
}

#[test]
fn a_presets_rings_are_near_the_bound() {
    let shell = Shell::new().with("NCCL_ALGO", "Ring,Tree");
    let text = simulate(&shell, "ring all_gather --ranks 32", "--sizes 1G");
    assert!(
        column(&text, "default")[0] < 1.2 * column(&text, "bound")[0],
        "{text}"
    );
}

/// The last node has 7 ranks, so one of its devices has twice the load.
#[test]
fn a_large_job_with_a_short_node_keeps_its_rails() {
    let text = simulate(&Shell::new(), "ring all_gather --ranks 135", "--sizes 1G");
    assert!(
        column(&text, "default")[0] < 2.2 * column(&text, "bound")[0],
        "{text}"
    );
}

#[test]
fn nothing_beats_the_bound() {
    let shell = Shell::new();
    shell.write("cpus.toml", "version = 1\n[node]\nranks = 3\ngpus = 0");
    shell.write(
        "shared.toml",
        "version = 1\n[node]\ngpus = 2\nlinks = 'host'",
    );
    for collective in Collective::ALL
        .into_iter()
        .filter(|&it| it != Collective::Custom)
    {
        for topology in [
            "nvswitch",
            "pcie",
            "dgx-spark",
            "one-gpu",
            "cpus.toml",
            "shared.toml",
        ] {
            let text = simulate(
                &shell,
                &format!("allpairs {collective} --ranks 10"),
                &format!("--topology {topology} --sizes 1,1M,1G"),
            );
            let bounds = column(&text, "bound");
            assert!(bounds[2] > 0.0, "{text}");
            for name in Algorithm::ALL.map(Algorithm::name) {
                if text.contains(&format!(" {name}")) {
                    let times = column(&text, name);
                    assert!(
                        times.iter().zip(&bounds).all(|(time, bound)| time >= bound),
                        "{text}"
                    );
                }
            }
        }
    }
}

#[test]
fn settings_narrow_the_choice_and_a_custom_schedule_stands_alone() {
    let shell = Shell::new()
        .with("NCCL_PROTO", "LL")
        .with("NCCL_ALGO", "Tree");
    let text = simulate(&shell, "ring broadcast --ranks 4 --root 2", "--sizes 1G");
    assert!(
        text.contains(" LL ") && text.contains(" tree") && !text.contains(" ring"),
        "{text}"
    );
    let custom = Shell::new()
        .run("simulate accumulate.xml --topology one-gpu")
        .stdout;
    assert_has(&custom, &["N/A", "no transfer crosses a link"]);
}

#[test]
fn a_thousand_ranks_are_set_beside_the_built_ins() {
    let text = simulate(
        &Shell::new().with("NCCL_ALGO", "Tree,Ring"),
        "tree broadcast --ranks 1024 --ranks-per-node 8",
        "",
    );
    assert!(text.contains("nodes 128"), "{text}");
    assert_eq!(column(&text, "time"), column(&text, "tree"));
    assert!(column(&text, "ring")[0] > 2.0 * column(&text, "tree")[0]);
}

/// In a row a ring's calls overlap, but a lone one would pass every node.
#[test]
fn a_short_broadcast_takes_no_long_ring() {
    let text = simulate(&Shell::new(), "tree broadcast --ranks 128", "--sizes 1K");
    assert!(
        column(&text, "ring")[0] < column(&text, "default")[0],
        "{text}"
    );
    assert!(
        column(&text, "default")[0] <= column(&text, "tree")[0],
        "{text}"
    );
}

#[test]
fn a_bad_topology_is_explained() {
    let shell = Shell::new();
    for (text, cause) in [
        ("", "must begin with `version = 1`"),
        ("version = 3\nracks = 4", "it has version 3"),
        ("version = '1'", "version has the type string"),
        ("version = ", "line 1"),
        ("version = 1\nnode.rank = 4", "unknown field `rank`"),
        ("version = 1\nnode.ranks = -1", "node.ranks"),
        (
            "version = 1\nnode.ranks = 0",
            "node.ranks must be at least 1",
        ),
        (
            "version = 1\nnetwork.rate = nan",
            "network.rate must be from",
        ),
        ("version = 1\nnetwork.links = 'efa'", "`verbs`"),
        (
            "version = 1\nnetwork.gpudirect = true",
            "needs verbs or plugin",
        ),
        (
            "version = 1\nnode = { gpus = 0, pcie = 1 }",
            "has no nvlink, pcie",
        ),
    ] {
        shell.write("bad.toml", text);
        shell.fails("simulate swap.xml --topology bad.toml", 1, cause);
    }
    let absent = shell.run("simulate swap.xml --topology nvlink").stderr;
    assert!(absent.contains("not one of nvswitch, pcie"), "{absent}");
}

#[test]
fn a_topology_as_people_save_it_reads_the_same() {
    let shell = Shell::new();
    let forecast = |text: &str| {
        shell.write("a.toml", text);
        shell.ok("simulate swap.xml --topology a.toml --sizes 1M")
    };
    let clean = "version = 1\n[node]\nranks = 1\n[network]\nlinks = 'verbs'\n";
    for text in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace("verbs", "Verbs"),
    ] {
        assert_eq!(forecast(&text), forecast(clean), "{text}");
    }
    assert_ne!(forecast(&clean.replace("verbs", "TCP")), forecast(clean));
}
