//! Notices a fused call whose running blocks wait for others that get no SM. No peer is late then, so no
//! kernel's wait has the deadline.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use oxccl_transports::timeouts::NOTED_WAIT;
use oxccl_transports::{Failure, Health};

/// Completes "rank 1 waited ...".
pub(super) const AWAITED: &str =
    "for free SMs, of which a fused norm needs one for each block; NCCL_MAX_CTAS sets fewer";

/// For each rank whose blocks wait for each other: what tells its call from others, and when that was first seen.
#[derive(Default)]
pub(super) struct SmWaits(BTreeMap<usize, (u64, Instant)>);

impl SmWaits {
    /// Looks at `rank` again, and fails its call after the `timeout` or an abort. Gives how long the rank has waited.
    /// If a block `awaits_peer`, the others wait for that one, whose wait has its own warning and deadline.
    pub(super) fn watch(
        &mut self,
        health: &Health,
        (rank, awaits_peer): (usize, bool),
        timeout: Duration,
    ) -> Option<Duration> {
        let earlier = self.0.remove(&rank);
        let call = health.take_wait_for_blocks(rank).filter(|_| !awaits_peer)?;
        let since = (earlier.filter(|it| it.0 == call)).map_or_else(Instant::now, |it| it.1);
        self.0.insert(rank, (call, since));
        let waited = since.elapsed();
        if waited >= timeout && !health.is_aborted() {
            health.fail(rank, Failure::of(Failure::NO_SM, rank));
        }
        if health.is_aborted() && waited >= NOTED_WAIT.min(timeout) {
            health.end_wait_for_blocks(rank);
        }
        Some(waited)
    }
}
