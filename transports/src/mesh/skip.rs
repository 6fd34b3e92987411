//! Lets tests skip to where the links' counters wrap.

use cudarc::driver::CudaContext;

use super::Mesh;
use crate::link::{BlockState, Channel};
use crate::memory::cuda;
use crate::{DeviceStruct, Error};

/// Moves an idle rank's counters on as if `by` more slices had passed.
/// This also clears the call hash, so that a call can meet an earlier one's flags again.
/// Links in GPU memory need the rank's `context`.
#[doc(hidden)]
pub fn advance_counters(
    mesh: &Mesh,
    rank: usize,
    context: Option<&CudaContext>,
    by: u64,
) -> Result<(), Error> {
    mesh.open(0..mesh.ranks())?;
    let layout = &mesh.layout;
    let advance_state = |state: &mut BlockState| {
        state.ticks += by;
        state.history = 0;
        state.ll_slices += by;
        state.handshakes += by;
    };
    let advance_channel = |channel: &mut Channel| {
        channel.sent += by;
        channel.addresses_taken += by;
        channel.received += by;
        channel.addresses_sent += by;
        channel.emptied += by;
        channel.filled += by;
        channel.addresses_done += by;
    };
    let states = mesh.route(rank, rank).inbox + layout.states;
    // SAFETY: the layout has this many states there, and only the rank's own calls touch them.
    unsafe { edit(context, states, layout.block_count, advance_state) }?;
    (0..mesh.ranks()).try_for_each(|peer| {
        let channels = mesh.route(rank, peer).inbox + layout.channels;
        // SAFETY: the layout has this many channels there, and all ranks are idle.
        unsafe { edit(context, channels, layout.channel_count, advance_channel) }
    })
}

/// Changes `count` values in a link, which is in GPU memory if there is a `context`.
///
/// # Safety
///
/// The values must be at `address`, and nothing else may touch them meanwhile.
unsafe fn edit<T: DeviceStruct + Default>(
    context: Option<&CudaContext>,
    address: u64,
    count: u32,
    change: impl FnMut(&mut T),
) -> Result<(), Error> {
    let mut values = vec![T::default(); count as usize];
    let bytes = size_of_val(&values[..]);
    // SAFETY: both ranges are `bytes` long.
    let copy = |to: u64, from: u64| unsafe {
        match context {
            Some(context) => return cuda::copy(context, to, from, bytes),
            None => (to as *mut u8).copy_from_nonoverlapping(from as *const u8, bytes),
        }
        Ok(())
    };
    copy(values.as_mut_ptr() as u64, address)?;
    values.iter_mut().for_each(change);
    copy(address, values.as_ptr() as u64)
}
