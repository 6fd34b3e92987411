//! Collectives with a config, and what a communicator says of itself.

use std::ptr::null;

use oxccl::{Call, Collective, DataType};

use super::*;
use crate::abi::call_config::CallConfig;
use crate::abi::error::INVALID_ARGUMENT;
use crate::abi::versioned::Header;
use crate::exports::calls::*;
use crate::exports::features::{Properties, ncclCommQueryProperties};

on_each_backend!(
    each_collective_with_a_config_gives_the_plain_result,
    a_config_chooses_for_its_own_call_alone,
    a_config_is_refused_only_as_nccl_would,
    properties_deny_what_is_not_offered_and_fit_an_older_struct,
);

unsafe fn each_collective_with_a_config_gives_the_plain_result(backend: Backend) {
    type Collective = fn(usize, usize, Comm, CUstream, *const CallConfig) -> Code;
    // SAFETY: the buffers below have a share of one element for each rank.
    let cases: [(Collective, [[f32; 2]; 2]); 8] = unsafe {
        [
            (
                |a, b, c, s, k| ncclAllReduceConfig(a, b, 2, FLOAT, SUM, c, s, k),
                [[4., 6.], [4., 6.]],
            ),
            (
                |a, b, c, s, k| ncclReduceScatterConfig(a, b, 1, FLOAT, SUM, c, s, k),
                [[4., 0.], [6., 0.]],
            ),
            (
                |a, b, c, s, k| ncclReduceConfig(a, b, 2, FLOAT, SUM, 1, c, s, k),
                [[0., 0.], [4., 6.]],
            ),
            (
                |a, b, c, s, k| ncclAllGatherConfig(a, b, 1, FLOAT, c, s, k),
                [[1., 3.], [1., 3.]],
            ),
            (
                |a, b, c, s, k| ncclAlltoAllConfig(a, b, 1, FLOAT, c, s, k),
                [[1., 3.], [2., 4.]],
            ),
            (
                |a, b, c, s, k| ncclBroadcastConfig(a, b, 2, FLOAT, 1, c, s, k),
                [[3., 4.], [3., 4.]],
            ),
            (
                |a, b, c, s, k| ncclGatherConfig(a, b, 1, FLOAT, 1, c, s, k),
                [[0., 0.], [1., 3.]],
            ),
            (
                |a, b, c, s, k| ncclScatterConfig(a, b, 1, FLOAT, 1, c, s, k),
                [[3., 0.], [4., 0.]],
            ),
        ]
    };
    let mut config = CallConfig::DEFAULT;
    (config.max_blocks, config.selection, config.is_forced) = (2, c"ring".as_ptr(), 0);
    if backend == Backend::Gpu {
        let _current = enter_gpu();
        config.event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).unwrap();
    }
    let (comms, inputs) = (
        backend.comms(2),
        [[1., 2.], [3., 4.]].map(|it| backend.buffer(&it)),
    );
    for (collective, expected) in cases {
        for config in [null(), &raw const config] {
            let outputs = [(); 2].map(|()| backend.buffer(&[0.; 2]));
            ok(group(|| {
                for rank in 0..2 {
                    let (from, to) = (inputs[rank].address, outputs[rank].address);
                    ok(collective(
                        from,
                        to,
                        comms[rank],
                        backend.stream(rank),
                        config,
                    ));
                }
            }));
            finalize(&comms);
            assert_eq!(outputs.map(Buffer::values), expected);
        }
    }
    destroy(&comms);
}

unsafe fn a_config_chooses_for_its_own_call_alone(backend: Backend) {
    const COUNT: usize = 1 << 18;
    let comms = backend.comms(3);
    // Each order of adding these rounds in its own way.
    let inputs = [1e8, 1.0, -1e8].map(|value| backend.buffer(&vec![value; COUNT]));
    let sum = |comms: &[Comm], config: *const CallConfig| {
        let outputs = backend.inputs(3, COUNT);
        ok(group(|| {
            for (rank, &comm) in comms.iter().enumerate() {
                let (from, to) = (inputs[rank].address, outputs[rank].address);
                ok(ncclAllReduceConfig(
                    from,
                    to,
                    COUNT,
                    FLOAT,
                    SUM,
                    comm,
                    backend.stream(rank),
                    config,
                ));
            }
        }));
        finalize(comms);
        outputs[0].values()
    };
    let (usual, mut results) = (sum(&comms, null()), Vec::new());
    for (selection, algorithm) in [(c"RING_SIMPLE", "ring"), (c"TREE_SIMPLE", "tree")] {
        let mut config = CallConfig::DEFAULT;
        (config.selection, config.max_blocks) = (selection.as_ptr(), 1);
        let call = Call::without_buffers(Collective::AllReduce, COUNT, DataType::F32);
        let options = config.options(call.collective).ok().unwrap();
        let choice = comms[0].with(|rank| rank.explain_with(&call, options));
        let choice = choice.ok().unwrap();
        assert_eq!((&choice.algorithm[..], choice.blocks), (algorithm, 1));
        results.push(sum(&comms, &config));
        assert!(sum(&comms, null()) == usual);
    }
    assert!(results[0] != results[1]);
    destroy(&comms);
}

unsafe fn a_config_is_refused_only_as_nccl_would(backend: Backend) {
    let (comms, buffer) = (backend.comms(1), backend.buffer(&[1.]).address);
    type Change = fn(&mut CallConfig);
    let cases: [(Change, Code); 8] = [
        (|it| it.header.magic = 0, INVALID_ARGUMENT),
        (|it| it.is_forced = 2, INVALID_ARGUMENT),
        (|it| it.selection = c"NVLS".as_ptr(), INVALID_ARGUMENT),
        (
            |it| (it.selection, it.is_forced) = (c"NVLS".as_ptr(), 0),
            SUCCESS,
        ),
        (|it| it.selection = c" nvls, tree ".as_ptr(), SUCCESS),
        (|it| (it.min_blocks, it.max_blocks) = (1000, -3), SUCCESS),
        // NCCL 2.31's, behind which lies no event, and a later one.
        (
            |it| (it.header.size, it.event) = (64, std::ptr::dangling_mut()),
            SUCCESS,
        ),
        (|it| it.header.size *= 2, SUCCESS),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        let mut configs = [CallConfig::DEFAULT; 2];
        change(&mut configs[0]);
        let (comm, stream) = (comms[0], backend.stream(0));
        let code = ncclAllReduceConfig(
            buffer,
            buffer,
            1,
            FLOAT,
            SUM,
            comm,
            stream,
            configs.as_ptr(),
        );
        assert_eq!(code, expected, "case {index}");
    }
    backend.check(&comms);
    destroy(&comms);
}

unsafe fn properties_deny_what_is_not_offered_and_fit_an_older_struct(backend: Backend) {
    let comms = backend.comms(3);
    let mut properties: Properties = std::mem::zeroed();
    assert_eq!(
        ncclCommQueryProperties(comms[1], &mut properties),
        INVALID_ARGUMENT
    );
    properties.header = Header::of::<Properties>();
    properties.header.size = std::mem::offset_of!(Properties, teams);
    (properties.has_device_api, properties.teams) = (true, 77);
    ok(ncclCommQueryProperties(comms[1], &mut properties));
    let Properties {
        rank,
        ranks,
        has_device_api,
        teams,
        ..
    } = properties;
    assert_eq!((rank, ranks, has_device_api, teams), (1, 3, false, 77));
    destroy(&comms);
}
