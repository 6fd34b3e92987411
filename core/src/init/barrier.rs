//! The init barrier. Ranks of one process are made all at once, but each may be requested by a
//! thread of its own. The last thread to arrive makes them.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use oxccl_transports::timeouts::{ABORT_PAUSE, Deadline};

use super::components::Components;
use super::{agreement, local};
use crate::{Error, Settings, lock};

/// Identifies one barrier within this process.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BarrierId {
    /// A random number that the joining ranks have agreed on.
    Join(u64),
    /// The address of the parent's resources, and the ranks that take part.
    Split(usize, Vec<usize>),
}

/// One rank's arguments. The ranks of one colour get a communicator, in order of key and of rank.
pub(crate) struct InitRequest {
    rank: usize,
    colour: Option<u32>,
    key: i32,
    /// The rank's context and its SM budget, or `None` for the CPU.
    gpu: Option<(Arc<CudaContext>, u32)>,
    settings: Settings,
}

impl InitRequest {
    pub(crate) fn new(
        rank: usize,
        (colour, key): (Option<u32>, i32),
        gpu: Option<(&Arc<CudaContext>, u32)>,
        settings: &Settings,
    ) -> Self {
        Self {
            rank,
            colour,
            key,
            gpu: gpu.map(|(context, sm_budget)| (context.clone(), sm_budget)),
            settings: settings.clone(),
        }
    }
}

type ComponentsResult = Result<Option<Components>, Error>;
type Waiter = (InitRequest, Sender<ComponentsResult>);

static BARRIERS: Mutex<BTreeMap<BarrierId, Vec<Waiter>>> = Mutex::new(BTreeMap::new());

/// Waits until all `expected` ranks have made their request, or until `is_aborted`. A rank
/// without a colour gets `None`.
pub(crate) fn init_barrier(
    id: &BarrierId,
    expected: &[usize],
    request: InitRequest,
    is_aborted: &dyn Fn() -> bool,
) -> ComponentsResult {
    let (rank, timeout) = (request.rank, request.settings.timeout);
    let (reply, outcome) = mpsc::channel();
    let mut barriers = lock(&BARRIERS);
    let waiters = barriers.entry(id.clone()).or_default();
    waiters.push((request, reply));
    let all = (waiters.len() == expected.len()).then(|| barriers.remove(id));
    drop(barriers);
    all.into_iter().flatten().for_each(make_ranks);

    let maker_failed = || Error::System("the thread that was making the ranks has failed".into());
    let mut deadline = Deadline::after(timeout);
    while deadline.left().is_some() && !is_aborted() {
        deadline.remind([], "to ask for their new communicator");
        match outcome.recv_timeout(ABORT_PAUSE) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Disconnected) => return Err(maker_failed()),
            Err(RecvTimeoutError::Timeout) => {}
        }
    }
    // If the barrier is gone, all ranks have arrived and another thread is making them.
    let waiters = lock(&BARRIERS).remove(id).unwrap_or_default();
    let has_arrived = |rank: usize| waiters.iter().any(|(request, _)| request.rank == rank);
    if is_aborted() {
        fail_all(&waiters, || Error::Aborted);
    } else if let Some(missing) = expected.iter().find(|&&rank| !has_arrived(rank)) {
        let text = format!(
            "rank {rank} waited {timeout:?} (OXCCL_TIMEOUT) for rank {missing} to ask for its new \
             communicator, on a thread of its own"
        );
        fail_all(&waiters, || Error::System(text.clone()));
    }
    outcome.recv().map_err(|_| maker_failed())?
}

fn fail_all(waiters: &[Waiter], error: impl Fn() -> Error) {
    for (_, reply) in waiters {
        let _ = reply.send(Err(error()));
    }
}

fn make_ranks(mut waiters: Vec<Waiter>) {
    waiters.sort_by_key(|(request, _)| (request.colour, request.key, request.rank));
    for child in waiters.chunk_by(|(a, _), (b, _)| a.colour == b.colour) {
        let (first, reply) = &child[0];
        let contexts = child.iter().filter_map(|(request, _)| request.gpu.clone());
        let (contexts, sm_budgets): (Vec<_>, Vec<_>) = contexts.unzip();
        let settings: Vec<_> = child.iter().map(|(request, _)| &request.settings).collect();
        let agree = |backend| agreement::in_one_process(backend, &settings);
        let made = match (first.colour, sm_budgets.into_iter().min()) {
            (None, _) => Ok(Vec::new()),
            (_, Some(sm_budget)) => {
                agree("cuda").and_then(|settings| local::on_gpus(&contexts, sm_budget, &settings))
            }
            (_, None) => agree("host").and_then(|settings| local::on_cpu(child.len(), &settings)),
        };
        match made {
            Ok(ranks) => {
                let mut ranks = ranks.into_iter();
                for (_, reply) in child {
                    let _ = reply.send(Ok(ranks.next()));
                }
            }
            Err(error) => {
                fail_all(&child[1..], || Error::System(error.to_string()));
                let _ = reply.send(Err(error));
            }
        }
    }
}
