//! How ranks in different processes find each other, and exchange messages outside their links.
//!
//! Each rank connects to the *rendezvous* that an [`Id`] names, and learns where its parent listens.
//! The ranks then form a binary tree of TCP connections, and forward every message to all their
//! other neighbours. So a rank carries each message at most three times, and knows whose is missing.

mod data_port;
mod fuzzing;
mod interrupt;
mod memfd;
mod ranks;
mod reconnect;
mod rendezvous;
mod socket;
#[cfg(test)]
mod tests;
mod tree;

use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::data_port::{DataPort, Purpose};
pub use self::fuzzing::read_as_from_a_peer;
pub use self::interrupt::Interrupt;
pub use self::ranks::{RankInfo, tree_neighbours};
pub use self::reconnect::ReconnectListener;
pub use self::rendezvous::Id;
use self::rendezvous::{Client, ID_BYTES, Owner};
use self::socket::acceptor::listen;
pub use self::socket::greeting::Secret;
pub(crate) use self::tree::RankEvent;
use self::tree::Tree;
use crate::{Error, refused};

/// One rank's connection to all others. Dropping it tells them that the rank has left.
pub struct Bootstrap {
    tree: Tree,
    info: RankInfo,
    /// Our address, as the others reach it.
    ip: IpAddr,
    interrupt: Interrupt,
}

impl Bootstrap {
    /// Waits until all ranks have joined with `id`.
    pub fn join(id: &Id, info: RankInfo) -> Result<Self, Error> {
        Self::join_unless(id, info, Interrupt::default())
    }

    /// As [`Self::join`]. This wait and the bootstrap's gathers end at `interrupt`.
    pub fn join_unless(id: &Id, info: RankInfo, interrupt: Interrupt) -> Result<Self, Error> {
        Self::finish(Client::begin(id, info, interrupt)?)
    }

    fn finish(client: Client) -> Result<Self, Error> {
        let (info, secret, interrupt) = (client.info, client.id.secret, client.interrupt.clone());
        let (listener, ip, neighbours) = client.finish()?;
        let tree = Tree::connect(info, secret, listener, neighbours, &interrupt)?;
        Ok(Self {
            tree,
            info,
            ip,
            interrupt,
        })
    }

    /// Joins the processes of this user and node that call their job by the same name.
    pub fn join_job(job: &[u8], info: RankInfo) -> Result<Self, Error> {
        // The secret only tells jobs apart. The socket's check of the user keeps strangers out.
        let secret =
            Secret::from_token(&[&nix::unistd::geteuid().as_raw().to_le_bytes(), job].concat());
        if info.rank == 0 {
            let id = Id::serve_at(Ipv4Addr::LOCALHOST.into(), Owner::Rank0, info.timeout)?;
            // Rank 0 connects first, since the others may take all descriptors.
            let client = Client::begin(&id, info, Interrupt::default())?;
            let mut file = memfd::create(ID_BYTES as u64)?;
            (file.write_all(&id.to_bytes())).map_err(refused("store the job's id"))?;
            // If descriptors run out, the rendezvous says so.
            let _server = memfd::serve(secret, file, drop)?;
            return Self::finish(client);
        }
        let mut bytes = [0; ID_BYTES];
        let file = memfd::fetch((0, secret), info, info.timeout, ID_BYTES as u64, &|| false)?;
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

    /// Whether the join, split or shrink that is making this bootstrap has been aborted.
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

    /// Tells the others that this rank has left, for a process that exits before the drop.
    pub fn leave(&self) {
        self.tree.leave();
    }

    pub(crate) fn notify(&self, event: RankEvent) {
        self.tree.notify(event);
    }

    /// Has `listener` called, on any thread, with each event and the rank that it is about.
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
        let tree = Tree::connect(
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

    /// The same file of `bytes` zeros for all ranks that name one `leader`, on whose node they are.
    pub(crate) fn share_memory(&self, leader: usize, bytes: u64) -> Result<File, Error> {
        let (secret, mut own) = (Secret::random()?, None);
        if self.rank() == leader {
            let file = memfd::create(bytes)?;
            let copy = file.try_clone().map_err(refused("share memory"))?;
            own = Some((file, memfd::serve(secret, copy, self.tree.on_error())?));
        }
        let secret = self.gather("to set up shared memory", &secret)?[leader];
        let (file, _server) = match own {
            Some((file, server)) => (file, Some(server)),
            None => {
                let (source, is_aborted) = ((leader, secret), || self.is_interrupted());
                let fetched = memfd::fetch(source, self.info, Duration::ZERO, bytes, &is_aborted);
                // The leader stops serving the file at any rank's failure.
                (fetched.map_err(|error| self.tree.cause_of(error))?, None)
            }
        };
        self.gather("to fetch the shared memory", &())?;
        Ok(file)
    }
}
