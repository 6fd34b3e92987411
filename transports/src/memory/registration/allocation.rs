//! GPU memory that any communicator may register by itself, because it learns of the free.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaContext;

use super::Registry;
use crate::memory::cuda::DeviceMemory;
use crate::memory::ipc::EXPORTED_BLOCK;
use crate::{Error, lock};

struct Entry {
    memory: Arc<DeviceMemory>,
    registries: Vec<Weak<Registry>>,
}

/// All live allocations, by address.
static ALLOCATIONS: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());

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
        let (address, registries) = (memory.address(), Vec::new());
        lock(&ALLOCATIONS).insert(address, Entry { memory, registries });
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
        let registries = entry.iter().flat_map(|entry| &entry.registries);
        for registry in registries.filter_map(Weak::upgrade) {
            registry.release(self.0);
        }
    }
}

/// The memory of the allocation that holds `address`. Dropping the allocation will tell `registry`.
pub(super) fn adopt(address: u64, registry: &Arc<Registry>) -> Option<Arc<DeviceMemory>> {
    let mut allocations = lock(&ALLOCATIONS);
    let (start, entry) = allocations.range_mut(..=address).next_back()?;
    (address - start < entry.memory.bytes() as u64).then(|| {
        entry
            .registries
            .retain(|registry| registry.strong_count() > 0);
        entry.registries.push(Arc::downgrade(registry));
        entry.memory.clone()
    })
}
