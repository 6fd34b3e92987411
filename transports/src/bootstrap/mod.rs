//! How ranks in different processes find each other, and what they say outside their links.
//!
//! Each rank visits the *rendezvous* that an [`Id`] names, and learns where its parent listens. The
//! ranks then form a binary tree of TCP connections, and pass every message on to all their other
//! neighbours. So a rank carries each message at most three times, and knows whose is missing.

mod door;
mod forks;
mod fuzzing;
mod greeting;
mod grow;
mod handout;
mod id;
mod interface;
mod interrupt;
mod port;
mod porter;
mod rendezvous;
mod standby;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_without_deadline;
mod tree;
mod visit;
mod wire;

use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::door::listen;
pub use self::fuzzing::read_as_from_a_peer;
pub use self::grow::tree_neighbours;
use self::id::ID_BYTES;
pub use self::id::{Id, Secret};
pub use self::interrupt::Interrupt;
pub(crate) use self::port::DataPort;
use self::rendezvous::Host;
pub use self::standby::ReconnectListener;
pub(crate) use self::tree::RankEvent;
use self::tree::Tree;
use self::visit::Visit;
use crate::timeouts::{ABORT_PAUSE, ANSWER_TIME, Deadline};
use crate::{Error, refused};

/// The most ranks that a peer may claim there are.
const MAX_RANKS: usize = 1 << 16;

/// A rank's place among all.
#[derive(Clone, Copy, Debug)]
pub struct RankInfo {
    /// Its index.
    pub rank: usize,
    /// How many there are.
    pub ranks: usize,
    /// How long it waits for the others. [`Duration::MAX`] means for ever.
    pub timeout: Duration,
}

/// One rank's connection to all others. Dropping it bids them farewell.
pub struct Bootstrap {
    tree: Tree,
    info: RankInfo,
    /// Our address, as the others reach it.
    ip: IpAddr,
    interrupt: Interrupt,
}

impl Bootstrap {
    /// Waits until all ranks have come with `id`.
    pub fn join(id: &Id, info: RankInfo) -> Result<Self, Error> {
        Self::join_unless(id, info, Interrupt::default())
    }

    /// As [`Self::join`]. This wait and the bootstrap's gathers end at `interrupt`.
    pub fn join_unless(id: &Id, info: RankInfo, interrupt: Interrupt) -> Result<Self, Error> {
        Self::after(Visit::begin(id, info, interrupt)?)
    }

    fn after(visit: Visit) -> Result<Self, Error> {
        let (info, secret, interrupt) = (visit.info, visit.id.secret, visit.interrupt.clone());
        let (listener, ip, neighbours) = visit.finish()?;
        let tree = grow::grow(info, secret, listener, neighbours, &interrupt)?;
        Ok(Self {
            tree,
            info,
            ip,
            interrupt,
        })
    }

    /// Joins the processes of this user and host that call their job by the same name.
    pub fn join_job(job: &[u8], info: RankInfo) -> Result<Self, Error> {
        // This tells jobs apart. It is the handout's check of the user that keeps strangers out.
        let ticket =
            Secret::from_token(&[&nix::unistd::geteuid().as_raw().to_le_bytes(), job].concat());
        if info.rank == 0 {
            let id = Id::serve_at(Ipv4Addr::LOCALHOST.into(), Host::Rank0, info.timeout)?;
            // Before the others come, which may take all descriptors.
            let visit = Visit::begin(&id, info, Interrupt::default())?;
            let mut file = handout::nameless_file(ID_BYTES as u64)?;
            (file.write_all(&id.to_bytes())).map_err(refused("store the job's id"))?;
            // If descriptors run out, the rendezvous says so.
            let _handout = handout::open(ticket, file, drop)?;
            return Self::after(visit);
        }
        let mut bytes = [0; ID_BYTES];
        let file = handout::fetch((0, ticket), info, info.timeout, ID_BYTES as u64, &|| false)?;
        (file.read_exact_at(&mut bytes, 0)).map_err(refused("read the job's id"))?;
        Self::join(&Id::from_bytes(&bytes)?, info)
    }

    /// This rank's index.
    pub fn rank(&self) -> usize {
        self.info.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.info.ranks
    }

    /// Whether the join, split or shrink that is making it has been aborted.
    pub fn is_interrupted(&self) -> bool {
        self.interrupt.is_raised()
    }

    pub(crate) fn info(&self) -> RankInfo {
        self.info
    }

    /// Gives every rank each rank's `value`, in order. All ranks must gather in the same order.
    ///
    /// `awaited` completes "waited for rank 2 ...".
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        awaited: &str,
        value: &T,
    ) -> Result<Vec<T>, Error> {
        self.gather_unless(&|| self.is_interrupted(), awaited, value)
    }

    fn gather_unless<T: Serialize + DeserializeOwned>(
        &self,
        is_aborted: &dyn Fn() -> bool,
        awaited: &str,
        value: &T,
    ) -> Result<Vec<T>, Error> {
        let value = serde_json::to_value(value).map_err(refused("encode a message"))?;
        let decode = |(rank, value)| {
            serde_json::from_value(value).map_err(refused(format!("understand rank {rank}")))
        };
        let values = self.tree.gather(awaited, value, is_aborted)?;
        values.into_iter().map(decode).collect()
    }

    /// Makes the others' gathers fail with `reason`, unless a failure is already known.
    pub fn fail(&self, reason: &str) {
        self.tree.fail(reason);
    }

    /// Bids the others farewell ahead of the drop, as a process must that is about to exit.
    pub fn leave(&self) {
        self.tree.leave();
    }

    pub(crate) fn notify(&self, notice: RankEvent) {
        self.tree.notify(notice);
    }

    /// Has `listener` called, on any thread, with each notice and the rank that it is about.
    pub(crate) fn listen(&self, listener: impl Fn(usize, &RankEvent) + Send + Sync + 'static) {
        self.tree.listen(Box::new(listener));
    }

    /// Joins the ranks that give the same `colour`, in order of `key` and then of rank.
    ///
    /// The wait for this bootstrap's ranks ends once it `is_aborted`, and later ones at `interrupt`.
    pub fn split(
        &self,
        colour: Option<u32>,
        key: i32,
        is_aborted: &dyn Fn() -> bool,
        interrupt: Interrupt,
    ) -> Result<Option<Self>, Error> {
        let (listener, address) = listen((self.ip, 0).into())?;
        let all = self.gather_unless(
            is_aborted,
            "to split",
            &(colour, key, address, Secret::random()?),
        )?;
        if colour.is_none() {
            return Ok(None);
        }
        let mut members: Vec<_> = (0..all.len())
            .filter(|&rank| all[rank].0 == colour)
            .collect();
        members.sort_by_key(|&rank| all[rank].1);
        let info = RankInfo {
            rank: (members.iter().take_while(|&&rank| rank != self.rank())).count(),
            ranks: members.len(),
            ..self.info
        };
        let neighbours = tree_neighbours(info.rank, info.ranks);
        let neighbours = neighbours.map(|rank| (rank, all[members[rank]].2));
        let tree = grow::grow(
            info,
            all[members[0]].3,
            listener,
            neighbours.collect(),
            &interrupt,
        )?;
        let ip = self.ip;
        Ok(Some(Self {
            tree,
            info,
            ip,
            interrupt,
        }))
    }

    /// The same file of `bytes` zeros for all ranks that name one `leader`, on whose host they are.
    pub(crate) fn share_memory(&self, leader: usize, bytes: u64) -> Result<File, Error> {
        let (ticket, mut own) = (Secret::random()?, None);
        if self.rank() == leader {
            let file = handout::nameless_file(bytes)?;
            let copy = file.try_clone().map_err(refused("share memory"))?;
            own = Some((file, handout::open(ticket, copy, self.tree.alarm())?));
        }
        let ticket = self.gather("to set up shared memory", &ticket)?[leader];
        let (file, _handout) = match own {
            Some((file, handout)) => (file, Some(handout)),
            None => {
                let (source, is_aborted) = ((leader, ticket), || self.is_interrupted());
                let fetched = handout::fetch(source, self.info, Duration::ZERO, bytes, &is_aborted);
                // The leader closes its handout at any rank's failure.
                (fetched.map_err(|error| self.tree.cause_of(error))?, None)
            }
        };
        self.gather("to fetch the shared memory", &())?;
        Ok(file)
    }
}
