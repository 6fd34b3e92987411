//! A rank's collectives: what serves each, and its launch.

use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::CUstream;
use oxccl_kernels::{Buffers, Operator, Prepared};
use oxccl_transports::Registry;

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
    /// - `stream` must belong to this rank's context.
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
        self.world.mesh.wake_proxy();
        if ready.prepared.protocol() == Protocol::Direct {
            buffers.views = self.views(&buffers);
        }
        match &mut self.backend {
            Some(Backend::Gpu(gpu)) => self.world.launching(self.rank, || {
                // SAFETY: `ready` matched kernel and tables to the launch. The rest is the caller's promise.
                unsafe { gpu.run(&ready, &buffers, stream) }
            })?,
            Some(Backend::Host(host)) => host.enqueue(move |executor| {
                // SAFETY: as above.
                unsafe { executor.run(ready.candidate.plan(), &ready.prepared, &buffers) }
            })?,
            None => return Err(Error::Aborted),
        }
        self.world.count_call(self.rank);
        Ok(())
    }

    /// Compiles and loads the specialised kernel of `call`, so that its first use is as fast as any.
    ///
    /// The driver loads a kernel only while no call of this process is running. If some still are
    /// after a second, a later call loads it.
    pub fn prepare(&mut self, call: &Call) -> Result<(), Error> {
        if let Some(specialised) = self.make_ready(call)?.and_then(|ready| ready.specialised) {
            specialised.wait();
        }
        Ok(())
    }

    /// Refuses `call` as [`Self::enqueue`] would, but makes no call.
    #[doc(hidden)]
    pub fn check(&mut self, call: &Call) -> Result<(), Error> {
        self.make_ready(call).map(drop)
    }

    fn make_ready(&mut self, call: &Call) -> Result<Option<Ready>, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(None);
        }
        let may_be_direct = self.expects_direct(&call);
        let ready = self.ready(&call, may_be_direct, self.find(&call, may_be_direct)?);
        (ready.map(Some)).inspect_err(|error| self.world.give_up(self.rank, error))
    }

    /// What serves `call`, and why each loaded schedule that does not was passed over.
    pub fn explain(&self, call: &Call) -> Result<Choice, Error> {
        let call = call.checked(self.rank, self.ranks())?;
        if call.count == 0 {
            return Ok(Choice::plain("none", Protocol::Simple, 0));
        }
        let (selection, passed_over) = self.select(&call, self.expects_direct(&call))?;
        let plan = selection.candidate.plan();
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

    fn shares(&self) -> Option<&Arc<Registry>> {
        self.gpu()?.reach.registry()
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
        let usual = match may_be_direct {
            true => selection,
            false => selector.staged(selection, call),
        };
        Ok((
            selector.grant(&self.wishes, usual, call, may_be_direct)?,
            passed_over,
        ))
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
            candidate.plan(),
            &selection.extent,
            cuts,
            &world.mesh,
            rank,
            world.timeout,
        );
        let operator = Operator::new(call.data_type, call.op);
        let specialised = match self.gpu() {
            Some(gpu) => gpu.load(world, &selection, operator, &mut prepared)?,
            None => None,
        };
        world.mesh.open(candidate.plan().peers(rank))?;
        if let Some(Backend::Gpu(gpu)) = &mut self.backend {
            gpu.follow(&world.mesh)?;
        }
        let (collective, bytes) = (call.collective.name(), call.bytes(self.ranks()));
        let row = (self.tally).row(collective, &candidate.name, selection.cut.protocol, bytes);
        let ready = Ready {
            candidate,
            prepared,
            row,
            specialised,
        };
        self.memo.insert((key, may_be_direct), ready.clone());
        Ok(ready)
    }
}
