//! How many transfers each connection must buffer if the steps run as written.
//!
//! The compiler sizes its own FIFOs. MSCCL's runtimes have a fixed number of slots, and hang on a
//! schedule that needs more.

use std::collections::BTreeSet;

use super::Verified;
use super::graph::WaitGraph;
use super::steps::{StepId, Steps};

/// The fewest slots with which a schedule finishes, if one transfer carries up to
/// `chunks_per_transfer` chunks. With 0, every send may wait for its receive.
pub fn fifo_slots(verified: &Verified, chunks_per_transfer: u32) -> u32 {
    let steps = Steps::new(verified.schedule());
    let graph = WaitGraph::new(&steps).expect("it is verified");
    if finishes_unbuffered(&graph) {
        return 0;
    }
    let blocks = steps.blocks.len();
    let mut machine = FifoModel {
        steps: &steps,
        graph: &graph,
        chunks_per_transfer: chunks_per_transfer.max(1),
        slots: 0,
        heads: steps.blocks.iter().map(|block| block.steps.start).collect(),
        progress: vec![0; blocks],
        queued: vec![0; blocks],
        unfinished: steps.len(),
        awake: (0..blocks).collect(),
        short_of_room: BTreeSet::new(),
    };
    // A state that fewer slots reach is one that more slots reach, so the run just goes on.
    while machine.unfinished > 0 {
        machine.slots += 1;
        let stalled = std::mem::take(&mut machine.short_of_room);
        machine.awake.extend(stalled);
        while let Some(block) = machine.awake.pop() {
            while machine.finishes_step(block) {}
        }
    }
    machine.slots
}

/// Without buffers a send, the steps that pass it on and the last receive all run at one moment.
fn finishes_unbuffered(graph: &WaitGraph) -> bool {
    let senders = &graph.senders;
    let mut origins = vec![0; senders.len()];
    let mut pending = vec![0; senders.len()];
    for &step in &graph.order {
        let sender = senders[step as usize];
        let origin = sender.map_or(step, |sender| origins[sender as usize]);
        origins[step as usize] = origin;
        pending[origin as usize] += graph.before.of(step).len() - usize::from(sender.is_some());
    }
    let is_ready = |&step: &StepId| origins[step as usize] == step && pending[step as usize] == 0;
    let mut ready: Vec<_> = graph.order.iter().copied().filter(is_ready).collect();
    let mut finished = 0;
    while let Some(step) = ready.pop() {
        finished += 1;
        for &waiter in graph.after.of(step) {
            if senders[waiter as usize] == Some(step) {
                ready.push(waiter);
                continue;
            }
            let origin = origins[waiter as usize];
            pending[origin as usize] -= 1;
            if pending[origin as usize] == 0 {
                ready.push(origin);
            }
        }
    }
    finished == senders.len()
}

struct FifoModel<'a> {
    steps: &'a Steps<'a>,
    graph: &'a WaitGraph,
    chunks_per_transfer: u32,
    slots: u32,
    /// For each block: its next step, the transfers of that step that are done, and the transfers
    /// that it has sent and its peer has not taken.
    heads: Vec<StepId>,
    progress: Vec<u32>,
    queued: Vec<u32>,
    unfinished: usize,
    awake: Vec<usize>,
    short_of_room: BTreeSet<usize>,
}

impl FifoModel<'_> {
    /// Takes the next step of `block` as far as it can go.
    fn finishes_step(&mut self, block: usize) -> bool {
        let (steps, id) = (self.steps, self.heads[block]);
        let sender = || self.graph.senders[id as usize];
        let is_pending = |&on: &StepId| Some(on) != sender() && self.heads[steps.owner(on)] <= on;
        if id == steps.blocks[block].steps.end || self.graph.before.of(id).iter().any(is_pending) {
            return false;
        }
        let step = steps.get(id).step;
        let from = sender().map(|sender| steps.owner(sender));
        let left = step.count.div_ceil(self.chunks_per_transfer) - self.progress[block];
        let mut now = from.map_or(left, |from| left.min(self.queued[from]));
        if step.kind.sends() {
            let room = self.slots - self.queued[block];
            if room < now {
                self.short_of_room.insert(block);
                now = room;
            }
            self.queued[block] += now;
        }
        if now == 0 && left > 0 {
            return false;
        }
        if let Some(from) = from {
            self.queued[from] -= now;
        }
        let waiters = self.graph.after.of(id).iter().map(|&id| steps.owner(id));
        (self.awake).extend(waiters.chain(from).filter(|&other| other != block));
        self.progress[block] += now;
        if now == left {
            (self.heads[block], self.progress[block]) = (id + 1, 0);
            self.unfinished -= 1;
        }
        now == left
    }
}
