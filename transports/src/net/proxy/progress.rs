//! The loop of the proxy's thread.
//!
//! The thread makes no CUDA call. While a call or a graph may need it, it polls the mailboxes without
//! sleeping, unless its core is shared, a link is opening or nothing has come for seconds.
//! Otherwise it spins on for a while, and then sleeps for a fraction of the time that it has been idle.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::libc::{self, POLLIN, pollfd};
use nix::sys::time::TimeSpec;

use super::control::{ControlMessage, FailedLink};
use super::demand::Demand;
use super::migration::Migration;
use super::peer::{Peer, PeerFailure};
use super::setup::SetupThread;
use super::state::ProxyState;
use crate::bootstrap::Uninherited;
use crate::bootstrap::{DataPort, PortUse};
use crate::net::traits::Network;
use crate::spinner::{Spinner, pause_for, reduce_timer_slack};
use crate::timeouts::{
    BRIEF_SPIN, CAUSE_WAIT, CONTROL_POLL_INTERVAL, FULL_SCAN_INTERVAL, LONG_WAIT, MIGRATION_TIME,
    NEEDED_PROXY_POLL, NEEDED_PROXY_SPIN, PEER_CHECK_INTERVAL, PROXY_MAX_SLEEP, PROXY_SPIN,
    QUICK_LEAVE_TIME, SOCKET_POLL_PAUSE,
};
use crate::{Failure, LinkKind, lock};

/// The thread sleeps for its idle time divided by this.
const SLEEP_DIVISOR: u32 = 16;

/// Which of the process's proxies a call or a graph may need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Needed {
    This,
    Another,
    None,
}

/// How long to sleep after being `idle` for so long, if at all.
fn sleep_for(idle: Duration, needed: Needed, may_spin: bool) -> Option<Duration> {
    let spin = match needed {
        Needed::This => NEEDED_PROXY_SPIN,
        Needed::Another => BRIEF_SPIN,
        Needed::None => PROXY_SPIN,
    };
    let is_spinning = idle.is_zero() || (may_spin && idle <= spin);
    (!is_spinning).then(|| match needed {
        Needed::This => NEEDED_PROXY_POLL,
        _ => (idle / SLEEP_DIVISOR).clamp(NEEDED_PROXY_POLL, PROXY_MAX_SLEEP),
    })
}

pub struct ProgressThread<'a> {
    state: &'a ProxyState,
    port: Arc<DataPort>,
    peers: BTreeMap<usize, Peer>,
    /// These two are dropped after the peers, whose links they must outlive.
    setup: SetupThread,
    network: Arc<Mutex<Box<dyn Network>>>,
    spinner: Spinner,
    /// Present if the rank has a core for this thread.
    migration: Option<Migration>,
    /// Whether the latest round sent or received anything.
    has_moved: bool,
    was_needed: bool,
    /// What all peers have been sent, once the communicator is aborted.
    abort: Option<ControlMessage>,
    /// The first event whose cause the bootstrap may yet tell, and when it came.
    unexplained: Option<(PeerFailure, Instant)>,
    /// Each peer's link. After a full poll also each peer's control connection, the wakeup, the port.
    sockets: Vec<pollfd>,
    last_work: Instant,
    last_full_poll: Instant,
    last_full_scan: Instant,
    last_check: Instant,
}

impl<'a> ProgressThread<'a> {
    pub fn new(
        state: &'a ProxyState,
        port: Arc<DataPort>,
        setup: SetupThread,
        network: Arc<Mutex<Box<dyn Network>>>,
        cores: usize,
    ) -> Self {
        let now = Instant::now();
        Self {
            state,
            port,
            peers: BTreeMap::new(),
            setup,
            network,
            spinner: match cores {
                0 | 1 => Spinner::new(),
                _ => Spinner::with_patience(MIGRATION_TIME),
            },
            migration: (cores > 1).then(Migration::new),
            has_moved: false,
            was_needed: false,
            abort: None,
            unexplained: None,
            sockets: Vec::new(),
            last_work: now,
            last_full_poll: now,
            last_full_scan: now,
            last_check: now,
        }
    }

    /// Serves until told to leave, and then until the peers have everything, or for the timeout.
    pub fn run(mut self) {
        reduce_timer_slack();
        let (requests, mut is_leaving) = (&self.state.requests, false);
        while !is_leaving {
            // The request is read first, so that the last round sees every op and any abort.
            is_leaving = requests.must_leave.load(Ordering::Acquire);
            self.round();
        }
        let (start, mut next_warning) = (Instant::now(), LONG_WAIT);
        loop {
            let busy =
                (self.peers.iter_mut()).filter_map(|(&rank, peer)| (!peer.leave()).then_some(rank));
            let limit = match self.abort.is_some() || requests.is_exiting.load(Ordering::Relaxed) {
                true => QUICK_LEAVE_TIME,
                false => self.port.info.timeout,
            };
            let Some(peer) = busy.min().filter(|_| start.elapsed() <= limit) else {
                return;
            };
            if start.elapsed() > next_warning {
                log::warn!(
                    target: "oxccl::net",
                    "rank {} has waited {next_warning:?} for rank {peer} to take what it sent before it leaves",
                    self.state.rank,
                );
                next_warning *= 2;
            }
            self.round();
        }
    }

    fn round(&mut self) {
        // A call's last ops come before the end of its demand.
        let (is_needed, now) = (self.is_needed(), Instant::now());
        let has_work = self.dial() | self.forward(now) | self.has_moved;
        // A call that has just come gets the whole spin, however long the thread was idle before it.
        if has_work || (is_needed && !self.was_needed) {
            self.last_work = now;
        }
        self.was_needed = is_needed;
        // The set-up thread may need the core. Losing it would end spinning for long after the link is open.
        let is_opening = self.peers.values().any(Peer::is_opening);
        let may_spin = !is_opening && self.spinner.may_spin(now);
        let needed = match is_needed {
            true => Needed::This,
            false if Demand::exists() => Needed::Another,
            false => Needed::None,
        };
        let sleep = sleep_for(now - self.last_work, needed, may_spin);
        if let Some(migration) = &mut self.migration {
            migration.note_round(now, sleep.is_some());
        }
        self.poll(sleep, is_opening, now);
        self.has_moved = self.progress();
        if !has_work && !self.has_moved && sleep.is_none() {
            self.spinner.yield_now();
            if self.state.kind == LinkKind::Tcp {
                pause_for(SOCKET_POLL_PAUSE.min(now - self.last_work));
            }
        }
        if now - self.last_check > PEER_CHECK_INTERVAL {
            self.last_check = now;
            self.peers.values_mut().for_each(Peer::check_periodically);
        }
        self.report();
    }

    fn is_needed(&self) -> bool {
        self.state.requests.demands.load(Ordering::SeqCst) > 0
    }

    /// Connects to the peers that calls have first used. Returns whether there were any.
    fn dial(&mut self) -> bool {
        let new_peers = std::mem::take(&mut *lock(&self.state.requests.new_peers));
        let has_any = !new_peers.is_empty();
        for (rank, buffers) in new_peers {
            if !self.peers.contains_key(&rank) {
                self.add(rank, None);
            }
            (self.peers.entry(rank)).and_modify(|peer| peer.buffers = Some(buffers));
        }
        has_any
    }

    fn accept(&mut self) {
        match self.port.accept() {
            Ok(accepted) => {
                for (rank, stream) in accepted {
                    match self.peers.get_mut(&rank) {
                        Some(peer) => peer.resolve_duplicate(stream),
                        None => self.add(rank, Some(stream)),
                    }
                }
            }
            Err(error) => self.fail(self.state.rank, &error.to_string()),
        }
    }

    /// Begins a link with `rank`, over the control connection that it has made or else our own.
    fn add(&mut self, rank: usize, accepted: Option<Uninherited>) {
        let mut peer = Peer::new(rank, self.port.info, self.state.kind, &self.state.health);
        match &self.abort {
            Some(message) => peer.abort(message),
            None => peer.open(self.setup.make(rank)),
        }
        peer.attach(match accepted {
            Some(stream) => Ok((stream, Vec::new())),
            None => self.port.dial(rank, PortUse::Control),
        });
        self.peers.insert(rank, peer);
    }

    /// Hands the mailboxes' ops to the links, or tells the peers of an abort. Returns whether
    /// there were any ops.
    fn forward(&mut self, now: Instant) -> bool {
        let (health, mut has_posted) = (&self.state.health, false);
        let is_thorough = now - self.last_full_scan > FULL_SCAN_INTERVAL
            || self.state.requests.must_leave.load(Ordering::Relaxed);
        if is_thorough {
            self.last_full_scan = now;
        }
        for peer in self.peers.values_mut() {
            has_posted |= peer.forward(health, now, is_thorough);
        }
        if self.abort.is_none() && health.is_aborted() {
            let message = match health.first_failure(self.state.rank) {
                Some((rank, failure)) if failure.cause == Failure::BROKEN => {
                    let (peer, reason) = (failure.peer as usize, health.reason(rank));
                    ControlMessage::AbortForLink(FailedLink { rank, peer, reason })
                }
                _ => ControlMessage::Abort,
            };
            (self.peers.values_mut()).for_each(|peer| peer.abort(&message));
            self.abort = Some(message);
        }
        has_posted
    }

    /// Fills `sockets`, after a `sleep` that any of them ends. Once its links are open, a busy
    /// thread mostly polls only those, and makes no system call if they have no sockets.
    fn poll(&mut self, sleep: Option<Duration>, is_opening: bool, now: Instant) {
        let (events, revents) = (POLLIN, 0);
        let readable = |fd| pollfd {
            fd,
            events,
            revents,
        };
        let or_ignored = |socket: Option<pollfd>| socket.unwrap_or(readable(-1));
        let (sockets, peers) = (&mut self.sockets, self.peers.values());
        sockets.clear();
        sockets.extend(peers.clone().map(|it| or_ignored(it.link.socket())));
        if sleep.is_some() || is_opening || now - self.last_full_poll > CONTROL_POLL_INTERVAL {
            self.last_full_poll = now;
            sockets.extend(peers.map(|it| or_ignored(it.control.socket())));
            sockets.push(readable(self.state.wakeup.as_raw_fd()));
            sockets.extend(self.port.sockets().into_iter().map(readable));
        } else if sockets.iter().all(|socket| socket.fd < 0) {
            return;
        }
        let without_wakers = sockets.len();
        // The set-up thread may hold the network for long. Its descriptors live as long as it does.
        if let Some(Ok(network)) = sleep.map(|_| self.network.try_lock()) {
            sockets.extend(network.wakers().iter().map(|it| readable(it.as_raw_fd())));
        }
        // A call that comes from now on ends a long sleep, and one that has just come prevents it.
        let is_long = sleep > Some(NEEDED_PROXY_POLL);
        self.state.is_asleep.store(is_long, Ordering::SeqCst);
        let sleep = sleep.filter(|_| !(is_long && self.is_needed()));
        let (sockets, limit) = (&mut self.sockets, TimeSpec::from(sleep.unwrap_or_default()));
        let count = sockets.len() as _;
        // SAFETY: the pointers are to a vector of this length and to a local. If the call fails
        // nothing counts as ready, and the next round tries again.
        unsafe {
            libc::ppoll(
                sockets.as_mut_ptr(),
                count,
                limit.as_ref(),
                std::ptr::null(),
            )
        };
        self.state.is_asleep.store(false, Ordering::Relaxed);
        sockets.truncate(without_wakers);
    }

    /// Sends, receives and accepts as the last poll allows. Returns whether anything moved.
    fn progress(&mut self) -> bool {
        let (links, others) = self.sockets.split_at(self.peers.len());
        let (mut others, mut has_moved) = (others.iter().map(|socket| socket.revents), false);
        for (peer, link) in self.peers.values_mut().zip(links) {
            has_moved |= peer.progress(link.revents, others.next().unwrap_or(0));
        }
        if others.next().is_some_and(|wakeup| wakeup != 0) {
            let _ = self.state.wakeup.read();
        }
        if others.any(|port| port != 0) {
            self.accept();
        }
        has_moved
    }

    /// Turns the peers' events into the communicator's failure.
    fn report(&mut self) {
        let health = &self.state.health;
        for event in self.peers.values_mut().flat_map(|it| it.events.drain(..)) {
            match event {
                PeerFailure::Failed(link) if link.rank.max(link.peer) < self.port.info.ranks => {
                    let failure = Failure::of(Failure::BROKEN, link.peer);
                    health.fail_because(link.rank, failure, &link.reason);
                }
                event => drop(self.unexplained.get_or_insert((event, Instant::now()))),
            }
        }
        match (self.unexplained).take_if(|(_, since)| since.elapsed() > CAUSE_WAIT) {
            Some((PeerFailure::Lost(link), _)) => self.fail(link.peer, &link.reason),
            Some(_) => health.abort(),
            None => {}
        }
    }

    /// Fails the communicator with both ends' reasons: an end that fails takes the other along, and
    /// neither can tell which was first.
    fn fail(&self, peer: usize, ours: &str) {
        let mut reason = format!("{ours} (at {})", self.port.address(peer));
        let theirs = self
            .peers
            .get(&peer)
            .and_then(|it| it.remote.error.as_ref());
        if let Some(theirs) = theirs.filter(|theirs| *theirs != ours) {
            reason += &format!("; at rank {peer}'s end: {theirs}");
        }
        let failure = Failure::of(Failure::BROKEN, peer);
        (self.state.health).fail_because(self.state.rank, failure, &reason);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_needed_proxy_never_sleeps_long_and_a_shared_core_is_not_spun_on() {
        let poll = Some(NEEDED_PROXY_POLL);
        let [none, brief, gap, pause, long] =
            [0, 5, 20_000, 160_000, 60_000_000].map(Duration::from_micros);
        let longest = Some(PROXY_MAX_SLEEP);
        for (idle, needed, on_own_core, on_shared_core) in [
            (none, Needed::This, None, None),
            (none, Needed::None, None, None),
            (brief, Needed::Another, None, poll),
            (gap, Needed::None, None, longest),
            (gap, Needed::Another, longest, longest),
            (pause, Needed::This, None, poll),
            (long, Needed::This, poll, poll),
            (pause, Needed::None, longest, longest),
        ] {
            let sleeps = [true, false].map(|may_spin| sleep_for(idle, needed, may_spin));
            assert_eq!(sleeps, [on_own_core, on_shared_core], "{idle:?} {needed:?}");
        }
    }
}
