//! The edges that counters and port channels give.
//!
//! Where one thread signals and one waits, the n-th wait follows the n-th signal. Where threads
//! share a counter or a port, their order may vary. Every edge that one run shows is then added on
//! trial, and those that the others do not force are removed until none is left to remove. The rest
//! hold in every run: the first to fail would be forced by edges that have held.

use std::collections::BTreeMap;

use super::budget::Budget;
use super::call::{Call, StepId, Thread};
use super::graph::{EdgeId, Graph, Node, Order, Question};
use super::plan::CounterId;
use super::progress::Tickets;
use crate::ir::Refusal;

struct Wait {
    /// The event after which it joins the queue, and its end.
    start: Node,
    end: Node,
    place: (StepId, usize),
    /// The edges on trial from each earlier signal.
    edges: Vec<EdgeId>,
}

/// What happens to one counter in one call.
#[derive(Default)]
struct History {
    /// Each signal, with the latest fenced one up to it.
    signals: Vec<(Node, Option<Node>)>,
    waits: Vec<Wait>,
}

#[derive(Default)]
struct Proxy {
    /// For each thread, the end of its last request of earlier calls.
    earlier: BTreeMap<Thread, Node>,
    /// For each thread, where it made each request of this call, and the request's end.
    requests: BTreeMap<Thread, Vec<(Node, Node)>>,
}

pub struct Queues<'a> {
    call: &'a Call<'a>,
    histories: Vec<History>,
    proxies: BTreeMap<CounterId, Proxy>,
    /// The finished histories of shared counters.
    shared: Vec<(CounterId, History)>,
    /// Edges between a proxy's requests, which hold if the requests were made in that order.
    requests: Vec<(EdgeId, Question)>,
}

impl<'a> Queues<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self {
            call,
            histories: Vec::from_iter(call.waits.iter().map(|_| History::default())),
            proxies: BTreeMap::new(),
            shared: Vec::new(),
            requests: Vec::new(),
        }
    }

    fn is_shared(&self, counter: CounterId) -> bool {
        self.call.signals[counter].is_shared || self.call.waits[counter].is_shared
    }

    pub fn signal(&mut self, counter: CounterId, node: Node, is_fenced: bool) {
        let signals = &mut self.histories[counter].signals;
        let fenced = is_fenced
            .then_some(node)
            .or(signals.last().and_then(|it| it.1));
        signals.push((node, fenced));
    }

    /// Adds the end of a wait that begins after `start`.
    pub fn wait(
        &mut self,
        graph: &mut Graph,
        counter: CounterId,
        start: Node,
        place: (StepId, usize),
        is_fenced: bool,
    ) -> Node {
        let (is_shared, has_surplus) = (self.is_shared(counter), self.call.has_surplus(counter));
        let History { signals, waits } = &mut self.histories[counter];
        let mut edges = Vec::new();
        let initial = self.call.plan.counters[counter].initial as usize;
        if has_surplus {
            // It orders nothing in the long run.
        } else if is_shared {
            edges.extend(signals.iter().map(|&(signal, fenced)| {
                match is_fenced && fenced == Some(signal) {
                    true => graph.edge(signal, Order::Fenced),
                    false => graph.edge(signal, Order::Relaxed),
                }
            }));
        } else if let Some(&(signal, fenced)) = waits
            .len()
            .checked_sub(initial)
            .and_then(|it| signals.get(it))
        {
            graph.edge(signal, Order::Relaxed);
            if let Some(fenced) = fenced.filter(|_| is_fenced) {
                graph.edge(fenced, Order::Fenced);
            }
        }
        let end = graph.node([start]);
        waits.push(Wait {
            start,
            end,
            place,
            edges,
        });
        end
    }

    /// Adds the start of a request that `thread` makes to a port's proxy at `made`.
    pub fn begin_request(
        &mut self,
        graph: &mut Graph,
        port: CounterId,
        thread: Thread,
        made: Node,
    ) -> Node {
        let proxy = self.proxies.entry(port).or_default();
        for (_, requests) in proxy.requests.iter().filter(|it| *it.0 != thread) {
            for &(earlier, end) in requests {
                self.requests.push((
                    graph.edge(end, Order::Fenced),
                    (earlier, made, Order::Relaxed),
                ));
            }
        }
        match proxy.requests.get(&thread).and_then(|own| own.last()) {
            Some(&(_, end)) => graph.node([made, end]),
            None => graph.node(proxy.earlier.values().copied().chain([made])),
        }
    }

    pub fn end_request(&mut self, port: CounterId, thread: Thread, made: Node, end: Node) {
        let proxy = self.proxies.entry(port).or_default();
        proxy.requests.entry(thread).or_default().push((made, end));
    }

    pub fn end_call(&mut self) {
        for counter in 0..self.histories.len() {
            let history = std::mem::take(&mut self.histories[counter]);
            if self.is_shared(counter) && !history.waits.is_empty() {
                self.shared.push((counter, history));
            }
        }
        for proxy in self.proxies.values_mut() {
            let requests = std::mem::take(&mut proxy.requests).into_iter();
            let last = requests.filter_map(|(thread, own)| Some((thread, own.last()?.1)));
            proxy.earlier.extend(last);
        }
    }

    /// Removes the edges on trial that some run breaks. Gives the last place that each wait on a
    /// shared counter can have.
    pub fn settle(self, graph: &mut Graph, budget: &mut Budget) -> Result<Tickets, Refusal> {
        let mut pairs = Vec::from_iter(self.requests.iter().map(|it| it.1));
        for (_, History { signals, waits }) in &self.shared {
            let events = (signals.len() + waits.len()) as u64;
            budget.fit(
                pairs.len() as u64 + events * events,
                "pairs of signals and waits",
            )?;
            let signals = signals.iter().map(|it| it.0);
            let starts = signals.clone().chain(waits.iter().map(|it| it.start));
            for end in signals.chain(waits.iter().map(|it| it.end)) {
                pairs.extend(starts.clone().map(|start| (end, start, Order::Relaxed)));
            }
        }
        loop {
            budget.hold(pairs.len() as u64, "pairs of signals and waits")?;
            let orders = graph.orders(&pairs, budget)?;
            let (of_requests, mut rest) = orders.split_at(self.requests.len());
            let (mut has_changed, mut tickets) = (false, Tickets::default());
            for (&(edge, _), &order) in self.requests.iter().zip(of_requests) {
                has_changed |= order == Order::None && graph.remove(edge);
            }
            for (counter, History { signals, waits }) in &self.shared {
                let (signals, events) = (signals.len(), signals.len() + waits.len());
                budget.spend((waits.len() * signals * signals) as u64)?;
                let table;
                (table, rest) = rest.split_at(events * events);
                let precedes = |a: usize, b: usize| table[a * events + b] != Order::None;
                let initial = self.call.plan.counters[*counter].initial as usize;
                for (this, wait) in (signals..).zip(waits) {
                    let served = (signals..events).filter(|&it| precedes(it, this)).count();
                    let later = (signals..events).filter(|&it| precedes(this, it)).count();
                    tickets.insert(wait.place, (waits.len() - later) as u64);
                    for (signal, &edge) in wait.edges.iter().enumerate() {
                        let could_serve =
                            |&it: &usize| !precedes(signal, it) && !precedes(this, it);
                        let others = (0..signals).filter(could_serve).count();
                        has_changed |= initial + others > served && graph.remove(edge);
                    }
                }
            }
            if !has_changed {
                return Ok(tickets);
            }
        }
    }
}
