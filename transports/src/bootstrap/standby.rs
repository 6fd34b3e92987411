//! Lets some of a bootstrap's ranks meet again, without the others and without its tree, and lets
//! them mend that tree.

use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::door::Door;
use super::greeting::{Greeting, knock};
use super::porter::Porter;
use super::{
    ANSWER_TIME, Bootstrap, Interrupt, RankInfo, Secret, grow, listen, tree_neighbours, wire,
};
use crate::{Error, lock, refused};

/// How often a shrink looks for its children.
const PAUSE: Duration = Duration::from_millis(10);

/// Why a rank calls. It follows the greeting.
#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// To be our child among these ranks.
    Shrink(Vec<usize>),
    /// To be our child in this tree, since its parent has left.
    Mend,
}

/// Where each rank's standby listens, and for which secret.
#[derive(Clone)]
pub(super) struct Contacts {
    pub(super) addresses: Vec<SocketAddr>,
    secret: Secret,
}

impl Contacts {
    pub(super) fn call(
        &self,
        info: RankInfo,
        rank: usize,
        errand: &Errand,
    ) -> Result<TcpStream, Error> {
        let errand = wire::encode(errand).map_err(refused("encode a message"))?;
        knock(info, (rank, self.addresses[rank]), self.secret, &errand)
    }
}

/// The ranks that have called for a shrink, each with its list of members.
type Lobby = Arc<Mutex<Vec<(Vec<usize>, TcpStream, Greeting)>>>;

/// A listener that each rank keeps open, and whose address all others know. A thread serves it, so
/// that strangers cannot fill its backlog.
pub struct ReconnectListener {
    pub(super) contacts: Contacts,
    info: RankInfo,
    lobby: Lobby,
    _porter: Porter,
}

impl ReconnectListener {
    /// All ranks of `bootstrap` must call it.
    pub fn open(bootstrap: &Bootstrap) -> Result<Self, Error> {
        let (listener, address) = listen((bootstrap.ip, 0).into())?;
        let all = bootstrap.gather("to finish starting", &(address, Secret::random()?))?;
        let contacts = Contacts {
            secret: all[0].1,
            addresses: all.into_iter().map(|(address, _)| address).collect(),
        };
        let (door, lobby) = (Door::new(listener, contacts.secret)?, Lobby::default());
        let waiting = lobby.clone();
        let mender = bootstrap.tree.mend_through(contacts.clone())?;
        let serve = move |stream, greeting: Greeting| match errand_on(&stream) {
            Some(Errand::Mend) => mender.adopt(greeting.info.rank, stream),
            Some(Errand::Shrink(members)) => lock(&waiting).push((members, stream, greeting)),
            None => {}
        };
        Ok(Self {
            contacts,
            info: bootstrap.info,
            lobby,
            // Descriptors that have run out may come back.
            _porter: Porter::start("standby", door, serve, drop)?,
        })
    }

    /// Joins `members`, which are ranks in ascending order and include this one. Each of them must
    /// call it with the same list, and no other rank need be alive.
    pub fn shrink(&self, members: &[usize], interrupt: Interrupt) -> Result<Bootstrap, Error> {
        let info = RankInfo {
            rank: members.partition_point(|&rank| rank < self.info.rank),
            ranks: members.len(),
            ..self.info
        };
        let (contacts, errand) = (&self.contacts, Errand::Shrink(members.into()));
        let call = |rank: usize, _| contacts.call(info, members[rank], &errand);
        let arrivals = || {
            std::thread::sleep(PAUSE);
            let mut lobby = lock(&self.lobby);
            let ours = lobby.extract_if(.., |(list, ..)| list == members);
            Ok(ours
                .map(|(_, stream, greeting)| (stream, greeting))
                .collect())
        };
        let neighbours = tree_neighbours(info.rank, info.ranks);
        let neighbours = neighbours.map(|rank| (rank, contacts.addresses[members[rank]]));
        let tree = grow::grow_by(info, call, arrivals, neighbours.collect(), &interrupt)?;
        let ip = contacts.addresses[self.info.rank].ip();
        Ok(Bootstrap {
            tree,
            info,
            ip,
            interrupt,
        })
    }
}

fn errand_on(stream: &TcpStream) -> Option<Errand> {
    stream.set_read_timeout(Some(ANSWER_TIME)).ok()?;
    let errand = wire::receive(stream).ok()?;
    stream.set_read_timeout(None).ok().map(|()| errand)
}
