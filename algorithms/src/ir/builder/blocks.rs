//! Chooses a block for each action of one rank.
//!
//! Any choice is free of deadlock, because every block keeps its steps in the order in which the
//! algorithm gave them. This one lets a chunk that is passed on become one fused step.

use std::collections::BTreeMap;

use crate::ir::{Block, Rank, StepKind};

/// An unfused step that has no block yet.
#[derive(Clone, Copy, Debug)]
pub struct Action {
    pub kind: StepKind,
    /// The other end, for a send or a receive.
    pub peer: Option<Rank>,
    pub channel: u32,
}

/// Whether `next` sends on the chunk that `action` receives.
pub fn forwards(action: &Action, next: &Action) -> bool {
    action.kind.receives() && next.kind.sends() && action.kind.destination() == next.kind.source()
}

/// Empty blocks, and for each action the index of its block.
pub fn assign(actions: &[Action]) -> (Vec<Block>, Vec<usize>) {
    let mut blocks = Vec::new();
    let mut homes = Vec::with_capacity(actions.len());
    for actions in actions.chunk_by(|a, b| a.channel == b.channel) {
        let first = blocks.len();
        let mut channel = OpenChannel {
            blocks: &mut blocks,
            id: actions[0].channel,
            senders: BTreeMap::new(),
            receivers: BTreeMap::new(),
        };
        channel.connect(actions);
        homes.extend(actions.iter().map(|action| match action.peer {
            Some(peer) if action.kind.sends() => channel.senders[&peer],
            Some(peer) => channel.receivers[&peer],
            None => first,
        }));
        if channel.blocks.len() == first {
            channel.open(None, None);
        }
    }
    (blocks, homes)
}

struct OpenChannel<'a> {
    blocks: &'a mut Vec<Block>,
    id: u32,
    /// The block that sends to each peer.
    senders: BTreeMap<Rank, usize>,
    /// The block that receives from each peer.
    receivers: BTreeMap<Rank, usize>,
}

impl OpenChannel<'_> {
    /// Opens a block for each connection: shared where a chunk is passed on, else by peer.
    fn connect(&mut self, actions: &[Action]) {
        for pair in actions.windows(2).filter(|two| forwards(&two[0], &two[1])) {
            let from = pair[0].peer.filter(|p| !self.receivers.contains_key(p));
            let to = pair[1].peer.filter(|p| !self.senders.contains_key(p));
            if from.is_some() && to.is_some() {
                self.open(from, to);
            }
        }
        let mut unserved = BTreeMap::<Rank, (Option<Rank>, Option<Rank>)>::new();
        for action in actions {
            let Some(peer) = action.peer else { continue };
            if action.kind.receives() && !self.receivers.contains_key(&peer) {
                unserved.entry(peer).or_default().0 = Some(peer);
            } else if action.kind.sends() && !self.senders.contains_key(&peer) {
                unserved.entry(peer).or_default().1 = Some(peer);
            }
        }
        for (from, to) in unserved.into_values() {
            self.open(from, to);
        }
    }

    fn open(&mut self, recv: Option<Rank>, send: Option<Rank>) {
        let index = self.blocks.len();
        self.receivers.extend(recv.map(|peer| (peer, index)));
        self.senders.extend(send.map(|peer| (peer, index)));
        self.blocks.push(Block {
            send,
            recv,
            channel: self.id,
            ..Block::default()
        });
    }
}
