//! Cubins loaded onto a GPU.

use std::ffi::CStr;
use std::ptr::null_mut;

use cudarc::driver::{CudaContext, result, sys};
use oxccl_transports::cuda::{Attempt, SetUp};

use crate::Error;

/// An entry point of a module, valid for as long as its context.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub(super) function: sys::CUfunction,
    /// The entry points that run the same calls sooner if they are short, by the length of a norm's tile.
    pub(super) shorts: Option<[sys::CUfunction; 3]>,
    /// Whether all run an epilogue, and take its arguments too.
    pub(super) has_norm: bool,
}

// SAFETY: the driver lets any thread use a function once it has entered the function's context.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

/// Loads an `image` from NVRTC, and gives its kernels in the order of their `names`. This waits for
/// all kernels that run in `context`.
pub(super) fn load<const N: usize>(
    context: &CudaContext,
    image: &[u8],
    names: [&CStr; N],
) -> Result<[Kernel; N], Error> {
    let _set_up = SetUp::enter(context)?;
    // SAFETY: the image is whole.
    let module = unsafe { result::module::load_data(image.as_ptr().cast()) };
    let module = module.to("load a kernel")?;
    let mut kernels = [Kernel {
        function: null_mut(),
        shorts: None,
        has_norm: false,
    }; N];
    for (kernel, name) in kernels.iter_mut().zip(names) {
        // SAFETY: the module is loaded. Asking for a function also completes its lazy loading.
        kernel.function =
            unsafe { result::module::get_function(module, name.into()) }.to("find a kernel")?;
    }
    Ok(kernels)
}
