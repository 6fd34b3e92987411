//! Links over TCP.
//!
//! A link is one connection, which the higher rank dials. Each write is a header and then its bytes,
//! which go from the outbox straight to the socket, and from there to the inbox.

mod receiver;
mod sender;
mod worker;

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Instant;

use nix::libc::{POLLOUT, pollfd};

use self::receiver::Receiver;
use self::sender::Sender;
use self::worker::{IoTask, SocketWorker};
use super::buffers::{ConnBuffers, RemoteWrite};
use super::tcp::Connection;
use super::traits::{ConnectInfo, Link, LinkError, Network};
use crate::Error;
use crate::bootstrap::{DataPort, Purpose};
use crate::timeouts::CAUSE_WAIT;

/// TCP's name in `NCCL_NET`.
pub const NAME: &str = "Socket";

/// By default a rank gets a worker for each so many cores, up to [`DEFAULT_WORKERS`].
const CORES_FOR_WORKER: usize = 4;
const DEFAULT_WORKERS: usize = 2;
const MAX_WORKERS: usize = 16;

#[derive(Clone)]
pub struct SocketNetwork {
    port: Arc<DataPort>,
    workers: Arc<[SocketWorker]>,
}

impl SocketNetwork {
    pub fn new(port: &Arc<DataPort>, workers: Option<usize>) -> Result<Self, Error> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = workers.unwrap_or(DEFAULT_WORKERS.min(cores / CORES_FOR_WORKER));
        let workers = (0..count.min(MAX_WORKERS)).map(|_| SocketWorker::start());
        Ok(Self {
            port: port.clone(),
            workers: workers.collect::<Result<_, _>>()?,
        })
    }
}

impl Network for SocketNetwork {
    fn name(&self) -> &str {
        NAME
    }

    fn devices(&self) -> Vec<String> {
        vec![self.port.interface()]
    }

    fn link(
        &mut self,
        peer: usize,
        buffers: &ConnBuffers,
    ) -> Result<(Box<dyn Link>, ConnectInfo), String> {
        let link = SocketLink {
            network: self.clone(),
            peer,
            connection: None,
            greeting: Vec::new(),
            sender: Sender::new(buffers),
            receiver: Receiver::new(buffers),
            end: None,
        };
        Ok((Box::new(link), ConnectInfo::new()))
    }
}

struct SocketLink {
    network: SocketNetwork,
    peer: usize,
    connection: Option<Arc<Connection>>,
    /// What the rank that dials has yet to send of its greeting.
    greeting: Vec<u8>,
    sender: Arc<Sender>,
    receiver: Arc<Receiver>,
    /// Why and when the connection ended.
    end: Option<(io::Error, Instant)>,
}

impl SocketLink {
    /// Dials the peer, or takes the connection that the peer has dialled if it has come.
    fn open(&mut self) -> io::Result<()> {
        let port = &self.network.port;
        let made = match port.info.rank > self.peer {
            true => Some(port.dial(self.peer, Purpose::Data)?),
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

impl Link for SocketLink {
    fn connect(&mut self, _info: &[u8]) -> Result<bool, String> {
        if self.connection.is_none() && self.end.is_none() {
            self.end = self.open().err().map(|error| (error, Instant::now()));
        }
        let Some(connection) = &self.connection else {
            return self.check_end();
        };
        let sent = connection.write(&[IoSlice::new(&self.greeting)]);
        self.greeting.drain(..sent);
        Ok(self.greeting.is_empty())
    }

    fn post(&mut self, write: RemoteWrite) {
        self.sender.post(write);
    }

    fn socket(&self) -> Option<pollfd> {
        let wants_to_write = !self.sender.is_with_worker() && !self.is_drained();
        Some(self.live_connection()?.pollfd(wants_to_write))
    }

    fn progress(&mut self, revents: i16) -> Result<bool, LinkError> {
        let (Some(connection), workers) = (self.live_connection(), &self.network.workers) else {
            return Ok(self.check_end()?);
        };
        let is_sending = self.sender.is_with_worker()
            || (revents & POLLOUT != 0 && self.sender.send(connection, workers));
        match (self.receiver).receive(connection, revents & !POLLOUT != 0, workers) {
            Ok(is_receiving) => Ok(is_sending || is_receiving),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(LinkError {
                reason: error.to_string(),
                is_conclusive: true,
            }),
            Err(error) => {
                self.end = Some((error, Instant::now()));
                Ok(true)
            }
        }
    }

    fn is_drained(&self) -> bool {
        self.sender.unsent_bytes() == 0
    }

    fn flags_stored(&self) -> u64 {
        self.receiver.flags_stored()
    }
}

impl Drop for SocketLink {
    fn drop(&mut self) {
        self.connection.iter().for_each(|it| it.shut_down());
    }
}
