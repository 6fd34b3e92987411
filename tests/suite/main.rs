//! The suites, in one binary. Tests with `gpu`, `corpus` or `nvrtc` in their path are ignored.

/// Makes a CPU test and a GPU test of each function, which takes the backend or a scope.
macro_rules! on_both_backends {
    ($($(#[$host_attribute:meta])* $test:ident),* $(,)?) => {
        mod host {
            $(
                #[test]
                $(#[$host_attribute])*
                fn $test() {
                    super::$test(oxccl_tests::Backend::Host.into());
                }
            )*
        }
        mod gpu {
            $(
                #[test]
                #[ignore = "needs a GPU"]
                fn $test() {
                    super::$test(oxccl_tests::Backend::Gpu.into());
                }
            )*
        }
    };
}

/// Makes tests that each give a function a scope with some links, in every process of a job.
macro_rules! in_jobs {
    ($part:path, $backend:ident: $($(#[$attribute:meta])* $test:ident on $links:ident),* $(,)?) => {
        $(
            #[test]
            $(#[$attribute])*
            fn $test() {
                use oxccl_tests::{Backend, Links, PROCESSES, Scope, as_job};
                let (backend, links) = (Backend::$backend, Some(Links::$links));
                as_job(PROCESSES, || $part(Scope { backend, links }));
            }
        )*
    };
}

mod all_to_all_v;
mod arguments;
mod blame;
mod conformance;
mod corpus;
mod departures;
mod exits;
mod faults;
mod gpu_allocations;
mod gpu_captures;
mod gpu_failed_calls;
mod gpu_huge;
mod gpu_mapping;
mod gpu_norm;
mod gpu_slices;
mod gpu_streams;
mod gpu_waiting;
mod groups;
mod imports;
mod invariance;
mod jobs;
mod large_jobs;
mod links;
mod mismatches;
mod mixed_links;
mod network;
mod norm;
mod numerics;
mod nvrtc;
mod nvrtc_releases;
mod plugin;
mod processes;
mod rails;
mod random_schedules;
mod resources;
mod rounding;
mod scalars;
mod selection;
mod settings;
mod soak;
mod softroce;
mod suspend;
mod text;
mod transfers;
mod tuner;
mod wire;
mod wire_addresses;
