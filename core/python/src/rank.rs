//! One rank of a communicator on raw addresses, for `oxccl.torch`, which vouches for them.

use std::sync::Mutex;
use std::time::Duration;
use std::{mem, process};

use oxccl::cudarc::driver::CudaContext;
use oxccl::cudarc::driver::sys::CUstream;
use oxccl::{
    AbortHandle, AllToAllV, Call, Collective, Communicator, DataType, Direction, Error, ReduceOp,
    RmsNorm, ScheduleSource, StatusHandle, Transfer, UniqueId,
};
use oxccl_transports::bootstrap::Interrupt;
use oxccl_transports::lock;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr as Word;

use crate::detached;
use crate::norm::{self, RawNorm};
use crate::schedule::{Verified, value_error};
use crate::watchdog::Watchdog;

fn raised(error: Error) -> PyErr {
    match error {
        Error::InvalidArgument(reason) => value_error(reason),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// The environment's settings, with a group's own.
#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Settings(oxccl::Settings);

#[pymethods]
impl Settings {
    #[new]
    fn new(name: String, timeout: Duration, schedules: Vec<Py<Verified>>) -> PyResult<Self> {
        let mut settings = oxccl::Settings::for_c_interface(&[]).map_err(value_error)?;
        settings.timeout = settings.timeout.min(timeout);
        settings.name = Some(name);
        let given = schedules.iter().map(|it| {
            let schedule = it.get().0.clone();
            ScheduleSource::Given {
                name: schedule.schedule().name.clone(),
                sizes: schedule.schedule().sizes,
                schedule,
            }
        });
        settings.schedules.splice(..0, given);
        Ok(Self(settings))
    }

    fn unique_id(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let id = py.detach(|| UniqueId::new(&self.0));
        Ok(id.map_err(raised)?.to_bytes().into())
    }
}

/// The collective, input, output, count, type, operator, its scalar's address, the root and the norm.
type RawCall = (
    Word,
    u64,
    u64,
    usize,
    Word,
    Word,
    u64,
    usize,
    Option<RawNorm>,
);
/// Whether it sends, the peer, the address and the bytes.
type RawTransfer = (bool, usize, u64, usize);

fn unknown(word: &Word) -> PyErr {
    value_error(format!("{word} is unknown"))
}

fn element_type(name: &Word) -> PyResult<DataType> {
    let found = DataType::ALL.into_iter().find(|it| it.name() == &**name);
    found.ok_or_else(|| unknown(name))
}

fn call(raw: RawCall) -> PyResult<(Call, Option<RmsNorm>)> {
    let (collective, input, output, count, data_type, op, scalar, root, norm) = raw;
    let collective = (Collective::ALL.into_iter())
        .find(|it| it.name() == &*collective)
        .ok_or_else(|| unknown(&collective))?;
    let data_type = element_type(&data_type)?;
    let op = match &*op {
        "sum" => ReduceOp::Sum,
        "prod" => ReduceOp::Prod,
        "max" => ReduceOp::Max,
        "min" => ReduceOp::Min,
        "avg" => ReduceOp::Avg,
        "mulsum" => ReduceOp::PreMulSumAt(scalar),
        _ => return Err(unknown(&op)),
    };
    let call = Call {
        collective,
        input,
        output,
        count,
        data_type,
        op,
        root,
    };
    Ok((call, norm.map(Into::into)))
}

fn transfer((sends, peer, address, bytes): RawTransfer) -> Transfer {
    let direction = match sends {
        true => Direction::Send,
        false => Direction::Recv,
    };
    Transfer {
        direction,
        peer,
        address,
        bytes,
    }
}

/// The algorithm, the protocol, the blocks, each schedule that was passed over with the reason, and why a
/// norm is not fused.
type RawChoice = (
    String,
    &'static str,
    u32,
    Vec<(String, String)>,
    Option<String>,
);

#[pyclass(frozen, module = "oxccl._native")]
pub(crate) struct Rank {
    /// Locked for the whole of a call, so never waited for with the GIL. Empty once it has ended.
    communicator: Mutex<Option<Communicator>>,
    status: StatusHandle,
    abort: AbortHandle,
    watchdog: Mutex<Option<Watchdog>>,
    /// A forked child has another id, and none of the rank's threads.
    process: u32,
}

impl Rank {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut Communicator) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| act(lock(&self.communicator).as_mut().ok_or(Error::Aborted)?));
        outcome.map_err(raised)
    }

    /// Runs `act` on the communicator, if no thread is in a call. If one is, it may be waiting for
    /// a peer, so all ranks are aborted.
    fn unless_busy(&self, act: impl FnOnce(&mut Option<Communicator>)) {
        match self.communicator.try_lock() {
            Ok(mut communicator) => act(&mut communicator),
            Err(_) => self.abort.abort(),
        }
    }
}

#[pymethods]
impl Rank {
    /// Joins the other ranks, on a GPU or else on the CPU.
    #[new]
    fn new(
        py: Python<'_>,
        settings: &Settings,
        id: [u8; 128],
        rank: usize,
        ranks: usize,
        gpu: Option<usize>,
    ) -> PyResult<Self> {
        let (settings, id) = (settings.0.clone(), UniqueId::from_bytes(&id));
        let joined = detached::run(py, move |stop| {
            let open = |gpu| {
                oxccl::gpu_count()?;
                let context = CudaContext::new(gpu)
                    .map_err(|error| Error::System(format!("cannot open GPU {gpu}: {error}")))?;
                // Dropping the last reference would change the current GPU of whichever thread did.
                mem::forget(context.clone());
                Ok::<_, Error>(context)
            };
            let context = gpu.map(open).transpose()?;
            let gpu = context.as_ref().map(|context| (context, u32::MAX));
            Communicator::join_unless(&id?, rank, ranks, gpu, &settings, Interrupt::of(stop))
        });
        let mut communicator = joined?.map_err(raised)?;
        communicator.release_only_own_calls();
        Ok(Self {
            status: communicator.status_handle(),
            abort: communicator.abort_handle(),
            communicator: Mutex::new(Some(communicator)),
            watchdog: Mutex::new(None),
            process: process::id(),
        })
    }

    /// Enqueues collectives, and then sends and receives.
    fn enqueue(
        &self,
        py: Python<'_>,
        calls: Vec<RawCall>,
        transfers: Vec<RawTransfer>,
        stream: usize,
    ) -> PyResult<()> {
        let calls = calls.into_iter().map(call).collect::<PyResult<Vec<_>>>()?;
        let transfers = Vec::from_iter(transfers.into_iter().map(transfer));
        // SAFETY: `oxccl.torch` takes the addresses and lengths from tensors of the rank's device,
        // and the stream from that device. It keeps their memory until the calls have run.
        self.with(py, |rank| unsafe {
            for calls in calls.chunk_by(|a, b| a.1.is_none() && b.1.is_none()) {
                let plain = || Vec::from_iter(calls.iter().map(|it| it.0));
                match calls {
                    [(call, Some(norm))] => rank.enqueue_norm(call, norm, stream as CUstream)?,
                    [(call, None)] => rank.enqueue(call, stream as CUstream)?,
                    _ => rank.enqueue_group(&plain(), stream as CUstream)?,
                }
            }
            match transfers.is_empty() {
                true => Ok(()),
                false => rank.enqueue_transfers(&transfers, stream as CUstream),
            }
        })
    }

    /// Enqueues an all-to-all-v. A buffer is an address and its rows, and a row is a count and a type.
    fn all_to_all_v(
        &self,
        py: Python<'_>,
        buffers: [(u64, usize); 2],
        arrays: [u64; 3],
        row: (usize, Word),
        stream: usize,
    ) -> PyResult<()> {
        let [(input, input_rows), (output, output_rows)] = buffers;
        let [send_counts, recv_counts, recv_offsets] = arrays;
        let call = AllToAllV {
            input,
            input_rows,
            send_counts,
            output,
            output_rows,
            recv_counts,
            recv_offsets,
            row_elements: row.0,
            data_type: element_type(&row.1)?,
        };
        // SAFETY: as in `enqueue`.
        self.with(py, |rank| unsafe {
            rank.enqueue_all_to_all_v(&call, stream as CUstream)
        })
    }

    /// Waits for the calls so far, and raises unless they have all completed.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, Communicator::finalize)
    }

    /// Raises if a call has failed, or the rank has ended.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.status.status_ignoring_harmless_losses())
            .map_err(raised)
    }

    fn explain(&self, py: Python<'_>, raw: RawCall) -> PyResult<RawChoice> {
        let choice = match call(raw)? {
            (call, Some(norm)) => self.with(py, |rank| rank.explain_norm(&call, &norm))?,
            (call, None) => self.with(py, |rank| rank.explain(&call))?,
        };
        let passed = (choice.passed_over.into_iter()).map(|it| (it.schedule, it.reason));
        let (protocol, unfused) = (choice.protocol.name(), norm::reason(choice.norm));
        Ok((
            choice.algorithm,
            protocol,
            choice.blocks,
            passed.collect(),
            unfused,
        ))
    }

    /// Starts the watchdog.
    fn watch(&self, ends_process: bool) -> PyResult<()> {
        let abort = (!ends_process).then(|| self.abort.clone());
        *lock(&self.watchdog) = Some(Watchdog::start(self.status.clone(), abort)?);
        Ok(())
    }

    /// Ends the calls and the rank. One that has done all of its work fails no peer that lags.
    fn abort(&self, py: Python<'_>) {
        lock(&self.watchdog).take();
        py.detach(|| {
            // The rank must end under the same lock, or a call could begin and wait for a peer.
            self.unless_busy(|rank| drop(rank.take().inspect(Communicator::abandon)));
            lock(&self.communicator).take();
        });
    }

    /// Waits for the calls, and ends the rank. It raises the error of a failed call that this releases.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        lock(&self.watchdog).take();
        let finish = || (lock(&self.communicator).take()).map_or(Ok(()), Communicator::finish);
        py.detach(finish).map_err(raised)
    }

    /// Tells the peers that the process is ending in good order, and frees nothing.
    fn leave(&self, py: Python<'_>) {
        // CUDA's exit handlers would wait for a failed call.
        mem::forget(lock(&self.watchdog).take());
        py.detach(|| {
            self.unless_busy(|rank| mem::forget(rank.take().inspect(Communicator::announce_exit)))
        });
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if self.process != process::id() {
            mem::forget(self.communicator.get_mut().map(Option::take));
        }
    }
}
