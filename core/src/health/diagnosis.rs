//! Turns an abort into an error that says who is at fault, and what was being waited for.
//!
//! Each rank that sees the abort answers with its report. Whoever has not after a second is stopped.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::timeouts::ANSWER_TIME;
use oxccl_transports::{Conflict, Entry, Failure, HealthPublisher, Mesh, Presence, Wait};

use crate::blame::{self, Fault, Standing};
use crate::{Error, lock, terms};

const PAUSE: Duration = Duration::from_millis(2);

/// What has caused an abort.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// This rank's wait has timed out, through the fault of that one.
    Timeout((usize, Failure), (usize, Fault)),
    /// This rank has failed in some other way.
    Failed(usize, Failure),
    /// The cause has not come through, since this rank passes nothing on.
    Stopped(usize),
    Unknown,
}

pub(crate) struct Inquiry {
    pub(crate) mesh: Arc<Mesh>,
    bootstrap: Option<Arc<Bootstrap>>,
    pub(crate) timeout: Duration,
    witness: Mutex<HealthPublisher>,
    verdict: OnceLock<Verdict>,
}

impl Inquiry {
    pub(crate) fn new(
        mesh: &Arc<Mesh>,
        bootstrap: Option<&Arc<Bootstrap>>,
        timeout: Duration,
    ) -> Self {
        Self {
            mesh: mesh.clone(),
            bootstrap: bootstrap.cloned(),
            timeout,
            witness: Mutex::default(),
            verdict: OnceLock::new(),
        }
    }

    /// Tells other processes what they need: the latest calls, or after an abort our answer.
    pub(crate) fn keep_others_informed(&self) {
        let (mesh, is_aborted) = (&self.mesh, self.mesh.health().is_aborted());
        for rank in mesh.local_ranks().filter(|_| is_aborted) {
            mesh.health().set_presence(rank, Presence::Answering);
        }
        match self.bootstrap.as_ref().filter(|_| mesh.has_network()) {
            Some(bootstrap) if is_aborted => {
                lock(&self.witness).publish_report(mesh.health(), bootstrap)
            }
            Some(bootstrap) => lock(&self.witness).publish_calls(mesh.health(), bootstrap),
            None => {}
        }
    }

    /// What has caused the abort. The first caller may wait for up to [`ANSWER_TIME`].
    pub(crate) fn verdict(&self) -> Verdict {
        *self.verdict.get_or_init(|| {
            let start = Instant::now();
            loop {
                self.keep_others_informed();
                let (verdict, is_clear) = self.weigh();
                if is_clear || start.elapsed() > ANSWER_TIME {
                    return verdict;
                }
                std::thread::sleep(PAUSE);
            }
        })
    }

    /// The verdict so far, and whether it is final.
    fn weigh(&self) -> (Verdict, bool) {
        let health = self.mesh.health();
        let failure = health.first_failure(self.mesh.local_ranks().start);
        let standing = |rank| Standing {
            presence: health.presence(rank),
            wait: health.stalled_wait(rank),
            calls: health.calls(rank).load(Ordering::Relaxed),
        };
        let all: Vec<_> = (0..health.ranks()).map(standing).collect();
        match failure {
            Some((rank, failure)) if failure.is_timeout() => {
                let culprit = blame::culprit(&all, self.wait_of(rank, failure));
                (
                    Verdict::Timeout((rank, failure), culprit),
                    blame::is_clear(&all),
                )
            }
            Some((rank, failure)) => (Verdict::Failed(rank, failure), true),
            None => {
                let stopped = (0..all.len()).find(|&rank| blame::is_stopped(&all, rank));
                (stopped.map_or(Verdict::Unknown, Verdict::Stopped), false)
            }
        }
    }

    fn wait_of(&self, rank: usize, awaited: Failure) -> Wait {
        let call = (self.mesh.health().stalled_wait(rank)).and_then(|wait| wait.call);
        Wait { awaited, call }
    }

    /// The first failure, as `rank` should hear of it.
    pub(crate) fn status(&self, rank: usize) -> Result<(), Error> {
        match self.mesh.health().is_aborted() {
            true => Err(self.error(rank)),
            false => Ok(()),
        }
    }

    /// The error of `own` rank in words, with the rank whose program has aborted if that is the cause.
    pub(crate) fn cause(&self, own: usize) -> String {
        match (self.error(own), self.verdict()) {
            (error @ Error::Aborted, Verdict::Failed(rank, _)) => format!("{error} by rank {rank}"),
            (error, _) => error.to_string(),
        }
    }

    /// The error that `own` rank gets, once the mesh is aborted.
    fn error(&self, own: usize) -> Error {
        let (verdict, health) = (self.verdict(), self.mesh.health());
        let own_wait = health.stalled_wait(own);
        let wait_of = |rank| match health.stalled_wait(rank) {
            Some(wait) => format!("; rank {rank} was waiting {}", self.describe(rank, wait)),
            None => String::new(),
        };
        let waited = || wait_of(own);
        let (rank, failure) = match verdict {
            Verdict::Timeout((rank, failure), (culprit, fault)) => {
                let (wait, timeout) = (
                    self.describe(rank, self.wait_of(rank, failure)),
                    self.timeout,
                );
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
            Verdict::Stopped(culprit) => {
                return Error::Timeout {
                    rank: own,
                    peer: own_wait.map_or(culprit, |wait| wait.awaited.peer as usize),
                    culprit,
                    details: format!(
                        "it {}, and another rank has given up{}",
                        Fault::Silent,
                        waited()
                    ),
                };
            }
            Verdict::Failed(rank, failure) => (rank, failure),
            Verdict::Unknown => return Error::Aborted,
        };
        let peer = failure.peer as usize;
        match failure.cause {
            Failure::WRONG_CALL | Failure::WRONG_LENGTH => {
                mismatch(rank, failure, health.conflict(rank))
            }
            Failure::LOST => Error::Lost {
                rank,
                details: waited(),
            },
            Failure::BROKEN => Error::Disconnected {
                rank,
                peer,
                link: self.mesh.kind(rank, peer).name(),
                reason: health.reason(rank) + &waited(),
            },
            Failure::UNABLE => Error::System(format!(
                "rank {rank} failed: {}{}",
                health.reason(rank),
                waited()
            )),
            _ => Error::Aborted,
        }
    }

    /// Completes "rank 1 waited ...".
    pub(crate) fn describe(&self, rank: usize, Wait { awaited, call }: Wait) -> String {
        let (peer, step) = (awaited.peer as usize, awaited.tick);
        let action = match awaited.cause {
            Failure::NO_DATA => "send",
            Failure::NO_ROOM => "receive",
            Failure::NO_ENTRY => "enter the call",
            _ => "finish the call",
        };
        let call = call.map_or("a group of sends and receives".into(), |(number, terms)| {
            format!("collective {number}, {}", terms::describe(terms))
        });
        let link = self.mesh.kind(rank, peer).name();
        format!("for rank {peer} to {action}, on their {link} link, at tick {step} of {call}")
    }
}

/// `finder` has no `conflict` if its kernel found the difference, as when graphs run out of order.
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
    let side = |Entry {
                    rank,
                    descriptor: terms,
                    ..
                }| match is_call {
        true => format!("rank {rank} calls {}", terms::describe(terms)),
        false if u32::from(rank) == sender => format!("rank {rank} sends {} bytes", terms.size),
        false => format!("rank {rank} receives {} bytes", terms.size),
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
