//! The rendezvous' server, which waits for all ranks and gives each one [`Reply`].

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::libc::linger;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{setsockopt, sockopt::Linger};

use super::job;
use crate::bootstrap::Uninherited;
use crate::bootstrap::ranks::{Neighbours, RankInfo, tree_neighbours};
use crate::bootstrap::socket::{Acceptor, Greeting, JobHashes, Secret, VERSION, readable, wire};
use crate::timeouts::{
    ABORT_PAUSE, ACCEPT_POLL, Deadline, IDLE_POLL, RANK0_LINGER, SHORT_LINGER, names,
};
use crate::{Error, spawn};

/// A rank's neighbours, or why the rendezvous has failed. A failure's format must never change.
pub(crate) type Reply = Result<Neighbours, String>;

/// Whose process serves a rendezvous.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Owner {
    /// The id's maker, before any rank had the id. A rank that finds the server closed fails at once.
    IdMaker,
    /// Rank 0, when it joins. A rank cannot tell a closed server from one that has yet to open.
    Rank0,
}

/// Serves one rendezvous on a thread of its own. An agreed address, which may be reused, comes with
/// rank 0's `job`.
pub(crate) fn start(
    listener: Uninherited<TcpListener>,
    secret: Secret,
    job: Option<JobHashes>,
    owner: Owner,
    timeout: Duration,
) -> Result<JoinHandle<()>, Error> {
    let mut acceptor = Acceptor::new(listener, secret)?;
    spawn("rendezvous", move || {
        let is_agreed = job.is_some();
        let mut server = Server {
            is_agreed,
            job: job.unwrap_or_default(),
            deadline: Deadline::after(timeout),
            first: None,
            still_expected: 1,
            clients: Vec::new(),
            addresses: BTreeMap::new(),
            version_error: None,
        };
        let outcome = server.collect(&mut acceptor);
        if let Err(error) = &outcome {
            server.answer_late_ranks(&mut acceptor, owner, error);
        }
        acceptor
            .sockets()
            .filter(|_| is_agreed)
            .for_each(reset_on_close);
        // The listener closes first, so that rank 0 can reopen an agreed address once it is answered.
        drop(acceptor);
        server.answer(&outcome, |_| true);
    })
}

/// A rank redials an agreed address after a reset, and takes an orderly close for a refusal.
fn reset_on_close(socket: BorrowedFd) {
    let (l_onoff, l_linger) = (1, 0);
    let _ = setsockopt(&socket, Linger, &linger { l_onoff, l_linger });
}

/// The server holds a descriptor for each rank. NCCL raises the soft limit too.
fn allow_descriptors(ranks: usize) {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < 2 * ranks as u64 + 256
    {
        // If descriptors run out after all, the answer says so.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
    }
}

struct Server {
    is_agreed: bool,
    job: JobHashes,
    /// The earliest of the clients' deadlines.
    deadline: Deadline,
    first: Option<RankInfo>,
    /// How many more clients are expected, by the lowest count of ranks that any has given.
    still_expected: usize,
    /// The ranks that wait for an answer.
    clients: Vec<(usize, Uninherited)>,
    /// Where each rank that has come listens.
    addresses: BTreeMap<usize, SocketAddr>,
    /// A difference in version. It is kept until all ranks have joined, so that all learn of it.
    version_error: Option<Error>,
}

impl Server {
    fn ranks(&self) -> usize {
        self.first.map_or(1, |info| info.ranks)
    }

    fn missing(&self) -> impl Iterator<Item = usize> + use<'_> {
        (0..self.ranks()).filter(|rank| !self.addresses.contains_key(rank))
    }

    /// A rank that has disconnected. Clients send nothing more, so a readable one has.
    fn disconnected(&self) -> Result<Option<usize>, Error> {
        let ended = readable(
            self.clients.iter().map(|(_, stream)| stream.as_fd()),
            Duration::ZERO,
        )?;
        let index = ended.iter().position(|&has_ended| has_ended);
        Ok(index.map(|index| self.clients[index].0))
    }

    /// Gives the clients that greet within `poll`. Those of another job are told so and left out.
    fn accept(
        &self,
        acceptor: &mut Acceptor<Uninherited<TcpListener>>,
        poll: Duration,
    ) -> Result<Vec<(Uninherited, Greeting)>, Error> {
        let mut accepted = acceptor.accept(poll)?;
        accepted.retain(|(stream, greeting)| {
            let Some(name) = job::difference(self.job, greeting.job) else {
                return true;
            };
            let refusal = format!(
                "another job's rank 0 listens at this address: its {name} differs from rank {}'s. Give each job its own address, or the same OXCCL_JOB_TOKEN to join them",
                greeting.info.rank
            );
            let _ = wire::send(stream, &Reply::Err(refusal));
            false
        });
        Ok(accepted)
    }

    /// Waits for all ranks.
    fn collect(&mut self, acceptor: &mut Acceptor<Uninherited<TcpListener>>) -> Result<(), Error> {
        // A look for lost clients takes as long as there are clients, so not every arrival gets one.
        let mut next_look = Deadline::after(ACCEPT_POLL);
        loop {
            // An id may never be used.
            let poll = self.first.map_or(IDLE_POLL, |_| ACCEPT_POLL);
            let accepted = self.accept(acceptor, poll).map_err(|error| {
                Error::Bootstrap(format!(
                    "the process that made the id, as a rule rank 0, needs a descriptor for each rank, and {error}"
                ))
            })?;
            let is_quiet = accepted.is_empty();
            // All clients are added before any is refused, so that all get an answer.
            let added: Vec<_> = accepted.into_iter().map(|it| self.add_client(it)).collect();
            added.into_iter().collect::<Result<(), _>>()?;
            if self.still_expected == 0 {
                return self.version_error.take().map_or(Ok(()), Err);
            }
            if self.deadline.has_passed() {
                return Err(self.deadline.missed(self.missing(), "to arrive"));
            }
            if self.first.is_some() {
                let mut deadline = self.deadline;
                deadline.remind(self.missing(), "to arrive");
                self.deadline = deadline;
            }
            if is_quiet && next_look.has_passed() {
                if let Some(rank) = self.disconnected()? {
                    return Err(Error::Lost(rank));
                }
                next_look = Deadline::after(ACCEPT_POLL);
            }
        }
    }

    /// Gives `error` to all that join, until the deadline. Rank 0 is likely to be in this process,
    /// which may end once it has heard, so its answer is held back for a while.
    fn answer_late_ranks(
        &mut self,
        acceptor: &mut Acceptor<Uninherited<TcpListener>>,
        owner: Owner,
        error: &Error,
    ) {
        let (outcome, mut has_warned) = (Err(error.clone()), false);
        let (short_linger, long_linger) =
            (Deadline::after(SHORT_LINGER), Deadline::after(RANK0_LINGER));
        while self.still_expected > 0 && !self.deadline.has_passed() {
            let is_brief = !short_linger.has_passed();
            self.answer(&outcome, |rank| {
                rank != 0 || (owner == Owner::IdMaker && !is_brief)
            });
            if owner == Owner::Rank0 {
                if long_linger.has_passed() || !matches!(self.disconnected(), Ok(None)) {
                    return;
                }
                if !is_brief && !std::mem::replace(&mut has_warned, true) {
                    let late = names(self.missing());
                    log::warn!(target: "oxccl::init", "the start has failed: {error}. Rank 0 stays for at most {RANK0_LINGER:?}, to tell {late}");
                }
            }
            let Ok(accepted) = self.accept(acceptor, ACCEPT_POLL) else {
                std::thread::sleep(ABORT_PAUSE);
                continue;
            };
            for (stream, greeting) in accepted {
                if self.is_agreed && self.addresses.contains_key(&greeting.info.rank) {
                    // The rank is back for its next rendezvous.
                    reset_on_close(stream.as_fd());
                } else {
                    let _ = self.add_client((stream, greeting));
                }
            }
        }
    }

    /// Adds a client, and fails if it contradicts an earlier one.
    fn add_client(&mut self, (stream, greeting): (Uninherited, Greeting)) -> Result<(), Error> {
        let (info, peer) = (greeting.info, stream.peer_addr());
        self.clients.push((info.rank, stream));
        let own_deadline = Deadline::after(info.timeout);
        if self.first.is_none() || own_deadline.left() < self.deadline.left() {
            self.deadline = own_deadline;
        }
        if greeting.version != VERSION {
            self.version_error.get_or_insert(Error::Bootstrap(format!(
                "ranks differ in oxccl's version: the id's maker has {VERSION}, and rank {} has {}",
                info.rank,
                greeting.version.escape_debug()
            )));
        }
        if self.first.is_none() {
            allow_descriptors(info.ranks);
            self.still_expected = info.ranks;
        }
        let first = *self.first.get_or_insert(info);
        let by_its_count = info.ranks.saturating_sub(self.addresses.len());
        self.still_expected = self.still_expected.min(by_its_count).saturating_sub(1);
        let ip = peer.map_err(|_| Error::Lost(info.rank))?.ip();
        let earlier = self.addresses.insert(info.rank, (ip, greeting.port).into());
        let hint = match self.is_agreed {
            true => ": two jobs may be using this address",
            false => "",
        };
        if info.ranks != first.ranks {
            return Err(Error::Bootstrap(format!(
                "rank {} expects {} ranks, but rank {} expects {}{hint}",
                first.rank, first.ranks, info.rank, info.ranks
            )));
        }
        match earlier {
            Some(_) => Err(Error::Bootstrap(format!(
                "rank {} has come twice{hint}",
                info.rank
            ))),
            None => Ok(()),
        }
    }

    /// Answers and disconnects the clients that are due, rank 0 last.
    fn answer(&mut self, outcome: &Result<(), Error>, is_due: impl Fn(usize) -> bool) {
        let due = self.clients.extract_if(.., |(rank, _)| is_due(*rank));
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|&(rank, _)| rank);
        while let Some((rank, stream)) = due.pop() {
            let answer: Reply = match outcome {
                Ok(()) => Ok(tree_neighbours(rank, self.ranks())
                    .map(|other| (other, self.addresses[&other]))
                    .collect()),
                Err(error) => Err(error.to_string()),
            };
            // The neighbours of a rank that has gone will say so.
            let _ = wire::send(&stream, &answer);
        }
    }
}
