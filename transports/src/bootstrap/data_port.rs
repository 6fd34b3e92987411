//! Direct connections between ranks, for their network links. Once open, a port never waits.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use super::congestion::CongestionControl;
use super::ranks::RankInfo;
use super::socket::{Acceptor, Secret, interface, lacks_descriptors, listen, outgoing};
use super::tree::Bootstrap;
use crate::bootstrap::Uninherited;
use crate::{Error, lock, refused};

/// What a connection is for. The greeting carries this in place of a port.
pub(crate) enum PortUse {
    /// The messages between two proxies.
    Control,
    /// The writes of a `tcp` link.
    Data,
}

/// A rank's listener for such connections, and the addresses of all others'.
pub(crate) struct DataPort {
    pub(crate) info: RankInfo,
    pub(crate) congestion: CongestionControl,
    acceptor: Mutex<Acceptor<Uninherited<TcpListener>>>,
    /// Accepted data connections that no link has taken yet, by peer.
    data: Mutex<BTreeMap<usize, Uninherited>>,
    /// Where each rank listens, and for which secret.
    all: Vec<(SocketAddr, Secret)>,
}

impl DataPort {
    /// Listens on one of `interfaces`, or else where the bootstrap does. All ranks must open one.
    pub(crate) fn open(bootstrap: &Bootstrap, interfaces: Option<&str>) -> Result<Self, Error> {
        let ip = interfaces.map_or(Ok(bootstrap.ip), |list| interface::address(Some(list)))?;
        let (listener, address) = listen((ip, 0).into())?;
        let congestion = CongestionControl::from_socket(&listener);
        congestion.replace_bbr(&listener);
        let secret = Secret::random()?;
        let mut acceptor = Acceptor::new(listener, secret)?;
        // A proxy dials all the peers of a call before it greets any.
        acceptor.extra_pending = bootstrap.ranks();
        Ok(Self {
            info: bootstrap.info(),
            congestion,
            acceptor: Mutex::new(acceptor),
            data: Mutex::default(),
            all: bootstrap.gather("to open its data port", &(address, secret))?,
        })
    }

    /// Where `rank` listens.
    pub(crate) fn address(&self, rank: usize) -> SocketAddr {
        self.all[rank].0
    }

    /// The name and address of the interface that the port is on.
    pub(crate) fn interface(&self) -> String {
        interface::describe(self.address(self.info.rank).ip())
    }

    /// Begins a connection to `peer`, and gives the greeting that it must open with.
    pub(crate) fn dial(&self, peer: usize, purpose: PortUse) -> io::Result<(Uninherited, Vec<u8>)> {
        let (address, secret) = self.all[peer];
        let stream =
            outgoing::nonblocking_socket(address).map_err(|error| {
                match lacks_descriptors(&error) {
                    true => io::Error::other(refused("open a socket")(error)),
                    false => error,
                }
            })?;
        self.congestion.replace_bbr(&stream);
        outgoing::begin_connecting(&stream, address)?;
        Ok((stream, self.info.greeting(purpose as u16).encode(secret)))
    }

    /// [`Self::accept`] has work if one of these can be read.
    pub(crate) fn sockets(&self) -> Vec<RawFd> {
        let acceptor = lock(&self.acceptor);
        acceptor.sockets().map(|it| it.as_raw_fd()).collect()
    }

    /// The control connections of the peers that have greeted by now. Data connections are kept.
    pub(crate) fn accept(&self) -> Result<Vec<(usize, Uninherited)>, Error> {
        let mut control = Vec::new();
        for (stream, greeting) in lock(&self.acceptor).accept(Duration::ZERO)? {
            match greeting.info.rank {
                peer if peer == self.info.rank || peer >= self.info.ranks => {}
                peer if greeting.port == PortUse::Control as u16 => control.push((peer, stream)),
                peer => drop(lock(&self.data).insert(peer, stream)),
            }
        }
        Ok(control)
    }

    /// The data connection from `peer`, once it has been accepted.
    pub(crate) fn take_data(&self, peer: usize) -> Option<Uninherited> {
        lock(&self.data).remove(&peer)
    }
}
