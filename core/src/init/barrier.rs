//! Ranks of one process are made all at once, but may each be asked for by a thread of its own.
//! The last thread to come makes them.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use oxccl_transports::timeouts::{ABORT_PAUSE, Deadline};

use crate::{Communicator, Error, Settings, agreement, lock};

/// What the ranks of one meeting have in common, and no others.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Occasion {
    /// By a random number.
    Join(u64),
    /// By the parent's address, and the ranks that come.
    Split(usize, Vec<usize>),
}

/// What one rank asks for. Those of one colour get a communicator, in order of key and of rank.
pub(crate) struct Wish {
    pub(crate) rank: usize,
    pub(crate) colour: Option<u32>,
    pub(crate) key: i32,
    /// Its context, and the most SMs that it may use.
    pub(crate) gpu: Option<(Arc<CudaContext>, u32)>,
    pub(crate) settings: Settings,
}

type Outcome = Result<Option<Communicator>, Error>;
type Guest = (Wish, Sender<Outcome>);

static MEETINGS: Mutex<BTreeMap<Occasion, Vec<Guest>>> = Mutex::new(BTreeMap::new());

/// Waits until all `expected` ranks have made their wish, or until it `is_aborted`.
pub(crate) fn meet(
    occasion: &Occasion,
    expected: &[usize],
    wish: Wish,
    is_aborted: &dyn Fn() -> bool,
) -> Outcome {
    let (rank, timeout) = (wish.rank, wish.settings.timeout);
    let (answer, outcome) = mpsc::channel();
    let mut meetings = lock(&MEETINGS);
    let guests = meetings.entry(occasion.clone()).or_default();
    guests.push((wish, answer));
    let all = (guests.len() == expected.len()).then(|| meetings.remove(occasion));
    drop(meetings);
    all.into_iter().flatten().for_each(grant);

    let deserted = || Error::System("the thread that was making the ranks has failed".into());
    let mut deadline = Deadline::after(timeout);
    while deadline.left().is_some() && !is_aborted() {
        deadline.remind([], "to ask for their new communicator");
        match outcome.recv_timeout(ABORT_PAUSE) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Disconnected) => return Err(deserted()),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
    // If the meeting is over, the ranks are being made.
    let guests = lock(&MEETINGS).remove(occasion).unwrap_or_default();
    let has_come = |rank: usize| guests.iter().any(|(wish, _)| wish.rank == rank);
    if is_aborted() {
        for (_, answer) in &guests {
            let _ = answer.send(Err(Error::Aborted));
        }
    } else if let Some(missing) = expected.iter().find(|&&rank| !has_come(rank)) {
        let text = format!(
            "rank {rank} waited {timeout:?} (OXCCL_TIMEOUT) for rank {missing} to ask for its new \
             communicator, on a thread of its own"
        );
        refuse(&guests, &text);
    }
    outcome.recv().map_err(|_| deserted())?
}

fn refuse(guests: &[Guest], reason: &str) {
    for (_, answer) in guests {
        let _ = answer.send(Err(Error::System(reason.into())));
    }
}

fn grant(mut guests: Vec<Guest>) {
    guests.sort_by_key(|(wish, _)| (wish.colour, wish.key, wish.rank));
    for part in guests.chunk_by(|(a, _), (b, _)| a.colour == b.colour) {
        let (first, answer) = &part[0];
        let contexts = part.iter().filter_map(|(wish, _)| wish.gpu.clone());
        let (contexts, most): (Vec<_>, Vec<_>) = contexts.unzip();
        let settings: Vec<_> = part.iter().map(|(wish, _)| &wish.settings).collect();
        let agree = |backend| agreement::in_one_process(backend, &settings);
        let made = match (first.colour, most.into_iter().min()) {
            (None, _) => Ok(Vec::new()),
            (_, Some(most)) => agree("cuda")
                .and_then(|settings| Communicator::on_share_of_gpus(&contexts, most, &settings)),
            (_, None) => {
                agree("host").and_then(|settings| Communicator::on_host(part.len(), &settings))
            }
        };
        match made {
            Ok(ranks) => {
                let mut ranks = ranks.into_iter();
                for (_, answer) in part {
                    let _ = answer.send(Ok(ranks.next()));
                }
            }
            Err(error) => {
                refuse(&part[1..], &error.to_string());
                let _ = answer.send(Err(error));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_of_one_process_that_split_with_conflicting_settings_all_fail() {
        let mut ranks = Communicator::on_host(2, &Settings::default()).unwrap();
        std::thread::scope(|scope| {
            for (rank, literal) in ranks.iter_mut().zip(["0", "1"]) {
                scope.spawn(move || {
                    let settings = Settings::from_pairs([("OXCCL_LITERAL", literal)]).unwrap();
                    let error = rank.split_with(Some(0), 0, &settings).err().unwrap();
                    let words = "OXCCL_LITERAL: rank 0 has 0, and rank 1 has 1";
                    assert!(error.to_string().ends_with(words), "{error}");
                });
            }
        });
    }
}
