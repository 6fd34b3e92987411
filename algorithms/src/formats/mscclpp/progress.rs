//! Finds one order in which the steps of a call can run, or says who waits for ever.
//!
//! A block runs one whole step at a time here. Its threads are never held up longer than that, so
//! what finishes here finishes on a GPU. Later calls start with the same counts or higher ones.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::budget::Budget;
use super::call::{Call, StepId};
use super::plan::{CounterId, Kind, Operand};
use crate::ir::{Culprit, Faults, Finding, Rank, Refusal, Verdict};

/// For a step and a thread that waits in it, the place of that wait in its counter's queue, from 1.
pub type Tickets = HashMap<(StepId, usize), u64>;

enum Obstacle<'a> {
    Counter(CounterId, u64),
    Packets(&'a Operand, usize),
    Barrier(u32, u32),
}

#[derive(Default)]
struct Barrier {
    /// The first step of each block that uses it.
    users: BTreeMap<usize, StepId>,
    arrived: Vec<StepId>,
}

struct Progress<'a> {
    call: &'a Call<'a>,
    /// Each block's next step, and whether it has begun it.
    next: Vec<(StepId, bool)>,
    signalled: Vec<u64>,
    queued: Vec<u64>,
    tickets: Tickets,
    has_packets: Vec<bool>,
    barriers: BTreeMap<(Rank, u32), Barrier>,
    order: Vec<StepId>,
    work: u64,
}

/// Waits that are not in `tickets` are served as they come. The steps of a barrier are adjacent.
pub fn order(call: &Call, tickets: Tickets, budget: &mut Budget) -> Result<Vec<StepId>, Refusal> {
    let mut progress = Progress {
        call,
        next: call
            .blocks
            .iter()
            .map(|steps| (steps.start, false))
            .collect(),
        signalled: Vec::from_iter(call.plan.counters.iter().map(|it| it.initial.into())),
        queued: vec![0; call.plan.counters.len()],
        tickets,
        has_packets: vec![false; call.cells],
        barriers: barriers(call)?,
        order: Vec::with_capacity(call.steps.len()),
        work: 0,
    };
    let mut running = Vec::from_iter(0..call.blocks.len());
    loop {
        let done = progress.order.len();
        running.retain(|&block| progress.advance(block));
        budget.spend(std::mem::take(&mut progress.work))?;
        if progress.order.len() == done {
            break;
        }
    }
    progress.explain(&running)?;
    Ok(progress.order)
}

/// A barrier that more blocks use than it joins is a race for its places.
fn barriers(call: &Call) -> Result<BTreeMap<(Rank, u32), Barrier>, Refusal> {
    let uses = (call.steps.iter().enumerate()).filter_map(|(step, it)| match it.op.kind {
        Kind::Barrier {
            id,
            blocks: blocks @ 2..,
        } => Some((step, it, (it.op.name.rank, id), blocks)),
        _ => None,
    });
    let mut barriers = BTreeMap::<_, Barrier>::new();
    for (id, step, key, _) in uses.clone() {
        barriers
            .entry(key)
            .or_default()
            .users
            .entry(step.block)
            .or_insert(id);
    }
    let mut faults = Faults::default();
    for (_, step, key, blocks) in uses {
        let users = &barriers[&key].users;
        if users.len() > blocks as usize
            && let Some((_, &other)) = users.iter().rfind(|(block, _)| **block != step.block)
        {
            faults.add(Culprit::default(), || {
                let (id, users, other) = (key.1, users.len(), &call.steps[other]);
                step.op.name.finding(format!(
                    "joins {blocks} blocks at barrier {id}, but {users} use it, such as {other:#}, \
                     so timing decides which meet"
                ))
            });
        }
    }
    faults.refuse_as(Verdict::Race).map(|()| barriers)
}

impl<'a> Progress<'a> {
    /// Runs a block as far as it can go. Says whether it has steps left.
    fn advance(&mut self, block: usize) -> bool {
        while self.next[block].0 < self.call.blocks[block].end {
            let (step, has_begun) = self.next[block];
            self.work += 4;
            if !has_begun {
                self.next[block].1 = true;
                self.begin(step);
            } else if self.obstacle(step).is_some() {
                return true;
            } else {
                self.finish(step);
            }
        }
        false
    }

    fn begin(&mut self, step: StepId) {
        let op = self.call.steps[step].op;
        match op.kind {
            Kind::Wait { ref counters, .. } => {
                for (thread, &counter) in counters.iter().enumerate() {
                    self.queued[counter] += 1;
                    self.tickets
                        .entry((step, thread))
                        .or_insert(self.queued[counter]);
                }
            }
            Kind::Barrier {
                id,
                blocks: blocks @ 2..,
            } => {
                let barrier = self.barriers.entry((op.name.rank, id)).or_default();
                // One that expects more blocks than there are never leaves.
                if barrier.users.len() == blocks as usize {
                    barrier.arrived.push(step);
                }
                if barrier.arrived.len() == blocks as usize {
                    let arrived = std::mem::take(&mut barrier.arrived);
                    arrived.into_iter().for_each(|step| self.finish(step));
                }
            }
            _ => {}
        }
    }

    fn obstacle(&mut self, id: StepId) -> Option<Obstacle<'a>> {
        let (call, step) = (self.call, &self.call.steps[id]);
        match step.op.kind {
            Kind::Barrier {
                id,
                blocks: blocks @ 2..,
            } => return Some(Obstacle::Barrier(id, blocks)),
            Kind::Wait { ref counters, .. } => {
                for (thread, &counter) in counters.iter().enumerate() {
                    self.work += 4;
                    let ticket = self.tickets[&(id, thread)];
                    if self.signalled[counter] < ticket {
                        return Some(Obstacle::Counter(counter, ticket));
                    }
                }
            }
            _ => {}
        }
        for flow in step.op.flows().iter().filter(|flow| flow.port.is_none()) {
            for source in flow.sources.iter().filter(|source| source.is_packed) {
                for piece in call.pieces(step, flow) {
                    self.work += 1;
                    if !self.has_packets[call.cell(source, piece, 0)] {
                        return Some(Obstacle::Packets(source, piece));
                    }
                }
            }
        }
        None
    }

    fn finish(&mut self, id: StepId) {
        let step = &self.call.steps[id];
        if let Kind::Signal { counters, .. } = &step.op.kind {
            counters.iter().for_each(|&it| self.signalled[it] += 1);
        }
        self.store_packets(id);
        for port in step.op.flows().iter().filter_map(|flow| flow.port) {
            self.signalled[port.channel] += u64::from(port.signals);
        }
        self.next[step.block] = (id + 1, false);
        self.order.push(id);
    }

    fn store_packets(&mut self, id: StepId) {
        let step = &self.call.steps[id];
        for flow in step.op.flows() {
            for destination in flow.destinations.iter().filter(|it| it.is_packed) {
                for piece in self.call.pieces(step, flow) {
                    self.has_packets[self.call.cell(destination, piece, 0)] = true;
                }
            }
        }
    }

    /// Refuses if a block is `stuck`, or will be in a later call. Hopeless waits come first.
    fn explain(&mut self, stuck: &[usize]) -> Result<(), Refusal> {
        let call = self.call;
        let steps = Vec::from_iter(stuck.iter().map(|&block| self.next[block].0));
        let obstacles = steps
            .into_iter()
            .filter_map(|step| Some((step, self.obstacle(step)?)));
        let obstacles = Vec::from_iter(obstacles);
        if !stuck.is_empty() {
            (0..call.steps.len()).for_each(|step| self.store_packets(step));
        }
        let described = obstacles
            .into_iter()
            .map(|(step, it)| (step, self.describe(step, it)));
        let mut described = Vec::from_iter(described);
        described.sort_by_key(|(_, (is_hopeless, _))| !is_hopeless);
        for (counter, (signals, waits)) in call.signals.iter().zip(&call.waits).enumerate() {
            if let Some((step, _)) = waits.last.filter(|_| stuck.is_empty())
                && waits.count > signals.count
            {
                let (counter, waits, signals) =
                    (call.plan.counters[counter], waits.count, signals.count);
                let text = format!(
                    "in a later call: each call takes {waits} from {counter}, and adds {signals}"
                );
                described.push((step, (true, text)));
            }
        }
        let mut faults = Faults::default();
        for (step, (_, text)) in described {
            let step = &call.steps[step];
            let describe =
                || Finding::new(step.op.name.line, format!("{step} waits for ever {text}"));
            faults.add(Culprit::default(), describe);
        }
        faults.refuse_as(Verdict::Deadlock)
    }

    /// Whether no step of the plan could end the wait, and what it is for.
    fn describe(&self, step: StepId, obstacle: Obstacle) -> (bool, String) {
        let call = self.call;
        match obstacle {
            Obstacle::Counter(id, ticket) => {
                let (counter, sent) = (call.plan.counters[id], call.signals[id].count);
                let needed = ticket - u64::from(counter.initial);
                let text = match call.waits[id].is_shared {
                    true => format!(
                        "for {counter}, if its place in the queue makes it need signal {needed}"
                    ),
                    false => format!("for signal {needed} on {counter}"),
                };
                match needed > sent {
                    true => (true, format!("{text}, which gets only {sent} in a call")),
                    false => (false, text),
                }
            }
            Obstacle::Packets(source, piece) => {
                let text = format!("for the packets of {}", call.chunk_of(source, piece));
                match self.has_packets[call.cell(source, piece, 0)] {
                    true => (false, text),
                    false => (true, text + ", which no operation writes"),
                }
            }
            Obstacle::Barrier(id, blocks) => {
                let users = self.barriers[&(call.steps[step].op.name.rank, id)]
                    .users
                    .len();
                match users < blocks as usize {
                    true => (
                        true,
                        format!("for {blocks} blocks at barrier {id}, which only {users} use"),
                    ),
                    false => (false, format!("at barrier {id}")),
                }
            }
        }
    }
}
