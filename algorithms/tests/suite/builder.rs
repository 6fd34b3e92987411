//! The builder as a user meets it.

#[path = "../../examples/halving_doubling.rs"]
#[expect(dead_code, reason = "its `main` is not called here")]
mod example;

use oxccl_algorithms::dataflow::Origin;
use oxccl_algorithms::{Builder, Chunk, Collective, Placement, Verdict};
use proptest::prelude::*;

use crate::fixture::seeded;
use crate::meaning::formulas;

#[test]
fn halving_and_doubling_is_right_and_moves_the_least_data() {
    for ranks in [2, 4, 8, 32] {
        let verified = example::halving_doubling(ranks).unwrap();
        assert_eq!(verified.schedule().placements().count(), 2);
        let values = verified.dataflow().values.iter();
        let transfers = values.filter(|value| matches!(value.origin, Origin::Received(_)));
        assert_eq!(transfers.count() as u32, 2 * ranks * (ranks - 1));
    }
    let message = example::halving_doubling(6).unwrap_err().to_string();
    assert!(message.contains("halving_doubling.rs:"), "{message}");
    assert!(
        message.ends_with("rank 6's i[4] does not exist"),
        "{message}"
    );
}

#[test]
fn mistakes_are_errors() {
    let (input, output) = (Chunk::input, Chunk::output);
    for (ranks, chunks, [src, local, dst], expected) in [
        (0, 1, [input(0, 0); 3], "1 to 65536 ranks, not 0"),
        (u32::MAX, 1, [input(0, 0); 3], "1 to 65536 ranks"),
        (2, 0, [input(0, 0); 3], "at least 1"),
        (2, u32::MAX, [input(0, 0); 3], "above the limit"),
        (
            2,
            1,
            [input(0, u32::MAX); 3],
            "i[4294967295] does not exist",
        ),
        (2, 1, [input(0, 1); 3], "the input has 1 chunks"),
        (
            2,
            1,
            [input(0, 0), input(0, 0), output(1, 0)],
            "local term is on rank 0",
        ),
        (
            2,
            1,
            [input(0, 0), input(1, 0), output(1, 0)],
            "out of place, rank 0's o[0] is never",
        ),
    ] {
        let mut builder = Builder::new(ranks);
        builder.add(src, local, dst);
        let refusal = builder
            .build("", Collective::AllReduce, chunks)
            .unwrap_err();
        assert!(refusal.to_string().contains(expected), "{refusal}");
    }
}

#[test]
fn a_schedule_declares_the_placements_that_it_is_right_in() {
    let placements = |sum: fn(u32, u32) -> Chunk, rounds: bool| {
        let mut builder = Builder::new(2);
        for (rank, peer) in [(0, 1), (1, 0)] {
            builder.add(Chunk::input(peer, 0), Chunk::input(rank, 0), sum(rank, 0));
            if rounds {
                builder.end_round();
            }
        }
        let verified = builder.build("", Collective::AllReduce, 1).unwrap();
        Vec::from_iter(verified.schedule().placements())
    };
    assert_eq!(placements(Chunk::input, false), [Placement::InPlace]);
    assert_eq!(placements(Chunk::output, true), [Placement::OutOfPlace]);
}

const RANKS: u32 = 3;
const CHUNKS: u32 = 2;

/// A rank, a buffer and an index.
type Place = (u32, usize, u32);

fn chunk((rank, buffer, index): Place) -> Chunk {
    [Chunk::input, Chunk::output, Chunk::scratch][buffer](rank, index)
}

/// The initial chunks in a formula.
fn terms(formula: &str) -> Vec<String> {
    let bare = formula.replace(['(', ')', '>'], "");
    let mut terms: Vec<_> = bare.split('+').map(String::from).collect();
    terms.sort();
    terms
}

proptest! {
    #![proptest_config(seeded(1500))]

    /// Against a model that only knows the rule for rounds.
    #[test]
    fn any_program_means_what_its_calls_say(
        calls in prop::collection::vec(([0..RANKS, 0..RANKS], [0..3usize, 0..3, 0..3], [0..CHUNKS, 0..CHUNKS, 0..CHUNKS], any::<bool>(), 0..6), 1..12)
    ) {
        let mut builder = Builder::new(RANKS);
        let mut memory = std::collections::HashMap::<Place, String>::new();
        let initial = |(rank, buffer, index): Place| match buffer {
            2 => "?".to_owned(),
            _ => format!("r{rank}{}{index}", ["i", "o"][buffer]),
        };
        let mut arrivals = Vec::new();
        let last = calls.len() - 1;
        for (number, ([from, to], buffers, indices, adds, ending)) in calls.into_iter().enumerate() {
            let [src, local, dst] = [0, 1, 2].map(|n| ([from, to, to][n], buffers[n], indices[n]));
            match adds {
                true => builder.add(chunk(src), chunk(local), chunk(dst)),
                false => builder.copy(chunk(src), chunk(dst)),
            }
            let sent = memory.get(&src).cloned().unwrap_or(initial(src));
            let mut due = vec![(sent, adds.then_some(local), dst)];
            if from != to {
                arrivals.append(&mut due);
            }
            match ending {
                0 => builder.end_channel(),
                1 | 2 => builder.end_round(),
                _ => {}
            }
            if ending <= 2 || number == last {
                due.append(&mut arrivals);
            }
            for (sent, local, dst) in due {
                let term = local.map(|at| memory.get(&at).cloned().unwrap_or(initial(at)));
                memory.insert(dst, term.map_or(sent.clone(), |term| format!("{sent}+{term}")));
            }
        }
        let verified = builder.build("", Collective::Custom, CHUNKS);
        prop_assert_eq!(verified.as_ref().err().map(|refusal| refusal.verdict()), None::<Verdict>);
        for (rank, outputs) in (0..).zip(formulas(verified?.dataflow())) {
            for (index, found) in (0..).zip(outputs) {
                let place = (rank, 1, index);
                let expected = memory.get(&place).cloned().unwrap_or(initial(place));
                prop_assert_eq!(terms(&found.replace('-', &initial(place))), terms(&expected));
            }
        }
    }
}
