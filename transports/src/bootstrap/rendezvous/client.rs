//! A rank's side of the rendezvous.

use std::io::{self, ErrorKind, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::thread::JoinHandle;
use std::time::Duration;

use super::id::Id;
use super::job;
use super::server::{self, Owner, Reply};
use crate::bootstrap::Uninherited;
use crate::bootstrap::interrupt::{Interrupt, aborted};
use crate::bootstrap::ranks::{MAX_RANKS, Neighbours, RankInfo, tree_neighbours};
use crate::bootstrap::socket::{JobHashes, lacks_descriptors, listen, outgoing, readable, wire};
use crate::timeouts::{
    CONNECT_ATTEMPT, CONNECT_LIMIT, Deadline, IDLE_POLL, RENDEZVOUS_GRACE, RETRY_PAUSE,
};
use crate::{Error, refused};

/// A rank that has greeted the rendezvous.
pub(crate) struct Client {
    pub(crate) id: Id,
    pub(crate) info: RankInfo,
    pub(crate) interrupt: Interrupt,
    job: JobHashes,
    stream: Uninherited,
    was_reset: bool,
    /// The listener for our children.
    listener: Uninherited<TcpListener>,
    /// Until when the rank dials the rendezvous.
    dial_deadline: Deadline,
    /// The rendezvous at an agreed address, if this rank serves it.
    server: Option<JoinHandle<()>>,
}

/// Adds to the timeout of a wait for rank 0 that rank 0 need not be at fault.
pub(crate) fn rank0_is_absent(missed: Error) -> Error {
    Error::Bootstrap(format!(
        "{missed}: either it has not started, or the start failed before this rank came, and the earlier ranks have said why"
    ))
}

impl Client {
    pub(crate) fn begin(id: &Id, info: RankInfo, interrupt: Interrupt) -> Result<Self, Error> {
        let RankInfo { rank, ranks, .. } = info;
        if rank >= ranks || ranks > MAX_RANKS {
            return Err(Error::Bootstrap(format!(
                "there is no rank {rank} of {ranks}: ranks count from 0, and are at most {MAX_RANKS}"
            )));
        }
        let own = (id.is_agreed && rank == 0)
            .then(|| listen(id.address))
            .transpose()?;
        let mut dial_deadline = Deadline::after(match info.timeout {
            Duration::MAX if id.is_agreed => CONNECT_LIMIT,
            timeout => timeout,
        });
        let stream = connect(id, &mut dial_deadline, &interrupt)?;
        let ip = (stream.local_addr().map_err(refused("set up a socket"))?).ip();
        let job = job::identify(info, |name| {
            std::env::var(name).ok().filter(|_| id.is_for_one_job)
        });
        let mut client = Self {
            id: *id,
            info,
            interrupt,
            job,
            stream,
            was_reset: false,
            listener: listen((ip, 0).into())?.0,
            dial_deadline,
            server: None,
        };
        client.greet()?;
        // The server starts only now, since the other ranks may take all descriptors.
        let serve = |(listener, _)| {
            server::start(listener, id.secret, Some(job), Owner::Rank0, info.timeout)
        };
        client.server = own.map(serve).transpose()?;
        Ok(client)
    }

    fn greet(&mut self) -> Result<(), Error> {
        let address = (self.listener.local_addr()).map_err(refused("set up a socket"))?;
        let mut greeting = self.info.greeting(address.port());
        greeting.job = self.job;
        // Any failure shows in the wait for the answer, but only the first call sees a reset.
        let sent = self.stream.write_all(&greeting.encode(self.id.secret));
        self.was_reset = sent.is_err_and(|error| error.kind() == ErrorKind::ConnectionReset);
        Ok(())
    }

    /// Waits until all ranks have joined. Returns a listener for our children, and our neighbours.
    pub(crate) fn finish(mut self) -> Result<(Uninherited<TcpListener>, Neighbours), Error> {
        let answer = loop {
            match self.await_answer() {
                _ if self.interrupt.is_raised() => break Err(aborted()),
                // The reset comes from an earlier rendezvous at this address.
                Err(error)
                    if (self.was_reset || error.kind() == ErrorKind::ConnectionReset)
                        && self.id.is_agreed
                        && self.info.rank > 0 =>
                {
                    std::thread::sleep(RETRY_PAUSE);
                    self.stream = connect(&self.id, &mut self.dial_deadline, &self.interrupt)?;
                    self.greet()?;
                }
                Err(error) => break Err(self.unanswered(&error)),
                Ok(answer) => break answer.map_err(Error::Bootstrap),
            }
        };
        // The rendezvous ends when rank 0 disconnects, and its address is then free for the next.
        drop(self.stream);
        if let Some(thread) = self.server {
            let _ = thread.join();
        }
        Ok((self.listener, answer?))
    }

    fn await_answer(&self) -> io::Result<Reply> {
        let Self { stream, info, .. } = self;
        let mut deadline = Deadline::after(info.timeout);
        let with_grace = Deadline::after(info.timeout.saturating_add(RENDEZVOUS_GRACE));
        while readable([stream.as_fd()].into_iter(), IDLE_POLL).is_ok_and(|ready| !ready[0]) {
            if with_grace.has_passed() || self.interrupt.is_raised() {
                return Err(ErrorKind::WouldBlock.into());
            }
            deadline.remind([], "to reach the rendezvous");
        }
        stream.set_read_timeout(Some(with_grace.left().unwrap_or(RENDEZVOUS_GRACE)))?;
        let ours = tree_neighbours(info.rank, info.ranks);
        match wire::receive::<Reply>(&**stream)? {
            Ok(named) if !named.keys().copied().eq(ours) => Err(ErrorKind::InvalidData.into()),
            answer => Ok(answer),
        }
    }

    fn unanswered(&self, error: &io::Error) -> Error {
        let cause = match (error.kind(), self.id.is_agreed) {
            (ErrorKind::WouldBlock, true) => "rank 0 is stopped or cut off (OXCCL_TIMEOUT)",
            (ErrorKind::WouldBlock, false) => {
                "the process that made the id, as a rule rank 0, is stopped or cut off (OXCCL_TIMEOUT)"
            }
            (ErrorKind::InvalidData, _) => "what listens there is not this version of oxccl",
            (_, true) => {
                "rank 0 has failed or ended, or is of another job, or has another OXCCL_JOB_TOKEN"
            }
            (_, false) => {
                "the rendezvous has failed, or the process that made the id, as a rule rank 0, has ended"
            }
        };
        let address = self.id.address;
        Error::Bootstrap(format!(
            "no answer from the rendezvous at {address}: {cause}"
        ))
    }
}

fn connect(id: &Id, deadline: &mut Deadline, interrupt: &Interrupt) -> Result<Uninherited, Error> {
    let address = id.address;
    let awaited = format!("to listen at {address}");
    while let Some(left) = deadline.left() {
        if interrupt.is_raised() {
            return Err(aborted());
        }
        deadline.remind([0], &awaited);
        let error = match outgoing::connect(address, left.min(CONNECT_ATTEMPT), interrupt) {
            Ok(stream) if stream.local_addr().ok() != Some(address) => return Ok(stream),
            // With no listener, a socket that happens to get the port can connect to itself.
            Ok(_) => continue,
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::Interrupted => return Err(aborted()),
            ErrorKind::ConnectionRefused if !id.is_agreed => {
                return Err(Error::Bootstrap(format!(
                    "the rendezvous at {address} has closed: the start has failed and the earlier ranks have said why, or the id has served its one communicator, or the process that made the id has ended"
                )));
            }
            kind if lacks_descriptors(&error) || (!id.is_agreed && kind != ErrorKind::TimedOut) => {
                return Err(refused(format!("reach the rendezvous at {address}"))(error));
            }
            _ => std::thread::sleep(RETRY_PAUSE),
        }
    }
    let missed = deadline.missed([0], &awaited);
    Err(if id.is_agreed {
        rank0_is_absent(missed)
    } else {
        missed
    })
}
