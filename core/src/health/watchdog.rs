//! The thread that warns of long waits, fails endless ones, prints failed calls, and reports for its
//! ranks after an abort.
//!
//! It makes no CUDA call. A kernel cannot wake a thread, so the thread polls memory.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use oxccl_transports::timeouts::LONG_WAIT;
use oxccl_transports::{Joined, Presence, Transport, Wait, idle};

use super::departures::Departures;
use super::diagnosis::FaultDiagnosis;
use super::release::Release;
use super::sm_waits::{AWAITED, SmWaits};
use crate::Error;
use crate::timeouts::WATCHDOG_POLL;

const STUCK_IN_DRIVER: &str = "loading a kernel or unmapping memory has long waited for other work on the GPU, \
    and holds up all launches; CUDA needs a cuStreamWaitValue32 to end without a later launch";

/// The channel carries a new threshold for warnings. Closing it ends the thread.
pub(crate) struct Watchdog {
    thresholds: Sender<Duration>,
    _thread: Joined,
}

impl Watchdog {
    pub(crate) fn start(diagnosis: Arc<FaultDiagnosis>) -> Result<Self, Error> {
        let (thresholds, changes) = mpsc::channel();
        let watch = move || {
            let (mut threshold, mut warned) = (LONG_WAIT, None::<Instant>);
            let (mut has_reported, mut departures) = (false, Departures::default());
            let mut sm_waits = SmWaits::default();
            let Transport { mesh, health, .. } = &*diagnosis.transport;
            loop {
                let received = changes.recv_timeout(WATCHDOG_POLL);
                threshold = received.unwrap_or(threshold);
                diagnosis.publish();
                if received == Err(RecvTimeoutError::Disconnected) {
                    return;
                }
                mesh.local_ranks().for_each(|rank| health.beat(rank));
                if idle::take_stuck(threshold) {
                    log::warn!(target: "oxccl::coll", "{STUCK_IN_DRIVER}");
                }
                if health.is_aborted() {
                    // The reports are freshest now, so find the cause before the program asks.
                    diagnosis.cause();
                    for rank in mesh.local_ranks() {
                        sm_waits.watch(health, (rank, false), diagnosis.timeout);
                    }
                    has_reported = has_reported || report_blocked_stream(&diagnosis);
                    continue;
                }
                // The candidates for a warning: a rank, its wait for a peer or `None` for SMs, and how long.
                let (mut peer_waits, mut candidates) = (Vec::new(), Vec::new());
                for rank in mesh.local_ranks() {
                    let wait = health.take_long_wait(rank);
                    let for_sms = sm_waits.watch(health, (rank, wait.is_some()), diagnosis.timeout);
                    candidates.extend(for_sms.map(|waited| (rank, None, waited)));
                    peer_waits.extend(wait.map(|wait| (rank, wait)));
                }
                if let Some(&(rank, (wait, waited))) = peer_waits.iter().max_by_key(|it| it.1.1)
                    && !departures.fail_if_endless(&diagnosis, rank, (wait, waited))
                {
                    candidates.push((rank, Some(wait), waited));
                }
                if let Some((rank, wait, waited)) = candidates.into_iter().max_by_key(|it| it.2)
                    && waited >= threshold
                    && warned.is_none_or(|at| at.elapsed() >= threshold)
                {
                    let warning = match wait {
                        Some(wait) => long_wait(&diagnosis, rank, wait, waited),
                        None => format!("rank {rank} has waited {} s {AWAITED}", waited.as_secs()),
                    };
                    log::warn!(target: "oxccl::coll", "{warning}");
                    warned = Some(Instant::now());
                }
            }
        };
        Ok(Self {
            thresholds,
            _thread: Joined::spawn("watchdog", watch)?,
        })
    }

    pub(crate) fn warn_after(&self, threshold: Duration) {
        let _ = self.thresholds.send(threshold);
    }
}

/// Prints why a call has failed, if its stream is blocked and no function will return the error. A
/// program may never ask, so this goes to standard error whatever the log's settings.
fn report_blocked_stream(diagnosis: &FaultDiagnosis) -> bool {
    let Transport { mesh, health, .. } = &*diagnosis.transport;
    let is_blocked = |&rank: &usize| {
        let release = Release::of_rank(health, rank);
        release.has_failed_call() && !release.is_granted()
    };
    let Some(rank) = mesh.local_ranks().find(is_blocked) else {
        return false;
    };
    let line = format!(
        "oxccl [{}] a call of rank {rank} has failed, and will not end until the communicator is aborted: {}\n",
        std::process::id(),
        diagnosis.error_text(rank)
    );
    let _ = std::io::stderr().write_all(line.as_bytes());
    true
}

/// A warning about the `wait` of a local `rank`.
fn long_wait(diagnosis: &FaultDiagnosis, rank: usize, wait: Wait, waited: Duration) -> String {
    let Transport { mesh, health, .. } = &*diagnosis.transport;
    let (seconds, awaited) = (waited.as_secs(), diagnosis.describe(rank, wait));
    let mut text = format!("rank {rank} has waited {seconds} s {awaited}");
    if diagnosis.timeout != Duration::MAX {
        text += &format!(
            ", and gives up after {:?} (OXCCL_TIMEOUT)",
            diagnosis.timeout
        );
    }
    let peer = wait.awaited.peer as usize;
    if health.presence(peer) == Presence::Left {
        text += &format!("; rank {peer} has dropped its communicator");
    }
    // Only this node's call counts are known. Those of other nodes read 0.
    let calls = |rank| health.calls(rank).load(Ordering::Relaxed);
    let known = (0..mesh.ranks()).filter(|&rank| !mesh.has_network() || calls(rank) > 0);
    if let Some(((number, _), slowest)) = wait.call.zip(known.min_by_key(|&rank| calls(rank)))
        && calls(slowest) < number
    {
        text += &format!("; rank {slowest} has not made that call");
    }
    text
}
