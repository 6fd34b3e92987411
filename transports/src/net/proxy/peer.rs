//! The proxy's dealings with one peer, from the first connection to the last word.
//!
//! Either rank may dial. If both do, the higher rank's connection is kept. Each then makes its
//! offer, connects its link, and says that it is ready. Parcels wait until both have.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use nix::libc::pollfd;

use crate::bootstrap::RankInfo;
use crate::net::call_log::CallLogSender;
use crate::net::proxy::control::{Channel, ControlMessage};
use crate::net::socket::worker::SocketWorker;
use crate::net::{ConnBuffers, Link, Network, RemoteWrite, tcp};

/// How long a link has to close.
const CLOSING: Duration = Duration::from_secs(1);

/// What the proxy must act on.
#[derive(Debug)]
pub(in crate::net) enum Event {
    /// A peer's [`ControlMessage::Alarm`].
    Alarm,
    /// The way to this peer has failed for this reason, which the peer's death could explain.
    Broken(usize, String),
    /// A link from one rank to another has failed for this reason, and that is the whole story.
    Severed(usize, usize, String),
}

/// How far our end has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Connecting,
    Ready,
    /// Parcels flow.
    Open,
    /// One end has said farewell, at this time.
    Closing(Instant),
    /// There is no link any more. The channel may stay for alarms and farewells.
    Cut,
}

pub(in crate::net) struct Peer {
    rank: usize,
    seat: RankInfo,
    pub(in crate::net) buffers: ConnBuffers,
    herald: CallLogSender,
    since: Instant,
    stage: Stage,
    /// Nothing, once it has ended.
    channel: Option<Channel>,
    /// A lower peer's own attempt. Closing it before the peer has taken ours would look like our end.
    rival: Option<TcpStream>,
    /// Nothing, if the channel carries the writes.
    link: Option<Box<dyn Link>>,
    our_offer: Vec<u8>,
    their_offer: Option<Vec<u8>>,
    is_ready: bool,
    /// Why the peer's end of the link has failed.
    pub(in crate::net) their_fault: Option<String>,
    /// Parcels from before the link opened.
    early: Vec<RemoteWrite>,
    flags_posted: u64,
    /// The count in the peer's farewell.
    flags_due: Option<u64>,
    /// What we have said about an abort, which a new channel must repeat.
    alarm: Option<ControlMessage>,
    has_said_farewell: bool,
    /// Why the link never opened. A peer that has left is no failure until we have a write for it.
    excuse: Option<String>,
}

impl Peer {
    /// It needs a channel, or to be told why there is none, before anything else.
    pub(in crate::net) fn new(
        (rank, seat): (usize, RankInfo),
        (buffers, herald): (ConnBuffers, CallLogSender),
        network: Option<&mut Box<dyn Network>>,
        events: &mut Vec<Event>,
    ) -> Self {
        let (stage, link, our_offer) = match network.map(|network| network.link(rank, &buffers)) {
            None => (Stage::Connecting, None, Vec::new()),
            Some(Ok((link, offer))) => (Stage::Connecting, Some(link), offer),
            Some(Err(reason)) => {
                events.push(Event::Broken(rank, reason));
                (Stage::Cut, None, Vec::new())
            }
        };
        Self {
            rank,
            seat,
            buffers,
            herald,
            since: Instant::now(),
            stage,
            channel: None,
            rival: None,
            link,
            our_offer,
            their_offer: None,
            is_ready: false,
            their_fault: None,
            early: Vec::new(),
            flags_posted: 0,
            flags_due: None,
            alarm: None,
            has_said_farewell: false,
            excuse: None,
        }
    }

    /// Makes a channel of a connection, which opens with a greeting if we dialled.
    pub(in crate::net) fn attach(
        &mut self,
        made: io::Result<(TcpStream, Vec<u8>)>,
        events: &mut Vec<Event>,
    ) {
        let channel = made.and_then(|(stream, greeting)| {
            tcp::probe(&stream, self.seat.timeout)?;
            Channel::new(stream, greeting, &self.buffers)
        });
        match channel {
            Ok(mut channel) => {
                if self.stage == Stage::Connecting {
                    channel.tell(ControlMessage::Offer(self.our_offer.clone()));
                }
                self.alarm
                    .iter()
                    .for_each(|alarm| channel.tell(alarm.clone()));
                self.channel = Some(channel);
            }
            Err(error) => self.end(&error, events),
        }
    }

    /// Deals with the peer's own attempt to connect, when we have made one too.
    pub(in crate::net) fn settle(&mut self, stream: TcpStream, events: &mut Vec<Event>) {
        match self.channel.is_some() && self.their_offer.is_none() {
            true if self.rank > self.seat.rank => self.attach(Ok((stream, Vec::new())), events),
            true => self.rival = Some(stream),
            false => {}
        }
    }

    /// A flag releases data, so the peer first hears of the calls that it may be of.
    pub(in crate::net) fn post(&mut self, write: RemoteWrite, events: &mut Vec<Event>) {
        if matches!(write, RemoteWrite::Flag { .. }) {
            self.announce(events);
        }
        self.queue(write, events);
    }

    fn announce(&mut self, events: &mut Vec<Event>) {
        (self.herald.news().into_iter()).for_each(|write| self.queue(write, events));
    }

    fn queue(&mut self, write: RemoteWrite, events: &mut Vec<Event>) {
        match (self.stage, &mut self.link, &mut self.channel) {
            (Stage::Connecting | Stage::Ready, ..) => self.early.push(write),
            (Stage::Open, Some(link), _) => {
                self.flags_posted += u64::from(matches!(write, RemoteWrite::Flag { .. }));
                link.post(write);
            }
            (Stage::Open, None, Some(channel)) => channel.post(write),
            _ => events.extend(self.excuse.take().map(|why| Event::Broken(self.rank, why))),
        }
    }

    /// Sends `alarm`, and no write ever after.
    pub(in crate::net) fn abort(&mut self, alarm: &ControlMessage) {
        self.cut();
        self.alarm = Some(alarm.clone());
        if let Some(channel) = &mut self.channel {
            channel.outgoing.cancel();
            channel.tell(alarm.clone());
        }
    }

    /// Says farewell once all writes have left. Returns whether the peer needs no more of us.
    pub(in crate::net) fn leave(&mut self) -> bool {
        let is_drained =
            self.early.is_empty() && self.link.as_ref().is_none_or(|link| link.is_drained());
        if is_drained && self.stage == Stage::Connecting {
            self.close();
        }
        if let Some(channel) = self
            .channel
            .as_mut()
            .filter(|_| is_drained && !self.has_said_farewell)
        {
            channel.tell(ControlMessage::Farewell(self.flags_posted));
            self.has_said_farewell = true;
            self.begin_closing();
        }
        self.channel.is_none() && self.link.is_none()
    }

    /// What `poll` should wait for. It ignores a descriptor of -1.
    pub(in crate::net) fn interest(&self) -> pollfd {
        let (fd, events, revents) = (-1, 0, 0);
        (self.channel.as_ref()).map_or(
            pollfd {
                fd,
                events,
                revents,
            },
            Channel::interest,
        )
    }

    /// Moves what it can, given `poll`'s answer. Returns whether anything moved.
    pub(in crate::net) fn progress(
        &mut self,
        revents: i16,
        couriers: &[SocketWorker],
        events: &mut Vec<Event>,
    ) -> bool {
        let mut notices = Vec::new();
        let progress = |channel: &Channel| channel.progress(revents, couriers, &mut notices);
        let outcome = self.channel.as_ref().map_or(Ok(false), progress);
        for notice in notices {
            match notice {
                ControlMessage::Offer(offer) => {
                    (self.their_offer, self.rival) = (Some(offer), None)
                }
                ControlMessage::Ready => self.is_ready = true,
                ControlMessage::Fault(reason) => self.their_fault = Some(reason),
                ControlMessage::Alarm => events.push(Event::Alarm),
                ControlMessage::Breakage { rank, peer, reason } => {
                    events.push(Event::Severed(rank as usize, peer as usize, reason))
                }
                ControlMessage::Farewell(flags) => self.flags_due = Some(flags),
            }
        }
        let has_linked = self.advance_link(events).unwrap_or_else(|reason| {
            self.cut();
            if let Some(channel) = &mut self.channel {
                channel.tell(ControlMessage::Fault(reason.clone()));
            }
            events.push(Event::Broken(self.rank, reason));
            true
        });
        let has_all = |flags| self.link.as_ref().is_none_or(|link| link.has_stored(flags));
        if self.flags_due.is_some_and(has_all) {
            self.begin_closing();
        }
        match (&outcome, self.stage) {
            (Err(_), Stage::Closing(_)) => self.hang_up(),
            (_, Stage::Cut) if self.flags_due.is_some() => self.close(),
            (Err(error), _) => self.end(error, events),
            (Ok(_), _) => {}
        }
        has_linked || outcome.unwrap_or(true)
    }

    fn advance_link(&mut self, events: &mut Vec<Event>) -> Result<bool, String> {
        match (
            self.stage,
            &mut self.link,
            &self.their_offer,
            &mut self.channel,
        ) {
            (Stage::Connecting, link, Some(offer), Some(channel)) => {
                if !link.as_mut().map_or(Ok(true), |link| link.connect(offer))? {
                    return Ok(false);
                }
                channel.tell(ControlMessage::Ready);
                self.stage = Stage::Ready;
            }
            (Stage::Ready, ..) if self.is_ready => {
                self.stage = Stage::Open;
                for write in std::mem::take(&mut self.early) {
                    self.queue(write, events);
                }
            }
            (Stage::Ready | Stage::Open, Some(link), ..) => return link.progress(),
            (Stage::Closing(since), link, ..) => {
                let is_busy = link.as_mut().is_some_and(|link| link.close() == Ok(false));
                if is_busy && since.elapsed() < CLOSING {
                    return Ok(false);
                }
                self.cut();
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Gives up on a peer whose host is silent.
    pub(in crate::net) fn check_deadlines(&mut self, events: &mut Vec<Event>) {
        // The peer may be waiting for data that our calls do not send.
        if self.stage == Stage::Open {
            self.announce(events);
        }
        let (Some(channel), timeout) = (&self.channel, self.seat.timeout) else {
            return;
        };
        let stream = &channel.outgoing.stream;
        let is_dialling = self.their_offer.is_none() && stream.peer_addr().is_err();
        let silence = if is_dialling {
            self.since.elapsed()
        } else {
            tcp::length(stream)
        };
        if silence > tcp::limit(timeout) {
            let reason = format!("the other host has not answered for {silence:.1?}");
            events.push(Event::Severed(self.seat.rank, self.rank, reason));
            self.close();
        }
    }

    fn end(&mut self, error: &io::Error, events: &mut Vec<Event>) {
        use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
        let has_left = matches!(
            error.kind(),
            BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof
        );
        if has_left && !self.is_ready && self.early.is_empty() {
            self.excuse = Some(error.to_string());
        } else if error.kind() == io::ErrorKind::InvalidData {
            // No death explains it, and the peer would report only that we hung up.
            events.push(Event::Severed(self.seat.rank, self.rank, error.to_string()));
        } else if !self.has_said_farewell {
            events.push(Event::Broken(self.rank, error.to_string()));
        }
        self.close();
    }

    fn begin_closing(&mut self) {
        match self.stage {
            Stage::Connecting => self.cut(),
            Stage::Ready | Stage::Open => self.stage = Stage::Closing(Instant::now()),
            Stage::Closing(_) | Stage::Cut => {}
        }
    }

    fn cut(&mut self) {
        (self.stage, self.link, self.early) = (Stage::Cut, None, Vec::new());
    }

    fn close(&mut self) {
        self.cut();
        self.hang_up();
    }

    /// Closing the socket would tell the peer nothing while a forked child has a copy of it.
    fn hang_up(&mut self) {
        self.rival = None;
        if let Some(channel) = self.channel.take() {
            let _ = channel.outgoing.stream.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.hang_up();
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use nix::libc::POLLIN;

    use super::*;
    use crate::Health;
    use crate::link::LinkLayout;

    /// The events of a channel over which a write waits to go, and `bytes` come before it ends.
    fn events_after(bytes: &[u8]) -> Vec<Event> {
        let (rank, ranks, timeout) = (0, 1, Duration::from_secs(60));
        let seat = RankInfo {
            rank,
            ranks,
            timeout,
        };
        let shared = Health::on_cpus(ranks).unwrap();
        let buffers = ConnBuffers::new(LinkLayout::new(2, 2, 512, 512), None).unwrap();
        let (herald, mut events) = (CallLogSender::new(&shared, rank, rank), Vec::new());
        let mut peer = Peer::new((rank, seat), (buffers, herald), None, &mut events);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let ours = TcpStream::connect(listener.local_addr().unwrap());
        peer.attach(ours.map(|stream| (stream, Vec::new())), &mut events);
        peer.post(RemoteWrite::Bytes(0..8), &mut events);
        listener.accept().unwrap().0.write_all(bytes).unwrap();
        while peer.channel.is_some() {
            peer.progress(POLLIN, &[], &mut events);
        }
        events
    }

    #[test]
    fn nonsense_waits_for_no_explanation_but_a_hang_up_does() {
        let events = events_after(&[0xff; 100]);
        assert!(matches!(&events[..], [Event::Severed(.., why)] if why.contains("nonsense")));
        assert!(matches!(events_after(&[])[..], [Event::Broken(..)]));
    }
}
