//! Grouped sends and receives.

use std::slice;

use fastrand::Rng;
use oxccl::{Collective, Direction, Protocol, Transfer};
use oxccl_tests::{Case, Failures, Grouping, Message, Scope, Setup, Source, Team, Trial};

on_both_backends!(
    a_ring_of_each_size,
    uneven_all_to_all,
    many_messages_in_any_order_and_grouping,
    short_direct_and_staged_messages_share_their_links,
    long_groups_follow_each_other,
    bystanders_take_no_part,
    mixed_with_collectives,
);

/// Messages between random ranks, a rank and itself included, of up to `2^longest` bytes.
pub fn random_messages(ranks: usize, count: usize, longest: u32, rng: &mut Rng) -> Vec<Message> {
    let message = |_| {
        let bound = 1 << rng.u32(..=longest);
        Message {
            from: rng.usize(..ranks),
            to: rng.usize(..ranks),
            bytes: rng.usize(..=bound),
            shifted: rng.bool(),
        }
    };
    (0..count).map(message).collect()
}

/// Each rank sends to the next.
pub fn ring(ranks: usize, bytes: usize, shifted: bool) -> Vec<Message> {
    let message = |from| Message {
        from,
        to: (from + 1) % ranks,
        bytes,
        shifted,
    };
    (0..ranks).map(message).collect()
}

/// Runs each list of messages on a team with the default blocks, and on one with a single block.
fn run_each(
    scope: Scope,
    rank_counts: &[usize],
    lists: impl Fn(usize, &mut Rng) -> Vec<(Vec<Message>, Grouping)>,
) {
    scope.backend.compile_ahead(&[]);
    let (mut rng, mut failures) = (Rng::with_seed(1), Failures::default());
    for ranks in scope.ranks(rank_counts) {
        let trial =
            |(list, grouping): (Vec<_>, _), seed| Trial::of_messages(ranks, &list, grouping, seed);
        let lists = lists(ranks, &mut rng).into_iter();
        let trials: Vec<Trial> = lists.map(|list| trial(list, rng.u64(..))).collect();
        for blocks in [None, Some(1)] {
            let mut team = Team::new(
                scope.backend,
                &Setup {
                    blocks,
                    ..scope.setup(ranks, Source::Any, None)
                },
            );
            for trial in &trials {
                failures.note(team.run(slice::from_ref(trial)));
            }
        }
    }
    failures.finish();
}

pub fn a_ring_of_each_size(scope: Scope) {
    run_each(scope, &[1, 2, 3, 8], |ranks, _| {
        let sizes = [
            0,
            1,
            7,
            16,
            1000,
            2048,
            2049,
            65_537,
            256 << 10,
            (256 << 10) + 1,
            3_000_017,
        ];
        let longest = (ranks == 2).then_some((20 << 20) + 5);
        let sizes = sizes.into_iter().chain(longest);
        let rings =
            sizes.flat_map(|bytes| [false, true].map(|shifted| ring(ranks, bytes, shifted)));
        rings.map(|list| (list, Grouping::Together)).collect()
    });
}

pub fn uneven_all_to_all(scope: Scope) {
    run_each(scope, &[2, 4, 7, 8], |ranks, rng| {
        let mut exchange = |longest| {
            let mut list = random_messages(ranks, ranks * ranks, longest, rng);
            for (index, message) in list.iter_mut().enumerate() {
                (message.from, message.to) = (index / ranks, index % ranks);
            }
            (list, Grouping::Together)
        };
        [4, 12, 17, 21].map(&mut exchange).to_vec()
    });
}

pub fn many_messages_in_any_order_and_grouping(scope: Scope) {
    run_each(scope, &[1, 2, 3, 8], |ranks, rng| {
        let mut lists = Vec::new();
        for (count, longest) in [(5, 20), (9, 10), (40, 20), (700, 13)] {
            for grouping in [Grouping::Together, Grouping::Split] {
                // One thread launches all of a rank's groups before the next rank's first.
                let count = if grouping == Grouping::Split {
                    count.min(150)
                } else {
                    count
                };
                lists.push((random_messages(ranks, count, longest, rng), grouping));
            }
        }
        lists
    });
}

/// Staged messages wrap their rings, and leave some channels without a part.
fn short_direct_and_staged_messages_share_their_links(scope: Scope) {
    scope.backend.compile_ahead(&[]);
    let mut rng = Rng::with_seed(3);
    for blocks in [None, Some(1)] {
        let setup = scope.setup(3, Source::Any, None);
        let mut team = Team::new(scope.backend, &Setup { blocks, ..setup });
        for denied in [0, 1, 0] {
            (team.ranks.iter_mut()).for_each(|it| it.allow_direct_access(it.rank() != denied));
            let mut list = random_messages(3, 12, 18, &mut rng);
            for bytes in [300_000, 262_145, 1 << 20, 5_000_003] {
                list.extend(ring(3, bytes, rng.bool()));
            }
            rng.shuffle(&mut list);
            let trial = Trial::of_messages(3, &list, Grouping::Together, rng.u64(..));
            team.run(&[trial]).unwrap_or_else(|fault| panic!("{fault}"));
        }
        let receive = Transfer {
            direction: Direction::Recv,
            peer: 1,
            address: 1 << 20,
            bytes: 1 << 20,
        };
        let choice = team.ranks[0].explain_transfers(&[receive]);
        assert_eq!(choice.protocol, Protocol::Simple);
    }
}

/// A group that sends over 16 MiB counts each message's batches, and the next group has the same counters.
fn long_groups_follow_each_other(scope: Scope) {
    run_each(scope, &[3], |ranks, rng| {
        let mut group = |longest| {
            let mut list = random_messages(ranks, ranks * ranks, 0, rng);
            for (index, message) in list.iter_mut().enumerate() {
                (message.from, message.to) = (index / ranks, index % ranks);
                message.bytes = [longest, 262_145, 5_000_003][index % ranks];
            }
            list.extend(random_messages(ranks, 2, 20, rng));
            rng.shuffle(&mut list);
            (list, Grouping::Together)
        };
        [12 << 20, (12 << 20) + 1, 13_000_001]
            .map(&mut group)
            .to_vec()
    });
}

pub fn bystanders_take_no_part(scope: Scope) {
    run_each(scope, &[4], |_, _| {
        let one_way = |(from, to, bytes)| {
            vec![Message {
                from,
                to,
                bytes,
                shifted: false,
            }]
        };
        let lists = [(3, 1, 100), (3, 1, 1 << 20), (0, 3, 50_000), (3, 1, 8)].map(one_way);
        lists.map(|list| (list, Grouping::Together)).to_vec()
    });
}

pub fn mixed_with_collectives(scope: Scope) {
    let (setup, mut rng) = (scope.setup(4, Source::Any, None), Rng::with_seed(2));
    let collectives = Collective::ALL
        .into_iter()
        .filter(|&each| each != Collective::Custom);
    let cases =
        collectives.flat_map(|each| [10, 3000, 100_000].map(|count| Case::new(each, count)));
    let cases: Vec<Case> = cases.collect();
    let mut trials = Vec::new();
    for case in &cases {
        let messages = random_messages(setup.ranks, 6, 19, &mut rng);
        trials.push(case.varied(&mut rng).trial(&setup, rng.u64(..)));
        trials.push(Trial::of_messages(
            setup.ranks,
            &messages,
            Grouping::Split,
            rng.u64(..),
        ));
    }
    scope.backend.compile_ahead(&[(setup.clone(), cases)]);
    Team::new(scope.backend, &setup)
        .run(&trials)
        .unwrap_or_else(|fault| panic!("{fault}"));
}
