//! Ranks that leave in good order.

use std::thread;
use std::time::Duration;

use oxccl::{Collective, Error};
use oxccl_tests::{
    Backend, Case, Grouping, Links, Message, Setup, Source, Trial, in_processes, local_settings,
    run_own_part_on,
};

/// Rank 0 sends to rank 1 and leaves. Rank 2 sends to rank 1 much later, and then both need rank 0.
fn only_a_call_that_needs_the_departed_rank_fails(backend: Backend, links: Links) {
    let failed = in_processes(3, 1, |mut place| {
        let mut settings = local_settings();
        links.apply(place.rank, &mut settings);
        let mut rank = place.join_on(backend, &settings).unwrap();
        let mut run = |trial| run_own_part_on(backend, &mut rank, vec![trial]);
        let setup = Setup::new(3, Source::Any, None);
        let all_reduce = || Case::new(Collective::AllReduce, 1000).trial(&setup, 1);
        run(all_reduce()).unwrap();
        if place.rank == 2 {
            thread::sleep(Duration::from_secs(3));
        }
        let messages = [0, 2].map(|from| Message {
            from,
            to: 1,
            bytes: 8,
            shifted: false,
        });
        run(Trial::of_messages(3, &messages, Grouping::Together, 1)).unwrap();
        if place.rank > 0 {
            let error = run(all_reduce()).unwrap_err();
            let text = error.to_string();
            assert!(matches!(error, Error::Timeout { culprit: 0, .. }), "{text}");
            assert!(text.contains("without making the call; rank "), "{text}");
            assert!(
                text.ends_with("collective 2, all_reduce(1000 x float, sum)"),
                "{text}"
            );
        }
    });
    assert_eq!(failed, []);
}

#[test]
fn over_host_links() {
    only_a_call_that_needs_the_departed_rank_fails(Backend::Host, Links::Host);
}

#[test]
fn over_tcp_links() {
    only_a_call_that_needs_the_departed_rank_fails(Backend::Host, Links::Tcp);
}

mod gpu_mps {
    use super::*;

    #[test]
    #[ignore = "needs a GPU and MPS"]
    fn over_p2p_links() {
        only_a_call_that_needs_the_departed_rank_fails(Backend::Gpu, Links::P2p);
    }
}
