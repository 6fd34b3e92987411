//! The buffers of one graph's direct calls, which stay mapped for as long as the graph exists.
//!
//! A program may put other memory under a graph's addresses, as servers do to sleep.
//! So at each launch a kernel of the graph asks the mapper thread whether its buffers are still the
//! captured ones, and if not the graph's calls veto. A host node would take several times as long.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;

use crate::memory::cuda::{DeviceMemory, PinnedMemory};
use crate::memory::region::Region;
use crate::timeouts::{CHECK_LIMIT, CHECK_POLL, CHECK_SPIN, CHECKS_EXPECTED_FOR, RARE_CHECK_POLL};
use crate::{Error, device_struct, lock};

device_struct! {
    /// The argument of the kernel that checks a graph's buffers.
    pub struct GraphCheck {
        /// The address of the request, which the answer follows. A request is a count in the upper half
        /// and twice the graph's number. The answer is the request, plus 1 if the graph is stale.
        request: u64,
        /// The graph's number.
        graph: u64,
        /// The address of the word that the graph's calls read.
        stale_word: u64,
        /// How long to wait for the answer.
        limit_ns: u64,
    }
}

/// One graph's hold on its buffers. Dropping it makes no CUDA call.
#[derive(Default)]
pub struct GraphBuffers(Mutex<HashMap<Region, Arc<dyn Send + Sync>>>);

impl GraphBuffers {
    /// Keeps `export`, which maps `region`.
    pub(crate) fn hold(&self, region: Region, export: Arc<dyn Send + Sync>) {
        lock(&self.0).insert(region, export);
    }

    fn is_stale(&self) -> bool {
        lock(&self.0).keys().any(|region| !region.is_alive())
    }
}

/// Answers one rank's graphs. Its calls run in order, so only one graph asks at a time.
pub(super) struct GraphChecks {
    words: PinnedMemory,
    stale_word: DeviceMemory,
    state: Mutex<State>,
}

struct State {
    graphs: BTreeMap<u32, Weak<GraphBuffers>>,
    next_number: u32,
    /// When a graph was last added or answered.
    used_at: Instant,
}

impl GraphChecks {
    pub(super) fn new(context: &Arc<CudaContext>) -> Result<Self, Error> {
        Ok(Self {
            words: PinnedMemory::zeroed(context, 2 * size_of::<u64>())?,
            stale_word: DeviceMemory::zeroed(context, size_of::<u64>())?,
            state: Mutex::new(State {
                graphs: BTreeMap::new(),
                next_number: 0,
                used_at: Instant::now(),
            }),
        })
    }

    pub(super) fn stale_word(&self) -> u64 {
        self.stale_word.address()
    }

    pub(super) fn add(&self, graph: &Arc<GraphBuffers>) -> GraphCheck {
        let mut state = lock(&self.state);
        let number = state.next_number;
        (state.next_number, state.used_at) = ((number + 1) % (1 << 31), Instant::now());
        state.graphs.insert(number, Arc::downgrade(graph));
        GraphCheck {
            request: self.words.address,
            graph: number.into(),
            stale_word: self.stale_word(),
            limit_ns: CHECK_LIMIT.as_nanos() as u64,
        }
    }

    /// Forgets the graphs that have been destroyed.
    pub(super) fn sweep(&self) {
        (lock(&self.state).graphs).retain(|_, graph| graph.strong_count() > 0);
    }

    /// Answers a request if there is one, and says when to look again. A context must be current.
    pub(super) fn answer(&self) -> Option<Duration> {
        // SAFETY: the words are ours, and kernels access each whole.
        let [request, answer] = unsafe { &*(self.words.address as *const [AtomicU64; 2]) };
        let (request, mut state) = (request.load(Ordering::Acquire), lock(&self.state));
        if request | 1 != answer.load(Ordering::Relaxed) | 1 {
            let graph = state
                .graphs
                .get(&(request as u32 / 2))
                .and_then(Weak::upgrade);
            answer.store(
                request + u64::from(graph.is_none_or(|it| it.is_stale())),
                Ordering::Release,
            );
            state.used_at = Instant::now();
        }
        let pause = match state.used_at.elapsed() {
            quiet if quiet < CHECK_SPIN => Duration::ZERO,
            quiet if quiet < CHECKS_EXPECTED_FOR => CHECK_POLL,
            _ => RARE_CHECK_POLL,
        };
        (!state.graphs.is_empty()).then_some(pause)
    }
}
