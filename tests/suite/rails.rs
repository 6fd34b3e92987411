//! The built-ins on several nodes of several ranks, and which of them the defaults take.

use fastrand::Rng;
use oxccl::algorithms::Algorithm;
use oxccl::{Collective, Communicator, Protocol, Settings, UniqueId};
use oxccl_tests::wire::Interface;
use oxccl_tests::{
    Case, Links, Routing, Setup, Source, local_settings, pass_in_processes, run_own_part,
};

use crate::network::{on_node, send};
use crate::processes::{conform_with, on_threads};

#[test]
fn three_nodes_of_two_ranks_conform() {
    conform_with(6, &[Protocol::Simple], |rank| on_node(rank % 3));
}

/// These are the fewest nodes of 8 on which the parts cross three times.
#[test]
fn strides_serve_four_nodes_of_eight_ranks() {
    for protocol in [Protocol::Simple, Protocol::Direct] {
        let mut setup = Setup::forced(32, Algorithm::Hierarchical, protocol);
        setup.buffer_bytes = Some(8192);
        let cases = [Collective::Broadcast, Collective::Reduce]
            .map(|it| [3, 200_001].map(|count| Case::new(it, count).with_root(13)));
        let trials = Vec::from_iter(cases.iter().flatten().map(|it| it.trial(&setup, 1)));
        let id = UniqueId::new(&local_settings()).unwrap();
        on_threads(0..setup.ranks, |rank| {
            let mut settings = setup.settings();
            Links::Tcp.apply(rank / 8, &mut settings);
            settings.timeout = local_settings().timeout;
            let mut joined = Communicator::join_host(&id, rank, setup.ranks, &settings).unwrap();
            run_own_part(&mut joined, trials.clone()).unwrap();
        });
    }
}

/// On 9 nodes of 8, a link across rails has FIFOs for 28 of the 32 blocks.
#[test]
#[ignore = "takes hundreds of threads, and 10,000 descriptors"]
fn calls_across_rails_take_fewer_blocks_among_72_ranks() {
    let setup = Setup::new(72, Source::Any, None);
    let variables = [
        ("NCCL_ALGO", "AllPairs;AllReduce:Hierarchical"),
        ("NCCL_MIN_CTAS", "32"),
    ];
    let along = Case::new(Collective::AllReduce, 5001);
    let across = Case::new(Collective::AllToAll, 101);
    let routing = Routing::random(72, 100, 4, &mut Rng::with_seed(1));
    let [first, second] = [along, across].map(|it| it.trial(&setup, 1));
    let trials = vec![first.clone(), second, routing.trial(1), first];
    let id = UniqueId::new(&local_settings()).unwrap();
    on_threads(0..setup.ranks, |rank| {
        let mut settings = Settings::from_pairs(variables).unwrap();
        Links::Tcp.apply(rank % 9, &mut settings);
        (settings.cpu_blocks, settings.timeout) = (Some(32), 4 * local_settings().timeout);
        let mut joined = Communicator::join_host(&id, rank, setup.ranks, &settings).unwrap();
        let blocks = |case: Case| joined.explain(&case.call(rank)).unwrap().blocks;
        assert_eq!([along, across].map(blocks), [32, 28]);
        let closed = joined.memory_bytes();
        run_own_part(&mut joined, trials.clone()).unwrap();
        let opened = joined.memory_bytes() - closed;
        assert!(opened < 1400 << 20, "{opened}");
    });
}

/// The algorithm for each collective and count, on three nodes of two ranks. Only rank 3 has the
/// `variables`.
fn choices(variables: &[(&str, &str)], calls: &[(Collective, usize)]) -> Vec<String> {
    let id = UniqueId::new(&local_settings()).unwrap();
    let mut all = on_threads(0..6, |rank| {
        let own = variables.iter().copied().filter(|_| rank == 3);
        let (mut settings, place) = (Settings::from_pairs(own).unwrap(), on_node(rank / 2));
        (settings.host_id, settings.timeout) = (place.host_id, place.timeout);
        (settings.interfaces, settings.verbs) = (place.interfaces, place.verbs);
        let joined = Communicator::join_host(&id, rank, 6, &settings).unwrap();
        let choice =
            |&(collective, count)| joined.explain(&Case::new(collective, count).call(rank));
        Vec::from_iter(calls.iter().map(|call| choice(call).unwrap().algorithm))
    });
    assert!(all.iter().all(|own| *own == all[0]), "{all:?}");
    all.swap_remove(0)
}

fn sends_a_surplus(algorithm: &String) -> bool {
    matches!(&**algorithm, "allpairs" | "oneshot")
}

#[test]
fn only_tiny_calls_send_more_than_they_need() {
    use Collective::*;
    let collectives = [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce];
    assert!(
        choices(&[], &collectives.map(|it| (it, 1)))
            .iter()
            .any(sends_a_surplus)
    );
    let sizes = |it| [1 << 15, 1 << 18, 1 << 24].map(|count| (it, count));
    let larger = choices(&[], collectives.map(sizes).as_flattened());
    assert!(!larger.iter().any(sends_a_surplus), "{larger:?}");
}

#[test]
fn one_ranks_ban_on_crossing_rails_holds_for_all_unless_nothing_else_is_allowed() {
    let collectives = Collective::ALL
        .into_iter()
        .filter(|&it| it != Collective::Custom);
    let calls = Vec::from_iter(collectives.flat_map(|it| [(it, 1), (it, 1 << 24)]));
    let ban = ("NCCL_CROSS_NIC", "0");
    let chosen = choices(&[ban], &calls);
    assert!(!chosen.contains(&"allpairs".into()), "{chosen:?}");
    let forced = choices(&[ban, ("NCCL_ALGO", "AllPairs")], &calls);
    assert!(forced.iter().all(|it| it == "allpairs"), "{forced:?}");
}

mod wire {
    use super::*;

    /// Each node prefers another of its devices, and devices reach only their own switch.
    #[test]
    #[ignore = "needs OXCCL_TEST_WIRE"]
    fn rails_that_do_not_connect_carry_every_call() {
        pass_in_processes(4, 1, |mut place| {
            let devices = [
                "rate=4000, rate=3000 switch=1",
                "rate=3000, rate=4000 switch=1",
            ];
            let mut settings = Interface::Plugin.settings(place.rank / 2, devices[place.rank / 2]);
            settings.keeps_rails = true;
            let mut rank = place.join(&settings).unwrap();
            let setup = Setup::new(4, Source::Any, None);
            for collective in Collective::ALL {
                if collective != Collective::Custom {
                    let trial = Case::new(collective, 100_003).with_root(1).trial(&setup, 1);
                    run_own_part(&mut rank, vec![trial]).unwrap();
                }
            }
            send(&mut rank, 0, &[2, 3], 300_000).unwrap();
            let sent = [0, 1].map(|device| Interface::Plugin.bytes_sent(device));
            assert!(sent[0] > 400_000 && sent[1] == 0, "{sent:?}");
        });
    }
}
