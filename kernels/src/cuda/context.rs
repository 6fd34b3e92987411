//! The kernels that each CUDA context has loaded.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::thread;

use cudarc::driver::{CudaContext, sys};
use oxccl_transports::cuda::{Attempt, SetUp};
use oxccl_transports::{idle, lock};

use super::{Compiler, General, KernelKey, Specialised, background, probe};
use crate::Error;

/// One context's kernels.
///
/// None is unloaded before its context ends. The driver does not give all of a module's memory back,
/// so communicators that come and go would use up the GPU.
pub struct Modules {
    context_id: u64,
    /// The GPU's architecture, such as 90.
    sm: u32,
    general: Mutex<Option<(General, idle::IdleTest)>>,
    specialised: Mutex<HashMap<KernelKey, Arc<Specialised>>>,
}

impl Modules {
    /// The kernels of `context`, which they do not keep alive. Its GPU has architecture `sm`.
    pub fn of(context: &CudaContext, sm: u32) -> Result<Arc<Self>, Error> {
        static BY_HANDLE: Mutex<BTreeMap<usize, Arc<Modules>>> = Mutex::new(BTreeMap::new());
        let (_set_up, handle, mut context_id) = (SetUp::enter(context)?, context.cu_ctx(), 0);
        // SAFETY: the context is alive while borrowed, and the output is a local.
        unsafe { sys::cuCtxGetId(handle, &mut context_id) }.to("identify a context")?;
        let mut all = lock(&BY_HANDLE);
        // A new context can get the handle of one that has ended, but not its id.
        all.retain(|&other, known| other != handle as usize || known.context_id == context_id);
        let empty = || {
            Arc::new(Self {
                context_id,
                sm,
                general: Mutex::default(),
                specialised: Mutex::default(),
            })
        };
        Ok(all.entry(handle as usize).or_insert_with(empty).clone())
    }

    /// The kernels that serve every call. The first communicator in `context`, which must be theirs,
    /// loads them before it can have a call that the load would wait for.
    ///
    /// If it `preloads_copy_kernel`, LL copies between nodes get their specialised kernel too. A rank that only
    /// passes data on has no wait to hide the general kernel's longer code behind.
    pub fn general(
        &self,
        context: &Arc<CudaContext>,
        compiler: &Compiler,
        preloads_copy_kernel: bool,
    ) -> Result<General, Error> {
        let mut loaded = lock(&self.general);
        let (general, probe) = match &mut *loaded {
            Some(loaded) => loaded,
            empty => {
                // Without a compiler the error is enough, and no warning should precede it.
                compiler.target(self.sm)?;
                let copies = preloads_copy_kernel
                    .then(|| self.entry(compiler, KernelKey::of_network_copies()));
                let general = thread::scope(|scope| {
                    if let Some(copies) = &copies {
                        // If no thread can start, `load_at_creation` compiles it.
                        let _ = thread::Builder::new().spawn_scoped(scope, || copies.compile());
                    }
                    General::load(context, self.sm, compiler)
                })?;
                copies.inspect(|it| it.load_at_creation(context));
                background::prepare(compiler, self.sm);
                empty.insert((general, probe::with(context, general.probe)?))
            }
        };
        idle::watch(context, probe.clone());
        Ok(*general)
    }

    /// The kernel for `key`, which a later call loads into `context` if it is not there yet.
    pub fn specialised(
        &self,
        context: &Arc<CudaContext>,
        compiler: &Compiler,
        key: KernelKey,
    ) -> Arc<Specialised> {
        let kernel = self.entry(compiler, key);
        kernel.request_for(context);
        kernel
    }

    fn entry(&self, compiler: &Compiler, key: KernelKey) -> Arc<Specialised> {
        let new = |key: &KernelKey| Specialised::new(key, self.sm, compiler);
        (lock(&self.specialised).entry(key).or_insert_with_key(new)).clone()
    }
}
