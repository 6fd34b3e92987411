//! Direct calls between processes on memory that nobody has registered.

use std::thread::sleep;
use std::time::{Duration, Instant};

use oxccl::algorithms::Algorithm;
use oxccl::cudarc::driver::{result, sys};
use oxccl::{Call, Collective, Communicator, DataType, Direction, Protocol, ReduceOp, Transfer};
use oxccl_tests::{
    Backend, Capture, ForeignKernel, Links, PROCESSES, Scope, Source, Team, as_job, built_in,
    own_rank,
};

const PIECE: usize = 20 << 20;
const PIECES: usize = 4;
/// From the middle of one piece to the middle of the third.
const COUNT: usize = PIECE / 2;

/// Memory as a framework's allocator makes it.
enum Memory {
    Allocated(u64),
    Created(u64),
}

const KINDS: [fn() -> Memory; 2] = [Memory::allocated, Memory::created];

impl Memory {
    fn allocated() -> Self {
        // SAFETY: the memory is written before it is read.
        Self::Allocated(unsafe { result::malloc_sync(PIECES * PIECE) }.unwrap())
    }

    fn created() -> Self {
        let mut start = 0;
        // SAFETY: the output is a local.
        let reserved = unsafe { sys::cuMemAddressReserve(&mut start, PIECES * PIECE, 0, 0, 0) };
        reserved.result().unwrap();
        (0..PIECES).for_each(|piece| map(start + (piece * PIECE) as u64));
        Self::Created(start)
    }

    /// Each rank's buffer lies elsewhere in its memory.
    fn buffer(&self) -> u64 {
        let (Self::Allocated(start) | Self::Created(start)) = self;
        start + (PIECE / 2 + 4096 * rank()) as u64
    }

    /// Puts other memory under the middle of the buffer. An allocation is made anew, often in its place.
    fn renew(&mut self) {
        match *self {
            Self::Allocated(start) => {
                // SAFETY: no call is using the memory.
                unsafe { result::free_sync(start) }.unwrap();
                std::mem::forget(std::mem::replace(self, Self::allocated()));
            }
            Self::Created(start) => {
                let second = start + PIECE as u64;
                // SAFETY: no call is using the piece.
                unsafe { sys::cuMemUnmap(second, PIECE) }.result().unwrap();
                map(second);
            }
        }
    }

    fn fill(&self, value: usize) {
        // SAFETY: the buffer is this long.
        let filled = unsafe { sys::cuMemsetD32Async(self.buffer(), value as u32, COUNT, stream()) };
        filled.result().unwrap();
    }

    #[track_caller]
    fn expect(&self, value: usize) {
        let mut found = vec![0u32; COUNT];
        // SAFETY: the buffer is as long, and the copy ends here.
        unsafe { result::memcpy_dtoh_async(&mut found, self.buffer(), stream()) }.unwrap();
        Backend::Gpu.streams()[0].synchronize().unwrap();
        assert_eq!(found.iter().position(|&it| it != value as u32), None);
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and no call is using it.
        unsafe {
            match *self {
                Self::Allocated(start) => sys::cuMemFree_v2(start),
                Self::Created(start) => {
                    (0..PIECES)
                        .for_each(|it| _ = sys::cuMemUnmap(start + (it * PIECE) as u64, PIECE));
                    sys::cuMemAddressFree(start, PIECES * PIECE)
                }
            }
        };
    }
}

fn map(address: u64) {
    let location = sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: 0,
    };
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    // SAFETY: zeros are the properties' defaults, and the address is in a reservation.
    unsafe {
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes:
                sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location,
            ..std::mem::zeroed()
        };
        let (access, mut handle) = (sys::CUmemAccessDesc { location, flags }, 0);
        let outcomes = [
            sys::cuMemCreate(&mut handle, PIECE, &properties, 0),
            sys::cuMemMap(address, PIECE, 0, handle, 0),
            sys::cuMemRelease(handle),
            sys::cuMemSetAccess(address, PIECE, &access, 1),
        ];
        assert_eq!(outcomes, [sys::CUresult::CUDA_SUCCESS; 4]);
    }
}

fn rank() -> usize {
    own_rank().unwrap()
}

fn stream() -> sys::CUstream {
    Backend::Gpu.stream(0)
}

fn as_rank(links: Links, source: Source, test: impl FnOnce(&mut Communicator)) {
    let (backend, links) = (Backend::Gpu, Some(links));
    let setup = Scope { backend, links }.setup(PROCESSES, source, None);
    as_job(PROCESSES, || test(&mut Team::new(backend, &setup).ranks[0]));
}

fn with_default_settings(test: impl FnOnce(&mut Communicator)) {
    as_rank(Links::Shared, Source::Any, test);
}

fn sum_in(memory: &Memory) -> Call {
    Call {
        collective: Collective::AllReduce,
        input: memory.buffer(),
        output: memory.buffer(),
        count: COUNT,
        data_type: DataType::U32,
        op: ReduceOp::Sum,
        root: 0,
    }
}

fn all_reduce(own: &mut Communicator, memory: &Memory) {
    // SAFETY: each test waits for the call before it frees the memory.
    unsafe { own.enqueue(&sum_in(memory), stream()) }.unwrap();
}

fn transfer(direction: Direction, peer: usize, memory: &Memory) -> Transfer {
    Transfer {
        direction,
        peer,
        address: memory.buffer(),
        bytes: 4 * COUNT,
    }
}

fn sum(round: usize) -> usize {
    (0..PROCESSES).map(|rank| rank + round).sum()
}

/// Makes right calls until one is direct.
fn sum_directly(own: &mut Communicator, memory: &Memory, round: usize) {
    let is_direct = |_| {
        let staged = own.staged_calls();
        memory.fill(rank() + round);
        all_reduce(own, memory);
        memory.expect(sum(round));
        own.staged_calls() == staged
    };
    assert!((0..200).any(is_direct));
}

#[track_caller]
fn await_free_memory(least: usize) {
    let start = Instant::now();
    while result::mem_get_info().unwrap().0 < least {
        assert!(start.elapsed() < Duration::from_secs(20), "memory is kept");
        sleep(Duration::from_millis(10));
    }
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_plain_calls_follow_memory_that_is_freed_and_give_it_back() {
    with_default_settings(|own| {
        let first = Memory::allocated();
        sum_directly(own, &first, 0);
        let free = result::mem_get_info().unwrap().0;
        sum_directly(own, &first, 0);
        for mut memory in KINDS.into_iter().map(|new| new()) {
            for round in 0..2 * PROCESSES {
                sum_directly(own, &memory, round);
                if round % PROCESSES <= rank() {
                    memory.renew();
                }
            }
        }
        await_free_memory(free - PIECE / 2);
        sum_directly(own, &first, 1);
    });
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_a_loaded_schedule_is_direct_on_ordinary_memory() {
    let ring = built_in(Algorithm::Ring, Collective::AllReduce, PROCESSES, 0);
    as_rank(
        Links::Shared,
        Source::Schedule("loaded".into(), ring),
        |own| {
            for memory in KINDS.into_iter().map(|new| new()) {
                sum_directly(own, &memory, 0);
                let choice = own.explain(&sum_in(&memory)).unwrap();
                assert_eq!(
                    (&*choice.algorithm, choice.protocol),
                    ("loaded", Protocol::Direct)
                );
            }
        },
    );
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_sends_within_a_node_are_direct_beside_those_that_leave_it() {
    as_rank(Links::Mixed, Source::Any, |own| {
        let (near, far) = (rank() ^ 2, rank() ^ 1);
        for new in KINDS {
            let [sent, from_near, from_far] = [new(), new(), new()];
            let group = [
                transfer(Direction::Recv, near, &from_near),
                transfer(Direction::Recv, far, &from_far),
                transfer(Direction::Send, near, &sent),
                transfer(Direction::Send, far, &sent),
            ];
            // SAFETY: each launch is waited for.
            let exchange = || unsafe { own.enqueue_transfers(&group, stream()) };
            // A capture waits until the peers have mapped its buffers.
            let graph = Capture::Strict.graph(0, exchange).unwrap();
            assert_eq!(own.explain_transfers(&group).protocol, Protocol::Direct);
            for round in 0..2 {
                sent.fill(rank() + round);
                graph.launch().unwrap();
                from_near.expect(near + round);
                from_far.expect(far + round);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_graphs_are_direct_and_never_reach_memory_that_was_replaced() {
    with_default_settings(|own| {
        for new in KINDS {
            let mut memories = [new(), new(), new()];
            let [summed, sent, received] = &memories;
            let (next, previous) = (
                (rank() + 1) % PROCESSES,
                (rank() + PROCESSES - 1) % PROCESSES,
            );
            let ring = [
                transfer(Direction::Send, next, sent),
                transfer(Direction::Recv, previous, received),
            ];
            let graph = Capture::Strict.graph(0, || {
                all_reduce(own, summed);
                // SAFETY: each launch is waited for.
                unsafe { own.enqueue_transfers(&ring, stream()) }
            });
            let graph = graph.unwrap();
            // Only pieces can be put at an address of one's choice.
            let is_created = matches!(summed, Memory::Created(_));
            for round in 0..6 {
                let is_renewed = is_created && round >= 3;
                if is_renewed && rank() == round % PROCESSES {
                    memories.iter_mut().for_each(Memory::renew);
                }
                let ([summed, sent, received], staged) = (&memories, own.staged_calls());
                summed.fill(rank() + round);
                sent.fill(rank() + round);
                graph.launch().unwrap();
                summed.expect(sum(round));
                received.expect(previous + round);
                assert_eq!(own.staged_calls() - staged, u64::from(is_renewed));
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_a_peers_free_does_not_hold_up_the_launch_that_another_librarys_kernel_awaits() {
    with_default_settings(|own| {
        let (kept, foreign) = (Memory::allocated(), ForeignKernel::load());
        let freed = Memory::allocated();
        sum_directly(own, &freed, 0);
        if rank() == 0 {
            foreign.start();
        }
        sum_directly(own, &kept, 1);
        let _own = Some(freed).filter(|_| rank() == 0);
        sleep(Duration::from_millis(500));
        sum_directly(own, &kept, 2);
        assert!(rank() != 0 || foreign.was_still_waiting());
    });
}

/// The GPU's free memory while all processes stand still.
fn settled_free_memory(team: &Team) -> usize {
    team.await_the_other_processes();
    let free = result::mem_get_info().unwrap().0;
    team.await_the_other_processes();
    free
}

#[test]
#[ignore = "needs a GPU and MPS"]
fn gpu_mps_a_sleeping_server_gets_its_memory_back_and_wakes_to_working_graphs() {
    let (backend, links) = (Backend::Gpu, Some(Links::Shared));
    let setup = Scope { backend, links }.setup(PROCESSES, Source::Any, None);
    as_job(PROCESSES, || {
        let mut team = Team::new(backend, &setup);
        let (cached, mut memories) = (Memory::allocated(), [(); 2].map(|()| Memory::created()));
        sum_directly(&mut team.ranks[0], &cached, 0);
        let graphs = memories.each_ref().map(|memory| {
            let issue = || {
                all_reduce(&mut team.ranks[0], memory);
                Ok(())
            };
            Capture::Strict.graph(0, issue).unwrap()
        });
        let (links, awake) = (
            team.ranks[0].suspendable_bytes(),
            settled_free_memory(&team),
        );
        assert!(links > 16 << 20);

        team.ranks[0].suspend().unwrap();
        drop(cached);
        let expected = awake + PROCESSES * (links + PIECES * PIECE) - PIECE / 2;
        assert!(settled_free_memory(&team) > expected);
        memories[1].renew();
        await_free_memory(expected);

        // Some ranks find too little memory, and all try again.
        let spare = settled_free_memory(&team) - (PROCESSES - 1) * links - links / 2;
        // SAFETY: the memory is never touched.
        let taken = (rank() == 0).then(|| unsafe { result::malloc_sync(spare) }.unwrap());
        team.await_the_other_processes();
        let error = team.ranks[0].resume().unwrap_err().to_string();
        assert!(error.contains("out of memory"), "{error}");
        drop(taken.map(Memory::Allocated));
        assert!(settled_free_memory(&team) > expected);
        team.ranks[0].resume().unwrap();

        for (renewed, (graph, memory)) in (0..).zip(graphs.iter().zip(&memories)) {
            let staged = team.ranks[0].staged_calls();
            memory.fill(rank() + 1);
            graph.launch().unwrap();
            memory.expect(sum(1));
            assert_eq!(team.ranks[0].staged_calls() - staged, renewed);
        }
    });
}
