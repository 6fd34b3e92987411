//! The data flow and the notes of accepted schedules.

use oxccl_algorithms::Rank;
use oxccl_algorithms::dataflow::{Dataflow, Origin, ValueId};

use crate::fixture::{PAIR, check, sketch};

/// A formula for each output chunk of each rank.
pub fn formulas(flow: &Dataflow) -> Vec<Vec<String>> {
    fn formula(flow: &Dataflow, id: ValueId) -> String {
        let value = flow.values[id.index()];
        match value.origin {
            Origin::Input(chunk) => format!("r{}i{chunk}", value.rank),
            Origin::PriorOutput(chunk) => format!("r{}o{chunk}", value.rank),
            Origin::Undefined => "?".into(),
            Origin::Received(sent) => format!(">{}", formula(flow, sent)),
            Origin::Sum(a, b) => format!("({}+{})", formula(flow, a), formula(flow, b)),
        }
    }
    let output = |id: &Option<ValueId>| id.map_or("-".into(), |id| formula(flow, id));
    let ranks = flow.outputs.iter();
    ranks
        .map(|chunks| chunks.iter().map(output).collect())
        .collect()
}

#[test]
fn sums_keep_their_order_and_transfers_their_ranks() {
    let verified = check(PAIR).unwrap();
    let flow = verified.dataflow();
    assert_eq!(formulas(flow), [["(r0i0+>r1i0)"], ["(>r0i0+r1i0)"]]);
    assert_eq!(flow.values.len(), 6);
}

#[test]
fn an_in_place_gather_keeps_the_untouched_input_and_hides_other_outputs() {
    let header = "coll='gather' nchunksperloop='2' inplace='1'";
    let ranks: [&[&str]; 2] = [&["1 -1 0: cpy i0 o1; s o1 -"], &["-1 0 0: r - o0"]];
    let verified = check(&sketch(header, &ranks)).unwrap();
    assert_eq!(verified.root(), Some(Rank(1)));
    assert_eq!(
        formulas(verified.dataflow()),
        [["-", "-"], [">r0i0", "r1i0"]]
    );
}

#[test]
fn a_custom_schedule_means_what_its_steps_do() {
    let steps = ["-1 -1 0: re i0 o0; cpy s0 o1; cpy o2 i0"];
    for (in_place, expected) in [(0, ["(r0o0+r0i0)", "?", "-"]), (1, ["r0i2", "?", "r0i2"])] {
        let header = format!("coll='custom' nchunksperloop='3' inplace='{in_place}'");
        let verified = check(&sketch(&header, &[&steps])).unwrap();
        assert_eq!(formulas(verified.dataflow()), [expected]);
    }
}

#[test]
fn oddities_get_notes() {
    let header = "coll='custom' nchunksperloop='3' inplace='1' minBytes='9' maxBytes='9'";
    let sender = ["1 -1 0: s i0 - x2; cpy i0 o1 x2; nop - -; cpy s0 o0"];
    let verified = check(&sketch(header, &[&sender, &["-1 0 0: r - s0 x2"]])).unwrap();
    assert_eq!(verified.dataflow().idle_transfers, [(Rank(0), Rank(1)); 2]);
    assert_eq!(formulas(verified.dataflow())[0], ["?", "r0i0", "r0i1"]);
    let expected = [
        "no size lies between",
        "transferred chunks that reach no output: 2",
        "uninitialised scratch of rank 0",
        "line 6: rank 0 block 0 step 2 (nop) has hasdep=1",
        "line 5: rank 0 block 0 step 1 (cpy) writes chunks that it also reads",
    ];
    assert_eq!(verified.notes().len(), expected.len());
    for (note, start) in verified.notes().iter().zip(expected) {
        assert!(note.to_string().starts_with(start), "{note}");
    }
}
