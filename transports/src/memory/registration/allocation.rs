//! GPU memory that any communicator may share, because we see it being freed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::CudaContext;

use super::Registry;
use crate::memory::cuda::DeviceMemory;
use crate::memory::ipc::EXPORTED_BLOCK;
use crate::{Error, lock};

struct Entry {
    memory: Arc<DeviceMemory>,
    sharers: Vec<Weak<Registry>>,
}

/// All that are alive, by address.
static ALLOCATIONS: Mutex<BTreeMap<u64, Entry>> = Mutex::new(BTreeMap::new());

/// GPU memory that is shared with a communicator's peers when a call first uses it.
pub struct Allocation(u64);

impl Allocation {
    /// At least `bytes` of uninitialised memory.
    pub fn new(context: &Arc<CudaContext>, bytes: usize) -> Result<Self, Error> {
        let whole = bytes.max(1).checked_next_multiple_of(EXPORTED_BLOCK);
        let memory = Arc::new(DeviceMemory::uninitialised(
            context,
            whole.unwrap_or(bytes),
        )?);
        let (address, sharers) = (memory.address(), Vec::new());
        lock(&ALLOCATIONS).insert(address, Entry { memory, sharers });
        Ok(Self(address))
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.0
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let entry = lock(&ALLOCATIONS).remove(&self.0);
        let sharers = entry.iter().flat_map(|entry| &entry.sharers);
        for shares in sharers.filter_map(Weak::upgrade) {
            shares.release(self.0);
        }
    }
}

/// The memory of the allocation that holds `address`. Dropping that one will tell `shares`.
pub(super) fn adopt(address: u64, shares: &Arc<Registry>) -> Option<Arc<DeviceMemory>> {
    let mut allocations = lock(&ALLOCATIONS);
    let (start, entry) = allocations.range_mut(..=address).next_back()?;
    (address - start < entry.memory.bytes() as u64).then(|| {
        entry.sharers.retain(|shares| shares.strong_count() > 0);
        entry.sharers.push(Arc::downgrade(shares));
        entry.memory.clone()
    })
}
