//! Tuner plugins, with the one in `tests/plugin`.

use oxccl::algorithms::Algorithm;
use oxccl::{Allowed, Collective, Communicator, Family, Protocol, Settings};
use oxccl_tests::Case;

use crate::network::on_node;
use crate::plugin::{build_plugin, in_pair};
use crate::processes::all_reduce;

/// The count of float32 from which the tuner wants a ring. It lies within a class of counts.
const LIMIT: usize = 300_001;

fn tuned(node: usize, version: u32, limit: usize, fails: bool) -> Settings {
    let bytes = limit * size_of::<f32>();
    let macros = [
        &format!("VERSION={version}"),
        &format!("LIMIT={bytes}"),
        "FAIL",
    ];
    let variant = format!("tuner-{version}-{limit}-{fails}");
    let mut settings = on_node(node);
    settings.tuner_plugin = Some(build_plugin(
        include_str!("../plugin/tuner.c"),
        &variant,
        &macros[..2 + usize::from(fails)],
    ));
    settings
}

fn choice(rank: &Communicator, collective: Collective, count: usize) -> (String, Protocol, u32) {
    let choice = rank
        .explain(&Case::new(collective, count).call(rank.rank()))
        .unwrap();
    (choice.algorithm, choice.protocol, choice.blocks)
}

/// What two ranks choose for a short and a long call.
fn choices(settings: [Settings; 2], collective: Collective) -> Vec<[(String, Protocol, u32); 2]> {
    in_pair(settings, |rank| {
        let mut rank = rank.unwrap();
        all_reduce(&mut rank, 1).unwrap();
        [LIMIT - 1, LIMIT].map(|count| choice(&rank, collective, count))
    })
}

#[test]
fn all_ranks_follow_rank_0s_tuner_to_the_byte_in_every_version() {
    let wanted = [("tree", 3), ("ring", 2)].map(|it| (it.0.to_owned(), Protocol::Simple, it.1));
    for version in 2..=6 {
        let other = if version % 2 == 0 {
            tuned(1, 4, 1, false)
        } else {
            on_node(1)
        };
        let all = choices(
            [tuned(0, version, LIMIT, false), other],
            Collective::AllReduce,
        );
        assert_eq!(all, [wanted.clone(), wanted.clone()], "v{version}");
    }
}

#[test]
fn a_tuner_that_fails_or_has_no_usable_advice_changes_nothing() {
    let mut absent = on_node(0);
    absent.tuner_plugin = Some("absent".into());
    for (settings, collective) in [
        (absent, Collective::AllReduce),
        (tuned(0, 4, LIMIT, true), Collective::AllReduce),
        (tuned(0, 4, LIMIT, false), Collective::AllGather),
        (tuned(0, 2, LIMIT, false), Collective::Broadcast),
    ] {
        let usual = choices([0, 1].map(on_node), collective);
        assert_eq!(choices([settings, on_node(1)], collective), usual);
    }
}

#[test]
fn settings_limit_a_tuner() {
    let mut settings = [tuned(0, 5, LIMIT, false), on_node(1)];
    for settings in &mut settings {
        settings.algorithms = Allowed::only(&[Family::BuiltIn(Algorithm::Ring)]);
        settings.max_blocks = Some(1);
    }
    for (algorithm, _, blocks) in choices(settings, Collective::AllReduce).concat() {
        assert_eq!((&*algorithm, blocks), ("ring", 1));
    }
}
