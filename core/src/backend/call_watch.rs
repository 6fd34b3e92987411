//! Keeps a GPU rank's proxy awake while its calls or graphs may need it.
//!
//! Only the driver knows when a call has ended, and asking it can wait for a kernel that needs the
//! proxy. So another thread asks.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};

use oxccl_transports::{Demand, Joined, Proxy};

use super::local_ranks::LocalRanks;
use crate::Error;
use crate::timeouts::CALL_WATCH_POLL;

pub(super) struct CallWatch {
    proxy: Arc<Proxy>,
    /// The demands of launched calls. Closing it ends the thread.
    launched: Sender<Demand>,
    /// Once a call has been captured, a graph may launch it at any time, unseen.
    captured: Option<Demand>,
    _thread: Joined,
}

impl CallWatch {
    /// Gives nothing for a rank without a proxy.
    pub(super) fn start(local: &Arc<LocalRanks>, rank: usize) -> Result<Option<Self>, Error> {
        let Some(proxy) = local.transport.proxy.clone() else {
            return Ok(None);
        };
        let ((launched, demands), local) = (mpsc::channel(), local.clone());
        let watch = move || hold(&demands, || local.latest_call(rank).is_pending());
        Ok(Some(Self {
            proxy,
            launched,
            captured: None,
            _thread: Joined::spawn("calls", watch)?,
        }))
    }

    /// Runs `launch`, which must make its call the rank's latest.
    pub(super) fn launch<T>(&mut self, is_captured: bool, launch: impl FnOnce() -> T) -> T {
        let (demand, outcome) = (self.proxy.demand(), launch());
        if is_captured {
            self.captured = Some(demand);
        } else if self.captured.is_none() {
            // The thread lives as long as the sender.
            let _ = self.launched.send(demand);
        }
        outcome
    }
}

/// Keeps the latest of `demands` until no call `is_pending`.
fn hold<T>(demands: &Receiver<T>, mut is_pending: impl FnMut() -> bool) {
    while let Ok(mut _held) = demands.recv() {
        std::thread::sleep(CALL_WATCH_POLL);
        loop {
            match demands.try_recv() {
                Ok(later) => _held = later,
                Err(TryRecvError::Disconnected) => return,
                Err(TryRecvError::Empty) if is_pending() => std::thread::sleep(CALL_WATCH_POLL),
                Err(TryRecvError::Empty) => break,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_demand_lasts_until_the_latest_call_has_ended() {
        let (demand, (launched, demands)) = (Arc::new(()), mpsc::channel());
        let (counts, seen) = mpsc::channel();
        (0..3).for_each(|_| launched.send(demand.clone()).unwrap());
        let (watched, mut pending) = (Arc::downgrade(&demand), [true, true, false].into_iter());
        let is_pending = move || {
            counts.send(watched.strong_count()).unwrap();
            pending.next().unwrap()
        };
        let thread = std::thread::spawn(move || hold(&demands, is_pending));
        assert_eq!(seen.iter().take(3).collect::<Vec<_>>(), [2; 3]);
        while Arc::strong_count(&demand) > 1 {
            std::thread::sleep(CALL_WATCH_POLL);
        }
        drop(launched);
        thread.join().unwrap();
    }
}
