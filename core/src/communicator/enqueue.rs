//! The path of a collective: validate, select, record, load, launch.

use cudarc::driver::sys::CUstream;
use oxccl_kernels::{Buffers, Prepared};

use super::Communicator;
use super::assignment::Assignment;
use crate::backend::{Backend, CachedLaunch, LaunchKey, ReadyCall};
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
        self.accepts_calls()?;
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return self.record_empty(&call);
        }
        let buffers = call.buffers(self.rank, self.ranks())?;
        let ready = self.record(&call, buffers, options, Assignment::default())?;
        // SAFETY: the caller's promises.
        unsafe { self.launch(&mut [ready], stream) }
            .inspect_err(|error| self.monitor.fail_all(self.rank, error))
    }

    /// Makes a checked call of count 0.
    pub(super) fn record_empty(&mut self, call: &Call) -> Result<(), Error> {
        (self.recorder).record_call(
            &self.resources.transport.health,
            (call, None),
            Assignment::default().0,
        );
        self.status()
    }

    /// Selects, records and loads a checked call that is not empty. It must be launched after that.
    pub(super) fn record(
        &mut self,
        call: &Call,
        mut buffers: Buffers,
        options: CallOptions,
        proposed: Assignment,
    ) -> Result<ReadyCall, Error> {
        // Select, unless the launch is cached.
        let rows = buffers.epilogue.map(|epilogue| epilogue.rows);
        let key_for = |it: Assignment| LaunchKey::new(call, it.limit(options)).with_rows(rows);
        let lookup = self.look_up(call, key_for(proposed))?;

        // Record, which compares the call with the peers' calls and settles its assignment.
        let health = &self.resources.transport.health;
        let entry = (self.recorder).record_call(health, (call, rows), proposed.0);
        self.status()?;
        let assignment = Assignment(entry.choice());
        let key = key_for(assignment);

        // Load. The peers now count on this call, so an error fails them too.
        let lookup = match assignment == proposed {
            true => Ok(lookup),
            false => self.look_up(call, key),
        };
        let mut launch = (lookup.and_then(|lookup| self.load(call, key, lookup)))
            .inspect_err(|error| self.monitor.fail_all(self.rank, error))?;
        launch.prepared.label(&entry, assignment.first_block());
        self.stats.count(launch.stats_row, call.bytes(self.ranks()));
        let is_direct = launch.prepared.protocol() == Protocol::Direct && self.allows_direct_access;
        buffers.views = is_direct.then_some([0; 2]);
        Ok(ReadyCall { launch, buffers })
    }

    /// The cached launch of `call`, or else a selection. If one rank refuses the call here, all do.
    fn look_up(&self, call: &Call, key: LaunchKey) -> Result<Lookup, Error> {
        if let Some(launch) = self.launches.get(&key) {
            return Ok(Lookup::Hit(launch.clone()));
        }
        let selection = self.selector.select_for(call, key.options, key.rows)?;
        if let Some(gpu) = self.backend.gpu() {
            gpu.supports(&selection, key.operator)?;
        }
        if self.rank == 0 && log::log_enabled!(target: "oxccl::tuning", log::Level::Info) {
            let (candidate, cut) = (&selection.candidate, selection.cut);
            let (collective, bytes) = (call.collective, call.bytes(self.ranks()));
            log::info!(target: "oxccl::tuning", "{collective} of {bytes} bytes: {}, {}, {} blocks", candidate.name, cut.protocol, cut.blocks);
            if let Some(Err(reason)) = key.rows.map(|rows| self.fusion(rows, &selection)) {
                log::info!(target: "oxccl::tuning", "its norm is a kernel of its own: {reason}");
            }
            for passed in self.selector.passed_over(call) {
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
        let (transport, rank, timeout) = (
            &self.resources.transport,
            self.rank,
            self.settings().timeout,
        );
        let (plan, cuts) = (
            selection.candidate.plan(),
            (&selection.cut, &selection.fallback),
        );
        let mut prepared = Prepared::new(plan, &selection.extent, cuts, transport, rank, timeout);
        prepared.set_device_subset(self.selector.device_subset(&selection, rank));
        let fused = (key.rows).filter(|&rows| self.fusion(rows, &selection).is_ok());
        let specialised = match &mut *self.backend {
            Backend::Gpu(gpu) => gpu.load(&selection, (key.operator, fused), &mut prepared)?,
            Backend::Cpu(_) => transport.mesh.open(plan.peers(rank)).map(|()| None)?,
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

    /// Launches recorded calls, which may run side by side.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`], for each call.
    pub(super) unsafe fn launch(
        &mut self,
        calls: &mut [ReadyCall],
        stream: CUstream,
    ) -> Result<(), Error> {
        match &mut *self.backend {
            Backend::Gpu(gpu) => self.monitor.guard_launch(self.rank, || {
                // SAFETY: `load` chose the kernels and tables. The caller vouches for the rest.
                unsafe { gpu.launch(calls, stream) }
            })?,
            Backend::Cpu(cpu) => {
                let calls = calls.to_vec();
                cpu.enqueue(move |executor| {
                    let launches = (calls.iter())
                        .map(|it| (it.launch.candidate.plan(), &it.launch.prepared, &it.buffers));
                    // SAFETY: `load` prepared each launch for its plan. The caller vouches for the rest.
                    unsafe { executor.run(&launches.collect::<Vec<_>>()) }
                })?
            }
        }
        (calls.iter()).for_each(|_| self.monitor.count_call(self.rank));
        Ok(())
    }

    /// A cheaper way for all ranks to make a `call` of count 0. It touches no shared memory, and a
    /// rank that differs in it fails at the next call.
    #[doc(hidden)]
    pub fn skip_empty(&mut self, call: &Call) -> Result<(), Error> {
        self.accepts_calls()?;
        let call = call.checked(self.rank, self.ranks())?;
        self.recorder.hash_only(&call);
        Ok(())
    }

    /// Compiles and loads the specialised kernel of `call`, so that its first use is as fast as any.
    ///
    /// The driver loads a kernel only while no call of this process is running. If some still are
    /// after a second, a later call loads it.
    pub fn prepare(&mut self, call: &Call) -> Result<(), Error> {
        let launch = self.preload(call, CallOptions::default())?;
        if let Some(specialised) = launch.and_then(|launch| launch.specialised) {
            specialised.wait();
        }
        Ok(())
    }

    /// Refuses `call` as [`Self::enqueue`] would, but makes no call.
    #[doc(hidden)]
    pub fn check(&mut self, call: &Call) -> Result<(), Error> {
        self.preload(call, CallOptions::default()).map(drop)
    }

    /// Validates, selects and loads `call`, without recording or launching it.
    pub(super) fn preload(
        &mut self,
        call: &Call,
        options: CallOptions,
    ) -> Result<Option<CachedLaunch>, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        self.preload_as(&call, LaunchKey::new(&call, options))
    }

    /// As [`Self::preload`], for a checked call.
    pub(super) fn preload_as(
        &mut self,
        call: &Call,
        key: LaunchKey,
    ) -> Result<Option<CachedLaunch>, Error> {
        if call.count == 0 {
            return Ok(None);
        }
        let launch = self.load(call, key, self.look_up(call, key)?);
        (launch.map(Some)).inspect_err(|error| self.monitor.fail_all(self.rank, error))
    }
}
