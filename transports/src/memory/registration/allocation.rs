//! GPU memory that is freed only once the peers of every communicator have unmapped it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaContext;

use crate::memory::cuda::DeviceMemory;
use crate::memory::ipc::EXPORTED_BLOCK;
use crate::{Error, lock};

/// Shares allocations with peers.
pub(super) trait Exporter: Send + Sync {
    /// Learns that the allocation at `start` has been dropped.
    fn release(&self, start: u64);
}

struct LiveAllocation {
    memory: Arc<DeviceMemory>,
    exporters: Vec<Weak<dyn Exporter>>,
}

/// All live allocations, by address.
static ALLOCATIONS: Mutex<BTreeMap<u64, LiveAllocation>> = Mutex::new(BTreeMap::new());

/// GPU memory that is registered with a communicator when a call first uses it.
pub struct Allocation(u64);

impl Allocation {
    /// At least `bytes` of uninitialised memory.
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, Error> {
        let whole = bytes.max(1).checked_next_multiple_of(EXPORTED_BLOCK);
        let memory = Arc::new(DeviceMemory::uninitialised(
            context,
            whole.unwrap_or(bytes),
        )?);
        let (address, exporters) = (memory.address(), Vec::new());
        lock(&ALLOCATIONS).insert(address, LiveAllocation { memory, exporters });
        Ok(Self(address))
    }

    /// The memory's start.
    pub fn address(&self) -> u64 {
        self.0
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let entry = lock(&ALLOCATIONS).remove(&self.0);
        let exporters = entry.iter().flat_map(|entry| &entry.exporters);
        for exports in exporters.filter_map(Weak::upgrade) {
            exports.release(self.0);
        }
    }
}

/// The memory of the allocation that holds `address`. Dropping the allocation will tell `exports`.
pub(super) fn adopt(
    address: u64,
    exports: &Arc<impl Exporter + 'static>,
) -> Option<Arc<DeviceMemory>> {
    let mut allocations = lock(&ALLOCATIONS);
    let (start, entry) = allocations.range_mut(..=address).next_back()?;
    (address - start < entry.memory.bytes() as u64).then(|| {
        entry.exporters.retain(|exports| exports.strong_count() > 0);
        entry.exporters.push(Arc::downgrade(exports) as _);
        entry.memory.clone()
    })
}
