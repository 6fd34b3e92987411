//! The TCP connection over which two proxies set up their link, on any network, and end it.
//!
//! Either rank may dial. If both do, the higher rank's connection is kept. Each message is a length
//! of four bytes and then that much postcard.

use std::io::{self, IoSlice, IoSliceMut};
use std::time::{Duration, Instant};

use nix::libc::{POLLOUT, pollfd};
use serde::{Deserialize, Serialize};

use crate::bootstrap::Uninherited;
use crate::net::tcp::{Connection, invalid_data};
use crate::net::traits::ConnectInfo;

const MAX_MESSAGE_BYTES: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ControlMessage {
    /// The first message, unless the sender has no link.
    ConnectInfo(ConnectInfo),
    /// The sender's end of the link is connected.
    Ready,
    /// The sender's end of the link has failed, which may be why the other end then fails.
    LinkError(String),
    /// The communicator is aborted. The bootstrap tells why.
    Abort,
    /// The communicator is aborted since a link has failed, and the bootstrap may be cut with it.
    AbortForLink(FailedLink),
    /// The sender is leaving after this many flags. The receiver hangs up once it has them all.
    Disconnect(u64),
}

/// The link from `rank` to `peer`, and why it has failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedLink {
    pub rank: usize,
    pub peer: usize,
    pub reason: String,
}

pub struct ControlConn {
    /// `None` before [`Self::attach`] and after [`Self::close`].
    connection: Option<Connection>,
    /// When `connection` last changed.
    since: Instant,
    /// Every message so far, which a connection that replaces another must repeat. There are few.
    history: Vec<u8>,
    unsent: Vec<u8>,
    /// What has arrived of the next message.
    unread: Vec<u8>,
}

impl ControlConn {
    pub fn new() -> Self {
        Self {
            connection: None,
            since: Instant::now(),
            history: Vec::new(),
            unsent: Vec::new(),
            unread: Vec::new(),
        }
    }

    /// Uses `stream` from now on. The greeting goes first, and is empty unless we dialled.
    pub fn attach(
        &mut self,
        (stream, greeting): (Uninherited, Vec<u8>),
        timeout: Duration,
    ) -> io::Result<()> {
        self.close();
        self.connection = Some(Connection::new(stream, timeout)?);
        (self.unsent, self.unread) = ([&greeting[..], &self.history].concat(), Vec::new());
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.connection.is_some()
    }

    pub fn send(&mut self, message: &ControlMessage) {
        let body = postcard::to_allocvec(message).expect("postcard encodes every such message");
        let frame = [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
        self.history.extend(&frame);
        self.unsent.extend(frame);
    }

    pub fn socket(&self) -> Option<pollfd> {
        Some(self.connection.as_ref()?.pollfd(!self.unsent.is_empty()))
    }

    /// Sends and receives as far as the socket's `revents` allow. Adds what has come to `messages`,
    /// even if it then fails. Returns whether anything moved.
    pub fn progress(
        &mut self,
        revents: i16,
        messages: &mut Vec<ControlMessage>,
    ) -> io::Result<bool> {
        let Some(connection) = self.connection.as_ref().filter(|_| revents != 0) else {
            return Ok(false);
        };
        if revents & POLLOUT != 0 {
            let sent = connection.write(&[IoSlice::new(&self.unsent)]);
            self.unsent.drain(..sent);
        }
        let mut room = [0; 4096];
        let bytes = connection.read(&mut [IoSliceMut::new(&mut room)])?;
        self.unread.extend(&room[..bytes]);
        while let Some((&length, rest)) = self.unread.split_first_chunk() {
            let length @ ..=MAX_MESSAGE_BYTES = u32::from_le_bytes(length) as usize else {
                return Err(invalid_data());
            };
            let Some(body) = rest.get(..length) else {
                break;
            };
            messages.push(postcard::from_bytes(body).map_err(|_| invalid_data())?);
            self.unread.drain(..size_of::<u32>() + length);
        }
        Ok(true)
    }

    /// For how long the peer's node has not answered, or there has been no connection.
    pub fn silence(&self) -> Duration {
        let silence = self.connection.as_ref().and_then(Connection::silence);
        silence.unwrap_or_else(|| self.since.elapsed())
    }

    pub fn close(&mut self) {
        self.connection.take().inspect(Connection::shut_down);
        self.since = Instant::now();
    }
}

impl Drop for ControlConn {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use nix::libc::POLLIN;

    use super::*;
    use crate::net::tcp::tests::{stream_pair, trickle};

    /// The messages of a peer that sends `bytes` and hangs up, and how the connection ends.
    fn receive(bytes: &[u8]) -> (Vec<ControlMessage>, io::ErrorKind) {
        let ([ours, peer], mut control, mut messages) =
            (stream_pair(), ControlConn::new(), Vec::new());
        control.attach((ours, Vec::new()), Duration::MAX).unwrap();
        let end = trickle(peer, bytes, || control.progress(POLLIN, &mut messages));
        (messages, end)
    }

    #[test]
    fn messages_arrive_however_they_are_cut_unless_they_are_too_long() {
        let (rank, peer, reason) = (1, 2, "why".into());
        let messages = vec![
            ControlMessage::ConnectInfo(vec![7; 99]),
            ControlMessage::LinkError("no memory".into()),
            ControlMessage::Abort,
            ControlMessage::AbortForLink(FailedLink { rank, peer, reason }),
            ControlMessage::Disconnect(3),
        ];
        let mut sender = ControlConn::new();
        messages.iter().for_each(|message| sender.send(message));
        assert_eq!(
            receive(&sender.unsent),
            (messages, io::ErrorKind::UnexpectedEof)
        );
        let too_long = (MAX_MESSAGE_BYTES as u32 + 1).to_le_bytes();
        assert_eq!(receive(&too_long).1, io::ErrorKind::InvalidData);
    }
}
