use super::*;

const PROTOCOL: ProtocolCosts = ProtocolCosts {
    idle_tick: 0.0,
    start: 2.0,
    hop: 1.0,
    tick: 0.0,
    paced_tick: 0.0,
    inflation: 1.0,
    block_rate: 1e5,
    read_bias: 0.0,
    network_start: 0.0,
    network_hop: 0.0,
    network_tick: 0.0,
};
const MACHINE: CostModel = CostModel {
    memory_rate: 1e9,
    cache_rate: 1e9,
    cache_bytes: 1e7,
    devices: 4,
    block: 0.0,
    access: 0.0,
    overlapping_blocks: 64,
    cold_start: 0.0,
};
const SPEEDS: Speeds = Speeds {
    nvlink: 4096.0,
    pcie: 2048.0,
    network: 1024.0,
    network_latency: 10.0,
    message: 0.0,
    call_overhead: 0.0,
    proxy: f64::INFINITY,
    network_is_staged: false,
};

/// The load of hops, each a depth, a sender and a receiver, on two nodes of two ranks.
fn load(within: PathKind, place: fn(u32) -> Place, hops: &[(u32, u32, u32)]) -> Load {
    let places = (0..4).map(|rank| Place {
        node: rank / 2,
        ..place(rank % 2)
    });
    let route = |from, to| {
        if from / 2 == to / 2 {
            within
        } else {
            PathKind::Network
        }
    };
    let hops = hops
        .iter()
        .map(|&(depth, from, to)| Hop { depth, from, to });
    Wiring::new(places.collect(), SPEEDS, route).load(hops)
}

fn own_gpu(gpu: u32) -> Place {
    Place {
        gpu,
        island: gpu,
        ..Place::default()
    }
}

/// The busiest wire, and the bytes of a class that it moves in a microsecond.
fn bottleneck(load: &Load) -> String {
    let (wire, time) = load.busiest.unwrap();
    format!("{wire}: {}", 1.0 / time)
}

#[test]
fn ranks_share_a_network_device_unless_each_has_its_own() {
    let both = [(0, 0, 2), (0, 1, 3)];
    let shared = load(PathKind::NvSwitch(1), own_gpu, &both);
    assert_eq!(bottleneck(&shared), "network device 0 out of node 0: 512");
    let own_device = |device| Place {
        device,
        ..own_gpu(device)
    };
    let apart = load(PathKind::NvSwitch(1), own_device, &both);
    assert_eq!(bottleneck(&apart), "network device 0 out of node 0: 1024");
}

#[test]
fn ranks_of_one_gpu_share_its_pcie_connection_for_host_links_only() {
    let (swap, one_gpu) = ([(0, 0, 1), (0, 1, 0)], |_| Place::default());
    assert!(bottleneck(&load(PathKind::Host, one_gpu, &swap)).ends_with(": 1024"));
    assert!(bottleneck(&load(PathKind::Host, own_gpu, &swap)).ends_with(": 2048"));
    assert_eq!(load(PathKind::Memory, one_gpu, &swap).busiest, None);
}

#[test]
fn a_chain_pays_for_the_network_hops_on_it_and_fills_with_slices() {
    let chain = load(
        PathKind::NvLink(1),
        own_gpu,
        &[(0, 0, 2), (2, 2, 3), (3, 3, 1)],
    );
    let side_by_side = load(PathKind::NvLink(1), own_gpu, &[(0, 0, 2), (1, 3, 1)]);
    assert_eq!((chain.latency, side_by_side.latency), (20.0, 10.0));
    let time = |slices| {
        let run = Run {
            class_bytes: 4096e3,
            slice_bytes: 4096e3 / f64::from(slices),
            slices,
            blocks: 1,
            paced: false,
            calls_in_flight: 1,
        };
        let workload = Workload {
            hops: 3,
            ..Workload::default()
        };
        workload.predict(&run, &chain, &PROTOCOL, &MACHINE).round()
    };
    assert_eq!([time(1), time(1000)], [25.0 + 9000.0, 25.0 + 4005.0]);
}

#[test]
fn a_hop_does_not_wait_for_one_that_is_still_on_the_network() {
    let latency = |depth| load(PathKind::Memory, own_gpu, &[(0, 0, 2), (depth, 2, 0)]).latency;
    assert_eq!([1, 2, 3].map(latency), [10.0, 20.0, 20.0]);
}

/// The microseconds for a class of 4,096,000 bytes, in one slice for each of `blocks`.
fn network_time(load: &Load, blocks: u32) -> f64 {
    let run = Run {
        class_bytes: 4096e3,
        slice_bytes: 4096e3 / f64::from(blocks),
        slices: 1,
        blocks,
        paced: false,
        calls_in_flight: 1,
    };
    let workload = Workload {
        network_classes: 1,
        ..Workload::default()
    };
    (workload.predict(&run, load, &PROTOCOL, &MACHINE) - load.latency - PROTOCOL.start).round()
}

#[test]
fn ranks_send_evenly_only_if_they_do_so_to_each_device() {
    let is_even = |devices: u32, hops: &[(u32, u32)]| {
        let place = |rank: u32| Place {
            node: rank / 2,
            device: rank % devices,
            ..Place::default()
        };
        let wiring = Wiring::new((0..6).map(place).collect(), SPEEDS, |_, _| PathKind::Memory);
        let hops = hops.iter().map(|&(from, to)| Hop { depth: 0, from, to });
        wiring.load(hops).sends_evenly
    };
    assert!(is_even(1, &[(0, 2), (1, 3), (0, 1)]));
    assert!(is_even(1, &[(0, 2), (1, 2)]));
    assert!(!is_even(1, &[(0, 2), (0, 3)]));
    assert!(!is_even(1, &[(0, 2), (0, 2), (1, 3)]));
    assert!(!is_even(1, &[(0, 2), (1, 4)]));
    assert!(is_even(2, &[(0, 2), (1, 4)]));

    let places = [(0, 0), (0, 0), (1, 0), (1, 1)].map(|(node, device)| Place {
        node,
        device,
        ..Place::default()
    });
    let wiring = Wiring::new(places.into(), SPEEDS, |_, _| PathKind::Memory);
    let apart = [(0, 2), (1, 3)].map(|(from, to)| Hop { depth: 0, from, to });
    assert!(!wiring.load(apart.into_iter()).sends_evenly);
}

#[test]
fn senders_that_meet_at_one_rank_take_a_little_longer() {
    let time = |hops: &[_]| network_time(&load(PathKind::Memory, own_gpu, hops), 1);
    assert_eq!(time(&[(0, 0, 3), (0, 1, 2)]), 8000.0);
    assert_eq!(time(&[(0, 0, 2), (0, 0, 3)]), 8000.0);
    assert_eq!(time(&[(0, 0, 2), (0, 1, 2)]), 8480.0);
}

#[test]
fn a_second_network_hop_waits_only_for_the_first_blocks_slice() {
    let chain = load(PathKind::Memory, own_gpu, &[(0, 0, 2), (2, 2, 1)]);
    let times = [1, 4].map(|blocks| network_time(&chain, blocks));
    assert_eq!(times, [8000.0, 5000.0]);
}

#[test]
fn a_hop_behind_the_network_takes_the_blocks_in_turn_and_one_ahead_of_it_does_not() {
    let time = |hops: &[_]| network_time(&load(PathKind::NvLink(1), own_gpu, hops), 4);
    assert_eq!(time(&[(0, 0, 2), (2, 2, 3)]), 4000.0 + 1000.0 / 4.0);
    assert_eq!(time(&[(0, 1, 0), (1, 0, 2)]), 1000.0 + 4000.0);
    assert_eq!(time(&[(0, 0, 2), (1, 0, 1)]), 4000.0 + 1000.0);
}

#[test]
fn calls_share_a_latency_only_if_nothing_returns_to_a_node() {
    let time = |hops: &[_], is_symmetric| {
        let run = Run {
            class_bytes: 0.0,
            slice_bytes: 0.0,
            slices: 1,
            blocks: 1,
            paced: false,
            calls_in_flight: 5,
        };
        let workload = Workload {
            network_classes: 1,
            is_symmetric,
            ..Workload::default()
        };
        let load = load(PathKind::Memory, own_gpu, hops);
        workload.predict(&run, &load, &PROTOCOL, &MACHINE) - PROTOCOL.start
    };
    let (onward, crosswise) = ([(0, 0, 2), (0, 1, 3)], [(0, 0, 2), (0, 3, 1)]);
    assert_eq!(
        [
            time(&onward, false),
            time(&onward, true),
            time(&crosswise, false)
        ],
        [2.0, 10.0, 10.0]
    );
}

#[test]
fn staging_adds_pcie_at_both_ends_and_a_proxy_copies_both_ways() {
    let places = [0, 1].map(|node| Place {
        node,
        ..Place::default()
    });
    let swap = [(0, 1), (1, 0)].map(|(from, to)| Hop { depth: 0, from, to });
    let wiring = |speeds| Wiring::new(places.into(), speeds, |_, _| PathKind::Memory);
    let time = |wiring: &Wiring| network_time(&wiring.load(swap.into_iter()), 1);
    let mut plain = wiring(SPEEDS);
    assert_eq!(time(&plain), 4000.0);
    plain.stage_network();
    assert_eq!(time(&plain), 4000.0 + 2.0 * 2000.0);
    let proxy = 8.0;
    assert_eq!(time(&wiring(Speeds { proxy, ..SPEEDS })), 1_024_000.0);
}
