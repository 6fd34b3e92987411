//! A rank on the CPU. Its worker thread plays the part of a stream.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use oxccl_kernels::Track;
use oxccl_kernels::cpu::Executor;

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
        self.ask(|_| ())?.recv().map_err(stopped)
    }

    /// Whether all calls so far end within `patience`.
    pub(crate) fn settles_within(&self, patience: Duration) -> bool {
        (self.ask(|_| ())).is_ok_and(|mark| mark.recv_timeout(patience).is_ok())
    }

    /// What the latest collective has logged.
    pub(crate) fn tracks(&self) -> Result<Vec<Track>, Error> {
        let tracks = self.ask(|executor| std::mem::take(&mut executor.tracks))?;
        tracks.recv().map_err(stopped)
    }

    /// Gets the executor's answer when all calls so far have ended.
    fn ask<T: Send + 'static>(
        &self,
        question: fn(&mut Executor) -> T,
    ) -> Result<Receiver<T>, Error> {
        let (done, mark) = mpsc::channel();
        self.enqueue(move |executor| done.send(question(executor)).unwrap_or(()))?;
        Ok(mark)
    }
}
