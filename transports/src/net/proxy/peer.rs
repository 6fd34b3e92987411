//! One peer of the proxy: its control connection and its link, and what their failures mean.

use std::io::{self, ErrorKind};
use std::time::Instant;

use super::control::{ControlConn, ControlMessage, FailedLink};
use super::credits::Credits;
use super::link_state::{LinkState, RemoteEnd};
use super::op_queue::OpQueue;
use super::setup::PendingLink;
use crate::bootstrap::RankInfo;
use crate::bootstrap::Uninherited;
use crate::net::buffers::{CallLogSender, ConnBuffers, MailboxView, RemoteWrite};
use crate::timeouts::{CHANNELS_EXPECTED_FOR, silence_limit};
use crate::{Health, LinkKind};

/// A network sends so much at once. It may hold more for longer than a process takes to end.
const BURST_BYTES: u64 = 64 << 10;

/// A failure that the progress thread must report.
#[derive(Debug)]
pub enum PeerFailure {
    /// A peer has aborted the communicator.
    Aborted,
    /// A link has failed, and a rank's death could be the cause.
    Lost(FailedLink),
    /// A link has failed, and there is no other cause to wait for.
    Failed(FailedLink),
}

pub struct Peer {
    rank: usize,
    /// The proxy's own rank.
    local: RankInfo,
    /// Present once a call of this rank has used the peer.
    pub buffers: Option<ConnBuffers>,
    /// Until when the mailboxes of all channels are read in every round.
    expects_channels_until: Instant,
    /// The mailboxes whose latest ops may be in `ops` or in the link's backlog.
    unsent: Vec<MailboxView>,
    /// The bytes that have been posted since the link was last seen drained.
    undrained_bytes: u64,
    call_log: CallLogSender,
    credits: Credits,
    ops: OpQueue,
    pub control: ControlConn,
    /// A connection that a lower peer dialled while we dialled it. Closing this before the peer has
    /// accepted ours would look like our exit.
    duplicate: Option<Uninherited>,
    pub link: LinkState,
    pub remote: RemoteEnd,
    flags_posted: u64,
    has_disconnected: bool,
    /// Why the link never opened. A peer that has left is no failure until we have a write for it.
    deferred_error: Option<String>,
    pub events: Vec<PeerFailure>,
}

impl Peer {
    /// The caller must [open](Self::open) or [abort](Self::abort) the peer, and then attach it.
    pub fn new(rank: usize, local: RankInfo, kind: LinkKind, health: &Health) -> Self {
        Self {
            rank,
            local,
            buffers: None,
            expects_channels_until: Instant::now(),
            unsent: Vec::new(),
            undrained_bytes: 0,
            call_log: CallLogSender::new(health, local.rank, rank),
            credits: Credits::new(kind),
            ops: OpQueue::default(),
            control: ControlConn::new(),
            duplicate: None,
            link: LinkState::Closed,
            remote: RemoteEnd::default(),
            flags_posted: 0,
            has_disconnected: false,
            deferred_error: None,
            events: Vec::new(),
        }
    }

    pub fn open(&mut self, link: PendingLink) {
        self.link = LinkState::Connecting(link, Vec::new());
    }

    /// Makes the control connection of a stream and the greeting that we owe on it.
    pub fn attach(&mut self, made: io::Result<(Uninherited, Vec<u8>)>) {
        if let Err(error) = made.and_then(|made| self.control.attach(made, self.local.timeout)) {
            self.end_control(&error);
        }
    }

    /// Takes a control connection that the peer has dialled although we have dialled too.
    pub fn resolve_duplicate(&mut self, stream: Uninherited) {
        match self.control.is_open() && self.remote.connect_info.is_none() {
            true if self.rank > self.local.rank => self.attach(Ok((stream, Vec::new()))),
            true => self.duplicate = Some(stream),
            false => {}
        }
    }

    /// Takes the mailboxes' ops, hands them to the link unless it is full, and returns whether any moved. Every
    /// send and receive uses the first channel, so the others' mailboxes are skipped while that is quiet,
    /// unless the round `is_thorough`.
    pub fn forward(&mut self, health: &Health, now: Instant, is_thorough: bool) -> bool {
        let Some(buffers) = &self.buffers else {
            return false;
        };
        let channels = buffers.channel_mailboxes(is_thorough || now < self.expects_channels_until);
        let blocks = buffers.block_mailboxes();
        let mut take = |mut has_taken, mailbox: MailboxView| {
            while let Some(op) = mailbox.take() {
                if !self.unsent.contains(&mailbox) {
                    self.unsent.push(mailbox);
                }
                // A kernel that has given up may still post its progress, which must not leave.
                // Such an op follows the abort, so the flag is read after the op.
                if !health.is_aborted() {
                    has_taken = true;
                    (self.credits.pass(op, now).into_iter()).for_each(|op| self.ops.push(op));
                }
            }
            has_taken
        };
        let (of_blocks, of_channels) = (blocks.fold(false, &mut take), channels.fold(false, take));
        if of_channels {
            self.expects_channels_until = now + CHANNELS_EXPECTED_FOR;
        }
        if self.credits.are_due(now) {
            self.queue_credits();
        }
        let may_post = !self.ops.is_empty() && !self.link.is_full() && !health.is_aborted();
        // The writes leave at once, and do not wait for the round's poll.
        if may_post {
            self.post_ops();
            self.progress(0, 0);
        }
        of_blocks || of_channels || may_post
    }

    fn queue_credits(&mut self) {
        self.credits.take().for_each(|op| self.ops.push(op));
    }

    fn post_ops(&mut self) {
        for op in self.ops.take() {
            self.undrained_bytes = self.undrained_bytes.saturating_add(op.bytes);
            RemoteWrite::of(op).for_each(|write| self.post(write));
        }
    }

    /// A flag releases a call's data, so the call log's new entries go ahead of it.
    fn post(&mut self, write: RemoteWrite) {
        match &write {
            RemoteWrite::Flag { .. } => self.post_call_log(),
            RemoteWrite::Bytes(range, _)
                if self.buffers.iter().any(|it| it.fifo(range).is_some()) => {}
            _ => self.fail("a kernel posted bytes outside its FIFOs".into(), true),
        }
        self.enqueue(write);
    }

    fn post_call_log(&mut self) {
        (self.call_log.new_entries().into_iter()).for_each(|write| self.enqueue(write));
    }

    fn enqueue(&mut self, write: RemoteWrite) {
        self.flags_posted += u64::from(matches!(write, RemoteWrite::Flag { .. }));
        if !self.link.post(write)
            && let Some(reason) = self.deferred_error.take()
        {
            self.fail(reason, false);
        }
    }

    /// Sends `message`, and no write ever after.
    pub fn abort(&mut self, message: &ControlMessage) {
        self.link = LinkState::Closed;
        self.credits.take().for_each(drop);
        self.ops.clear();
        self.control.send(message);
    }

    /// Disconnects once all writes have left. Returns whether the peer needs no more of us.
    pub fn leave(&mut self) -> bool {
        self.queue_credits();
        self.post_ops();
        if !self.has_disconnected && (self.link.is_drained() || self.remote.total_flags.is_some()) {
            if matches!(self.link, LinkState::Connecting(..)) {
                self.control.close();
            }
            (self.control).send(&ControlMessage::Disconnect(self.flags_posted));
            self.link.begin_closing();
            self.has_disconnected = true;
        }
        self.is_finished()
    }

    /// Whether the link's writes wait for control messages, or for a connection to be accepted.
    pub fn is_opening(&self) -> bool {
        matches!(self.link, LinkState::Connecting(..) | LinkState::Ready(..))
    }

    fn is_finished(&self) -> bool {
        !self.control.is_open() && matches!(self.link, LinkState::Closed)
    }

    /// Moves what it can, given the `revents` of both sockets. Returns whether anything moved.
    pub fn progress(&mut self, link_revents: i16, control_revents: i16) -> bool {
        let mut messages = Vec::new();
        let control = self.control.progress(control_revents, &mut messages);
        for message in messages {
            match message {
                ControlMessage::ConnectInfo(info) => {
                    (self.remote.connect_info, self.duplicate) = (Some(info), None);
                }
                ControlMessage::Ready => self.remote.is_ready = true,
                ControlMessage::LinkError(reason) => self.remote.error = Some(reason),
                ControlMessage::Abort => self.events.push(PeerFailure::Aborted),
                ControlMessage::AbortForLink(link) => self.events.push(PeerFailure::Failed(link)),
                ControlMessage::Disconnect(flags) => self.remote.total_flags = Some(flags),
            }
        }
        let link = (self.link).progress(link_revents, &self.remote, &mut self.control);
        let has_link_moved = link.unwrap_or_else(|error| {
            (self.control).send(&ControlMessage::LinkError(error.reason.clone()));
            self.fail(error.reason, error.is_conclusive);
            true
        });
        if let Err(error) = &control {
            self.end_control(error);
        } else if self.remote.total_flags.is_some() && matches!(self.link, LinkState::Closed) {
            self.control.close();
        }
        // The question can take a system call, so it waits for an idle round.
        if !has_link_moved && self.undrained_bytes > 0 && self.link.is_drained() {
            self.undrained_bytes = 0;
        }
        if !self.unsent.is_empty() && self.may_exit() {
            self.unsent.drain(..).for_each(MailboxView::mark_sent);
        }
        has_link_moved || control.unwrap_or(true)
    }

    /// Whether the end of our process would take no data from the peer. One that has gone completes nothing.
    fn may_exit(&self) -> bool {
        let is_taken = self.ops.is_empty() && !self.link.has_backlog();
        !self.control.is_open() || (is_taken && self.undrained_bytes <= BURST_BYTES)
    }

    /// The checks that are too slow for every round.
    pub fn check_periodically(&mut self) {
        // A peer whose calls differ may be waiting for data that ours never send.
        if matches!(self.link, LinkState::Open(_)) {
            self.post_call_log();
        }
        let silence = self.control.silence();
        if !self.is_finished() && silence > silence_limit(self.local.timeout) {
            self.control.close();
            self.fail(
                format!("the other node has not answered for {silence:.1?}"),
                true,
            );
        }
    }

    fn end_control(&mut self, error: &io::Error) {
        use ErrorKind::{
            BrokenPipe, ConnectionRefused, ConnectionReset, InvalidData, UnexpectedEof,
        };
        self.control.close();
        self.duplicate = None;
        let has_left = matches!(
            error.kind(),
            BrokenPipe | ConnectionRefused | ConnectionReset | UnexpectedEof
        );
        if self.has_disconnected || self.remote.total_flags.is_some() {
            // The link closes by itself, once it has the peer's last writes.
        } else if has_left && !self.remote.is_ready && self.link.is_drained() {
            (self.link, self.deferred_error) = (LinkState::Closed, Some(error.to_string()));
        } else if has_left && matches!(self.link, LinkState::Ready(..) | LinkState::Open(_)) {
            // Its last writes may still be on their way. The abort that follows closes the link.
            self.report(error.to_string(), false);
        } else {
            self.fail(error.to_string(), error.kind() == InvalidData);
        }
    }

    fn fail(&mut self, reason: String, is_conclusive: bool) {
        self.report(reason, is_conclusive);
        self.link = LinkState::Closed;
    }

    fn report(&mut self, reason: String, is_conclusive: bool) {
        let (rank, peer) = (self.local.rank, self.rank);
        let event = if is_conclusive {
            PeerFailure::Failed
        } else {
            PeerFailure::Lost
        };
        self.events.push(event(FailedLink { rank, peer, reason }));
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::{Arc, mpsc};
    use std::time::Duration;

    use nix::libc::POLLIN;

    use super::*;
    use crate::link::{DeviceSubset, LinkLayout};
    use crate::net::tcp::tests::stream_pair;
    use crate::net::traits::{LinkError, NetLink};

    fn new_peer(health: &Health) -> Peer {
        let (rank, ranks, timeout) = (0, 1, Duration::from_secs(60));
        let info = RankInfo {
            rank,
            ranks,
            timeout,
        };
        Peer::new(rank, info, LinkKind::Tcp, health)
    }

    /// The events of a peer for which a write is waiting, and which sends `bytes` and hangs up.
    fn events_after(bytes: &[u8]) -> Vec<PeerFailure> {
        let mut peer = new_peer(&Health::on_cpus(1).unwrap());
        let ([ours, mut theirs], (link, _steps)) = (stream_pair(), PendingLink::unserved());
        peer.open(link);
        peer.attach(Ok((ours, Vec::new())));
        let (offset, value) = (0, 1);
        peer.post(RemoteWrite::Flag { offset, value });
        theirs.write_all(bytes).unwrap();
        drop(theirs);
        while !peer.is_finished() {
            peer.progress(0, POLLIN);
        }
        peer.events
    }

    #[test]
    fn invalid_data_is_reported_at_once_but_a_hang_up_waits_for_its_cause() {
        let events = events_after(&[0xff; 100]);
        assert!(
            matches!(&events[..], [PeerFailure::Failed(link)] if link.reason.contains("nonsense"))
        );
        assert!(matches!(events_after(&[])[..], [PeerFailure::Lost(_)]));
    }

    /// A link that hands on its writes at once, and is full when the test says so.
    struct MockLink(mpsc::Sender<RemoteWrite>, Arc<AtomicBool>);

    impl NetLink for MockLink {
        fn connect(&mut self, _: &[u8]) -> Result<bool, String> {
            Ok(true)
        }
        fn post(&mut self, write: RemoteWrite) {
            self.0.send(write).unwrap();
        }
        fn progress(&mut self, _: i16) -> Result<bool, LinkError> {
            Ok(false)
        }
        fn has_backlog(&self) -> bool {
            false
        }
        fn is_full(&self) -> bool {
            self.1.load(Ordering::Relaxed)
        }
        fn is_drained(&self) -> bool {
            true
        }
        fn flags_stored(&self) -> u64 {
            0
        }
    }

    #[test]
    fn ops_wait_for_a_full_link_unsent_and_leave_as_one_when_it_has_room_or_the_rank_leaves() {
        for leaves in [false, true] {
            let (health, [ours, _theirs]) = (&Health::on_cpus(1).unwrap(), stream_pair());
            let layout = LinkLayout::new(1, 2, 512, 512).of_network();
            let buffers = ConnBuffers::new(layout, None).unwrap();
            let (mailbox, start) = (
                buffers.block_mailboxes().next().unwrap(),
                layout.simple_fifos,
            );
            let ((sender, writes), is_full) = (mpsc::channel(), Arc::new(AtomicBool::new(true)));
            let mut peer = new_peer(health);
            peer.attach(Ok((ours, Vec::new())));
            peer.link = LinkState::Open(Box::new(MockLink(sender, is_full.clone())));
            peer.buffers = Some(buffers);
            for count in 0..2 {
                let op = bytemuck::cast([start + 8 * count, 8, 0, count + 1, 0, 0]);
                mailbox.post(count, op, health);
                peer.forward(health, Instant::now(), false);
                peer.progress(0, 0);
            }
            assert!(writes.try_recv().is_err() && !mailbox.has_sent(1));
            if leaves {
                peer.leave();
            } else {
                is_full.store(false, Ordering::Relaxed);
                peer.forward(health, Instant::now(), false);
                assert!(mailbox.has_sent(2));
            }
            let (offset, value) = (0, 2);
            let bytes = RemoteWrite::Bytes(start..start + 16, DeviceSubset::ALL);
            assert!(
                writes
                    .try_iter()
                    .eq([bytes, RemoteWrite::Flag { offset, value }])
            );
        }
    }
}
