//! The path from a repeated call to its launch stays off the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use oxccl::Collective;
use oxccl_tests::{Backend, Case, Setup, Source, Team, Work};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every request goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
#[ignore = "needs a GPU"]
fn a_repeated_call_allocates_nothing() {
    let setup = Setup::new(4, Source::Any, None);
    let cases = [256, 1 << 20].map(|count| Case::new(Collective::AllReduce, count));
    Backend::Gpu.compile_ahead(&[(setup.clone(), cases.to_vec())]);
    let mut team = Team::new(Backend::Gpu, &setup);
    for case in cases {
        let trials = [case.trial(&setup, 1)];
        let allocations = [(); 2].map(|()| {
            let (address, mut allocations) = (team.load(&trials)[0], 0);
            for (rank, stream) in team.ranks.iter_mut().zip(Backend::Gpu.streams()) {
                for work in trials[0].work(rank.rank(), address) {
                    let Work::Call(call) = work else { continue };
                    let before = ALLOCATIONS.get();
                    // SAFETY: the trial is loaded, and the team finishes it next.
                    unsafe { rank.enqueue(&call, stream.cu_stream()) }.unwrap();
                    allocations += ALLOCATIONS.get() - before;
                }
            }
            team.finish().unwrap();
            team.check(&trials).unwrap();
            allocations
        });
        assert_eq!(
            allocations.map(|count| count > 0),
            [true, false],
            "{allocations:?}"
        );
    }
}
