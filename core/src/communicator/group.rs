//! Several collectives at once.
//!
//! A group is cut into *batches* of calls that have one stream and do not depend on each other. A
//! batch's calls are spread over the blocks, and launched together.

use std::ops::Range;

use cudarc::driver::sys::CUstream;
use oxccl_kernels::Buffers;

use super::Communicator;
use super::assignment::Spread;
use crate::selection::CallOptions;
use crate::{Call, Error, Kernels};

/// The most calls in a batch. Each is compared with all those before it.
const BATCH_CALLS: usize = 512;

/// A checked call of a group.
struct Member {
    call: Call,
    options: CallOptions,
    stream: CUstream,
    /// None if the call is empty.
    work: Option<GroupCalls>,
}

struct GroupCalls {
    buffers: Buffers,
    /// The input and the scalar, and the output.
    reads: [Range<u64>; 2],
    writes: Range<u64>,
    /// The blocks that the call would take alone, and whether it may be given fewer.
    blocks: u32,
    may_narrow: bool,
}

impl GroupCalls {
    /// Whether the order of the two calls matters.
    fn conflicts_with(&self, other: &Self) -> bool {
        let overlap = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start) < a.end.min(b.end);
        let feeds = |a: &Self, b: &Self| b.reads.iter().any(|read| overlap(&a.writes, read));
        overlap(&self.writes, &other.writes) || feeds(self, other) || feeds(other, self)
    }
}

/// How many of the first `members` make a batch.
fn batch_length(members: &[Member]) -> usize {
    let members = &members[..members.len().min(BATCH_CALLS)];
    let must_follow = |later: &Member, earlier: &Member| match (&later.work, &earlier.work) {
        (Some(a), Some(b)) => later.stream != earlier.stream || a.conflicts_with(b),
        _ => false,
    };
    let ends_it = |&at: &usize| (members[..at].iter()).any(|it| must_follow(&members[at], it));
    (1..members.len()).find(ends_it).unwrap_or(members.len())
}

impl Communicator {
    /// Enqueues collectives, with the results that [`Self::enqueue`] would give for each in turn.
    ///
    /// Calls whose buffers do not overlap run side by side in one launch. Other ranks may group the
    /// same calls differently, or not at all. If one of the calls is refused, none is made.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`], for each call.
    pub unsafe fn enqueue_group(&mut self, calls: &[Call], stream: CUstream) -> Result<(), Error> {
        let calls = (calls.iter()).map(|&call| (call, CallOptions::default(), stream));
        // SAFETY: the caller's promises.
        unsafe { self.enqueue_members(calls, Self::record_empty) }
    }

    /// As [`Self::enqueue_group`], with options and a stream for each call. It treats empty calls as
    /// [`Self::skip_empty`] does.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`], for each call.
    #[doc(hidden)]
    pub unsafe fn enqueue_group_with(
        &mut self,
        calls: impl Iterator<Item = (Call, CallOptions, CUstream)>,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promises.
        unsafe { self.enqueue_members(calls, Self::skip_empty) }
    }

    unsafe fn enqueue_members(
        &mut self,
        calls: impl Iterator<Item = (Call, CallOptions, CUstream)>,
        make_empty: fn(&mut Self, &Call) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.accepts_calls()?;
        let members = calls.map(|(call, options, stream)| self.member(&call, options, stream));
        let members = members.collect::<Result<Vec<_>, _>>()?;
        let mut rest = &members[..];
        while !rest.is_empty() {
            let batch;
            (batch, rest) = rest.split_at(batch_length(rest));
            // SAFETY: the caller's promises.
            unsafe { self.enqueue_batch(batch, make_empty) }
                .inspect_err(|error| self.monitor.fail_all(self.rank, error))?;
        }
        Ok(())
    }

    /// Validates, selects and loads a call.
    fn member(
        &mut self,
        call: &Call,
        options: CallOptions,
        stream: CUstream,
    ) -> Result<Member, Error> {
        let (rank, ranks) = (self.rank, self.ranks());
        let call = call.checked(rank, ranks)?;
        let mut work = None;
        if let Some(launch) = self.preload(&call, options)? {
            let ([input, output, scalar], settings) = (call.spans(rank, ranks)?, self.settings());
            let has_set_blocks = settings.literal || settings.min_blocks.is_some();
            work = Some(GroupCalls {
                buffers: call.buffers(rank, ranks)?,
                reads: [input, scalar],
                writes: output,
                blocks: launch.prepared.blocks(),
                may_narrow: options == CallOptions::default()
                    && launch.candidate.pin.is_none()
                    && !has_set_blocks,
            });
        }
        Ok(Member {
            call,
            options,
            stream,
            work,
        })
    }

    /// The spread of a batch of `calls`, if it gets one. Ranks on several nodes have no call log in
    /// common to settle assignments, and without a kernel for lists the calls run one after another.
    fn spread(&self, calls: usize) -> Option<Spread> {
        let (mesh, settings) = (self.mesh(), self.settings());
        let is_serial = settings.traces || settings.kernels == Kernels::General;
        (calls > 1 && !is_serial && !mesh.has_network())
            .then(|| Spread::new(calls as u32, mesh.layout().block_count))
    }

    unsafe fn enqueue_batch(
        &mut self,
        batch: &[Member],
        make_empty: fn(&mut Self, &Call) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let calls = batch.iter().filter(|it| it.work.is_some()).count();
        let (mut ready, mut stream, mut spread) =
            (Vec::with_capacity(calls), None, self.spread(calls));
        for member in batch {
            let Some(work) = &member.work else {
                make_empty(self, &member.call)?;
                continue;
            };
            let bytes = member.call.bytes(self.ranks());
            let place = |spread: &mut Spread| spread.place(bytes, work.blocks, work.may_narrow);
            let proposed = spread.as_mut().map(place).unwrap_or_default();
            ready.push(self.record(&member.call, work.buffers, member.options, proposed)?);
            stream = Some(member.stream);
        }
        // SAFETY: the caller's promises, and the calls do not conflict.
        stream.map_or(Ok(()), |stream| unsafe { self.launch(&mut ready, stream) })
    }
}
