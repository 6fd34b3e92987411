//! Split and shrink, which make communicators of some ranks of another.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_transports::bootstrap::Interrupt;

use super::Communicator;
use crate::init::barrier::{BarrierId, InitRequest, init_barrier};
use crate::{Error, Settings, init, lock};

impl Communicator {
    /// Makes a communicator for each `colour`, whose ranks are in order of `key` and then of their
    /// rank here. A rank with no colour gets none.
    ///
    /// All ranks must call it, each on a thread of its own, and it waits for them. The new
    /// communicators have the same settings, and fail and end on their own.
    pub fn split(&mut self, colour: Option<u32>, key: i32) -> Result<Option<Self>, Error> {
        let settings = self.settings().clone();
        self.split_with(colour, key, &settings)
    }

    /// As [`Self::split`], with other settings.
    pub fn split_with(
        &mut self,
        colour: Option<u32>,
        key: i32,
        settings: &Settings,
    ) -> Result<Option<Self>, Error> {
        self.status()?;
        self.split_despite_abort(colour, key, settings)
    }

    /// As [`Self::split_with`], but also after an abort of all ranks, as a revoke needs.
    #[doc(hidden)]
    pub fn split_despite_abort(
        &mut self,
        colour: Option<u32>,
        key: i32,
        settings: &Settings,
    ) -> Result<Option<Self>, Error> {
        let health = &self.resources.transport.health;
        let was_aborted = match self.status() {
            Err(Error::Aborted) => true,
            status => status.map(|()| false)?,
        };
        self.abortably(|interrupt| {
            let own = interrupt.clone();
            let is_aborted = || own.is_raised() || health.is_aborted() && !was_aborted;
            let Some(bootstrap) = &self.resources.bootstrap else {
                let all: Vec<_> = (0..self.ranks()).collect();
                return self.split_locally(&all, (colour, key), settings, &is_aborted);
            };
            let child = bootstrap.split(colour, key, &is_aborted, interrupt);
            let child = child.map_err(|error| self.status().err().unwrap_or(error.into()))?;
            child
                .map(|child| init::join(child, self.child_gpu(), settings).map(Self::new))
                .transpose()
        })
    }

    /// Makes a communicator of all ranks but `excluded`, in their order here.
    ///
    /// Those ranks must all call it, each on a thread of its own. The excluded ones must not, and
    /// may be dead. It works after a failure too, and releases the calls that have failed.
    pub fn shrink(&mut self, excluded: &[usize], settings: &Settings) -> Result<Self, Error> {
        let (own, ranks) = (self.rank(), self.ranks());
        if let Some(rank) = excluded.iter().find(|&&rank| rank == own || rank >= ranks) {
            return Err(Error::InvalidArgument(format!(
                "rank {own} of {ranks} cannot exclude rank {rank}"
            )));
        }
        let members: Vec<_> = (0..ranks).filter(|rank| !excluded.contains(rank)).collect();
        let release_failed_calls = || {
            self.resources.transport.health.await_grace();
            self.release().if_failed();
        };
        let shrunk = self.abortably(|interrupt| {
            release_failed_calls();
            let Some(listener) = &self.listener else {
                let is_aborted = || interrupt.is_raised();
                let child = self.split_locally(&members, (Some(0), 0), settings, &is_aborted)?;
                return child.ok_or(Error::Aborted);
            };
            let bootstrap = listener.shrink(&members, interrupt)?;
            init::join(bootstrap, self.child_gpu(), settings).map(Self::new)
        });
        release_failed_calls();
        shrunk
    }

    /// Gives `make` an interrupt that this rank's abort handles raise, until it returns.
    fn abortably<T>(&self, make: impl FnOnce(Interrupt) -> Result<T, Error>) -> Result<T, Error> {
        let flag = Arc::default();
        let interrupt = Interrupt::of(&flag);
        *lock(&self.interrupt) = interrupt.clone();
        make(interrupt.clone()).map_err(|error| match interrupt.is_raised() {
            true => Error::Aborted,
            false => error,
        })
    }

    /// The context and SM budget of a child. It keeps the budget, as its siblings share the GPU too.
    fn child_gpu(&self) -> Option<(&Arc<CudaContext>, u32)> {
        let sm_budget = self.selector.hardware.sm_budget;
        self.backend.gpu().map(|gpu| (gpu.context(), sm_budget))
    }

    /// Splits `members` of a communicator that lies wholly in this process.
    fn split_locally(
        &self,
        members: &[usize],
        colour_and_key: (Option<u32>, i32),
        settings: &Settings,
        is_aborted: &dyn Fn() -> bool,
    ) -> Result<Option<Self>, Error> {
        let request = InitRequest::new(self.rank, colour_and_key, self.child_gpu(), settings);
        let id = BarrierId::Split(Arc::as_ptr(&self.resources).addr(), members.into());
        Ok(init_barrier(&id, members, request, is_aborted)?.map(Self::new))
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
