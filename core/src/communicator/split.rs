//! Communicators that are made of some ranks of another.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use oxccl_transports::bootstrap::Interrupt;

use crate::together::{self, Occasion, Wish};
use crate::{Communicator, Error, Settings, lock, release};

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

    /// As [`Self::split_with`], also for ranks that have all been aborted and go on, as after a revoke.
    #[doc(hidden)]
    pub fn split_despite_abort(
        &mut self,
        colour: Option<u32>,
        key: i32,
        settings: &Settings,
    ) -> Result<Option<Self>, Error> {
        let health = self.world.mesh.health();
        let was_aborted = match self.status() {
            Err(Error::Aborted) => true,
            status => status.map(|()| false)?,
        };
        self.abortably(|interrupt| {
            let own = interrupt.clone();
            let is_aborted = || own.is_raised() || health.is_aborted() && !was_aborted;
            let Some(bootstrap) = &self.world.bootstrap else {
                let all: Vec<_> = (0..self.ranks()).collect();
                return self.split_here(&all, (colour, key), settings, &is_aborted);
            };
            let part = bootstrap.split(colour, key, &is_aborted, interrupt);
            let part = part.map_err(|error| self.status().err().unwrap_or(error.into()))?;
            part.map(|part| Self::join(part, self.share(), settings))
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
        release::if_failed(&self.world.mesh);
        let shrunk = self.abortably(|interrupt| match &self.standby {
            Some(standby) => {
                Self::join(standby.shrink(&members, interrupt)?, self.share(), settings)
            }
            None => (self
                .split_here(&members, (Some(0), 0), settings, &|| interrupt.is_raised())?)
            .ok_or(Error::Aborted),
        });
        release::if_failed(&self.world.mesh);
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

    /// What a part of this communicator may use, since the other parts still share the GPU.
    fn share(&self) -> Option<(&Arc<CudaContext>, u32)> {
        let most = self.world.selector.fabric.multiprocessors();
        self.gpu().map(|gpu| (gpu.context(), most))
    }

    /// Splits `members` of a communicator that lies wholly in this process.
    fn split_here(
        &self,
        members: &[usize],
        (colour, key): (Option<u32>, i32),
        settings: &Settings,
        is_aborted: &dyn Fn() -> bool,
    ) -> Result<Option<Self>, Error> {
        let wish = Wish {
            rank: self.rank(),
            colour,
            key,
            gpu: self.share().map(|(context, most)| (context.clone(), most)),
            settings: settings.clone(),
        };
        let occasion = Occasion::Split(Arc::as_ptr(&self.world).addr(), members.into());
        together::meet(&occasion, members, wish, is_aborted)
    }
}
