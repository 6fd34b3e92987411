//! The thread that serves one rank's network links, and carries failures between hosts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Images;
use super::carrier::{Event, Network, Parcel};
use crate::bootstrap::Seat;
use crate::host::HostMemory;
use crate::link::Note;
use crate::{Error, Failure, Health, refused};

/// How long the proxy spins after its last work.
const SPIN: Duration = Duration::from_millis(1);
/// How long it then sleeps at a time. The network can wake it, but a kernel cannot.
const NAP: Duration = Duration::from_millis(1);
/// A killed rank breaks its connections too. This is the bootstrap's time to say so.
const EXPLANATION: Duration = Duration::from_millis(500);
/// How long a rank that leaves an aborted communicator waits for its peers to hang up.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Dropping it waits until the peers have everything that was posted, or for the timeout.
pub(crate) struct Proxy {
    must_leave: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Proxy {
    /// `commons` must start with the [`Health`] of `seat`'s ranks.
    pub(crate) fn start(
        network: impl Network,
        peers: BTreeMap<usize, Images>,
        commons: Arc<HostMemory>,
        seat: Seat,
    ) -> Result<Self, Error> {
        let must_leave = Arc::new(AtomicBool::new(false));
        let order = must_leave.clone();
        let serve = move || {
            // SAFETY: the memory starts with the health, and this closure owns a share of it.
            let health = unsafe { Health::at(commons.address, commons.address, seat.ranks) };
            let worker = Worker {
                network,
                peers: &peers,
                health,
                seat,
                has_raised_alarm: false,
                broken: None,
            };
            worker.run(&order);
        };
        let thread = std::thread::Builder::new().name("oxccl proxy".into());
        let thread = Some(thread.spawn(serve).map_err(refused("start a thread"))?);
        Ok(Self { must_leave, thread })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.must_leave.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

struct Worker<'a, N> {
    network: N,
    peers: &'a BTreeMap<usize, Images>,
    health: Health<'a>,
    seat: Seat,
    has_raised_alarm: bool,
    /// The first peer whose connection broke, and when.
    broken: Option<(usize, Instant)>,
}

impl<N: Network> Worker<'_, N> {
    fn run(mut self, must_leave: &AtomicBool) {
        let (mut last_work, mut is_leaving) = (Instant::now(), false);
        while !is_leaving {
            // Read first, so that the last round sees every note and any abort.
            is_leaving = must_leave.load(Ordering::Acquire);
            let has_posted = self.forward();
            let is_idle = !has_posted && !is_leaving && last_work.elapsed() > SPIN;
            if self.exchange(if is_idle { NAP } else { Duration::ZERO }) || has_posted {
                last_work = Instant::now();
            } else {
                std::thread::yield_now();
            }
            self.blame_connection();
        }
        self.post_to_all(&Parcel::Farewell);
        let start = Instant::now();
        let patience = |worker: &Self| match worker.health.is_aborted() {
            true => LAST_WORDS,
            false => worker.seat.timeout,
        };
        while !self.network.is_closed() && start.elapsed() < patience(&self) {
            self.exchange(NAP);
        }
    }

    /// Hands the mailboxes' notes to the network. Returns whether there were any.
    fn forward(&mut self) -> bool {
        let mut has_posted = false;
        for (&peer, images) in self.peers.iter().filter(|_| !self.has_raised_alarm) {
            for mailbox in images.mailboxes() {
                mailbox.take(
                    |Note {
                         offset,
                         bytes,
                         flag,
                     }| {
                        has_posted = true;
                        let parcel = match bytes {
                            0 => Parcel::Flag {
                                offset,
                                value: flag,
                            },
                            _ => Parcel::Bytes(offset..offset + bytes),
                        };
                        self.network.post(peer, parcel);
                    },
                );
            }
        }
        // A kernel that has given up may still announce progress, which must not outrun the alarm.
        if !self.has_raised_alarm && self.health.is_aborted() {
            self.has_raised_alarm = true;
            self.network.cancel();
            self.post_to_all(&Parcel::Alarm(self.health.first_failure(self.seat.rank)));
        }
        has_posted
    }

    fn post_to_all(&mut self, parcel: &Parcel) {
        for &peer in self.peers.keys() {
            self.network.post(peer, parcel.clone());
        }
    }

    fn exchange(&mut self, patience: Duration) -> bool {
        let mut events = Vec::new();
        let has_moved = self.network.progress(patience, &mut events);
        for event in events {
            match event {
                _ if self.health.is_aborted() => {}
                Event::Alarm(Some((rank, failure))) if rank < self.seat.ranks => {
                    self.health.fail(rank, failure);
                }
                Event::Alarm(_) => self.health.abort(),
                Event::Broken(peer) => drop(self.broken.get_or_insert((peer, Instant::now()))),
            }
        }
        has_moved
    }

    fn blame_connection(&self) {
        if let Some((peer, since)) = self.broken
            && since.elapsed() > EXPLANATION
            && !self.health.is_aborted()
        {
            let (cause, peer, step) = (Failure::BROKEN, peer as u32, 0);
            (self.health).fail(self.seat.rank, Failure { cause, peer, step });
        }
    }
}
