//! The thread that opens and serves one rank's network links.

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use nix::libc::{self, POLLIN, pollfd};
use nix::sys::time::TimeSpec;

use super::peer::{Event, Peer};
use crate::bootstrap::{DataPort, RankInfo};
use crate::net::call_log::CallLogSender;
use crate::net::proxy::ProxyState;
use crate::net::proxy::control::ControlMessage;
use crate::net::socket::worker::SocketWorker;
use crate::net::{Network, RemoteWrite};
use crate::{Failure, Health, lock};

/// How long the proxy spins after its last work.
pub(in crate::net) const SPIN: Duration = Duration::from_millis(1);
/// It then sleeps for this fraction of the time that it has been idle, up to [`LONGEST_NAP`]. A
/// call or a channel can wake it, but a kernel cannot.
const NAP_FRACTION: u32 = 16;
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// How often a busy proxy looks at channels that carry no writes.
const GLANCE: Duration = Duration::from_micros(200);
/// How often it checks deadlines.
const INSPECTION: Duration = Duration::from_millis(50);
/// The bootstrap's time to say what caused an alarm, or that a link broke because its rank was killed.
const EXPLANATION: Duration = Duration::from_millis(500);
/// How long a rank that leaves in haste, or after an abort, waits for its peers to hang up.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// When it first reports that it is still waiting to leave. Each later report takes twice as long.
const LONG_WAIT: Duration = Duration::from_secs(60);

pub(in crate::net) struct ProgressThread<'a> {
    desk: &'a ProxyState,
    health: &'a Health,
    seat: RankInfo,
    port: DataPort,
    peers: BTreeMap<usize, Peer>,
    /// After the peers, whose links it must outlive.
    network: Option<Box<dyn Network>>,
    couriers: Vec<SocketWorker>,
    /// What all peers have been told, once the communicator is aborted.
    alarm: Option<ControlMessage>,
    /// The first sign of trouble, and when it came.
    trouble: Option<(Event, Instant)>,
    events: Vec<Event>,
    /// The peers' sockets in order, then the desk's bell, then the port's.
    sockets: Vec<pollfd>,
    last_work: Instant,
    last_poll: Instant,
    last_inspection: Instant,
}

impl<'a> ProgressThread<'a> {
    pub(in crate::net) fn new(
        desk: &'a ProxyState,
        health: &'a Health,
        port: DataPort,
        network: Option<Box<dyn Network>>,
        couriers: Vec<SocketWorker>,
    ) -> Self {
        let now = Instant::now();
        Self {
            desk,
            health,
            seat: port.info,
            port,
            peers: BTreeMap::new(),
            network,
            couriers,
            alarm: None,
            trouble: None,
            events: Vec::new(),
            sockets: Vec::new(),
            last_work: now,
            last_poll: now,
            last_inspection: now,
        }
    }

    /// Serves until told to leave, and then until the peers have everything, or for the timeout.
    pub(in crate::net) fn run(mut self) {
        let mut is_leaving = false;
        while !is_leaving {
            // Read first, so that the last round sees every note and any abort.
            is_leaving = self.desk.must_leave.load(Ordering::Acquire);
            self.round();
        }
        let (start, mut next_warning) = (Instant::now(), LONG_WAIT);
        loop {
            let staying =
                (self.peers.iter_mut()).filter_map(|(rank, peer)| (!peer.leave()).then_some(*rank));
            let staying: Vec<_> = staying.collect();
            let patience = if self.alarm.is_some() || self.desk.is_in_haste.load(Ordering::Relaxed)
            {
                LAST_WORDS
            } else {
                self.seat.timeout
            };
            if staying.is_empty() || start.elapsed() > patience {
                return;
            }
            if start.elapsed() > next_warning {
                log::warn!(
                    target: "oxccl::net",
                    "rank {} has waited {next_warning:?} for rank {} to take what it sent before it leaves",
                    self.seat.rank,
                    staying[0]
                );
                next_warning *= 2;
            }
            self.round();
        }
    }

    fn round(&mut self) {
        let has_dialled = self.dial();
        let has_posted = self.forward();
        let now = Instant::now();
        if has_posted || has_dialled || self.desk.was_called() {
            self.last_work = now;
        }
        let idle = now - self.last_work;
        let nap = (idle > SPIN).then(|| (idle / NAP_FRACTION).min(LONGEST_NAP));
        if self.exchange(nap, now) {
            self.last_work = Instant::now();
        } else if nap.is_none() {
            std::thread::yield_now();
        }
        if now - self.last_inspection > INSPECTION {
            self.last_inspection = now;
            (self.peers.values_mut()).for_each(|peer| peer.check_deadlines(&mut self.events));
        }
        self.report();
    }

    /// Connects to the peers that the rank has named. Returns whether there were any.
    fn dial(&mut self) -> bool {
        let wanted = std::mem::take(&mut *lock(&self.desk.wanted));
        for &rank in &wanted {
            if !self.peers.contains_key(&rank) {
                self.add(rank, None);
            }
        }
        !wanted.is_empty()
    }

    fn admit(&mut self) {
        match self.port.admit() {
            Ok(callers) => {
                for (rank, stream) in callers {
                    match self.peers.get_mut(&rank) {
                        Some(peer) => peer.settle(stream, &mut self.events),
                        None => self.add(rank, Some(stream)),
                    }
                }
            }
            Err(error) => self.blame(self.seat.rank, &error.to_string()),
        }
    }

    /// Begins a link with `rank`, over the connection that it has made or else over our own.
    fn add(&mut self, rank: usize, theirs: Option<TcpStream>) {
        let buffers = match self.desk.buffers(rank) {
            Ok(buffers) => buffers,
            Err(error) => return self.blame(rank, &error.to_string()),
        };
        let network = self.network.as_mut().filter(|_| self.alarm.is_none());
        let herald = CallLogSender::new(&self.desk.shared, self.seat.rank, rank);
        let mut peer = Peer::new(
            (rank, self.seat),
            (buffers, herald),
            network,
            &mut self.events,
        );
        self.alarm.iter().for_each(|alarm| peer.abort(alarm));
        let made = theirs.map_or_else(|| self.port.dial(rank), |stream| Ok((stream, Vec::new())));
        peer.attach(made, &mut self.events);
        self.peers.insert(rank, peer);
    }

    /// Hands the mailboxes' notes to the links. Returns whether there were any.
    fn forward(&mut self) -> bool {
        let mut has_posted = false;
        // A kernel that has given up may still announce progress, which must not leave. Such a
        // note was posted after the abort, so the flag is read after the note.
        let mut post = |peer: &mut Peer, write: RemoteWrite| {
            if !self.health.is_aborted() {
                has_posted = true;
                peer.post(write, &mut self.events);
            }
        };
        for peer in self.peers.values_mut() {
            for mailbox in peer.buffers.mailboxes() {
                mailbox.take_joined(|note| post(peer, note.into()));
            }
        }
        if self.alarm.is_none() && self.health.is_aborted() {
            let alarm = match self.health.first_failure(self.seat.rank) {
                Some((
                    rank,
                    Failure {
                        cause: Failure::BROKEN,
                        peer,
                        ..
                    },
                )) => ControlMessage::Breakage {
                    rank: rank as u32,
                    peer,
                    reason: self.health.reason(rank),
                },
                _ => ControlMessage::Alarm,
            };
            self.peers.values_mut().for_each(|peer| peer.abort(&alarm));
            self.alarm = Some(alarm);
        }
        has_posted
    }

    /// Sends and receives, after a `nap` that any socket ends. Returns whether anything moved.
    fn exchange(&mut self, nap: Option<Duration>, now: Instant) -> bool {
        self.sockets.clear();
        if nap.is_some() || self.network.is_none() || now - self.last_poll > GLANCE {
            self.last_poll = now;
            self.poll(nap);
        }
        let (mut answers, mut has_moved) =
            (self.sockets.iter().map(|socket| socket.revents), false);
        for peer in self.peers.values_mut() {
            has_moved |= peer.progress(
                answers.next().unwrap_or(0),
                &self.couriers,
                &mut self.events,
            );
        }
        if answers.next().is_some_and(|bell| bell != 0) {
            let _ = self.desk.bell.read();
        }
        if answers.any(|answer| answer != 0) {
            self.admit();
        }
        has_moved
    }

    fn poll(&mut self, nap: Option<Duration>) {
        let (events, revents) = (POLLIN, 0);
        let others = [self.desk.bell.as_raw_fd()]
            .into_iter()
            .chain(self.port.sockets());
        self.sockets.extend(self.peers.values().map(Peer::interest));
        self.sockets.extend(others.map(|fd| pollfd {
            fd,
            events,
            revents,
        }));
        let listened_to = self.sockets.len();
        if let Some(network) = self.network.as_ref().filter(|_| nap.is_some()) {
            let wakers = network.wakers().into_iter().map(|waker| waker.as_raw_fd());
            self.sockets.extend(wakers.map(|fd| pollfd {
                fd,
                events,
                revents,
            }));
        }
        let patience = TimeSpec::from(nap.unwrap_or_default());
        let (sockets, count) = (
            self.sockets.as_mut_ptr(),
            self.sockets.len() as libc::nfds_t,
        );
        self.desk.is_asleep.store(nap.is_some(), Ordering::SeqCst);
        // SAFETY: the pointers are to a vector of this length and to a local. If the call fails
        // nothing counts as ready, and the next round tries again.
        unsafe { libc::ppoll(sockets, count, patience.as_ref(), std::ptr::null()) };
        self.desk.is_asleep.store(false, Ordering::Relaxed);
        self.sockets.truncate(listened_to);
    }

    fn report(&mut self) {
        for event in std::mem::take(&mut self.events) {
            match event {
                Event::Severed(rank, peer, reason) if rank.max(peer) < self.seat.ranks => {
                    (self.health).fail_because(rank, Failure::of(Failure::BROKEN, peer), &reason);
                }
                event => drop(self.trouble.get_or_insert((event, Instant::now()))),
            }
        }
        match self
            .trouble
            .take_if(|(_, since)| since.elapsed() > EXPLANATION)
        {
            Some((Event::Broken(peer, reason), _)) => self.blame(peer, &reason),
            Some(_) => self.health.abort(),
            None => {}
        }
    }

    /// Gives both ends' reasons: an end that fails takes the other along, and neither can tell which
    /// was first.
    fn blame(&self, peer: usize, ours: &str) {
        let mut reason = format!("{ours} (at {})", self.port.address(peer));
        let theirs = self.peers.get(&peer).and_then(|it| it.their_fault.as_ref());
        if let Some(theirs) = theirs.filter(|theirs| *theirs != ours) {
            reason += &format!("; at rank {peer}'s end: {theirs}");
        }
        (self.health).fail_because(self.seat.rank, Failure::of(Failure::BROKEN, peer), &reason);
    }
}
