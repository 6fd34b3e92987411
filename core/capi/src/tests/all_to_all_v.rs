//! All-to-all-v with its counts in the backend's memory.

use super::*;
use crate::abi::error::{INVALID_ARGUMENT, INVALID_USAGE};
use crate::exports::all_to_all_v::ncclOxcclAllToAllv;
use crate::exports::end::ncclCommAbort;

on_each_backend!(
    rows_arrive_alone_and_in_a_group,
    a_negative_count_is_an_asynchronous_error
);

/// One of two ranks' buffers, which have three and four rows of two floats.
struct Arguments {
    input: Buffer,
    output: Buffer,
    /// The counts to send, those received, and the offsets.
    arrays: *mut [[i64; 2]; 3],
}

impl Arguments {
    unsafe fn new(backend: Backend, first: f32, counts: [i64; 2]) -> Self {
        let arrays = backend.buffer(&[0.0; 12]).address as *mut [[i64; 2]; 3];
        arrays.write([counts, [-1; 2], [-1; 2]]);
        Self {
            input: backend.buffer(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0].map(|it| first + it)),
            output: backend.buffer(&[-1.0; 8]),
            arrays,
        }
    }

    unsafe fn call(&self, comm: Comm, stream: CUstream) -> Code {
        let [sent, counts, offsets] = [0, 16, 32].map(|at| self.arrays as usize + at);
        let (from, to) = (self.input.address, self.output.address);
        ncclOxcclAllToAllv(
            from, 3, sent, to, 4, counts, offsets, 2, FLOAT, comm, stream,
        )
    }
}

unsafe fn rows_arrive_alone_and_in_a_group(backend: Backend) {
    let comms = backend.comms(2);
    for is_grouped in [false, true] {
        let all = [(10.0, [1, 2]), (20.0, [0, 1])].map(|it| Arguments::new(backend, it.0, it.1));
        let sums = backend.inputs(2, 4);
        let calls = || {
            for rank in 0..2 {
                ok(all[rank].call(comms[rank], backend.stream(rank)));
                backend.sum(rank, &sums, &comms);
            }
        };
        if is_grouped {
            // A call that is refused keeps the others of its group from being made.
            let refused = group(|| {
                calls();
                let overlapping = Arguments {
                    output: all[0].input,
                    ..all[0]
                };
                ok(overlapping.call(comms[0], backend.stream(0)));
            });
            assert_eq!(refused, INVALID_ARGUMENT);
            ok(group(calls));
        } else {
            calls();
        }
        (comms.iter()).for_each(|comm| assert!(comm.with(Communicator::synchronize).is_ok()));
        assert_all_hold(&sums, &[3.0; 4]);
        assert_eq!(
            all[1].output.values(),
            [12.0, 13.0, 14.0, 15.0, 20.0, 21.0, -1.0, -1.0]
        );
        assert_eq!(all[1].arrays.read(), [[0, 1], [2, 1], [0, 2]]);
    }
    destroy(&comms);
}

unsafe fn a_negative_count_is_an_asynchronous_error(backend: Backend) {
    let comms = backend.comms(2);
    let all = [[1, 1], [1, -7]].map(|counts| Arguments::new(backend, 0.0, counts));
    for rank in 0..2 {
        all[rank].call(comms[rank], backend.stream(rank));
    }
    while async_error(comms[0]) == SUCCESS {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    assert_eq!(
        [0, 1].map(|rank| async_error(comms[rank])),
        [INVALID_USAGE; 2]
    );
    comms.iter().for_each(|&comm| ok(ncclCommAbort(comm)));
    assert_all_hold(&all.map(|it| it.output), &[-1.0; 8]);
}
