//! Compiles and loads specialised kernels. Each is compiled in the background, and loaded by a later
//! call that finds all of the program's work ended. Until then the general kernel serves its calls.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use cudarc::driver::CudaContext;
use oxccl_transports::{idle, lock};

use super::emit::{SCHEDULE_KERNEL, SHORT_KERNELS};
use super::{Compiler, Kernel, KernelKey, background, drain, module, specialised_source};
use crate::Error;
use crate::timeouts::{COMPILE_DELAY_WITHOUT_SPARE_CORE, IDLE_POLL, IDLE_WAIT};

/// A compilation takes a core for a second or two, and slows the process's launches meanwhile. A kernel
/// with fewer calls, such as that of a barrier at start-up, would not earn that back.
const CALLS_WORTH_COMPILING: u64 = 32;

/// The kernels that some context is waiting for.
static REQUESTS: Mutex<Vec<(Arc<Specialised>, Weak<CudaContext>)>> = Mutex::new(Vec::new());
/// Whether a requested kernel may have been compiled. Calls read this in place of `REQUESTS`.
static IS_ANY_COMPILED: AtomicBool = AtomicBool::new(false);

/// One context's kernel for one [`KernelKey`].
pub struct Specialised {
    source: String,
    has_short: bool,
    has_norm: bool,
    sm: u32,
    compiler: Compiler,
    /// How many plain calls have found the kernel uncompiled.
    misses: AtomicU64,
    made_at: Instant,
    is_submitted: AtomicBool,
    has_timed_out: AtomicBool,
    /// The compiled code, or none if compiling has failed.
    image: OnceLock<Option<Vec<u8>>>,
    /// The loaded kernel, or none if compiling or loading has failed.
    kernel: OnceLock<Option<Kernel>>,
}

impl Specialised {
    pub(super) fn new(key: &KernelKey, sm: u32, compiler: &Compiler) -> Arc<Self> {
        let source = specialised_source(key);
        let cached = compiler.cached(&source, sm);
        Arc::new(Self {
            source,
            has_short: key.has_short(),
            has_norm: key.has_norm(),
            sm,
            compiler: compiler.clone(),
            misses: AtomicU64::new(0),
            made_at: Instant::now(),
            is_submitted: AtomicBool::new(false),
            has_timed_out: AtomicBool::new(false),
            image: cached.map_or_else(OnceLock::new, |image| Some(image).into()),
            kernel: OnceLock::new(),
        })
    }

    pub(super) fn request_for(self: &Arc<Self>, context: &Arc<CudaContext>) {
        if self.kernel.get().is_some() {
            return;
        }
        let (mut requests, context) = (lock(&REQUESTS), Arc::downgrade(context));
        if !(requests.iter()).any(|it| Arc::ptr_eq(&it.0, self) && it.1.ptr_eq(&context)) {
            requests.push((self.clone(), context));
        }
        IS_ANY_COMPILED.fetch_or(self.image.get().is_some(), Ordering::Relaxed);
    }

    /// The kernel, if it is loaded or can be now. It waits for no compiler and no peer.
    ///
    /// A load waits for other libraries' kernels too, which may be waiting for this very call. So it is
    /// made only in a context that has drained.
    ///
    /// Compiling begins later if it `displaces_proxy` from its core.
    pub fn poll(self: &Arc<Self>, displaces_proxy: bool) -> Option<Kernel> {
        if self.image.get().is_none()
            && self.misses.fetch_add(1, Ordering::Relaxed) + 1 >= CALLS_WORTH_COMPILING
            && (!displaces_proxy || self.made_at.elapsed() >= COMPILE_DELAY_WITHOUT_SPARE_CORE)
            && !self.is_submitted.swap(true, Ordering::Relaxed)
        {
            let own = self.clone();
            background::submit(Box::new(move || own.compile()));
        }
        // An idle moment may come only with the calls of other kernels.
        let is_due = IS_ANY_COMPILED.load(Ordering::Relaxed) && drain::is_worth_trying();
        if is_due && !idle::is_any_call_pending() {
            let mut contexts = contexts_with_compiled();
            contexts.retain(drain::drains);
            idle::if_idle(|| load_compiled(|context| contexts.contains(context)));
        }
        *self.kernel.get()?
    }

    /// The kernel, after compiling it. It gives none if earlier calls do not end soon, since they
    /// may be waiting for this very call.
    pub fn wait(self: &Arc<Self>) -> Option<Kernel> {
        self.wait_until(|_| true)
    }

    /// As [`Self::wait`], but no kernel at all may be on the GPU, since another library's may be waiting
    /// too. Under MPS those of other processes count as well.
    pub fn wait_for_idle_gpu(self: &Arc<Self>) -> Option<Kernel> {
        self.wait_until(idle::is_gpu_idle)
    }

    fn wait_until(&self, may_load: fn(&Arc<CudaContext>) -> bool) -> Option<Kernel> {
        if let Some(kernel) = self.kernel.get() {
            return *kernel;
        }
        self.compile();
        let start = Instant::now();
        loop {
            idle::if_idle(|| load_compiled(may_load));
            // A graph may have hundreds of such calls, and only the first waits.
            if self.kernel.get().is_some() || self.has_timed_out.load(Ordering::Relaxed) {
                return *self.kernel.get()?;
            }
            if start.elapsed() > IDLE_WAIT && !self.has_timed_out.swap(true, Ordering::Relaxed) {
                log::warn!(target: "oxccl::init", "a kernel cannot be loaded while other kernels wait, so the slower general kernel stands in; a graph that is being captured keeps that");
            }
            std::thread::sleep(IDLE_POLL);
        }
    }

    /// Compiles and loads the kernel, in a `context` that has no call yet.
    pub(super) fn load_at_creation(&self, context: &CudaContext) {
        self.compile();
        (self.kernel).get_or_init(|| or_warn(self.load(context, self.image.get()?.as_ref()?)));
    }

    fn load(&self, context: &CudaContext, image: &[u8]) -> Result<Kernel, Error> {
        let has_norm = self.has_norm;
        if !self.has_short {
            let [kernel] = module::load(context, image, SCHEDULE_KERNEL)?;
            return Ok(Kernel { has_norm, ..kernel });
        }
        let [one, two, four] = SHORT_KERNELS.map(|it| if has_norm { it } else { SHORT_KERNELS[0] });
        let [kernel, shorts @ ..] =
            module::load(context, image, [SCHEDULE_KERNEL[0], one, two, four])?;
        Ok(Kernel {
            shorts: Some(shorts.map(|it| it.function)),
            has_norm,
            ..kernel
        })
    }

    pub(super) fn compile(&self) {
        self.image
            .get_or_init(|| or_warn(self.compiler.cubin(&self.source, self.sm)));
        // Under the lock, so that a load which has passed this kernel over cannot clear the flag.
        let _requests = lock(&REQUESTS);
        IS_ANY_COMPILED.store(true, Ordering::Relaxed);
    }
}

fn contexts_with_compiled() -> Vec<Arc<CudaContext>> {
    let (requests, mut contexts) = (lock(&REQUESTS), Vec::new());
    let compiled = requests.iter().filter(|it| it.0.image.get().is_some());
    for context in compiled.filter_map(|it| it.1.upgrade()) {
        if !contexts.contains(&context) {
            contexts.push(context);
        }
    }
    contexts
}

/// Loads for every context that `may_load`, since a thread that drives several is idle only before the first's call.
fn load_compiled(may_load: impl Fn(&Arc<CudaContext>) -> bool) {
    let mut requests = lock(&REQUESTS);
    IS_ANY_COMPILED.store(false, Ordering::Relaxed);
    requests.retain(|(request, context)| {
        let (Some(image), Some(context)) = (request.image.get(), context.upgrade()) else {
            return context.strong_count() > 0;
        };
        let load = |image| or_warn(request.load(&context, image));
        let fill = || (request.kernel).get_or_init(|| load(image.as_deref()?));
        let must_wait = !may_load(&context) || idle::if_idle(fill).is_none();
        IS_ANY_COMPILED.fetch_or(must_wait, Ordering::Relaxed);
        must_wait
    });
}

fn or_warn<T>(outcome: Result<T, Error>) -> Option<T> {
    let warn = |error: &Error| log::warn!(target: "oxccl::init", "the general kernel serves some calls, more slowly, since theirs is not to be had: {error}");
    outcome.inspect_err(warn).ok()
}
