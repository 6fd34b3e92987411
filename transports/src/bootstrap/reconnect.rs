//! Lets ranks connect again after start-up, to repair their tree or to shrink to a new one.

use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use super::Bootstrap;
use super::interrupt::Interrupt;
use super::ranks::{RankInfo, tree_neighbours};
use super::socket::accept_thread::AcceptThread;
use super::socket::acceptor::{Acceptor, listen};
use super::socket::greeting::{Greeting, Secret};
use super::socket::wire;
use super::tree::{Contacts, ReconnectRequest, Tree};
use crate::timeouts::{ANSWER_TIME, RETRY_PAUSE};
use crate::{Error, lock};

/// The ranks that have connected for a shrink, each with its list of members.
type ShrinkQueue = Arc<Mutex<Vec<(Vec<usize>, TcpStream, Greeting)>>>;

/// A listener that each rank keeps open, and whose address all others know. A thread serves it, so
/// that strangers cannot fill its backlog.
pub struct ReconnectListener {
    pub(super) contacts: Contacts,
    info: RankInfo,
    queue: ShrinkQueue,
    _thread: AcceptThread,
}

impl ReconnectListener {
    /// All ranks of `bootstrap` must call this.
    pub fn open(bootstrap: &Bootstrap) -> Result<Self, Error> {
        let (listener, address) = listen((bootstrap.ip, 0).into())?;
        let all = bootstrap.gather("to finish starting", &(address, Secret::random()?))?;
        let contacts = Contacts {
            secret: all[0].1,
            addresses: all.into_iter().map(|(address, _)| address).collect(),
        };
        let (acceptor, queue) = (
            Acceptor::new(listener, contacts.secret)?,
            ShrinkQueue::default(),
        );
        let waiting = queue.clone();
        let repairer = bootstrap.tree.repair_through(contacts.clone())?;
        let serve = move |stream, greeting: Greeting| match read_request(&stream) {
            Some(ReconnectRequest::Repair) => repairer.adopt(greeting.info.rank, stream),
            Some(ReconnectRequest::Shrink(members)) => {
                lock(&waiting).push((members, stream, greeting))
            }
            None => {}
        };
        Ok(Self {
            contacts,
            info: bootstrap.info,
            queue,
            // Descriptors that have run out may come back.
            _thread: AcceptThread::start("reconnect", acceptor, serve, drop)?,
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
        let (contacts, request) = (&self.contacts, ReconnectRequest::Shrink(members.into()));
        let call = |rank: usize, _| contacts.call(info, members[rank], &request);
        let arrivals = || {
            std::thread::sleep(RETRY_PAUSE);
            let mut queue = lock(&self.queue);
            let ours = queue.extract_if(.., |(list, ..)| list == members);
            Ok(ours
                .map(|(_, stream, greeting)| (stream, greeting))
                .collect())
        };
        let neighbours = tree_neighbours(info.rank, info.ranks);
        let neighbours = neighbours.map(|rank| (rank, contacts.addresses[members[rank]]));
        let tree = Tree::connect_with(info, call, arrivals, neighbours.collect(), &interrupt)?;
        let ip = contacts.addresses[self.info.rank].ip();
        Ok(Bootstrap {
            tree,
            info,
            ip,
            interrupt,
        })
    }
}

fn read_request(stream: &TcpStream) -> Option<ReconnectRequest> {
    stream.set_read_timeout(Some(ANSWER_TIME)).ok()?;
    let request = wire::receive(stream).ok()?;
    stream.set_read_timeout(None).ok().map(|()| request)
}
