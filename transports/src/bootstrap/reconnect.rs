//! Lets ranks connect again after start-up, to repair their tree or to shrink to a new one.

use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use super::interrupt::Interrupt;
use super::ranks::RankInfo;
use super::socket::{AcceptThread, Acceptor, Greeting, Secret, Uninherited, listen, wire};
use super::tree::{Bootstrap, Contacts, ReconnectRequest};
use crate::timeouts::{ANSWER_TIME, RETRY_PAUSE};
use crate::{Error, lock};

/// The ranks that have connected for a shrink, each with its list of members.
type Shrinks = Arc<Mutex<Vec<(Vec<usize>, Uninherited, Greeting)>>>;

/// A listener that each rank keeps open, and whose address all others know. A thread serves it, so
/// that strangers cannot fill its backlog.
pub struct ReconnectListener {
    pub(super) contacts: Contacts,
    info: RankInfo,
    queue: Shrinks,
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
            Shrinks::default(),
        );
        let waiting = queue.clone();
        let adopt = bootstrap.repair_through(contacts.clone())?;
        let serve = move |stream: Uninherited, greeting: Greeting| match read_request(&stream) {
            Some(ReconnectRequest::Repair) => adopt(greeting.info.rank, stream),
            Some(ReconnectRequest::Shrink(members)) => {
                lock(&waiting).push((members, stream, greeting))
            }
            None => {}
        };
        Ok(Self {
            contacts,
            info: bootstrap.info(),
            queue,
            // Descriptors that have run out may come back.
            _thread: AcceptThread::start("reconnect", acceptor, serve, drop)?,
        })
    }

    /// Joins `members`, which are ranks in ascending order and include this one. Each of them must
    /// call it with the same list, and no other rank need be alive.
    pub fn shrink(&self, members: &[usize], interrupt: Interrupt) -> Result<Bootstrap, Error> {
        let (info, neighbours) = (self.info).among(members, |rank| self.contacts.addresses[rank]);
        let (contacts, request) = (&self.contacts, ReconnectRequest::Shrink(members.into()));
        let call = |rank: usize, _| contacts.call(info, members[rank], &request, &interrupt);
        let arrivals = || {
            std::thread::sleep(RETRY_PAUSE);
            let mut queue = lock(&self.queue);
            let ours = queue.extract_if(.., |(list, ..)| list == members);
            Ok(ours
                .map(|(_, stream, greeting)| (stream, greeting))
                .collect())
        };
        let ip = contacts.addresses[self.info.rank].ip();
        Bootstrap::connect_with(info, ip, call, arrivals, neighbours, &interrupt)
    }
}

fn read_request(stream: &TcpStream) -> Option<ReconnectRequest> {
    stream.set_read_timeout(Some(ANSWER_TIME)).ok()?;
    let request = wire::receive(stream).ok()?;
    stream.set_read_timeout(None).ok().map(|()| request)
}
