//! A rank's collectives: what serves each, and its launch.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use oxccl_kernels::{Buffers, Operator, Prepared};
use oxccl_transports::Shares;

use super::Communicator;
use crate::backend::Backend;
use crate::memo::{Found, Key, Ready};
use crate::selection::Selection;
use crate::trace::Trace;
use crate::{Call, Choice, Error, PassedOver, Protocol};

impl Communicator {
    /// Enqueues a collective on `stream`, which the host backend ignores.
    ///
    /// If it is not the call that the other ranks make, all fail with [`Error::Mismatch`]. One that
    /// is refused as invalid, unserved or unsupported does not count, and can be made anew.
    ///
    /// # Safety
    ///
    /// - The buffers must be as long as `call` says and belong to the backend: this rank's GPU, or
    ///   the CPU. Until the call has run they must stay alive, and nothing else may write the input
    ///   or touch the output.
    /// - `stream` must belong to this rank's context, and stay alive until [`Self::synchronize`],
    ///   until [`Self::release_streams`] or until the rank is dropped.
    pub unsafe fn enqueue(&mut self, call: &Call, stream: CUstream) -> Result<(), Error> {
        self.status()?;
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            self.register.enter_call(&self.world.mesh, &call);
            return self.status();
        }
        let buffers = call.buffers(self.rank, self.ranks())?;
        let may_be_direct = (self.shares())
            .is_none_or(|it| it.begin_call(self.register.calls(), [call.input, call.output]));
        let found = self.find(&call, may_be_direct)?;
        // Before any load, which would wait for a peer's kernel that waits for another call.
        let entry = self.register.enter_call(&self.world.mesh, &call);
        self.status()?;
        let launched = self
            .ready(&call, may_be_direct, found)
            .and_then(|mut ready| {
                ready.prepared.label(&entry);
                self.tally.count(ready.row, call.bytes(self.ranks()));
                // SAFETY: the caller's promises.
                unsafe { self.launch(ready, buffers, stream) }
            });
        launched.inspect_err(|error| self.world.give_up(self.rank, error))
    }

    /// A cheaper way for all ranks to make a `call` of count 0. It touches no shared memory, and a
    /// rank that differs in it fails at the next call.
    #[doc(hidden)]
    pub fn pass_over(&mut self, call: &Call) -> Result<(), Error> {
        self.status()?;
        let call = call.checked(self.rank, self.ranks())?;
        self.register.remember(&call);
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`Self::enqueue`].
    unsafe fn launch(
        &mut self,
        ready: Ready,
        mut buffers: Buffers,
        stream: CUstream,
    ) -> Result<(), Error> {
        let Ready {
            candidate,
            prepared,
            kernel,
            ..
        } = ready;
        self.world.mesh.rouse();
        if prepared.protocol() == Protocol::Direct {
            buffers.views = self.views(&buffers);
        }
        match (&mut self.backend, kernel) {
            (Some(Backend::Gpu(gpu)), Some(kernel)) => {
                // SAFETY: `ready` matched kernel and tables to the launch. The rest is the caller's promise.
                unsafe { gpu.run(kernel, &prepared, &buffers, stream) }?
            }
            (Some(Backend::Host(host)), _) => host.enqueue(move |executor| {
                // SAFETY: as above.
                unsafe { executor.run(&candidate.plan, &prepared, &buffers) }
            })?,
            _ => return Err(Error::Aborted),
        }
        self.world.count_call(self.rank);
        Ok(())
    }

    /// Compiles and loads what `call` needs, which its first use would otherwise do.
    ///
    /// The driver loads a kernel only once the GPU is idle. So prepare while no rank waits for
    /// this one. A thread that drives several ranks must either prepare its calls, or make each
    /// call on all ranks before the next. If compiling or loading fails, all ranks do.
    pub fn prepare(&mut self, call: &Call) -> Result<(), Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count > 0 {
            let may_be_direct = self.expects_direct(&call);
            self.ready(&call, may_be_direct, self.find(&call, may_be_direct)?)
                .inspect_err(|error| self.world.give_up(self.rank, error))?;
        }
        Ok(())
    }

    /// What serves `call`, and why each loaded schedule that does not was passed over.
    pub fn explain(&self, call: &Call) -> Result<Choice, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(Choice::plain("none", Protocol::Simple, 0));
        }
        let (selection, passed_over) = self.select(&call, self.expects_direct(&call))?;
        let plan = &selection.candidate.plan;
        // A call may be explained before it has buffers.
        let buffers = call.buffers(self.rank, self.ranks()).ok();
        let vetoes = |buffers: Buffers| {
            let views = self.views(&buffers);
            Buffers { views, ..buffers }.veto(plan.is_direct_in_place())
        };
        let cut = if buffers.is_some_and(vetoes) {
            selection.fallback
        } else {
            selection.cut
        };
        Ok(Choice {
            passed_over,
            ..Choice::plain(&selection.candidate.name, cut.protocol, cut.blocks)
        })
    }

    /// How long the cost model expects `call` to take.
    #[doc(hidden)]
    pub fn estimate(&self, call: &Call) -> Result<Duration, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(Duration::ZERO);
        }
        let seconds = self.world.selector.select(&call)?.0.microseconds / 1e6;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// What the rank's latest collective did, which was `call` and has ended. See [`Settings::traces`].
    #[doc(hidden)]
    pub fn last_trace(&mut self, call: &Call) -> Result<Trace, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        let ready = self.memo.get(&(Key::of(&call), self.expects_direct(&call)));
        let ready = ready.ok_or(Error::InvalidArgument("no such call has been made".into()))?;
        Ok(Trace {
            tracks: match &self.backend {
                Some(Backend::Gpu(gpu)) => gpu.tracks(ready)?,
                Some(Backend::Host(host)) => host.tracks()?,
                None => Vec::new(),
            },
            candidate: ready.candidate.clone(),
            launched: ready.prepared.protocol(),
            rank: self.rank,
        })
    }

    fn shares(&self) -> Option<&Arc<Shares>> {
        self.gpu()?.reach.shares()
    }

    fn expects_direct(&self, call: &Call) -> bool {
        (self.shares()).is_none_or(|shares| shares.expects_direct([call.input, call.output]))
    }

    fn select(
        &self,
        call: &Call,
        may_be_direct: bool,
    ) -> Result<(Selection, Vec<PassedOver>), Error> {
        let selector = &self.world.selector;
        let (selection, passed_over) = selector.select(call)?;
        Ok(match may_be_direct {
            true => (selection, passed_over),
            false => (selector.staged(selection, call), passed_over),
        })
    }

    /// See [`Buffers::views`].
    fn views(&self, buffers: &Buffers) -> Option<[u64; 2]> {
        let of = |address| self.gpu().map_or(Some(0), |gpu| gpu.reach.views(address));
        Some([of(buffers.input)?, of(buffers.output)?]).filter(|_| self.shares_buffers)
    }

    /// What serves `call`. If this refuses it, it does so on every rank.
    fn find(&self, call: &Call, may_be_direct: bool) -> Result<Found, Error> {
        if let Some(ready) = self.memo.get(&(Key::of(call), may_be_direct)) {
            return Ok(Found::Ready(ready.clone()));
        }
        let (selection, passed_over) = self.select(call, may_be_direct)?;
        if let Some(gpu) = self.gpu() {
            gpu.supports(&selection, Operator::new(call.data_type, call.op))?;
        }
        let (candidate, cut) = (&selection.candidate, selection.cut);
        if self.rank == 0 {
            let (collective, bytes) = (call.collective, call.bytes(self.ranks()));
            log::info!(target: "oxccl::tuning", "{collective} of {bytes} bytes: {}, {}, {} blocks", candidate.name, cut.protocol, cut.blocks);
            for passed in passed_over {
                log::info!(target: "oxccl::tuning", "{} is passed over: {}", passed.schedule, passed.reason);
            }
        }
        Ok(Found::New(selection))
    }

    fn ready(&mut self, call: &Call, may_be_direct: bool, found: Found) -> Result<Ready, Error> {
        let selection = match found {
            Found::Ready(ready) => return Ok(ready),
            Found::New(selection) => selection,
        };
        let (world, rank, key) = (&self.world, self.rank, Key::of(call));
        let candidate = selection.candidate.clone();
        let cuts = (&selection.cut, &selection.fallback);
        let mut prepared = Prepared::new(
            &candidate.plan,
            &selection.extent,
            cuts,
            &world.mesh,
            rank,
            world.timeout,
        );
        let operator = Operator::new(call.data_type, call.op);
        let kernel = self
            .gpu()
            .map(|gpu| gpu.load(world, &selection, operator, &mut prepared))
            .transpose()?;
        world.mesh.open(candidate.plan.peers(rank))?;
        if let Some(Backend::Gpu(gpu)) = &mut self.backend {
            gpu.follow(&world.mesh)?;
        }
        let (collective, bytes) = (call.collective.name(), call.bytes(self.ranks()));
        let row = (self.tally).row(collective, &candidate.name, selection.cut.protocol, bytes);
        let ready = Ready {
            candidate,
            prepared,
            row,
            kernel,
        };
        self.memo.insert((key, may_be_direct), ready.clone());
        Ok(ready)
    }
}
