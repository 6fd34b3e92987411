//! The wires between ranks, and what a schedule's transfers put on each.
//!
//! A transfer crosses every wire on its route, and transfers that share a wire share its rate. The
//! network itself and NVSwitches are taken to be as fast as everything that is plugged into them.
//!
//! A communicator knows only its ranks' places, and these imply the wires at a cost that does not grow
//! with the job. A simulation can put a link graph's edges in their stead.

use std::cmp::Ordering::Equal;
use std::fmt;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use crate::graph::{Edge, LinkGraph, Route};

/// The ticks from a result to its use on another node.
pub const NETWORK_TICKS: u32 = 2;

/// How one rank's data gets to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathKind {
    /// Through the memory of one GPU, or between CPU ranks of one node.
    Memory,
    /// Through NVSwitches, over so many NVLinks at each end.
    NvSwitch(u8),
    /// Over so many NVLinks that join the two GPUs.
    NvLink(u8),
    /// By peer access over PCIe.
    Pcie,
    /// Over PCIe to host memory, and over PCIe again from there.
    Host,
    /// Through a network device at each end.
    Network,
}

/// What one rank sits behind. Ranks of one node share whatever has the same number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The rank's node.
    pub node: u32,
    /// Its CPU socket.
    pub socket: u32,
    /// The GPUs that reach each other over PCIe without passing a CPU.
    pub island: u32,
    /// Its GPU.
    pub gpu: u32,
    /// Its network device. Devices that it stripes over count as one.
    pub device: u32,
}

/// What wires carry each way, in bytes per microsecond, and what the network adds, in microseconds.
#[derive(Clone, Copy, Debug)]
pub struct Speeds {
    /// One NVLink.
    pub nvlink: f64,
    /// A GPU's PCIe connection, an island's uplink, and the link between sockets.
    pub pcie: f64,
    /// One network device.
    pub network: f64,
    /// The time from a block's signal to its peer, over the network.
    pub network_latency: f64,
    /// What a proxy thread spends on each block's slice for each peer.
    pub message: f64,
    /// What a proxy thread spends for each peer on a call as a whole: its entry in the call log, and its credit.
    pub call_overhead: f64,
    /// What a proxy thread sends and receives in all, which is infinite unless it copies the payload.
    pub proxy: f64,
    /// Whether network links have their FIFOs in host memory, where a slice is whole before it goes on.
    pub network_is_staged: bool,
}

/// Where ranks are, and how each pair is joined.
#[derive(Clone, Debug)]
pub struct Wiring {
    places: Vec<Place>,
    /// Each rank's index among those of its node.
    indices: Vec<usize>,
    /// By sender, then by the index of a receiver on its node. It is empty if all share one memory.
    routes: Vec<Vec<PathKind>>,
    speeds: Speeds,
    graph: Option<Arc<LinkGraph>>,
    /// The microseconds of each of the graph's links, where they are known.
    latencies: Vec<Option<f64>>,
}

/// One direction of something that transfers may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Wire {
    node: u32,
    part: Part,
    is_inbound: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Part {
    Device(u32),
    Socket(u32),
    Island(u32),
    Pcie(u32),
    NvLinks(u32),
    Bridge(u32, u32),
    Edge(Edge),
}

impl Wire {
    /// The edge of a link graph that it is.
    pub fn edge(self) -> Option<Edge> {
        match self.part {
            Part::Edge(edge) => Some(edge),
            _ => None,
        }
    }
}

/// One class of chunks on its way from one rank to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hop {
    /// The tick in which its first slice moves.
    pub depth: u32,
    /// The sender.
    pub from: u32,
    /// The receiver.
    pub to: u32,
}

/// What a schedule puts on the wires. Times are microseconds, and those of wires are for each byte
/// of a class.
#[derive(Clone, Debug, Default)]
pub struct Load {
    /// The wire that has the most to do, and its time.
    pub busiest: Option<(Wire, f64)>,
    /// The most time that hops within nodes take on one wire.
    pub within_nodes: f64,
    /// The time of each depth's busiest wire, summed over the depths.
    pub critical: f64,
    /// The part of that in which the blocks' slices come one by one: on network hops, and behind them.
    pub critical_in_turn: f64,
    /// The time that each depth's network hops take to and from host memory, summed over the depths.
    pub staging: f64,
    /// The most time that a proxy spends on copies.
    pub copies: f64,
    /// What distance adds to the slowest chain of hops.
    pub latency: f64,
    /// The most that it adds to one hop.
    pub longest_hop: f64,
    /// What the busiest proxy spends on one slice.
    pub messages: f64,
    /// What the busiest proxy spends on the call as a whole.
    pub call_overhead: f64,
    /// Whether ranks that share a network device send equally much to each device of another node.
    pub sends_evenly: bool,
    /// Whether several ranks of one node send to the same rank of another.
    pub(super) has_fan_in: bool,
    /// Whether something leaves a node, and nothing leads back to it. A sender then goes on to the next
    /// call at once.
    pub(super) is_one_way: bool,
}

impl Load {
    /// The load of a call that overlaps with no other, if calls in a row may.
    pub fn alone(&self) -> Option<Self> {
        self.is_one_way.then_some(Self {
            is_one_way: false,
            ..*self
        })
    }
}

impl Wiring {
    /// Ranks in `places`, with the `route` from each to each other on its node.
    pub fn new(
        places: Vec<Place>,
        speeds: Speeds,
        route: impl Fn(usize, usize) -> PathKind,
    ) -> Self {
        let mut nodes = HashMap::<u32, Vec<usize>>::new();
        let mut indices = Vec::with_capacity(places.len());
        for (rank, place) in places.iter().enumerate() {
            let ranks = nodes.entry(place.node).or_default();
            indices.push(ranks.len());
            ranks.push(rank);
        }
        let routes_from = |(from, place): (usize, &Place)| {
            let to = |&to: &usize| match to == from {
                true => PathKind::Memory,
                false => route(from, to),
            };
            nodes[&place.node].iter().map(to).collect()
        };
        Self {
            routes: places.iter().enumerate().map(routes_from).collect(),
            indices,
            places,
            speeds,
            graph: None,
            latencies: Vec::new(),
        }
    }

    /// Ranks that all share one memory.
    pub fn flat(ranks: usize, speeds: Speeds) -> Self {
        Self {
            places: vec![Place::default(); ranks],
            indices: (0..ranks).collect(),
            routes: Vec::new(),
            speeds,
            graph: None,
            latencies: Vec::new(),
        }
    }

    /// The same ranks as the GPUs of `graph`, whose links have these `latencies`. A pair whose route
    /// has none keeps that of its kind of path.
    pub fn over(self, graph: Arc<LinkGraph>, latencies: Vec<Option<f64>>) -> Self {
        Self {
            graph: Some(graph),
            latencies,
            ..self
        }
    }

    /// Notes that network links have their FIFOs in host memory.
    pub fn stage_network(&mut self) {
        self.speeds.network_is_staged = true;
    }

    /// The bytes that a network device sends in the time that a hop over it takes anyway.
    pub fn bytes_in_flight(&self) -> f64 {
        self.speeds.network * self.speeds.network_latency
    }

    /// Whether the proxies copy what crosses the network.
    pub fn copies_payload(&self) -> bool {
        self.speeds.proxy.is_finite()
    }

    /// The ranks that have the same network device as `rank`, in order and with itself.
    pub fn device_sharers(&self, rank: usize) -> impl Iterator<Item = usize> {
        let own = self.device(rank as u32);
        (0..self.places.len()).filter(move |&other| self.device(other as u32) == own)
    }

    /// Whether a network link joins two ranks.
    pub fn is_network(&self, from: u32, to: u32) -> bool {
        self.route(from, to) == PathKind::Network
    }

    fn route(&self, from: u32, to: u32) -> PathKind {
        let (from, to) = (from as usize, to as usize);
        match self.routes.get(from) {
            _ if self.places[from].node != self.places[to].node => PathKind::Network,
            Some(routes) => routes[self.indices[to]],
            None => PathKind::Memory,
        }
    }

    /// What a signal takes more than between GPUs that are joined by NVLink.
    fn latency(&self, from: u32, to: u32, routes: &[Route]) -> f64 {
        let first = routes.iter().take(1).flat_map(|route| &route.edges);
        let stated = first.filter_map(|edge| self.latencies[edge.link()]);
        stated
            .reduce(|a, b| a + b)
            .unwrap_or(match self.route(from, to) {
                PathKind::Memory | PathKind::NvSwitch(_) | PathKind::NvLink(_) => 0.0,
                PathKind::Pcie => 0.5,
                // A poll of host memory takes about 2 us, and the store before it half of that.
                PathKind::Host => 3.0,
                PathKind::Network => self.speeds.network_latency,
            })
    }

    /// Calls `cross` with each wire between two ranks, and its rate. `routes` are theirs in the graph,
    /// where a wire that carries a part of their traffic counts as so much faster.
    fn follow(&self, from: u32, to: u32, routes: &[Route], mut cross: impl FnMut(Wire, f64)) {
        if let Some(graph) = &self.graph {
            let all: f64 = routes.iter().map(|route| route.amount).sum();
            for route in routes.iter().filter(|route| route.amount > 0.0) {
                for &edge in &route.edges {
                    let (node, part, is_inbound) = (0, Part::Edge(edge), false);
                    let wire = Wire {
                        node,
                        part,
                        is_inbound,
                    };
                    cross(wire, 1e3 * graph.bundle_rate(edge) * all / route.amount);
                }
            }
            return;
        }
        let (route, speeds) = (self.route(from, to), &self.speeds);
        let [sender, receiver] = [from, to].map(|rank| self.places[rank as usize]);
        for (place, is_inbound) in [(sender, false), (receiver, true)] {
            let node = place.node;
            let mut cross = |part, rate: f64| {
                if rate.is_finite() {
                    cross(
                        Wire {
                            node,
                            part,
                            is_inbound,
                        },
                        rate,
                    );
                }
            };
            match route {
                PathKind::Memory => {}
                PathKind::NvSwitch(links) => {
                    cross(Part::NvLinks(place.gpu), f64::from(links) * speeds.nvlink);
                }
                PathKind::NvLink(_) if is_inbound => {}
                PathKind::NvLink(links) => {
                    let bridge = Part::Bridge(sender.gpu, receiver.gpu);
                    cross(bridge, f64::from(links) * speeds.nvlink);
                }
                PathKind::Pcie | PathKind::Host => {
                    cross(Part::Pcie(place.gpu), speeds.pcie);
                    if route == PathKind::Host || sender.island != receiver.island {
                        cross(Part::Island(place.island), speeds.pcie);
                    }
                    if sender.socket != receiver.socket {
                        cross(Part::Socket(place.socket), speeds.pcie);
                    }
                }
                PathKind::Network => {
                    cross(Part::Pcie(place.gpu), speeds.pcie);
                    cross(Part::Device(place.device), speeds.network);
                }
            }
        }
    }

    /// What `hops` put on the wires.
    pub fn load(&self, hops: impl Iterator<Item = Hop>) -> Load {
        let mut hops: Vec<_> = hops.collect();
        hops.sort_unstable_by_key(|hop| hop.depth);
        let transfers = hops.iter().map(|hop| (hop.from, hop.to, 1.0));
        let routing = self.graph.as_ref().map(|graph| graph.route(transfers));
        let routes =
            |hop: &Hop| (routing.as_ref()).map_or(&[][..], |it| it.routes(hop.from, hop.to));
        let mut load = Load::default();
        self.add_wires(&mut load, &hops, routes);
        self.add_latencies(&mut load, &hops, routes);
        hops.retain(|hop| self.is_network(hop.from, hop.to));
        self.add_proxies(&mut load, &hops);
        load.sends_evenly = self.sends_evenly(&hops);
        load.has_fan_in = self.has_fan_in(&hops);
        load.is_one_way = !hops.is_empty() && self.is_one_way(&hops);
        if self.speeds.network_is_staged {
            load.staging = by_depth(&hops).map(|hops| self.staging(hops)).sum();
        }
        load
    }

    fn add_wires<'a>(&self, load: &mut Load, hops: &[Hop], routes: impl Fn(&Hop) -> &'a [Route]) {
        let [mut totals, mut local] = [(); 2].map(|()| HashMap::<Wire, f64>::new());
        // For one depth: each wire's time, the network hops' part of that, and the part of other hops
        // whose senders are behind a network hop.
        let mut times = HashMap::<Wire, [f64; 3]>::new();
        let mut is_behind = vec![false; self.places.len()];
        // The time over which the network has spread out the blocks. On a slower wire they meet again.
        let mut spread = 0.0;
        for hops in by_depth(hops) {
            for hop in hops {
                let is_local = !self.is_network(hop.from, hop.to);
                self.follow(hop.from, hop.to, routes(hop), |wire, rate| {
                    let [time, remote, behind] = times.entry(wire).or_default();
                    *time += 1.0 / rate;
                    match is_local {
                        true => *local.entry(wire).or_default() += 1.0 / rate,
                        false => *remote += 1.0 / rate,
                    }
                    if is_local && is_behind[hop.from as usize] {
                        *behind += 1.0 / rate;
                    }
                });
            }
            let busiest = (times.values()).max_by(|a, b| a.partial_cmp(b).unwrap_or(Equal));
            let [time, remote, behind] = busiest.copied().unwrap_or_default();
            load.critical += time;
            load.critical_in_turn += remote + behind.min(spread);
            for (wire, [time, remote, _]) in times.drain() {
                *totals.entry(wire).or_default() += time;
                spread = remote.max(spread);
            }
            let leads_on =
                |it: &&Hop| is_behind[it.from as usize] || self.is_network(it.from, it.to);
            for hop in Vec::from_iter(hops.iter().filter(leads_on)) {
                is_behind[hop.to as usize] = true;
            }
        }
        load.busiest = (totals.into_iter()).max_by(|a, b| a.1.total_cmp(&b.1).then(b.0.cmp(&a.0)));
        load.within_nodes = local.into_values().fold(0.0, f64::max);
    }

    fn add_latencies<'a>(
        &self,
        load: &mut Load,
        hops: &[Hop],
        routes: impl Fn(&Hop) -> &'a [Route],
    ) {
        // A rank's tick waits for all that is due there by then.
        let mut delays = vec![0.0; self.places.len()];
        // The depth at which each hop under way is due, its receiver, and its delay.
        let mut under_way = Vec::<(u32, usize, f64)>::new();
        for hops in by_depth(hops) {
            for (_, to, delay) in under_way.extract_if(.., |it| it.0 <= hops[0].depth) {
                delays[to] = delay.max(delays[to]);
            }
            for hop in hops {
                let ticks = match self.is_network(hop.from, hop.to) {
                    true => NETWORK_TICKS,
                    false => 1,
                };
                let latency = self.latency(hop.from, hop.to, routes(hop));
                let delay = delays[hop.from as usize] + latency;
                under_way.push((hop.depth + ticks, hop.to as usize, delay));
                load.latency = load.latency.max(delay);
                load.longest_hop = load.longest_hop.max(latency);
            }
        }
    }

    /// Adds the busiest proxy's work for `hops` that cross the network.
    fn add_proxies(&self, load: &mut Load, hops: &[Hop]) {
        let mut partners = vec![HashSet::new(); self.places.len()];
        let mut proxied = vec![0.0; self.places.len()];
        for [end, other] in hops
            .iter()
            .flat_map(|it| [[it.from, it.to], [it.to, it.from]])
        {
            partners[end as usize].insert(other);
            proxied[end as usize] += 1.0;
        }
        let partners = partners.iter().map(HashSet::len).max().unwrap_or(0);
        load.messages = partners as f64 * self.speeds.message;
        load.call_overhead = partners as f64 * self.speeds.call_overhead;
        load.copies = proxied.into_iter().fold(0.0, f64::max) / self.speeds.proxy;
    }

    /// A rank's network device, told from those of other nodes.
    fn device(&self, rank: u32) -> (u32, u32) {
        let place = self.places[rank as usize];
        (place.node, place.device)
    }

    fn sends_evenly(&self, hops: &[Hop]) -> bool {
        let mut sharers = HashMap::<_, u32>::new();
        for rank in 0..self.places.len() as u32 {
            *sharers.entry(self.device(rank)).or_default() += 1;
        }
        // By the device that they go to: the hops from each rank, and those from each device.
        let (mut of_ranks, mut of_devices) = (HashMap::<_, u32>::new(), HashMap::<_, u32>::new());
        for &Hop { from, to, .. } in hops {
            *of_ranks.entry((from, self.device(to))).or_default() += 1;
            *of_devices
                .entry((self.device(from), self.device(to)))
                .or_default() += 1;
        }
        of_ranks.into_iter().all(|((from, to), own)| {
            own * sharers[&self.device(from)] == of_devices[&(self.device(from), to)]
        })
    }

    fn has_fan_in(&self, hops: &[Hop]) -> bool {
        let mut senders = HashMap::new();
        hops.iter().any(|hop| {
            let node = self.places[hop.from as usize].node;
            *senders.entry((node, hop.to)).or_insert(hop.from) != hop.from
        })
    }

    /// Whether network `hops` make no cycle among the nodes.
    fn is_one_way(&self, hops: &[Hop]) -> bool {
        let node = |rank: u32| self.places[rank as usize].node;
        let mut pairs = HashSet::from_iter(hops.iter().map(|hop| (node(hop.from), node(hop.to))));
        while !pairs.is_empty() {
            let (receivers, before) =
                (HashSet::from_iter(pairs.iter().map(|it| it.1)), pairs.len());
            pairs.retain(|(from, _)| receivers.contains(from));
            if pairs.len() == before {
                return false;
            }
        }
        true
    }

    /// The time that the network `hops` of one depth take out of their busiest GPU, and into theirs.
    fn staging(&self, hops: &[Hop]) -> f64 {
        let busiest = |end: fn(&Hop) -> u32| {
            let mut counts = HashMap::<(u32, u32), f64>::new();
            for place in hops.iter().map(|hop| self.places[end(hop) as usize]) {
                *counts.entry((place.node, place.gpu)).or_default() += 1.0;
            }
            counts.into_values().fold(0.0, f64::max)
        };
        (busiest(|hop| hop.from) + busiest(|hop| hop.to)) / self.speeds.pcie
    }
}

/// The hops of each depth, given all in that order.
fn by_depth(hops: &[Hop]) -> impl Iterator<Item = &[Hop]> {
    hops.chunk_by(|a, b| a.depth == b.depth)
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let way = if self.is_inbound { "into" } else { "out of" };
        match self.part {
            Part::Device(device) => write!(f, "network device {device} {way}"),
            Part::Socket(socket) => write!(f, "the link {way} socket {socket} of"),
            Part::Island(island) => write!(f, "the PCIe uplink {way} island {island} of"),
            Part::Pcie(gpu) => write!(f, "PCIe {way} GPU {gpu} of"),
            Part::NvLinks(gpu) => write!(f, "NVLink {way} GPU {gpu} of"),
            Part::Bridge(from, to) => write!(f, "NVLink from GPU {from} to GPU {to} of"),
            Part::Edge(edge) => return write!(f, "link {}", edge.link()),
        }?;
        write!(f, " node {}", self.node)
    }
}
