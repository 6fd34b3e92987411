//! The built-ins on several nodes of several ranks, and which of them the defaults take.

use oxccl::{Collective, Communicator, Protocol, Settings, UniqueId};
use oxccl_tests::{Case, local_settings};

use crate::network::on_node;
use crate::processes::{conform_with, on_threads};

#[test]
fn three_nodes_of_two_ranks_conform() {
    conform_with(6, &[Protocol::Simple], |rank| on_node(rank % 3));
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

fn talks_to_all(algorithm: &String) -> bool {
    matches!(&**algorithm, "allpairs" | "oneshot")
}

#[test]
fn only_tiny_calls_send_more_than_they_need() {
    use Collective::*;
    let collectives = [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce];
    assert!(
        choices(&[], &collectives.map(|it| (it, 1)))
            .iter()
            .any(talks_to_all)
    );
    let sizes = |it| [1 << 15, 1 << 18, 1 << 24].map(|count| (it, count));
    let larger = choices(&[], collectives.map(sizes).as_flattened());
    assert!(!larger.iter().any(talks_to_all), "{larger:?}");
}

#[test]
fn one_ranks_ban_on_crossing_rails_holds_for_all_unless_nothing_else_is_allowed() {
    let collectives = Collective::ALL
        .into_iter()
        .filter(|&it| it != Collective::Custom);
    let calls = Vec::from_iter(collectives.flat_map(|it| [(it, 1), (it, 1 << 24)]));
    let ban = ("NCCL_CROSS_NIC", "0");
    let chosen = choices(&[ban], &calls);
    assert!(!chosen.iter().any(talks_to_all), "{chosen:?}");
    let forced = choices(&[ban, ("NCCL_ALGO", "AllPairs")], &calls);
    assert!(forced.iter().all(|it| it == "allpairs"), "{forced:?}");
}
