//! The conformance and transfer suites with a process for each rank. On a GPU they need MPS.

use oxccl_tests::{Backend, Scope};

use crate::{conformance, transfers};

fn conform(scope: Scope) {
    conformance::every_built_in_protocol_and_rank_count(scope);
    conformance::every_type_and_operator(scope);
    conformance::tiny_fifos_wrap_many_times(scope);
    conformance::the_librarys_own_choices(scope);
    transfers::uneven_all_to_all(scope);
    transfers::mixed_with_collectives(scope);
    // Four CPU ranks take too long over the rest.
    if scope.backend == Backend::Gpu {
        conformance::default_fifos_wrap(scope);
        conformance::block_limits_hold(scope);
        conformance::literal_mode(scope);
        transfers::a_ring_of_each_size(scope);
        transfers::many_messages_in_any_order_and_grouping(scope);
        transfers::bystanders_take_no_part(scope);
    }
}

in_jobs!(conform, Host:
    host_links_conform on Host,
    tcp_links_conform on Tcp,
    mixed_links_conform on Mixed,
);

mod gpu_mps {
    use std::slice;

    use oxccl::{Call, Collective, Protocol};
    use oxccl_tests::{Arena, Case, Links, PROCESSES, Source, Team, as_job, own_rank};

    use super::*;

    in_jobs!(conform, Gpu:
        #[ignore = "needs a GPU and MPS"]
        p2p_links_conform on P2p,
        #[ignore = "needs a GPU and MPS"]
        shared_buffers_conform on Shared,
        #[ignore = "needs a GPU and MPS"]
        host_links_conform on Host,
        #[ignore = "needs a GPU and MPS"]
        tcp_links_conform on Tcp,
        #[ignore = "needs a GPU and MPS"]
        mixed_links_conform on Mixed,
    );

    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn without_automatic_mapping_calls_are_direct_only_while_all_buffers_are_registered() {
        const BYTES: usize = 256 << 20;
        let (backend, links) = (Backend::Gpu, Some(Links::P2p));
        let setup = Scope { backend, links }.setup(PROCESSES, Source::Any, None);
        let case = Case::new(Collective::AllReduce, 1 << 22);
        as_job(PROCESSES, || {
            let mut team = Team::new(backend, &setup);
            let mut seeds = 0..;
            let mut vetoes_after_a_call = |team: &mut Team| {
                let trial = case.trial(&setup, seeds.next().unwrap());
                assert_eq!(team.run(slice::from_ref(&trial)), Ok(()));
                team.ranks[0].staged_calls()
            };
            let protocol = |team: &Team| {
                let address = team.arena.address(0, 0);
                let call = Call {
                    input: address,
                    output: address,
                    ..case.call(0)
                };
                team.ranks[0].explain(&call).unwrap().protocol
            };
            assert_eq!(vetoes_after_a_call(&mut team), 1);
            assert_eq!(protocol(&team), Protocol::Simple);
            // New memory may get the old address, where peers must not find the old pages.
            for round in 1..4 {
                team.arena = Arena::new(backend, BYTES);
                let inside = team.arena.address(4096, 0);
                // SAFETY: the arena outlives both, which are dropped below.
                let [first, second] = [inside, inside + 512]
                    .map(|address| unsafe { team.ranks[0].register(address, 1024) }.unwrap());
                assert_eq!(vetoes_after_a_call(&mut team), round);
                assert_eq!(protocol(&team), Protocol::Direct);
                drop(first);
                assert_eq!(vetoes_after_a_call(&mut team), round);
                let kept = Some(second).filter(|_| own_rank() != Some(2));
                assert_eq!(vetoes_after_a_call(&mut team), round + 1);
                drop(kept);
            }
        });
    }
}
