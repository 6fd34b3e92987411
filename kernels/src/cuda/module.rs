//! Cubins loaded onto a GPU.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, result, sys};
use oxccl_transports::cuda::{Attempt, SetUp};
use oxccl_transports::lock;

use crate::Error;

/// An entry point of a module, valid for as long as its context.
#[derive(Clone, Copy, Debug)]
pub struct Kernel(pub(super) sys::CUfunction);

// SAFETY: the driver lets any thread use a function once it has entered the function's context.
unsafe impl Send for Kernel {}

/// One context's kernels, by source.
///
/// None is unloaded before its context ends. The driver does not give all of a module's memory back,
/// so communicators that come and go would use up the GPU.
pub struct Modules {
    context_id: u64,
    kernels: Mutex<HashMap<String, Vec<Kernel>>>,
}

impl Modules {
    /// Those of `context`, which they do not keep alive.
    pub fn of(context: &CudaContext) -> Result<Arc<Self>, Error> {
        static BY_HANDLE: Mutex<BTreeMap<usize, Arc<Modules>>> = Mutex::new(BTreeMap::new());
        let (_set_up, handle, mut context_id) = (SetUp::enter(context)?, context.cu_ctx(), 0);
        // SAFETY: the context is alive while borrowed, and the output is a local.
        unsafe { sys::cuCtxGetId(handle, &mut context_id) }.to("identify a context")?;
        let mut all = lock(&BY_HANDLE);
        // A new context can get the handle of one that has ended, but not its id.
        all.retain(|&other, known| other != handle as usize || known.context_id == context_id);
        let kernels = Mutex::default();
        let empty = || {
            Arc::new(Self {
                context_id,
                kernels,
            })
        };
        Ok(all.entry(handle as usize).or_insert_with(empty).clone())
    }

    /// The kernels of `source`, if they are loaded.
    pub fn get(&self, source: &str) -> Option<Vec<Kernel>> {
        lock(&self.kernels).get(source).cloned()
    }

    /// Loads the `cubin` of `source` into `context`, which must be theirs, and gives its kernels in
    /// the order of their `names`. This waits for all kernels that run in the context.
    pub fn load(
        &self,
        context: &CudaContext,
        (source, cubin): (&str, &[u8]),
        names: &[&CStr],
    ) -> Result<Vec<Kernel>, Error> {
        let _set_up = SetUp::enter(context)?;
        // SAFETY: the image is a whole cubin from NVRTC.
        let module = unsafe { result::module::load_data(cubin.as_ptr().cast()) };
        let module = module.to("load a kernel")?;
        let find = |&name: &&CStr| {
            // SAFETY: the module is loaded. Asking for a function also completes its lazy loading.
            let function = unsafe { result::module::get_function(module, name.into()) };
            function.to("find a kernel").map(Kernel)
        };
        let kernels: Vec<_> = names.iter().map(find).collect::<Result<_, _>>()?;
        lock(&self.kernels).insert(source.into(), kernels.clone());
        Ok(kernels)
    }
}
