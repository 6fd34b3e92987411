//! Direct connections between ranks, for their network links.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{SocketAddr, TcpListener, TcpStream};

use super::door::{Door, knock};
use super::{Bootstrap, Deadline, Secret, interface, listen};
use crate::Error;

/// A rank's listener for data connections. It closes once they are made.
pub(crate) struct Port<'a> {
    bootstrap: &'a Bootstrap,
    listener: TcpListener,
    /// Where each rank listens, and for which secret.
    pub(super) all: Vec<(SocketAddr, Secret)>,
}

impl<'a> Port<'a> {
    /// Listens on one of `interfaces`, or else where the bootstrap does. All ranks must open one.
    pub(crate) fn open(bootstrap: &'a Bootstrap, interfaces: Option<&str>) -> Result<Self, Error> {
        let ip = interfaces.map_or(Ok(bootstrap.ip), |list| interface::address(Some(list)))?;
        let (listener, address) = listen((ip, 0).into())?;
        Ok(Self {
            bootstrap,
            listener,
            all: bootstrap.gather("to open its data port", &(address, Secret::random()?))?,
        })
    }

    /// The name and address of the interface that it is on.
    pub(crate) fn interface(&self) -> String {
        interface::describe(self.all[self.bootstrap.rank()].0.ip())
    }

    /// One connection to each of `peers`, which must ask for this rank in turn.
    pub(crate) fn connect(
        self,
        peers: BTreeSet<usize>,
    ) -> Result<BTreeMap<usize, TcpStream>, Error> {
        let seat = self.bootstrap.seat;
        let (lower, higher): (BTreeSet<_>, _) = peers.iter().partition(|&&peer| peer < seat.rank);
        let mut streams = BTreeMap::new();
        for peer in lower {
            let (address, secret) = self.all[peer];
            streams.insert(peer, knock(seat, peer, address, secret)?);
        }
        let door = Door::new(self.listener, self.all[seat.rank].1)?;
        let status = || self.bootstrap.tree.status();
        streams.extend(door.admit_all(higher, Deadline::after(seat.timeout), status)?);
        Ok(streams)
    }
}
