//! What a traced plan records of a call.

use std::time::{SystemTime, UNIX_EPOCH};

use oxccl_transports::device_struct;

use super::WARP;
use super::schedule::Prepared;

/// The events that one rank keeps of a call. Its warps have equal parts.
pub(crate) const TRACE_EVENTS: usize = 1 << 15;

device_struct! {
    /// One warp's part of one task in one tick. Times are nanoseconds since 1970.
    pub struct Event {
        /// When the warp became free for this task.
        start: u64,
        /// When the warp finished the task, or 0 if there is no event.
        end: u64,
        /// How much of that time it waited for peers, or for other warps.
        waited: u64,
        /// The task's place in the rank's table.
        task: u32,
        /// The block's tick.
        tick: u32,
        /// Non-zero if a direct call ran staged, so that the table is the staged one.
        is_vetoed: u64,
    }
}

/// The first events of one warp, or on the CPU of one block.
#[derive(Default)]
pub struct Track {
    /// The block's index.
    pub block: u32,
    /// The warp's index within the block, on a GPU.
    pub warp: Option<u32>,
    /// The events, in order.
    pub events: Vec<Event>,
    /// Whether the track had no room for more events.
    pub is_full: bool,
}

pub(crate) fn nanoseconds() -> u64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH);
    now.unwrap_or_default().as_nanos() as u64
}

impl Prepared {
    /// Cuts the [`TRACE_EVENTS`] of this launch's kernel into its warps' tracks.
    pub(crate) fn tracks(&self, events: &[Event]) -> Vec<Track> {
        let warps = self.threads / WARP;
        let room = TRACE_EVENTS / (self.blocks() * warps) as usize;
        let track = |(index, events): (u32, &[Event])| Track {
            block: index / warps,
            warp: Some(index % warps),
            events: (events.iter().copied().take_while(|event| event.end != 0)).collect(),
            is_full: events.iter().all(|event| event.end != 0),
        };
        let stretches = (0..self.blocks() * warps).zip(events.chunks(room));
        stretches.map(track).collect()
    }
}
