//! The life of our end of a link.
//!
//! Each end sends its connect info, connects its [`NetLink`], and says that it is ready. Writes wait
//! until both have. A rank that leaves sends `Disconnect` once its writes have left, and keeps its
//! end until the peer, which then has them all, hangs up.

use std::time::Instant;

use nix::libc::pollfd;

use super::control::{ControlConn, ControlMessage};
use super::setup::{PendingLink, Step};
use crate::net::buffers::RemoteWrite;
use crate::net::traits::{ConnectInfo, LinkError, NetLink};
use crate::timeouts::LINK_CLOSE_TIME;

/// What the peer's control messages have said of its end.
#[derive(Default)]
pub struct RemoteEnd {
    pub connect_info: Option<ConnectInfo>,
    pub is_ready: bool,
    pub error: Option<String>,
    /// The count of flags in its `Disconnect`.
    pub total_flags: Option<u64>,
}

#[derive(Default)]
pub enum LinkState {
    /// Our end is not connected yet. The writes are waiting.
    Connecting(PendingLink, Vec<RemoteWrite>),
    /// Our end is connected, and the writes are waiting for the peer's.
    Ready(Box<dyn NetLink>, Vec<RemoteWrite>),
    Open(Box<dyn NetLink>),
    /// One end disconnected at this time.
    Closing(Box<dyn NetLink>, Instant),
    #[default]
    Closed,
}

impl LinkState {
    /// Returns false if the link takes no more writes.
    pub fn post(&mut self, write: RemoteWrite) -> bool {
        match self {
            Self::Connecting(_, waiting) | Self::Ready(_, waiting) => waiting.push(write),
            Self::Open(link) => link.post(write),
            Self::Closing(..) | Self::Closed => return false,
        }
        true
    }

    pub fn has_backlog(&self) -> bool {
        match self {
            Self::Open(link) => link.has_backlog(),
            _ => !self.is_drained(),
        }
    }

    pub fn is_full(&self) -> bool {
        matches!(self, Self::Open(link) if link.is_full())
    }

    pub fn is_drained(&self) -> bool {
        match self {
            Self::Connecting(_, waiting) | Self::Ready(_, waiting) => waiting.is_empty(),
            Self::Open(link) => link.is_drained(),
            Self::Closing(..) | Self::Closed => true,
        }
    }

    fn flags_stored(&self) -> u64 {
        match self {
            Self::Ready(link, _) | Self::Open(link) => link.flags_stored(),
            _ => 0,
        }
    }

    pub fn socket(&self) -> Option<pollfd> {
        match self {
            Self::Ready(link, _) | Self::Open(link) => link.socket(),
            _ => None,
        }
    }

    /// Moves data, or goes on to the next state. Returns whether anything happened.
    pub fn progress(
        &mut self,
        revents: i16,
        remote: &RemoteEnd,
        control: &mut ControlConn,
    ) -> Result<bool, LinkError> {
        if (remote.total_flags).is_some_and(|total| self.flags_stored() >= total) {
            self.begin_closing();
        }
        let is_state_over = match self {
            Self::Connecting(pending, waiting) => {
                match pending.poll(remote.connect_info.as_ref())? {
                    Some(Step::Made(info)) => control.send(&ControlMessage::ConnectInfo(info)),
                    Some(Step::Connected(link)) => {
                        control.send(&ControlMessage::Ready);
                        *self = Self::Ready(link, std::mem::take(waiting));
                    }
                    None => return Ok(false),
                }
                return Ok(true);
            }
            Self::Ready(..) if remote.is_ready => true,
            Self::Ready(link, _) | Self::Open(link) => return link.progress(revents),
            // Until the peer is done, our last writes may still be in a socket's buffer.
            Self::Closing(link, since) => link.close().map_or(true, |is_closed| {
                let is_peer_done = remote.total_flags.is_some() || !control.is_open();
                is_peer_done && (is_closed || since.elapsed() > LINK_CLOSE_TIME)
            }),
            Self::Closed => false,
        };
        if is_state_over {
            *self = match std::mem::take(self) {
                Self::Ready(mut link, waiting) => {
                    waiting.into_iter().for_each(|write| link.post(write));
                    Self::Open(link)
                }
                _ => Self::Closed,
            };
        }
        Ok(is_state_over)
    }

    pub fn begin_closing(&mut self) {
        *self = match std::mem::take(self) {
            Self::Connecting(..) => Self::Closed,
            Self::Ready(link, _) | Self::Open(link) => Self::Closing(link, Instant::now()),
            state => state,
        };
    }
}
