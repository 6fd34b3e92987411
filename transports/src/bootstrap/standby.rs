//! Lets some of a bootstrap's ranks meet again, without the others and without its tree.

use std::net::{SocketAddr, TcpListener};

use super::{Bootstrap, Seat, Secret, grow, listen, tree_neighbours};
use crate::{Error, refused};

/// A listener that each rank keeps open, and whose address all others know.
pub struct Standby {
    listener: TcpListener,
    addresses: Vec<SocketAddr>,
    secret: Secret,
    seat: Seat,
}

impl Standby {
    /// All ranks of `bootstrap` must call it.
    pub fn open(bootstrap: &Bootstrap) -> Result<Self, Error> {
        let (listener, address) = listen((bootstrap.ip, 0).into())?;
        let all = bootstrap.gather("to finish starting", &(address, Secret::random()?))?;
        Ok(Self {
            listener,
            secret: all[0].1,
            addresses: all.into_iter().map(|(address, _)| address).collect(),
            seat: bootstrap.seat,
        })
    }

    /// Joins `members`, which are ranks in ascending order and include this one. Each of them must
    /// call it with the same list, and no other rank need be alive.
    pub fn reunite(&self, members: &[usize]) -> Result<Bootstrap, Error> {
        let seat = Seat {
            rank: members.partition_point(|&rank| rank < self.seat.rank),
            ranks: members.len(),
            ..self.seat
        };
        let list = members.iter().flat_map(|rank| rank.to_le_bytes());
        let token: Vec<u8> = self.secret.0.into_iter().chain(list).collect();
        let listener = (self.listener.try_clone()).map_err(refused("set up a socket"))?;
        let neighbours = tree_neighbours(seat.rank, seat.ranks);
        let neighbours = neighbours.map(|rank| (rank, self.addresses[members[rank]]));
        let tree = grow::grow(
            seat,
            Secret::from_token(&token),
            listener,
            neighbours.collect(),
        )?;
        let ip = self.addresses[self.seat.rank].ip();
        Ok(Bootstrap { tree, seat, ip })
    }
}
