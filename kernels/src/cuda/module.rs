//! Cubins loaded onto a GPU.

use std::ffi::CStr;
use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};
use oxccl_transports::cuda::{Attempt, SetUp};

use crate::Error;

/// A cubin loaded into one context.
pub struct Module {
    context: Arc<CudaContext>,
    handle: sys::CUmodule,
    kernels: Vec<Kernel>,
}

/// An entry point of a [`Module`], valid for as long as that lives.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(pub(super) sys::CUfunction);

// SAFETY: the driver lets any thread use a module once it has entered the module's context.
unsafe impl Send for Module {}
// SAFETY: as above, and nothing changes a loaded module.
unsafe impl Sync for Module {}
// SAFETY: as above.
unsafe impl Send for Kernel {}

impl Module {
    /// Loads `cubin` and its kernels. This waits for all kernels that run in the context.
    pub fn load(context: &Arc<CudaContext>, cubin: &[u8], names: &[&CStr]) -> Result<Self, Error> {
        let _set_up = SetUp::enter(context)?;
        // SAFETY: the image is a whole cubin from NVRTC.
        let handle = unsafe { result::module::load_data(cubin.as_ptr().cast()) };
        let mut module = Self {
            context: context.clone(),
            handle: handle.to("load a kernel")?,
            kernels: Vec::new(),
        };
        for &name in names {
            // SAFETY: the module is loaded. Asking for a function also completes its lazy loading.
            let function = unsafe { result::module::get_function(module.handle, name.into()) };
            module.kernels.push(Kernel(function.to("find a kernel")?));
        }
        Ok(module)
    }

    /// The kernels, in the order of their names.
    pub fn kernels(&self) -> &[Kernel] {
        &self.kernels
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        if let Ok(_set_up) = SetUp::enter(&self.context) {
            // SAFETY: the module is ours, and its owner has waited for its kernels.
            unsafe { sys::cuModuleUnload(self.handle) };
        }
    }
}
