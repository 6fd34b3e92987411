//! Which steps wait for which, and an order that lets all finish. Without one, it is a deadlock.

use std::collections::VecDeque;

use super::connections;
use super::steps::{StepId, Steps};
use crate::ir::{Culprit, Faults};
use crate::ir::{Refusal, Verdict};

const STUCK: u32 = u32::MAX;
/// Consecutive steps whose state fits into a core's cache.
const STRETCH: usize = 4096;

/// For each step, a list of steps.
pub struct Edges {
    starts: Vec<u32>,
    targets: Vec<StepId>,
}

impl Edges {
    pub fn of(&self, step: StepId) -> &[StepId] {
        let step = step as usize;
        &self.targets[self.starts[step] as usize..self.starts[step + 1] as usize]
    }

    fn reversed(&self) -> Self {
        let mut starts = vec![0; self.starts.len()];
        for &target in &self.targets {
            starts[target as usize] += 1;
        }
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        // Each list fills from its end, which leaves `starts` at the lists' beginnings.
        let mut targets = vec![0; self.targets.len()];
        for step in (0..self.starts.len() as StepId - 1).rev() {
            for &target in self.of(step) {
                starts[target as usize] -= 1;
                targets[starts[target as usize] as usize] = step;
            }
        }
        Self { starts, targets }
    }
}

pub struct WaitGraph {
    /// For each step that receives, its sender.
    pub senders: Vec<Option<StepId>>,
    /// What each step waits for: its dependency, its sender, and the step before it in its block.
    pub before: Edges,
    /// The steps that wait for each step.
    pub after: Edges,
    /// The steps that can run, each later than those it waits for.
    pub order: Vec<StepId>,
    /// Each step's index in `order`, or `STUCK`.
    pub position: Vec<u32>,
}

impl WaitGraph {
    /// Refuses sends and receives that do not match.
    pub fn new(steps: &Steps) -> Result<Self, Refusal> {
        let senders = connections::pair(steps)?;
        let before = waits(steps, &senders);
        let after = before.reversed();
        let order = order(&before, &after, steps.len());
        let mut position = vec![STUCK; steps.len()];
        for (index, &step) in (0..).zip(&order) {
            position[step as usize] = index;
        }
        Ok(Self {
            senders,
            before,
            after,
            order,
            position,
        })
    }

    /// Refuses a schedule in which some step never runs.
    pub fn check(&self, steps: &Steps) -> Result<(), Refusal> {
        let is_stuck = |step: StepId| self.position[step as usize] == STUCK;
        if self.order.len() < steps.len() {
            describe_endless_waits(steps).refuse_as(Verdict::Deadlock)?;
        }
        let cycle = find_cycle(steps, &self.before, is_stuck);
        describe_cycle(steps, &self.senders, &cycle).refuse_as(Verdict::Deadlock)
    }
}

/// Takes steps as they become ready, but stays within one stretch for as long as it can. All later
/// passes follow this order, and would otherwise miss the cache at each step of a large schedule.
fn order(before: &Edges, after: &Edges, steps: usize) -> Vec<StepId> {
    let ids = 0..steps as StepId;
    let mut pending: Vec<u8> = ids.clone().map(|id| before.of(id).len() as u8).collect();
    let mut ready = vec![VecDeque::new(); steps.div_ceil(STRETCH)];
    for id in ids.filter(|&id| before.of(id).is_empty()) {
        ready[id as usize / STRETCH].push_back(id);
    }
    let mut awake: VecDeque<_> = (0..ready.len()).collect();
    let mut order = Vec::with_capacity(steps);
    while let Some(stretch) = awake.pop_front() {
        while let Some(step) = ready[stretch].pop_front() {
            order.push(step);
            for &waiter in after.of(step) {
                pending[waiter as usize] -= 1;
                if pending[waiter as usize] == 0 {
                    let other = waiter as usize / STRETCH;
                    if other != stretch && ready[other].is_empty() {
                        awake.push_back(other);
                    }
                    ready[other].push_back(waiter);
                }
            }
        }
    }
    order
}

/// For each step, the one that ends a wait for it: the first from there on that publishes.
fn publishers(steps: &Steps) -> Vec<Option<StepId>> {
    let mut publishers = vec![None; steps.len()];
    for placed in &steps.blocks {
        let mut next = None;
        for (id, step) in placed.steps.clone().zip(&placed.block.steps).rev() {
            next = step.publishes.then_some(id).or(next);
            publishers[id as usize] = next;
        }
    }
    publishers
}

fn waits(steps: &Steps, senders: &[Option<StepId>]) -> Edges {
    let publishers = publishers(steps);
    let (mut starts, mut targets) = (vec![0], Vec::new());
    for id in steps.ids() {
        // A step whose wait never ends waits for itself.
        targets.extend((steps.dependency(id)).map(|on| publishers[on as usize].unwrap_or(id)));
        targets.extend(senders[id as usize]);
        targets.extend((steps.get(id).position > 0).then(|| id - 1));
        starts.push(targets.len() as u32);
    }
    Edges { starts, targets }
}

fn describe_endless_waits(steps: &Steps) -> Faults {
    let publishers = publishers(steps);
    let mut faults = Faults::default();
    for id in steps.ids() {
        if let Some(awaited) = steps.dependency(id)
            && publishers[awaited as usize].is_none()
        {
            faults.add(Culprit::steps(id, Some(awaited)), || {
                steps.get(id).finding(format!(
                    "waits forever for {:#}: no step of that block from there on has hasdep=1",
                    steps.get(awaited)
                ))
            });
        }
    }
    faults
}

/// Stuck steps of which each waits for the next and the last for the first; empty if none is stuck.
fn find_cycle(steps: &Steps, before: &Edges, is_stuck: impl Fn(StepId) -> bool) -> Vec<StepId> {
    let mut path = Vec::new();
    let mut visited = vec![false; steps.len()];
    let mut next = steps.ids().find(|&id| is_stuck(id));
    while let Some(step) = next {
        if std::mem::replace(&mut visited[step as usize], true) {
            return path.into_iter().skip_while(|&id| id != step).collect();
        }
        path.push(step);
        // Block order comes last in the list. Preferring it leads to where a block really stands.
        next = before.of(step).iter().copied().rfind(|&id| is_stuck(id));
    }
    path
}

/// One finding for each block on the cycle, at the step where that block stands.
fn describe_cycle(steps: &Steps, senders: &[Option<StepId>], cycle: &[StepId]) -> Faults {
    let follows = |index: usize| {
        let step = cycle[index % cycle.len()];
        steps.get(step).position > 0 && cycle[(index + 1) % cycle.len()] == step - 1
    };
    let mut faults = Faults::default();
    for index in (0..cycle.len()).filter(|&index| !follows(index)) {
        let (step, awaited) = (cycle[index], cycle[(index + 1) % cycle.len()]);
        faults.add(Culprit::steps(step, Some(awaited)), || {
            let need = if senders[step as usize] == Some(awaited) {
                "for data from"
            } else {
                "for"
            };
            let awaited = steps.get(awaited);
            let mut text = format!("is in a cycle of waits: it waits {need} {awaited:#}");
            let behind = (index + 1..).take_while(|&next| follows(next)).count() as u32;
            if behind > 0 {
                text += &format!(", which is behind step {}", awaited.position - behind);
            }
            steps.get(step).finding(text)
        });
    }
    faults
}
