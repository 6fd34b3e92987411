//! A rank on the CPU. Its worker thread plays the part of a stream.

use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use oxccl_kernels::host::Executor;

use crate::Error;
use crate::world::World;

type Work = Box<dyn FnOnce(&mut Executor) + Send>;

pub(crate) struct HostRank {
    queue: Sender<Work>,
}

/// Waits for a worker when the world ends. By then its queue is closed.
struct Worker(Option<JoinHandle<()>>);

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

fn stopped<T>(_: T) -> Error {
    Error::System("a rank's worker thread has stopped".into())
}

impl HostRank {
    pub(crate) fn start(world: &World, rank: usize) -> Result<Self, Error> {
        let (queue, work) = mpsc::channel::<Work>();
        let mut executor = Executor::new(world.mesh.clone(), rank, world.timeout);
        let serve = move || work.into_iter().for_each(|work| work(&mut executor));
        let thread = oxccl_transports::spawn(&format!("rank {rank}"), serve)?;
        world.keep(Box::new(Worker(Some(thread))));
        Ok(Self { queue })
    }

    pub(crate) fn enqueue(
        &self,
        work: impl FnOnce(&mut Executor) + Send + 'static,
    ) -> Result<(), Error> {
        self.queue.send(Box::new(work)).map_err(stopped)
    }

    pub(crate) fn synchronize(&self) -> Result<(), Error> {
        let (done, wait) = mpsc::channel();
        self.enqueue(move |_| done.send(()).unwrap_or(()))?;
        wait.recv().map_err(stopped)
    }
}
