//! A rank on the CPU. Its worker thread runs calls in order, as a stream does.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use oxccl_kernels::Track;
use oxccl_kernels::cpu::Executor;
use oxccl_transports::{Joined, Proxy, Transport};

use crate::Error;

type CpuCall = Box<dyn FnOnce(&mut Executor) + Send>;

pub(crate) struct CpuRank {
    /// Dropped first: closing the queue ends the worker.
    queue: Sender<CpuCall>,
    _worker: Joined,
}

fn stopped<T>(_: T) -> Error {
    Error::System("a rank's worker thread has stopped".into())
}

impl CpuRank {
    pub(crate) fn start(
        transport: &Arc<Transport>,
        rank: usize,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let (queue, work) = mpsc::channel::<CpuCall>();
        let mut executor = Executor::new(transport.clone(), rank, timeout);
        let proxy = transport.proxy.clone();
        let serve = move || {
            for work in work {
                let _demand = proxy.as_deref().map(Proxy::demand);
                work(&mut executor);
            }
        };
        let _worker = Joined::spawn(&format!("rank {rank}"), serve)?;
        Ok(Self { queue, _worker })
    }

    pub(crate) fn enqueue(
        &self,
        work: impl FnOnce(&mut Executor) + Send + 'static,
    ) -> Result<(), Error> {
        self.queue.send(Box::new(work)).map_err(stopped)
    }

    pub(crate) fn synchronize(&self) -> Result<(), Error> {
        self.query(|_| ())?.recv().map_err(stopped)
    }

    /// Whether all calls so far end within `limit`.
    pub(crate) fn is_idle_within(&self, limit: Duration) -> bool {
        (self.query(|_| ())).is_ok_and(|result| result.recv_timeout(limit).is_ok())
    }

    /// The trace of the latest collective.
    pub(crate) fn tracks(&self) -> Result<Vec<Track>, Error> {
        let tracks = self.query(|executor| std::mem::take(&mut executor.tracks))?;
        tracks.recv().map_err(stopped)
    }

    /// Runs `read` on the worker once all calls so far have ended, and sends its result.
    fn query<T: Send + 'static>(&self, read: fn(&mut Executor) -> T) -> Result<Receiver<T>, Error> {
        let (done, result) = mpsc::channel();
        self.enqueue(move |executor| done.send(read(executor)).unwrap_or(()))?;
        Ok(result)
    }
}
