//! Gives loom an atomic for each word of a link, and a cell for each range of plain bytes.

use std::cell::RefCell;
use std::collections::HashMap;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
pub use loom::thread::yield_now;

/// How many words, and how many ranges, one run may touch.
const CAPACITY: usize = 224;
/// A copy touches the range at its start, and one at each multiple of this that it covers.
const RANGE_BYTES: u64 = 4096;

/// loom counts making an object as a write, so all are made before any thread is.
struct Pool<T> {
    objects: Vec<T>,
    places: HashMap<u64, usize>,
}

impl<T> Pool<T> {
    fn new(make: impl Fn() -> T) -> Self {
        Self {
            objects: (0..CAPACITY).map(|_| make()).collect(),
            places: HashMap::new(),
        }
    }

    fn at(&mut self, address: u64) -> *const T {
        let next = self.places.len();
        &self.objects[*self.places.entry(address).or_insert(next)]
    }
}

struct Memory {
    words: Pool<AtomicU64>,
    ranges: Pool<UnsafeCell<()>>,
}

thread_local! {
    /// All of loom's threads run on one of the system's.
    static MEMORY: RefCell<Option<Memory>> = const { RefCell::new(None) };
}

/// # Safety
///
/// The result must not outlive the run.
unsafe fn find<'a, T>(pick: impl FnOnce(&mut Memory) -> *const T) -> &'a T {
    let found = MEMORY.with_borrow_mut(|memory| pick(memory.as_mut().expect("a run of `explore`")));
    // SAFETY: the pools stay in place until the run ends.
    unsafe { &*found }
}

/// Runs `test` in every order that the memory model allows, with at most so many `preemptions`
/// unless `LOOM_MAX_PREEMPTIONS` is set. It must join its threads. All words start as 0.
pub fn explore(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 20_000;
    model.check(move || {
        MEMORY.set(Some(Memory {
            words: Pool::new(|| AtomicU64::new(0)),
            ranges: Pool::new(|| UnsafeCell::new(())),
        }));
        test();
        MEMORY.take();
    });
}

/// The model of the word at `address`.
///
/// # Safety
///
/// The result must not outlive the run.
pub unsafe fn word<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: the caller's promise.
    unsafe { find(|memory| memory.words.at(address)) }
}

/// Has loom fail the run if another thread's copy races with this one.
pub(super) fn check_copy(to: u64, from: u64, bytes: u64) {
    let ranges = |start: u64| {
        let later = ((start + 1).next_multiple_of(RANGE_BYTES)..start + bytes)
            .step_by(RANGE_BYTES as usize);
        let addresses = [start].into_iter().chain(later).filter(|_| bytes > 0);
        // SAFETY: each is used at once.
        addresses.map(|address| unsafe { find(|memory| memory.ranges.at(address)) })
    };
    ranges(from).for_each(|range| range.with(|_| ()));
    ranges(to).for_each(|range| range.with_mut(|_| ()));
}
