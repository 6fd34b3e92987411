//! Puts the traffic between GPUs on a graph's links.
//!
//! A schedule says who sends to whom, and not by which way. A pair's routes lead through switches,
//! or through as few GPUs as possible if there is no other way. Its *first* route is the one on
//! which a byte spends the least time. Balancing moves traffic to the others until the busiest edge
//! has the least to do: each edge gets a price that grows exponentially with its time, and each pair
//! in turn evens out the prices of its routes. The prices also prove how close that has come.

use std::collections::BTreeMap;

use super::links::{Edge, LinkGraph};
use super::paths::Paths;

/// Balancing ends once the busiest edge is proved to be this close to the least possible.
const TOLERANCE: f64 = 5e-4;
/// It also ends after so many visits to pairs and edges, which only graphs of hundreds of GPUs reach.
const MOST_WORK: usize = 1 << 27;
/// How steeply prices grow in each stage. Gentle ones move much traffic, and steep ones are exact.
const STEEPNESSES: [f64; 6] = [16.0, 64.0, 256.0, 1024.0, 4096.0, 16384.0];
const SWEEPS_OF_A_STAGE: usize = 64;

/// One way from a GPU to another.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// Its edges, in order. Each stands for its [bundle](LinkGraph::bundle).
    pub edges: Box<[Edge]>,
    /// How much of the pair's traffic takes it.
    pub amount: f64,
}

/// What one GPU sends.
#[derive(Clone, Debug, Default)]
struct Sender {
    /// In ascending order.
    receivers: Vec<u32>,
    /// For each receiver.
    routes: Vec<Vec<Route>>,
}

/// The routes of some traffic, and the load on each edge. A time is an amount over a rate.
#[derive(Clone, Debug)]
pub struct Routing<'a> {
    graph: &'a LinkGraph,
    senders: Vec<Sender>,
    /// By bundle.
    loads: Vec<f64>,
}

impl LinkGraph {
    /// Puts each pair's traffic on its first route. A transfer is a sender, a receiver and an amount.
    /// Those that do not join two of the GPUs are left out.
    pub fn route_directly(&self, transfers: impl Iterator<Item = (u32, u32, f64)>) -> Routing<'_> {
        let mut amounts = vec![BTreeMap::<u32, f64>::new(); self.gpus() as usize];
        for (from, to, amount) in transfers {
            if from != to && self.is_gpu(from.max(to)) {
                *amounts[from as usize].entry(to).or_default() += amount;
            }
        }
        let prices = Vec::from_iter(self.edges().map(|edge| 1.0 / self.bundle_rate(edge)));
        let mut loads = vec![0.0; prices.len()];
        let senders = (0..).zip(amounts).map(|(from, amounts)| {
            let receivers = Vec::from_iter(amounts.keys().copied());
            let paths = Paths::new(self, from, &receivers, &prices);
            let routes = amounts.into_iter().map(|(to, amount)| {
                let edges = path(&paths, to);
                for edge in &edges {
                    loads[edge.index()] += amount;
                }
                vec![Route { edges, amount }]
            });
            let routes = routes.collect();
            Sender { receivers, routes }
        });
        Routing {
            graph: self,
            senders: senders.collect(),
            loads,
        }
    }

    /// The same, and then spreads it over all routes so that the busiest edge has the least to do.
    pub fn route(&self, transfers: impl Iterator<Item = (u32, u32, f64)>) -> Routing<'_> {
        self.route_directly(transfers).balanced()
    }
}

fn path(paths: &Paths, to: u32) -> Box<[Edge]> {
    let mut edges = Box::from_iter(paths.backwards(to));
    edges.reverse();
    edges
}

impl Routing<'_> {
    /// A pair's routes, beginning with its first, which may be unused. Empty if it has no traffic.
    pub fn routes(&self, from: u32, to: u32) -> &[Route] {
        let of = |sender: &'_ Sender| sender.receivers.binary_search(&to).ok();
        let found = (self.senders.get(from as usize)).and_then(|it| Some(&it.routes[of(it)?]));
        found.map_or(&[], Vec::as_slice)
    }

    /// The amount that crosses an edge.
    pub fn load(&self, edge: Edge) -> f64 {
        let part = self.graph.rate(edge) / self.graph.bundle_rate(edge);
        part * self.loads[self.graph.bundle(edge).index()].max(0.0)
    }

    /// The first of the edges that have the most to do, and its time, unless all are idle.
    pub fn busiest(&self) -> Option<(Edge, f64)> {
        let times =
            (self.graph.edges()).map(|edge| (edge, self.load(edge) / self.graph.rate(edge)));
        let busiest = times.min_by(|a, b| b.1.total_cmp(&a.1));
        busiest.filter(|&(_, time)| time > 0.0)
    }

    /// The GB/s of a call whose larger buffer has the amount 1.
    pub fn algbw(&self) -> Option<f64> {
        self.busiest().map(|(_, time)| 1.0 / time)
    }

    /// Spreads the traffic, unless that gains nothing.
    pub fn balanced(self) -> Self {
        let Some((_, unbalanced)) = self.busiest() else {
            return self;
        };
        let mut bound = self.bound(&Prices::new(&self, STEEPNESSES[STEEPNESSES.len() - 1]));
        let is_least = |time: f64, bound: f64| time <= bound * (1.0 + TOLERANCE);
        if is_least(unbalanced, bound) {
            return self;
        }
        let work_of = |it: &Sender| 8 * it.receivers.len() + self.graph.vertices();
        let sweep_work: usize = self.senders.iter().map(work_of).sum();
        let sweeps = (MOST_WORK / sweep_work / STEEPNESSES.len()).clamp(1, SWEEPS_OF_A_STAGE);
        let (mut spread, mut time) = (self.clone(), unbalanced);
        'stages: for steepness in STEEPNESSES {
            for sweep in 1..=sweeps {
                let mut prices = Prices::new(&spread, steepness);
                let gain = spread.sweep(&mut prices);
                time = spread.busiest().map_or(time, |it| it.1);
                let is_settled = gain < 0.01;
                if is_settled || sweep.is_power_of_two() {
                    bound = bound.max(spread.bound(&prices));
                }
                if is_least(time, bound) {
                    break 'stages;
                } else if is_settled {
                    break;
                }
            }
        }
        if is_least(unbalanced, time) {
            self
        } else {
            spread
        }
    }

    /// A time below which no routing gets: by duality, the traffic's least price over the capacity's.
    fn bound(&self, prices: &Prices) -> f64 {
        let mut traffic = 0.0;
        for (from, sender) in (0..).zip(&self.senders) {
            let paths = Paths::new(self.graph, from, &sender.receivers, &prices.by_edge);
            for (&to, routes) in sender.receivers.iter().zip(&sender.routes) {
                let amount: f64 = routes.iter().map(|route| route.amount).sum();
                traffic += amount * prices.of(paths.backwards(to));
            }
        }
        let capacity =
            |edge: Edge| prices.by_edge[self.graph.bundle(edge).index()] * self.graph.rate(edge);
        traffic / self.graph.edges().map(capacity).sum::<f64>()
    }

    /// Lets each pair move traffic to its cheapest route. Tells the most that this changed the
    /// logarithm of a price.
    fn sweep(&mut self, prices: &mut Prices) -> f64 {
        let mut gain = 0.0_f64;
        for (from, sender) in (0..).zip(&mut self.senders) {
            let paths = Paths::new(self.graph, from, &sender.receivers, &prices.by_edge);
            for (&to, routes) in sender.receivers.iter().zip(&mut sender.routes) {
                let is_it =
                    |route: &Route| route.edges.iter().rev().copied().eq(paths.backwards(to));
                let cheapest = routes.iter().position(is_it).unwrap_or_else(|| {
                    let (edges, amount) = (path(&paths, to), 0.0);
                    routes.push(Route { edges, amount });
                    routes.len() - 1
                });
                for other in 0..routes.len() {
                    if let Ok([from, to]) = routes.get_disjoint_mut([other, cheapest]) {
                        gain = gain.max(prices.even_out(from, to, &mut self.loads));
                    }
                }
                let mut is_first = true;
                routes.retain(|route| std::mem::take(&mut is_first) || route.amount > 0.0);
            }
        }
        gain
    }
}

/// What one more unit on each edge costs.
struct Prices<'a> {
    graph: &'a LinkGraph,
    by_edge: Vec<f64>,
    /// The busiest edge's time.
    scale: f64,
    steepness: f64,
}

impl<'a> Prices<'a> {
    fn new(routing: &Routing<'a>, steepness: f64) -> Self {
        let mut prices = Self {
            graph: routing.graph,
            by_edge: Vec::new(),
            scale: routing.busiest().map_or(1.0, |it| it.1),
            steepness,
        };
        let edges = routing.graph.edges();
        prices.by_edge = edges
            .map(|it| prices.at(it, routing.loads[it.index()]))
            .collect();
        prices
    }

    fn at(&self, edge: Edge, load: f64) -> f64 {
        let rate = self.graph.bundle_rate(edge);
        let exponent = self.steepness * (load / rate / self.scale - 1.0);
        exponent.clamp(-60.0, 300.0).exp() / rate
    }

    fn of(&self, edges: impl Iterator<Item = Edge>) -> f64 {
        edges.map(|edge| self.by_edge[edge.index()]).sum()
    }

    /// Moves traffic between two routes of a pair, towards equal prices, if `from` costs more. Tells
    /// how much the logarithm of its price fell.
    fn even_out(&mut self, from: &mut Route, to: &mut Route, loads: &mut [f64]) -> f64 {
        fn own<'r>(route: &'r Route, other: &'r Route) -> impl Iterator<Item = Edge> + Clone {
            let edges = route.edges.iter().copied();
            edges.filter(|edge| !other.edges.contains(edge))
        }
        let (losing, gaining) = (own(from, to), own(to, from));
        let (high, low) = (self.of(losing.clone()), self.of(gaining.clone()));
        if from.amount <= 0.0 || high <= low * (1.0 + 1e-4) {
            return 0.0;
        }
        // Newton's step for the logarithms of the two prices, halved while it goes too far.
        let growth = |edge: Edge| self.by_edge[edge.index()] / self.graph.bundle_rate(edge);
        let slope = losing.clone().map(growth).sum::<f64>() / high
            + gaining.clone().map(growth).sum::<f64>() / low;
        let step = (high / low).ln() / slope * self.scale / self.steepness;
        let mut amount = step.min(from.amount);
        let after = |edge: Edge, change: f64| self.at(edge, loads[edge.index()] + change);
        let lowered = |amount: f64| losing.clone().map(|it| after(it, -amount)).sum::<f64>();
        let raised = |amount: f64| gaining.clone().map(|it| after(it, amount)).sum::<f64>();
        while raised(amount) > lowered(amount) * (high / low).sqrt().min(1.1) {
            amount /= 2.0;
        }
        let gain = (high / lowered(amount)).ln();
        let changes =
            (losing.map(|edge| (edge, -amount))).chain(gaining.map(|edge| (edge, amount)));
        for (edge, change) in changes {
            loads[edge.index()] += change;
            self.by_edge[edge.index()] = self.at(edge, loads[edge.index()]);
        }
        from.amount -= amount;
        to.amount += amount;
        gain
    }
}
