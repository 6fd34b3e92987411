//! The exported functions, called as C would, on the CPU backend and on a GPU.

#![expect(unsafe_op_in_unsafe_fn, reason = "nearly every line is a C call")]

/// Makes a CPU test and a GPU test of each function, which takes a [`Backend`].
macro_rules! on_each_backend {
    ($($test:ident),* $(,)?) => {
        mod cpu {
            $(#[test]
            fn $test() {
                // SAFETY: the backend's buffers and streams are never freed.
                unsafe { super::$test(super::Backend::Cpu) }
            })*
        }
        mod gpu {
            $(#[test]
            #[ignore = "needs a GPU"]
            fn $test() {
                // SAFETY: the backend's buffers and streams are never freed.
                unsafe { super::$test(super::Backend::Gpu) }
            })*
        }
    };
}

mod all_to_all_v;
mod configs;
mod gpu;
mod groups;
mod lifetimes;
mod non_blocking;
mod norm;
mod suspend;

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::LazyLock;

use oxccl::cudarc::driver::result;
use oxccl::cudarc::driver::sys::{self, CUstream};
use oxccl::{Communicator, Settings};
use oxccl_transports::cuda::Current;

use crate::abi::error::{Code, IN_PROGRESS, SUCCESS};
use crate::exports::calls::ncclAllReduce;
use crate::exports::end::{ncclCommDestroy, ncclCommFinalize};
use crate::exports::groups::{ncclGroupEnd, ncclGroupStart};
use crate::exports::queries;
use crate::state::comm::Comm;
use crate::state::device;

const FLOAT: c_int = 7;
const SUM: c_int = 0;

#[track_caller]
fn ok(code: Code) {
    assert_eq!(code, SUCCESS);
}

#[derive(Clone, Copy, PartialEq)]
enum Backend {
    Cpu,
    /// All ranks share the first GPU, so these tests run one at a time.
    Gpu,
}

/// Floats that both a rank and the test can touch. They are never freed.
#[derive(Clone, Copy)]
struct Buffer {
    address: usize,
    count: usize,
}

impl Buffer {
    fn values(self) -> Vec<f32> {
        // SAFETY: it is never freed.
        unsafe { std::slice::from_raw_parts(self.address as *const f32, self.count) }.to_vec()
    }
}

#[track_caller]
fn assert_all_hold(buffers: &[Buffer], expected: &[f32]) {
    for buffer in buffers {
        assert_eq!(buffer.values(), expected);
    }
}

fn enter_gpu() -> Current {
    Current::enter(&device::primary(0).ok().unwrap()).unwrap()
}

fn new_stream() -> CUstream {
    let _current = enter_gpu();
    result::stream::create(result::stream::StreamKind::NonBlocking).unwrap()
}

fn adopt(rank: Communicator) -> Comm {
    let comm = Comm::reserve();
    comm.fill(rank, 0, false);
    comm
}

/// Runs `calls` in a group, and gives the result of its end.
fn group(calls: impl FnOnce()) -> Code {
    ok(ncclGroupStart());
    calls();
    // SAFETY: the callers' buffers and streams outlive it.
    unsafe { ncclGroupEnd() }
}

fn outcome(comm: Comm) -> Code {
    loop {
        match async_error(comm) {
            IN_PROGRESS => std::thread::sleep(std::time::Duration::from_millis(1)),
            code => return code,
        }
    }
}

fn finalize(comms: &[Comm]) {
    for &comm in comms {
        match ncclCommFinalize(comm) {
            IN_PROGRESS => ok(outcome(comm)),
            code => ok(code),
        }
    }
}

fn destroy(comms: &[Comm]) {
    comms.iter().for_each(|&comm| ok(ncclCommDestroy(comm)));
}

fn sum_in_place(buffer: Buffer, comm: Comm, stream: CUstream) -> Code {
    let Buffer { address, count } = buffer;
    // SAFETY: the buffer is never freed, and the callers' streams are alive.
    unsafe { ncclAllReduce(address, address, count, FLOAT, SUM, comm, stream) }
}

impl Backend {
    fn comms_with(self, ranks: usize, variables: &[(&str, &str)]) -> Vec<Comm> {
        let mut settings = Settings::from_pairs(variables.to_vec()).unwrap();
        let found = Settings::from_env().unwrap();
        (settings.nvrtc, settings.cache_dir, settings.timeout) =
            (found.nvrtc, found.cache_dir, found.timeout);
        let ranks = match self {
            Self::Cpu => Communicator::on_host(ranks, &settings),
            Self::Gpu => {
                Communicator::on_gpus(&vec![device::primary(0).ok().unwrap(); ranks], &settings)
            }
        };
        ranks.unwrap().into_iter().map(adopt).collect()
    }

    fn comms(self, ranks: usize) -> Vec<Comm> {
        self.comms_with(ranks, &[])
    }

    /// On a GPU, no kernel may be waiting meanwhile.
    fn buffer(self, values: &[f32]) -> Buffer {
        let start = match self {
            Self::Cpu => values.to_vec().leak().as_mut_ptr(),
            // SAFETY: the new memory is as long as the values.
            Self::Gpu => unsafe {
                let _current = enter_gpu();
                let start =
                    result::malloc_host(size_of_val(values), sys::CU_MEMHOSTALLOC_DEVICEMAP);
                let start = start.unwrap().cast::<f32>();
                start.copy_from(values.as_ptr(), values.len());
                start
            },
        };
        let (address, count) = (start as usize, values.len());
        Buffer { address, count }
    }

    /// A buffer for each rank, with `count` copies of its number plus one.
    fn inputs(self, ranks: usize, count: usize) -> Vec<Buffer> {
        (1..=ranks)
            .map(|value| self.buffer(&vec![value as f32; count]))
            .collect()
    }

    fn stream(self, index: usize) -> CUstream {
        static STREAMS: LazyLock<[usize; 12]> =
            LazyLock::new(|| std::array::from_fn(|_| new_stream() as usize));
        match self {
            Self::Cpu => null_mut(),
            Self::Gpu => STREAMS[index] as CUstream,
        }
    }

    /// Enqueues the sum of one rank's buffer, on that rank's stream.
    #[track_caller]
    fn sum(self, rank: usize, buffers: &[Buffer], comms: &[Comm]) {
        ok(sum_in_place(buffers[rank], comms[rank], self.stream(rank)));
    }

    /// Checks that `comms` are the ranks of one working communicator, in order.
    #[track_caller]
    fn check(self, comms: &[Comm]) {
        let (ranks, buffers) = (comms.len(), self.inputs(comms.len(), 8));
        ok(group(|| {
            for (rank, &comm) in comms.iter().enumerate() {
                assert_eq!(rank_and_count(comm), (rank, ranks));
                self.sum(rank, &buffers, comms);
            }
        }));
        finalize(comms);
        assert_all_hold(&buffers, &[(ranks * (ranks + 1) / 2) as f32; 8]);
    }
}

/// A rank's number, and how many there are.
fn rank_and_count(comm: Comm) -> (usize, usize) {
    let (mut rank, mut ranks) = (-1, -1);
    // SAFETY: the pointers are to locals.
    unsafe {
        ok(queries::ncclCommUserRank(comm, &mut rank));
        ok(queries::ncclCommCount(comm, &mut ranks));
    }
    (rank as usize, ranks as usize)
}

fn async_error(comm: Comm) -> Code {
    let mut code = -1;
    // SAFETY: the pointer is to a local.
    ok(unsafe { queries::ncclCommGetAsyncError(comm, &mut code) });
    code
}
