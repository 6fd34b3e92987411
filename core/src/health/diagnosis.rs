//! Turns an abort into an error that says who is at fault, and what was being waited for.
//!
//! Each rank that sees the abort reports what it was doing. A rank that has not reported after a
//! second counts as stopped.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::timeouts::{ANSWER_TIME, Deadline};
use oxccl_transports::{Conflict, Entry, Failure, HealthPublisher, Presence, Transport, Wait};

use super::blame::{self, Fault, RankState};
use super::{descriptor, sm_waits};
use crate::timeouts::DIAGNOSIS_POLL;
use crate::{Error, lock};

/// What has caused an abort.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    /// The first rank's wait has timed out, and the second rank is at fault.
    Timeout((usize, Failure), (usize, Fault)),
    /// A rank has failed in some other way.
    Failed(usize, Failure),
    /// The cause has not arrived, because a stopped rank does not forward it.
    Stopped(usize),
    Unknown,
}

/// Finds the cause of a communicator's abort, once for all of its ranks in this process.
pub(crate) struct FaultDiagnosis {
    pub(crate) transport: Arc<Transport>,
    pub(super) bootstrap: Option<Arc<Bootstrap>>,
    pub(crate) timeout: Duration,
    publisher: Mutex<HealthPublisher>,
    cause: OnceLock<Cause>,
}

impl FaultDiagnosis {
    pub(crate) fn new(
        transport: &Arc<Transport>,
        bootstrap: Option<&Arc<Bootstrap>>,
        timeout: Duration,
    ) -> Self {
        Self {
            transport: transport.clone(),
            bootstrap: bootstrap.cloned(),
            timeout,
            publisher: Mutex::default(),
            cause: OnceLock::new(),
        }
    }

    /// Sends other processes the local ranks' latest calls or, after an abort, their reports.
    pub(crate) fn publish(&self) {
        let Transport { mesh, health, .. } = &*self.transport;
        let is_aborted = health.is_aborted();
        for rank in mesh.local_ranks().filter(|_| is_aborted) {
            health.set_presence(rank, Presence::Answering);
        }
        if let Some(bootstrap) = self.bootstrap.as_ref().filter(|_| mesh.has_network()) {
            let mut publisher = lock(&self.publisher);
            match is_aborted {
                true => publisher.publish_report(health, bootstrap),
                false => publisher.publish_calls(health, bootstrap),
            }
        }
    }

    /// What has caused the abort. The first caller may wait for up to [`ANSWER_TIME`].
    pub(crate) fn cause(&self) -> Cause {
        *self.cause.get_or_init(|| {
            let deadline = Deadline::after(ANSWER_TIME);
            loop {
                self.publish();
                let (cause, is_clear) = self.assess();
                if is_clear || deadline.left().is_none() {
                    return cause;
                }
                std::thread::sleep(DIAGNOSIS_POLL);
            }
        })
    }

    /// The cause by the reports so far, and whether it is certain.
    fn assess(&self) -> (Cause, bool) {
        let health = &self.transport.health;
        let failure = health.first_failure(self.transport.mesh.local_ranks().start);
        let state = |rank| RankState {
            presence: health.presence(rank),
            wait: health.stalled_wait(rank),
            calls: health.calls(rank).load(Ordering::Relaxed),
        };
        let all: Vec<_> = (0..health.ranks()).map(state).collect();
        match failure {
            Some((rank, failure)) if failure.is_timeout() => {
                let culprit = blame::culprit(&all, self.wait_of(rank, failure));
                (
                    Cause::Timeout((rank, failure), culprit),
                    blame::is_clear(&all),
                )
            }
            Some((rank, failure)) => (Cause::Failed(rank, failure), true),
            None => {
                let stopped = (0..all.len()).find(|&rank| blame::is_stopped(&all, rank));
                (stopped.map_or(Cause::Unknown, Cause::Stopped), false)
            }
        }
    }

    fn wait_of(&self, rank: usize, awaited: Failure) -> Wait {
        let call = (self.transport.health.stalled_wait(rank)).and_then(|wait| wait.call);
        Wait { awaited, call }
    }

    /// The first failure, as an error for `rank`.
    pub(crate) fn status(&self, rank: usize) -> Result<(), Error> {
        match self.transport.health.is_aborted() {
            true => Err(self.error(rank)),
            false => Ok(()),
        }
    }

    /// The text of rank `own`'s error. If a program has aborted, it names that program's rank.
    pub(crate) fn error_text(&self, own: usize) -> String {
        match (self.error(own), self.cause()) {
            (error @ Error::Aborted, Cause::Failed(rank, _)) => format!("{error} by rank {rank}"),
            (error, _) => error.to_string(),
        }
    }

    /// The error that rank `own` gets after an abort.
    fn error(&self, own: usize) -> Error {
        let (cause, health) = (self.cause(), &self.transport.health);
        let own_wait = health.stalled_wait(own);
        let wait_of = |rank| match health.stalled_wait(rank) {
            Some(wait) => format!("; rank {rank} was waiting {}", self.describe(rank, wait)),
            None => String::new(),
        };
        let (waited, silent) = (wait_of(own), Fault::Silent);
        let (rank, failure) = match cause {
            Cause::Timeout((rank, failure), (culprit, fault)) => {
                let wait = self.describe(rank, self.wait_of(rank, failure));
                let timeout = self.timeout;
                let theirs = match fault == Fault::Deadlocked && culprit != rank {
                    true => wait_of(culprit),
                    false => String::new(),
                };
                return Error::Timeout {
                    rank,
                    peer: failure.peer as usize,
                    culprit,
                    details: format!(
                        "it {fault}; rank {rank} waited {timeout:?} (OXCCL_TIMEOUT) {wait}{theirs}"
                    ),
                };
            }
            Cause::Stopped(culprit) => {
                return Error::Timeout {
                    rank: own,
                    peer: own_wait.map_or(culprit, |wait| wait.awaited.peer as usize),
                    culprit,
                    details: format!("it {silent}, and another rank has given up{waited}"),
                };
            }
            Cause::Failed(rank, failure) => (rank, failure),
            Cause::Unknown => return Error::Aborted,
        };
        let peer = failure.peer as usize;
        match failure.cause {
            Failure::WRONG_CALL | Failure::WRONG_LENGTH => {
                mismatch(rank, failure, health.conflict(rank))
            }
            Failure::BAD_SEND_COUNT | Failure::BAD_RECV_COUNT => {
                bad_count(rank, failure, health.bad_count(rank))
            }
            Failure::UNRECEIVED_SEND => {
                let what = "the order of an all-to-all-v and a send between them".into();
                Error::Mismatch { rank, peer, what }
            }
            Failure::LOST => Error::Lost {
                rank,
                details: waited,
            },
            Failure::BROKEN => Error::Disconnected {
                rank,
                peer,
                link: self.transport.mesh.kind(rank, peer).name(),
                reason: health.reason(rank) + &waited,
            },
            Failure::DEPARTED => Error::Timeout {
                rank,
                peer,
                culprit: peer,
                details: format!(
                    "it has exited or dropped its communicator without making the call; rank {rank} was waiting {}",
                    health.reason(rank)
                ),
            },
            Failure::NO_SM => Error::Timeout {
                rank,
                peer,
                culprit: rank,
                details: format!(
                    "it waited {:?} (OXCCL_TIMEOUT) {}",
                    self.timeout,
                    sm_waits::AWAITED
                ),
            },
            Failure::UNABLE => Error::System(format!(
                "rank {rank} failed: {}{waited}",
                health.reason(rank)
            )),
            _ => Error::Aborted,
        }
    }

    /// Describes a wait, in words that complete "rank 1 waited ...".
    pub(crate) fn describe(&self, rank: usize, Wait { awaited, call }: Wait) -> String {
        let (peer, tick) = (awaited.peer as usize, awaited.tick);
        let action = match awaited.cause {
            Failure::NO_DATA => "send",
            Failure::NO_ROOM => "receive",
            Failure::NO_ENTRY => "enter the call",
            _ => "finish the call",
        };
        let call = call.map_or("a group of sends and receives".into(), |(number, call)| {
            format!("collective {number}, {}", descriptor::describe(call))
        });
        let link = self.transport.mesh.kind(rank, peer).name();
        format!("for rank {peer} to {action}, on their {link} link, at tick {tick} of {call}")
    }
}

/// The error for a count of `rank` whose rows, behind `first` others, do not fit into `room`.
fn bad_count(rank: usize, failure: Failure, [count, first, room]: [u64; 3]) -> Error {
    let (peer, count) = (failure.peer as usize, count.cast_signed());
    let (way, buffer) = match failure.cause {
        Failure::BAD_SEND_COUNT => ("for", "input"),
        _ => ("from", "output"),
    };
    let details = match count < 0 {
        true => format!("has a negative count of {count} rows {way} rank {peer}"),
        false => format!(
            "has a count of {count} rows {way} rank {peer}, which begin at row {first} of an {buffer} of {room} rows"
        ),
    };
    Error::BadCount {
        rank,
        peer,
        count,
        details,
    }
}

/// The error for calls that differ. There is no `conflict` if the kernel of rank `finder` found the
/// difference and the call log did not, as when graphs run out of order.
fn mismatch(finder: usize, failure: Failure, conflict: Option<Conflict>) -> Error {
    let is_call = failure.cause == Failure::WRONG_CALL;
    let Some(Conflict { later, earlier }) = conflict else {
        let what = match is_call {
            true => "the collective, count, type, operator or root of a call, or the order of their graphs".into(),
            false => format!(
                "the length of transfer {} of the former's group",
                failure.tick
            ),
        };
        let (rank, peer) = (finder, failure.peer as usize);
        return Error::Mismatch { rank, peer, what };
    };
    let (number, sender) = (later.number, failure.tick);
    let side = |entry: Entry| {
        let (rank, bytes) = (entry.rank, entry.descriptor.size);
        match is_call {
            true => format!(
                "rank {rank} calls {}",
                descriptor::describe(entry.descriptor)
            ),
            false if u32::from(rank) == sender => format!("rank {rank} sends {bytes} bytes"),
            false => format!("rank {rank} receives {bytes} bytes"),
        }
    };
    let place = match is_call {
        true => format!("collective {number}"),
        false => format!(
            "transfer {number} from rank {sender} to rank {}",
            failure.peer
        ),
    };
    let what = match earlier {
        Some(earlier) if earlier.descriptor == later.descriptor => format!("a call before {place}"),
        Some(earlier) => format!("{place}: {}, but {}", side(later), side(earlier)),
        None => format!("{place} or a call before it: {}", side(later)),
    };
    Error::Mismatch {
        rank: later.rank.into(),
        peer: earlier.map_or(finder, |earlier| earlier.rank.into()),
        what,
    }
}
