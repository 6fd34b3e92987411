//! From sysfs and NVML to a choice. The machines are written after their vendors' documentation:
//! none is captured from hardware.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use oxccl_transports::topology::{FabricManager, Gpu, Probe};
use tempfile::TempDir;

use super::*;
use crate::selection::{Purpose, Selector};
use crate::{Call, Collective, DataType, Settings};

/// A node's sysfs and NVML.
struct Node {
    root: TempDir,
    probe: Probe,
}

fn address(gpu: usize) -> String {
    format!("0000:{:02x}:00.0", 0xa0 + gpu)
}

impl Node {
    fn empty() -> Self {
        let root = TempDir::new().unwrap();
        let [source, library] = ["nvml.c", "nvml.so"].map(|name| root.path().join(name));
        fs::create_dir_all(root.path().join("bus/pci/devices")).unwrap();
        fs::write(&source, include_str!("fake_nvml.c")).unwrap();
        let links = format!("-DLINKS={:?}", root.path());
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", &links, "-o"])
            .args([&library, &source]);
        assert!(cc.status().unwrap().success());
        let probe = Probe::new(root.path(), library.as_os_str());
        Self { root, probe }
    }

    /// Eight GPUs on two sockets, `per_switch` to a PCIe switch, with the `nvlinks` of each.
    fn new(per_switch: usize, nvlinks: impl Fn(usize) -> String) -> Self {
        let node = Self::empty();
        let root = node.root.path();
        for gpu in 0..8 {
            let bus = 0x10 * (1 + gpu / per_switch);
            let device = root.join(format!(
                "devices/pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{:02x}:00.0/0000:{:02x}:{gpu:02x}.0/{}",
                bus + 1, bus + 2, address(gpu)
            ));
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("numa_node"), format!("{}\n", gpu / 4)).unwrap();
            symlink(device, root.join("bus/pci/devices").join(address(gpu))).unwrap();
            fs::write(root.join(address(gpu)), nvlinks(gpu)).unwrap();
        }
        node
    }

    /// An HGX H100 board. Half of its switches are hidden, as they would be from a guest.
    fn with_nvswitches() -> Self {
        Self::new(1, |_| "2 0000:07:00.0\n255 ffffffff:ff:ff.0\n".repeat(9))
    }

    fn with_two_islands() -> Self {
        Self::new(4, |_| String::new())
    }

    /// Ranks on nodes like this one, each with the number of its node and of its GPU.
    fn topology(&self, ranks: &[(usize, usize)], p2p_level: Level) -> Topology {
        let (nodes, gpus): (Vec<_>, Vec<_>) = ranks.iter().copied().unzip();
        let describe = || {
            Ok(gpus
                .iter()
                .map(|&gpu| self.probe.gpu(&address(gpu)))
                .collect())
        };
        Topology::of_nodes(&nodes)
            .with_gpus(&gpus, Some(p2p_level), describe)
            .unwrap()
    }

    /// Ranks on these `gpus` with no `NCCL_P2P_LEVEL`. `change` adds what the driver would say.
    fn by_default(&self, gpus: &[usize], change: impl Fn(usize, &mut Gpu)) -> Topology {
        let describe = |&number: &usize| {
            let mut gpu = self.probe.gpu(&address(number));
            change(number, &mut gpu);
            gpu
        };
        let topology = Topology::of_nodes(&vec![(); gpus.len()]);
        (topology.with_gpus(gpus, None, || Ok(gpus.iter().map(describe).collect()))).unwrap()
    }

    fn alone(&self, gpus: &[usize], p2p_level: Level) -> Topology {
        let ranks = Vec::from_iter(gpus.iter().map(|&gpu| (0, gpu)));
        self.topology(&ranks, p2p_level)
    }
}

/// GPUs in an order that alternates between the sockets.
const MIXED: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The algorithms that serve an all-reduce of 1 KiB and one of 1 GiB.
fn choices(
    topology: &Topology,
    has_nvlink: bool,
    network: LinkKind,
    devices: &[&[String]],
) -> [String; 2] {
    let ranks = topology.gpus().len();
    let hardware = HardwareModel {
        sharing_processes: 0,
        gpus: ranks as u32,
        sm_budget: 132,
        cache_bytes: 50 << 20,
        lines_are_atomic: has_nvlink,
        has_network: topology.nodes().len() > 1,
    };
    let kind = |a, b| {
        if topology.leader(a) == topology.leader(b) {
            LinkKind::P2p
        } else {
            network
        }
    };
    let mut selector = Selector::new(
        &[],
        &Nodes::new(topology.nodes()).unwrap(),
        hardware,
        &Settings::default(),
        Purpose::Running,
    );
    selector.topology = TopologyModel::new(topology, hardware, kind, devices);
    [1 << 8, 1 << 28].map(|count| {
        let call = Call::without_buffers(Collective::AllReduce, count, DataType::F32);
        selector.search(None, &call).unwrap().candidate.name.clone()
    })
}

#[test]
fn gpus_on_nvswitches_keep_their_order_and_talk_to_all() {
    let topology = Node::with_nvswitches().alone(&MIXED, Level::Nvl);
    assert_eq!(topology.nodes(), [[0, 1, 2, 3, 4, 5, 6, 7]]);
    assert_eq!(topology.gpus()[0].nvlinks_to(&topology.gpus()[1]), 18);
    assert_eq!(topology.p2p_obstacle(0, 1), None);
    assert_eq!(
        choices(&topology, true, LinkKind::Tcp, &[&[][..]; 8]),
        ["oneshot", "allpairs"]
    );
}

#[test]
fn a_ring_crosses_between_two_pcie_islands_once_each_way() {
    let topology = Node::with_two_islands().alone(&MIXED, Level::Pxb);
    assert_eq!(topology.nodes(), [[0, 2, 4, 6, 1, 3, 5, 7]]);
    // The ring would be faster, but would round at every hop.
    assert_eq!(
        choices(&topology, false, LinkKind::Tcp, &[&[][..]; 8])[1],
        "allpairs"
    );
    assert_eq!(topology.p2p_obstacle(0, 2), None);
    let obstacle = topology.p2p_obstacle(0, 1).unwrap();
    assert!(
        obstacle.contains("is SYS, and NCCL_P2P_LEVEL is PXB"),
        "{obstacle}"
    );
}

#[test]
fn a_ring_stays_on_the_nvlinks_of_a_cube_mesh() {
    // As in a DGX-1: all pairs within each half, and each GPU with its twin in the other.
    let are_linked = |a: usize, b: usize| a != b && (a / 4 == b / 4 || a % 4 == b % 4);
    let node = Node::new(2, |gpu| {
        let peers = (0..8).filter(|&peer| are_linked(gpu, peer));
        peers.map(|peer| format!("0 {}\n", address(peer))).collect()
    });
    let ring = node.alone(&MIXED, Level::Sys).nodes().concat();
    let gpu = |place: usize| MIXED[ring[place % 8] as usize];
    assert!(
        (0..8).all(|place| are_linked(gpu(place), gpu(place + 1))),
        "{ring:?}"
    );
}

#[test]
fn two_nodes_of_one_gpu_and_two_devices_need_no_probe() {
    let topology = Topology::of_nodes(&["a", "b"]);
    let topology = topology
        .with_gpus(&[0, 1], None, || panic!("probed"))
        .unwrap();
    assert_eq!(topology.nodes(), [[0], [1]]);
    let devices = ["rocep1s0f1", "roceP2p1s0f1"].map(String::from);
    let [small, large] = choices(&topology, true, LinkKind::Verbs, &[&devices[..]; 2]);
    assert_eq!(small, "oneshot");
    assert_ne!(large, "hierarchical");
}

#[test]
fn nodes_with_a_device_for_each_gpu_use_them_all() {
    let ranks: Vec<_> = (0..16).map(|rank| (rank % 2, MIXED[rank / 2])).collect();
    let topology = Node::with_nvswitches().topology(&ranks, Level::Sys);
    let even = [0, 4, 8, 12, 2, 6, 10, 14];
    assert_eq!(topology.nodes(), [even, even.map(|rank| rank + 1)]);
    let names: Vec<_> = ranks
        .iter()
        .map(|(_, gpu)| [format!("mlx5_{gpu}")])
        .collect();
    let devices: Vec<_> = names.iter().map(|names| &names[..]).collect();
    assert_eq!(
        choices(&topology, true, LinkKind::Verbs, &devices)[1],
        "hierarchical"
    );
}

#[test]
fn ranks_of_one_gpu_keep_their_order_and_their_p2p_links() {
    let on_one =
        |level| Topology::of_nodes(&[(); 4]).with_gpus(&[7; 4], level, || panic!("probed"));
    for level in [None, Some(Level::Nvl)] {
        let topology = on_one(level).unwrap();
        assert_eq!(topology.nodes(), [[0, 1, 2, 3]]);
        assert!(topology.p2p_obstacle(0, 3).is_none() && topology.suits_ll128());
    }
    assert!(
        on_one(Some(Level::Loc))
            .unwrap()
            .p2p_obstacle(0, 3)
            .is_some()
    );
}

#[test]
fn fabric_manager_is_ready_once_every_gpu_is_registered() {
    let node = Node::empty();
    assert_eq!(node.probe.fabric_manager(), FabricManager::Unreported);
    let with = |states| {
        fs::write(node.root.path().join("fabric"), states).unwrap();
        format!("{:?}", node.probe.fabric_manager())
    };
    assert_eq!([with("0 0"), with("3 0\n3 0")], ["Unreported", "Ready"]);
    assert!(with("3 0\n2 0").contains("GPU 1 has not ended"));
    assert!(with("3 999\n3 0").contains("GPU 0 has failed with NVML's error 999"));
}

#[test]
fn a_node_without_sysfs_or_nvml_gets_a_topology_with_gaps() {
    let mut node = Node::empty();
    let topology = node.alone(&[3, 1, 3, 2], Level::Sys);
    assert_eq!(topology.nodes(), [[0, 2, 1, 3]]);
    assert_eq!(topology.p2p_obstacle(0, 1), None);
    let unknown = topology.gpus()[0].unknown.join("; ");
    assert!(
        unknown.contains("sysfs does not show") && unknown.contains("error 6"),
        "{unknown}"
    );

    node.probe = Probe::new(node.root.path(), "libabsent.so".as_ref());
    let topology = node.alone(&[0, 1], Level::Phb);
    assert!(topology.gpus()[0].unknown[1].contains("libabsent.so cannot be loaded"));
    assert!(topology.p2p_obstacle(0, 1).unwrap().contains("unknown"));
}

#[test]
fn by_default_peer_access_crosses_only_an_amd_cpu_between_two_gpus() {
    // GPUs 0 and 1 share a switch, 0 and 2 a CPU, and 0 and 4 neither.
    let node = Node::new(2, |_| String::new());
    for (gpus, has_amd_cpu, is_allowed) in [
        (&[0, 1, 4][..], false, true),
        (&[0, 2], false, false),
        (&[0, 4], false, false),
        (&[0, 4], true, true),
        (&[0, 4, 4], true, true),
        (&[0, 2, 4], true, false),
    ] {
        let topology = node.by_default(gpus, |_, gpu| gpu.has_amd_cpu = has_amd_cpu);
        assert_eq!(
            topology.p2p_obstacle(0, 1).is_none(),
            is_allowed,
            "{gpus:?}"
        );
        assert!(!topology.suits_ll128());
    }
    assert_eq!(node.alone(&[0, 4], Level::Sys).p2p_obstacle(0, 1), None);
}

#[test]
fn ll128_needs_nvlinks_and_one_architecture_before_sm_90() {
    let node = Node::with_nvswitches();
    for (architectures, suits) in [
        ([80, 80], true),
        ([80, 86], false),
        ([80, 90], false),
        ([90, 100], true),
    ] {
        let topology = node.by_default(&[0, 4], |number, gpu| gpu.sm = architectures[number / 4]);
        assert_eq!(topology.p2p_obstacle(0, 1), None);
        assert_eq!(topology.suits_ll128(), suits, "{architectures:?}");
    }
}

#[test]
fn without_nvml_the_drivers_report_keeps_peer_access_but_not_ll128() {
    let node = Node::empty();
    assert!(
        node.by_default(&[0, 1], |_, _| ())
            .p2p_obstacle(0, 1)
            .is_some()
    );
    let topology = node.by_default(&[0, 1], |number, gpu| {
        gpu.atomic_peers = vec![address(1 - number)]
    });
    assert_eq!(topology.nodes(), [[0, 1]]);
    assert!(topology.p2p_obstacle(0, 1).is_none() && !topology.suits_ll128());
}

#[test]
fn a_nodes_graph_has_the_switches_and_speeds_of_sysfs() {
    let node = Node::with_two_islands();
    let devices = node.root.path().join("bus/pci/devices");
    for (gpu, lanes) in [(0, "16\n"), (1, "4\n")] {
        let device = devices.join(address(gpu));
        fs::write(device.join("max_link_speed"), "32.0 GT/s PCIe\n").unwrap();
        fs::write(device.join("max_link_width"), lanes).unwrap();
    }
    let gpus = [1, 0, 2, 3, 4, 5, 6, 7].map(|gpu| node.probe.gpu(&address(gpu)));
    let card = devices.join(address(7)).canonicalize().unwrap();
    let card = card.with_file_name("0000:b0:00.0");
    fs::create_dir(&card).unwrap();
    let ports = [(card.as_path(), Some(25_000)); 2];
    let inventory = node.probe.inventory(&gpus, &ports).unwrap();
    let cluster = crate::selection::simulation::Cluster::of_inventory("node", inventory).unwrap();
    let fabric = cluster.fabric(24).unwrap();
    let link_of = |vertex| {
        let (edge, to) = fabric.graph().outgoing(vertex)[0];
        format!("{}: {}", fabric.name(to), fabric.graph().rate(edge))
    };
    let expected = [
        "node 0 PCIe 0000:11:00.0: 12",
        "node 0 PCIe 0000:11:00.0: 48",
        "node 1 PCIe 0000:21:00.0: 12",
        "node 0 PCIe 0000:21:00.0: 6.25",
    ];
    assert_eq!([0, 1, 12, 24].map(link_of), expected);
}
