//! The end of a rank on a GPU.
//!
//! Freeing waits for every kernel in the context, and another communicator's may be waiting for a
//! call that this very thread has yet to make. So what cannot be freed at once is *parked*, until
//! the next communicator ends.

use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::device::Device;
use super::gpu::GpuRank;
use super::library::Library;
use crate::lock;

const POLL: Duration = Duration::from_micros(100);
/// Aborted kernels end at once, unless their stream is held up by something else.
const ABORTED_WAIT: Duration = Duration::from_secs(1);

static PARKED: Mutex<Vec<GpuRank>> = Mutex::new(Vec::new());

/// A dropped rank, which is parked when all others of its world have been dropped too.
pub(crate) struct Retired(Option<GpuRank>);

impl Retired {
    pub(crate) fn new(gpu: GpuRank) -> Self {
        // A stream that fails here is forgotten all the same.
        let _ = gpu.release_streams();
        Self(Some(gpu))
    }
}

impl Drop for Retired {
    fn drop(&mut self) {
        let Some(gpu) = self.0.take() else { return };
        drain(&gpu.library);
        lock(&PARKED).push(gpu);
    }
}

/// Dropping it frees every parked rank whose GPUs are quiet.
pub(crate) struct Sweep;

impl Drop for Sweep {
    fn drop(&mut self) {
        let mut parked = lock(&PARKED);
        let ranks = std::mem::take(&mut *parked).into_iter();
        *parked = ranks.filter_map(free_if_quiet).collect();
    }
}

/// Waits for the calls of the world's own ranks.
fn drain(library: &Library) {
    let start = Instant::now();
    for device in &library.devices {
        while device.is_busy() && !(library.is_aborted() && start.elapsed() > ABORTED_WAIT) {
            thread::sleep(POLL);
        }
        lock(&device.order).has_graphs = false;
    }
}

/// Gives the rank back if freeing it could wait for a peer.
fn free_if_quiet(gpu: GpuRank) -> Option<GpuRank> {
    let (own, is_aborted) = (gpu.library.devices.clone(), gpu.library.is_aborted());
    let around = Device::around(&own);
    let held = around.iter().map(|device| {
        // After a failure other communicators' graphs are likely to be stuck too.
        (device.try_hold())
            .filter(|order| !(order.is_busy(&device.context) || is_aborted && order.has_graphs))
    });
    let held: Option<Vec<_>> = held.collect();
    if held.is_none() {
        return Some(gpu);
    }
    own.iter().for_each(|device| device.await_context());
    drop(gpu);
    None
}

impl GpuRank {
    /// Whether all of the rank's calls, graphs included, end within `patience`.
    pub(crate) fn settles_within(&self, patience: Duration) -> bool {
        let (device, start) = (self.device().clone(), Instant::now());
        while device.is_busy() {
            if start.elapsed() > patience {
                return false;
            }
            thread::sleep(POLL);
        }
        if !lock(&device.order).has_graphs {
            return true;
        }
        let (settled, news) = mpsc::channel();
        let waiter = thread::Builder::new().spawn(move || {
            device.await_context();
            drop(device);
            settled.send(())
        });
        waiter.is_ok() && news.recv_timeout(patience).is_ok()
    }
}
