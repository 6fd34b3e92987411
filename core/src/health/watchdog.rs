//! The thread that warns of long waits, tells of failed calls, and answers for its ranks after an abort.
//!
//! It makes no CUDA call. A kernel cannot wake a thread, so it sleeps between short looks at memory.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use oxccl_transports::timeouts::LONG_WAIT;
use oxccl_transports::{Presence, spawn};

use crate::inquiry::Inquiry;
use crate::{Error, release};

const SLEEP: Duration = Duration::from_millis(200);
/// A wait for a rank that has left will not end, once its last data has had this long to arrive.
const WAIT_FOR_DEPARTED: Duration = Duration::from_secs(2);

/// The channel carries a new length for a long wait. Closing it ends the thread.
pub(crate) struct Watchdog(Option<(Sender<Duration>, JoinHandle<()>)>);

impl Watchdog {
    pub(crate) fn start(inquiry: Arc<Inquiry>) -> Result<Self, Error> {
        let (sender, orders) = mpsc::channel();
        let watch = move || {
            let (mut long, mut warned) = (LONG_WAIT, None::<Instant>);
            let mut has_told = false;
            loop {
                let order = orders.recv_timeout(SLEEP);
                long = order.unwrap_or(long);
                inquiry.keep_others_informed();
                if order == Err(RecvTimeoutError::Disconnected) {
                    return;
                }
                if inquiry.mesh.health().is_aborted() {
                    // The evidence is best now, however late the program asks.
                    inquiry.verdict();
                    has_told = has_told || tell_of_blocked_stream(&inquiry);
                } else if let Some(warning) = long_wait(&inquiry, long)
                    && warned.is_none_or(|at| at.elapsed() >= long)
                {
                    log::warn!(target: "oxccl::coll", "{warning}");
                    warned = Some(Instant::now());
                }
            }
        };
        Ok(Self(Some((sender, spawn("watchdog", watch)?))))
    }

    pub(crate) fn warn_after(&self, long: Duration) {
        if let Some((orders, _)) = &self.0 {
            let _ = orders.send(long);
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((orders, thread)) = self.0.take() {
            drop(orders);
            let _ = thread.join();
        }
    }
}

/// Says why a call has failed, if its stream is blocked and the program is not being told. A program
/// may never ask, so this goes to standard error whatever the log's settings.
fn tell_of_blocked_stream(inquiry: &Inquiry) -> bool {
    let mesh = &inquiry.mesh;
    let Some(rank) = release::failed_rank(mesh).filter(|_| !release::is_granted(mesh)) else {
        return false;
    };
    let line = format!(
        "oxccl [{}] a call of rank {rank} has failed, and will not end until the communicator is aborted: {}\n",
        std::process::id(),
        inquiry.cause(rank)
    );
    let _ = std::io::stderr().write_all(line.as_bytes());
    true
}

/// The longest wait of a local rank, if it has lasted `long`.
fn long_wait(inquiry: &Inquiry, long: Duration) -> Option<String> {
    let (mesh, health) = (&inquiry.mesh, inquiry.mesh.health());
    let waits = (mesh.local_ranks()).filter_map(|rank| Some((rank, health.take_long_wait(rank)?)));
    let (rank, (wait, waited)) = waits.max_by_key(|(_, (_, waited))| *waited)?;
    let departed =
        Some(wait.awaited.peer as usize).filter(|&peer| health.presence(peer) == Presence::Left);
    if waited < departed.map_or(long, |_| long.min(WAIT_FOR_DEPARTED)) {
        return None;
    }
    let (seconds, awaited) = (waited.as_secs(), inquiry.describe(rank, wait));
    let mut text = format!("rank {rank} has waited {seconds} s {awaited}");
    if inquiry.timeout != Duration::MAX {
        text += &format!(", and gives up after {:?} (OXCCL_TIMEOUT)", inquiry.timeout);
    }
    if let Some(peer) = departed {
        text += &format!("; rank {peer} has dropped its communicator");
    }
    // Only this host's counts are known, and those of other hosts read 0.
    let calls = |rank| health.calls(rank).load(Ordering::Relaxed);
    let known = (0..mesh.ranks()).filter(|&rank| !mesh.has_network() || calls(rank) > 0);
    if let Some(((number, _), laggard)) = wait.call.zip(known.min_by_key(|&rank| calls(rank)))
        && calls(laggard) < number
    {
        text += &format!("; rank {laggard} has not made that call");
    }
    Some(text)
}
