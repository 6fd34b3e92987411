//! All-to-all-v whose counts are in the backend's memory.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut};
use oxccl_kernels::PreparedAllToAllV;
use oxccl_transports::Entry;

use super::Communicator;
use crate::backend::Backend;
use crate::call::span;
use crate::{AllToAllV, Choice, Element, Error, Protocol};

/// What [`Choice`] and the log call the kernel.
const ALGORITHM: &str = "alltoallv";

/// What [`Communicator::all_to_all_v`] writes.
pub struct Received<'a, T> {
    /// The rows of all ranks, packed in rank order. The rest stays as it is.
    pub rows: CudaViewMut<'a, T>,
    /// How many rows each rank has sent.
    pub counts: CudaViewMut<'a, i64>,
    /// The row at which each rank's rows begin.
    pub offsets: CudaViewMut<'a, i64>,
}

impl Communicator {
    /// Gives each rank r the next `send_counts[r]` rows of `input`. A row has `row_elements` elements.
    ///
    /// The GPU reads the counts when the call runs, so a graph replays with new ones. If one is negative or
    /// does not fit, all ranks fail with [`Error::BadCount`].
    pub fn all_to_all_v<T: Element>(
        &mut self,
        input: CudaView<T>,
        send_counts: CudaView<i64>,
        mut received: Received<T>,
        row_elements: usize,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        self.check_stream(stream)?;
        let ranks = self.ranks();
        let lengths = [
            send_counts.len(),
            received.counts.len(),
            received.offsets.len(),
        ];
        if lengths != [ranks; 3] {
            return Err(Error::InvalidArgument(format!(
                "all-to-all-v on {ranks} ranks needs as many counts and offsets, not {lengths:?}"
            )));
        }
        let rows = |length: usize| match length.checked_rem(row_elements) {
            Some(0) => Ok(length / row_elements),
            _ => Err(Error::InvalidArgument(format!(
                "a buffer of {length} elements is not made of rows of {row_elements}"
            ))),
        };
        let (input_rows, output_rows) = (rows(input.len())?, rows(received.rows.len())?);
        let (input, _input) = input.device_ptr(stream);
        let (send_counts, _send_counts) = send_counts.device_ptr(stream);
        let (output, _output) = received.rows.device_ptr_mut(stream);
        let (recv_counts, _recv_counts) = received.counts.device_ptr_mut(stream);
        let (recv_offsets, _recv_offsets) = received.offsets.device_ptr_mut(stream);
        let call = AllToAllV {
            input,
            input_rows,
            send_counts,
            output,
            output_rows,
            recv_counts,
            recv_offsets,
            row_elements,
            data_type: T::DATA_TYPE,
        };
        // SAFETY: the views give the lengths, and their guards order later uses after the call.
        unsafe { self.enqueue_all_to_all_v(&call, stream.cu_stream()) }
    }

    /// As [`Self::all_to_all_v`], on raw addresses. It counts as a collective.
    ///
    /// # Safety
    ///
    /// As for [`Self::enqueue`]. The counts to send are an input, and those that arrive and the offsets are outputs.
    pub unsafe fn enqueue_all_to_all_v(
        &mut self,
        call: &AllToAllV,
        stream: CUstream,
    ) -> Result<(), Error> {
        self.accepts_calls()?;
        self.check_all_to_all_v(call)?;
        let entry = (self.recorder).record_all_to_all_v(&self.resources.transport.health, call);
        self.status()?;
        // SAFETY: the caller's promises.
        unsafe { self.launch_all_to_all_v(call, &entry, stream) }
            .inspect_err(|error| self.monitor.fail_all(self.rank, error))
    }

    /// # Safety
    ///
    /// As for [`Self::enqueue_all_to_all_v`].
    unsafe fn launch_all_to_all_v(
        &mut self,
        call: &AllToAllV,
        entry: &Entry,
        stream: CUstream,
    ) -> Result<(), Error> {
        self.mesh().open(0..self.ranks())?;
        let expects_direct = self.selector.allows_direct_all_to_all_v();
        let is_direct = expects_direct && self.allows_direct_access;
        let place = (
            &*self.resources.transport,
            self.rank,
            self.settings().timeout,
        );
        let mut prepared = PreparedAllToAllV::new(call, entry, expects_direct, place);
        let (protocol, bytes) = (protocol(expects_direct), prepared.input_bytes());
        let row = self.stats.row("all_to_all_v", ALGORITHM, protocol, bytes);
        self.stats.count(row, bytes);
        match &mut *self.backend {
            Backend::Gpu(gpu) => self.monitor.guard_launch(self.rank, || {
                // SAFETY: the caller's promises.
                unsafe { gpu.launch_all_to_all_v(prepared, is_direct, stream) }
            })?,
            Backend::Cpu(cpu) => {
                if is_direct {
                    prepared.offer(0, 0);
                }
                // SAFETY: the caller's promises, and the links are open.
                cpu.enqueue(move |executor| unsafe { executor.run_all_to_all_v(&prepared) })?
            }
        }
        self.monitor.count_call(self.rank);
        Ok(())
    }

    /// How this rank's rows would reach the other ranks of its node. Each sender decides that alone.
    pub fn explain_all_to_all_v(&self, call: &AllToAllV) -> Result<Choice, Error> {
        let [input, ..] = self.check_all_to_all_v(call)?;
        let mut is_direct = self.selector.allows_direct_all_to_all_v() && self.allows_direct_access;
        if is_direct {
            self.ask_peers(|peers, access| is_direct = access.views(&peers.reach, input).is_some());
        }
        let blocks = PreparedAllToAllV::blocks(self.mesh());
        Ok(Choice::plain(ALGORITHM, protocol(is_direct), blocks))
    }

    /// Validates all that the host can know of `call`, and gives its buffers, the input first.
    #[doc(hidden)]
    pub fn check_all_to_all_v(&self, call: &AllToAllV) -> Result<[Range<u64>; 5], Error> {
        let (ranks, most) = (self.ranks(), AllToAllV::MAX_RANKS);
        if ranks > most {
            let text = format!("all-to-all-v takes at most {most} ranks, not {ranks}");
            return Err(Error::Unsupported(text));
        }
        let invalid = |text| Err(Error::InvalidArgument(text));
        let (elements, size) = (call.row_elements, call.data_type.size());
        let buffer = |name, address, rows: usize| {
            if rows > AllToAllV::MAX_ROWS || elements > (1 << 59) / (rows.max(1) * size) {
                let text =
                    format!("{rows} rows of {elements} elements are more than memory can hold");
                return Err(Error::InvalidArgument(text));
            }
            Ok((name, span(name, address, (rows * elements * size) as u64)?))
        };
        let array = |name, address: u64| match address.is_multiple_of(8) {
            true => Ok((name, span(name, address, 8 * ranks as u64)?)),
            false => Err(Error::InvalidArgument(format!(
                "the {name} are 64-bit integers, and cannot be at {address:#x}"
            ))),
        };
        let buffers = [
            buffer("input", call.input, call.input_rows)?,
            array("counts to send", call.send_counts)?,
            buffer("output", call.output, call.output_rows)?,
            array("received counts", call.recv_counts)?,
            array("received offsets", call.recv_offsets)?,
        ];
        // The last three are written.
        for (index, (name, written)) in buffers.iter().enumerate().skip(2) {
            let overlaps =
                |other: &Range<u64>| other.start.max(written.start) < other.end.min(written.end);
            if let Some((other, _)) = buffers[..index].iter().find(|it| overlaps(&it.1)) {
                return invalid(format!(
                    "all-to-all-v's {other} and {name} overlap on rank {}",
                    self.rank
                ));
            }
        }
        Ok(buffers.map(|(_, bytes)| bytes))
    }
}

fn protocol(is_direct: bool) -> Protocol {
    match is_direct {
        true => Protocol::Direct,
        false => Protocol::Simple,
    }
}
