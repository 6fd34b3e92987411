//! Links over TCP.
//!
//! A link is one connection, which the higher rank dials. A write's bytes go from
//! the outbox straight to the socket, and from there to the inbox.

mod tasks;
mod worker;

use std::io::{self, IoSlice};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use nix::libc::{POLLOUT, pollfd};

use self::tasks::{Receiver, Sender};
use self::worker::{IoTask, Locked, SocketWorker, WORKER_BYTES, dispatch, if_idle};
use super::buffers::{ConnBuffers, Decoder, Encoder, RemoteWrite};
use super::tcp::Connection;
use super::traits::{ConnectInfo, LinkError, NetLink, Network};
use crate::bootstrap::{DataPort, PortUse};
use crate::timeouts::CAUSE_WAIT;
use crate::{Error, lock};

/// TCP's name in `NCCL_NET`.
pub const NAME: &str = "Socket";

/// By default a rank gets a worker for each so many cores of its own, up to [`DEFAULT_WORKERS`].
const CORES_FOR_WORKER: usize = 4;
const DEFAULT_WORKERS: usize = 2;
const MAX_WORKERS: usize = 16;

pub struct SocketNetwork {
    port: Arc<DataPort>,
    workers: Arc<[SocketWorker]>,
}

impl SocketNetwork {
    /// The network of a rank that has so many `cores` of its own.
    pub fn new(port: &Arc<DataPort>, cores: usize, workers: Option<usize>) -> Result<Self, Error> {
        let count = workers.unwrap_or(DEFAULT_WORKERS.min(cores / CORES_FOR_WORKER));
        let workers = (0..count.min(MAX_WORKERS)).map(|_| SocketWorker::start());
        Ok(Self {
            port: port.clone(),
            workers: workers.collect::<Result<_, _>>()?,
        })
    }
}

impl Network for SocketNetwork {
    fn devices(&self) -> Vec<String> {
        vec![self.port.interface()]
    }

    fn link(
        &mut self,
        peer: usize,
        buffers: &ConnBuffers,
    ) -> Result<(Box<dyn NetLink>, ConnectInfo), String> {
        let ends = (Encoder::new(buffers), Decoder::new(buffers));
        let mut link = SocketLink::new(&self.port, peer, ends);
        link.workers = self.workers.clone();
        Ok((Box::new(link), ConnectInfo::new()))
    }
}

pub struct SocketLink {
    port: Arc<DataPort>,
    workers: Arc<[SocketWorker]>,
    peer: usize,
    connection: Option<Arc<Connection>>,
    /// What the rank that dials has yet to send of its greeting.
    greeting: Vec<u8>,
    posts: mpsc::Sender<RemoteWrite>,
    /// Whether a write has been posted since the last try to send. The socket mostly has room for it.
    has_news: bool,
    sender: Locked<Sender>,
    receiver: Locked<Receiver>,
    /// Why and when the connection ended.
    end: Option<(io::Error, Instant)>,
}

impl SocketLink {
    /// A link that the proxy serves alone.
    pub fn new(port: &Arc<DataPort>, peer: usize, (encoder, decoder): (Encoder, Decoder)) -> Self {
        let (posts, posted) = mpsc::channel();
        Self {
            port: port.clone(),
            workers: Arc::default(),
            peer,
            connection: None,
            greeting: Vec::new(),
            posts,
            has_news: false,
            sender: Locked::new(Sender { posted, encoder }.into()),
            receiver: Locked::new(Receiver::new(decoder).into()),
            end: None,
        }
    }

    /// Dials the peer, or takes the connection that the peer has dialled if it has come.
    fn open(&mut self) -> io::Result<()> {
        let port = &self.port;
        let made = match port.info.rank > self.peer {
            true => Some(port.dial(self.peer, PortUse::Data)?),
            false => (port.take_data(self.peer)).map(|stream| (stream, Vec::new())),
        };
        if let Some((stream, greeting)) = made {
            self.connection = Some(Arc::new(Connection::new(stream, port.info.timeout)?));
            self.greeting = greeting;
        }
        Ok(())
    }

    /// A peer that aborts, leaves or dies ends this connection, and its control connection says why,
    /// perhaps a moment later. So the end is an error only if the link is still in use after a while.
    fn check_end(&self) -> Result<bool, String> {
        match &self.end {
            Some((error, since)) if since.elapsed() > CAUSE_WAIT => Err(error.to_string()),
            _ => Ok(false),
        }
    }

    fn live_connection(&self) -> Option<&Arc<Connection>> {
        self.connection.as_ref().filter(|_| self.end.is_none())
    }
}

impl NetLink for SocketLink {
    fn connect(&mut self, _info: &[u8]) -> Result<bool, String> {
        if self.connection.is_none() && self.end.is_none() {
            self.end = self.open().err().map(|error| (error, Instant::now()));
        }
        let Some(connection) = &self.connection else {
            return self.check_end();
        };
        let sent = connection.write(&[IoSlice::new(&self.greeting)]);
        self.greeting.drain(..sent);
        if self.greeting.is_empty() {
            connection.restore_bbr_on_long_path(&self.port.congestion);
        }
        Ok(self.greeting.is_empty())
    }

    fn post(&mut self, write: RemoteWrite) {
        // The link owns the other end of the channel.
        let _ = self.posts.send(write);
        self.has_news = true;
    }

    fn socket(&self) -> Option<pollfd> {
        // News is tried without a poll.
        let wants_to_write =
            !self.has_news && if_idle(&self.sender).is_some_and(|mut it| it.unsent() > 0);
        Some(self.live_connection()?.pollfd(wants_to_write))
    }

    fn progress(&mut self, revents: i16) -> Result<bool, LinkError> {
        let may_write = std::mem::take(&mut self.has_news) || revents & POLLOUT != 0;
        let (Some(connection), workers) = (self.live_connection(), &self.workers) else {
            return Ok(self.check_end()?);
        };
        // The lock is let go before a worker is woken, which would else go back to sleep on it.
        let unsent = if_idle(&self.sender).map(|mut sender| sender.unsent());
        let is_sending = unsent.is_none_or(|unsent| {
            may_write
                && ((unsent >= WORKER_BYTES && dispatch(workers, &self.sender, connection))
                    || lock(&self.sender).write(connection))
        });
        let Some(mut receiver) = if_idle(&self.receiver) else {
            return Ok(true);
        };
        let is_readable = revents & !POLLOUT != 0 && receiver.error.is_none();
        let is_long = receiver.recent_bytes >= WORKER_BYTES;
        if is_readable && !(is_long && dispatch(workers, &self.receiver, connection)) {
            receiver.run(connection);
        }
        match receiver.error.take() {
            Some(error) if error.kind() == io::ErrorKind::InvalidData => Err(LinkError {
                reason: error.to_string(),
                is_conclusive: true,
            }),
            error => {
                self.end = error.map(|error| (error, Instant::now()));
                Ok(is_sending || is_readable)
            }
        }
    }

    fn has_backlog(&self) -> bool {
        if_idle(&self.sender).is_none_or(|mut it| it.unsent() > 0)
    }

    fn is_drained(&self) -> bool {
        !self.has_backlog() && !self.live_connection().is_some_and(|it| it.has_unsent())
    }

    fn flags_stored(&self) -> u64 {
        lock(&self.receiver).decoder.flags_stored
    }
}

impl Drop for SocketLink {
    fn drop(&mut self) {
        self.connection.iter().for_each(|it| it.shut_down());
    }
}
