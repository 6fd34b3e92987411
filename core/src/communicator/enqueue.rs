//! The path of a collective: validate, select, record, load, launch.

use cudarc::driver::sys::CUstream;
use oxccl_kernels::{Buffers, Prepared};

use super::Communicator;
use crate::backend::{Backend, CachedLaunch, LaunchKey};
use crate::selection::{CallOptions, Selection};
use crate::{Call, Error, Protocol};

/// What the launch cache has for a call.
#[expect(
    clippy::large_enum_variant,
    reason = "a repeated call must not allocate"
)]
enum Lookup {
    Hit(CachedLaunch),
    /// The call is new, and this selection has yet to be loaded.
    Miss(Selection),
}

impl Communicator {
    /// Enqueues a collective on `stream`, which the CPU backend ignores.
    ///
    /// If it is not the call that the other ranks make, all fail with [`Error::Mismatch`]. One that
    /// is refused as invalid, unserved or unsupported does not count, and can be made anew.
    ///
    /// # Safety
    ///
    /// - The buffers must be as long as `call` says and belong to the backend: this rank's GPU, or
    ///   the CPU. Until the call has run they must stay alive, and nothing else may write the input
    ///   or touch the output.
    /// - `stream` must belong to this rank's context.
    pub unsafe fn enqueue(&mut self, call: &Call, stream: CUstream) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe { self.enqueue_with(call, CallOptions::default(), stream) }
    }

    /// As [`Self::enqueue`], with `options` for this call.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    #[doc(hidden)]
    pub unsafe fn enqueue_with(
        &mut self,
        call: &Call,
        options: CallOptions,
        stream: CUstream,
    ) -> Result<(), Error> {
        // Validate. A call that is refused before it is recorded leaves the peers untouched.
        self.status()?;
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            self.recorder.record_call(&self.resources.mesh, &call);
            return self.status();
        }
        let buffers = call.buffers(self.rank, self.ranks())?;

        // Select, unless the launch is cached.
        let may_be_direct = (self.registry())
            .is_none_or(|it| it.begin_call(self.recorder.calls(), [call.input, call.output]));
        let key = LaunchKey::new(&call, options, may_be_direct);
        let lookup = self.look_up(&call, key)?;

        // Record, which compares the call with the peers' calls.
        let entry = self.recorder.record_call(&self.resources.mesh, &call);
        self.status()?;

        // Load and launch. The peers now count on this call, so an error fails them too.
        let launched = self.load(&call, key, lookup).and_then(|mut launch| {
            launch.prepared.label(&entry);
            self.stats.count(launch.stats_row, call.bytes(self.ranks()));
            // SAFETY: the caller's promises.
            unsafe { self.launch(launch, buffers, stream) }
        });
        launched.inspect_err(|error| self.monitor.fail_all(self.rank, error))
    }

    /// The cached launch of `call`, or else a selection. If one rank refuses the call here, all do.
    fn look_up(&self, call: &Call, key: LaunchKey) -> Result<Lookup, Error> {
        if let Some(launch) = self.launches.get(&key) {
            return Ok(Lookup::Hit(launch.clone()));
        }
        let (selection, passed_over) =
            self.selector.select(call, key.options, key.may_be_direct)?;
        if let Some(gpu) = self.backend.gpu() {
            gpu.supports(&selection, key.operator)?;
        }
        if self.rank == 0 {
            let (candidate, cut) = (&selection.candidate, selection.cut);
            let (collective, bytes) = (call.collective, call.bytes(self.ranks()));
            log::info!(target: "oxccl::tuning", "{collective} of {bytes} bytes: {}, {}, {} blocks", candidate.name, cut.protocol, cut.blocks);
            for passed in passed_over {
                log::info!(target: "oxccl::tuning", "{} is passed over: {}", passed.schedule, passed.reason);
            }
        }
        Ok(Lookup::Miss(selection))
    }

    /// On a miss, has the backend load the selection and connect its peers, and caches the launch.
    fn load(&mut self, call: &Call, key: LaunchKey, lookup: Lookup) -> Result<CachedLaunch, Error> {
        let selection = match lookup {
            Lookup::Hit(launch) => return Ok(launch),
            Lookup::Miss(selection) => selection,
        };
        let (mesh, rank, timeout) = (&self.resources.mesh, self.rank, self.settings().timeout);
        let (plan, cuts) = (
            selection.candidate.plan(),
            (&selection.cut, &selection.fallback),
        );
        let mut prepared = Prepared::new(plan, &selection.extent, cuts, mesh, rank, timeout);
        let specialised = match &mut *self.backend {
            Backend::Gpu(gpu) => gpu.load(&selection, key.operator, &mut prepared)?,
            Backend::Cpu(_) => mesh.open(plan.peers(rank)).map(|()| None)?,
        };
        let (collective, bytes) = (call.collective.name(), call.bytes(self.ranks()));
        let (candidate, protocol) = (selection.candidate, selection.cut.protocol);
        let launch = CachedLaunch {
            stats_row: self.stats.row(collective, &candidate.name, protocol, bytes),
            candidate,
            prepared,
            specialised,
        };
        self.launches.insert(key, launch.clone());
        Ok(launch)
    }

    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    unsafe fn launch(
        &mut self,
        launch: CachedLaunch,
        mut buffers: Buffers,
        stream: CUstream,
    ) -> Result<(), Error> {
        self.resources.mesh.wake_proxy();
        if launch.prepared.protocol() == Protocol::Direct {
            buffers.views = self.views(&buffers);
        }
        match &mut *self.backend {
            Backend::Gpu(gpu) => self.monitor.guard_launch(self.rank, || {
                // SAFETY: `load` chose the kernel and tables. The caller vouches for the rest.
                unsafe { gpu.launch(&launch, &buffers, stream) }
            })?,
            Backend::Cpu(cpu) => cpu.enqueue(move |executor| {
                // SAFETY: `load` prepared the launch for this plan. The caller vouches for the rest.
                unsafe { executor.run(launch.candidate.plan(), &launch.prepared, &buffers) }
            })?,
        }
        self.monitor.count_call(self.rank);
        Ok(())
    }

    /// A cheaper way for all ranks to make a `call` of count 0. It touches no shared memory, and a
    /// rank that differs in it fails at the next call.
    #[doc(hidden)]
    pub fn skip_empty(&mut self, call: &Call) -> Result<(), Error> {
        self.status()?;
        let call = call.checked(self.rank, self.ranks())?;
        self.recorder.hash_only(&call);
        Ok(())
    }

    /// Compiles and loads the specialised kernel of `call`, so that its first use is as fast as any.
    ///
    /// The driver loads a kernel only while no call of this process is running. If some still are
    /// after a second, a later call loads it.
    pub fn prepare(&mut self, call: &Call) -> Result<(), Error> {
        if let Some(specialised) = self.preload(call)?.and_then(|launch| launch.specialised) {
            specialised.wait();
        }
        Ok(())
    }

    /// Refuses `call` as [`Self::enqueue`] would, but makes no call.
    #[doc(hidden)]
    pub fn check(&mut self, call: &Call) -> Result<(), Error> {
        self.preload(call).map(drop)
    }

    /// Validates, selects and loads `call`, without recording or launching it.
    fn preload(&mut self, call: &Call) -> Result<Option<CachedLaunch>, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(None);
        }
        let key = LaunchKey::new(&call, CallOptions::default(), self.expects_direct(&call));
        let launch = self.load(&call, key, self.look_up(&call, key)?);
        (launch.map(Some)).inspect_err(|error| self.monitor.fail_all(self.rank, error))
    }
}
