//! Creations of ranks, which a group defers and then runs side by side.

use std::thread;

use oxccl_transports::bootstrap::Interrupt;

use super::background;
use super::comm::Comm;
use crate::abi::error::{ApiError, INTERNAL_ERROR, Outcome, SYSTEM_ERROR};

/// The creation of one rank, which waits for its peers.
pub(crate) struct Creation {
    pub(crate) parent: Option<Comm>,
    /// The new rank, if the caller does not wait for it.
    pub(crate) in_background: Option<Comm>,
    pub(crate) make: Box<dyn FnOnce(Interrupt) -> Outcome + Send>,
}

/// Makes ranks that may be each other's peers, so each gets a thread. Children of one parent
/// share one, to keep their order.
pub(crate) fn run_all(creations: Vec<Creation>) -> Outcome {
    let mut queues: Vec<Vec<Creation>> = Vec::new();
    for creation in creations {
        if let Some(comm) = creation.in_background {
            background::start(comm, creation.parent, creation.make)?;
            continue;
        }
        let is_sibling = |queue: &&mut Vec<Creation>| {
            creation.parent.is_some() && queue[0].parent == creation.parent
        };
        match queues.iter_mut().find(is_sibling) {
            Some(queue) => queue.push(creation),
            None => queues.push(vec![creation]),
        }
    }
    let run = |queue: Vec<Creation>| {
        queue
            .into_iter()
            .try_for_each(|creation| (creation.make)(Interrupt::default()))
    };
    let Some(own) = queues.pop() else {
        return Ok(());
    };
    thread::scope(|scope| {
        let start = |queue| thread::Builder::new().spawn_scoped(scope, move || run(queue));
        let threads = queues.into_iter().map(start).collect::<Result<Vec<_>, _>>();
        let threads = threads.map_err(|error| {
            ApiError::new(SYSTEM_ERROR, format!("cannot start a thread: {error}"))
        })?;
        threads.into_iter().fold(run(own), |outcome, thread| {
            let panicked = |_| Err(ApiError::new(INTERNAL_ERROR, "oxccl has panicked"));
            outcome.and(thread.join().unwrap_or_else(panicked))
        })
    })
}
