//! The schedule that a plan becomes.

use std::collections::BTreeMap;

use oxccl_algorithms::dataflow::{Dataflow, Origin, ValueId};
use oxccl_algorithms::tools::{Dialect, export};
use oxccl_algorithms::{Rank, Verified, verify};

use super::sketch::Sketch;
use super::{load, samples};

fn lowered(sketch: &Sketch) -> Verified {
    load(&sketch.json()).unwrap_or_else(|refusal| panic!("{refusal}"))
}

/// How a value is made, with `<` before what another rank sent. A sum's two terms are sorted.
fn formula(flow: &Dataflow, id: ValueId) -> String {
    let value = flow.values[id.index()];
    match value.origin {
        Origin::Input(chunk) => format!("{}i{chunk}", value.rank),
        Origin::Received(sent) => format!("{}<{}", value.rank, formula(flow, sent)),
        Origin::Sum(a, b) => {
            let mut terms = [a, b].map(|term| formula(flow, term));
            terms.sort();
            format!("({})", terms.join(" + "))
        }
        other => format!("{other:?}"),
    }
}

fn outputs(verified: &Verified, rank: usize) -> Vec<String> {
    let flow = verified.dataflow();
    Vec::from_iter(
        flow.outputs[rank]
            .iter()
            .map(|it| it.map_or("-".into(), |it| formula(flow, it))),
    )
}

/// The chunks that each rank sends to each other.
fn payload(verified: &Verified) -> Vec<((u32, u32), u32)> {
    let mut payload = BTreeMap::new();
    for (rank, program) in (0..).zip(&verified.schedule().programs) {
        for block in &program.blocks {
            for step in block.steps.iter().filter(|step| step.kind.sends()) {
                *payload.entry((rank, block.send.unwrap().0)).or_default() += step.count;
            }
        }
    }
    payload.into_iter().collect()
}

#[test]
fn sums_keep_their_order_and_their_rank() {
    let first = |sketch: Sketch, rank| outputs(&lowered(&sketch), rank).remove(0);
    assert_eq!(
        first(samples::read_reduce(), 2),
        "2<((0<1i0 + 0i0) + 0<2i0)"
    );
    // Packets come before the plain source.
    assert_eq!(first(samples::packets(), 0), "((0<1i0 + 0<2i0) + 0i0)");
    assert_eq!(
        first(samples::port_packets(), 0),
        "0<1<(2<(1<0i0 + 1i0) + 2i0)"
    );
    assert_eq!(
        outputs(&lowered(&samples::switch()), 0)[2],
        "0<((2<0i2 + 2<1i2) + 2i2)"
    );
}

#[test]
fn each_pair_keeps_its_payload() {
    assert_eq!(
        payload(&lowered(&samples::port_ring())),
        [((0, 1), 2), ((1, 2), 2), ((2, 0), 2)]
    );
    let broadcast = lowered(&samples::broadcast());
    assert_eq!(payload(&broadcast), [((1, 0), 2), ((1, 2), 2)]);
    assert_eq!(broadcast.root(), Some(Rank(1)));

    let mut wasteful = samples::pipelined();
    let round = &mut wasteful.ops[0][0][3].inner;
    round.insert(0, round[0].clone());
    assert_eq!(payload(&lowered(&wasteful)), [((0, 1), 2), ((1, 0), 1)]);
}

#[test]
fn chunks_are_divided_only_where_their_slices_flow_apart() {
    assert_eq!(lowered(&samples::read_reduce()).schedule().chunks, 3);
    let programs = [
        "rlxwait 1 2; nop; put i0 > 1i0; put i0 > 2i0 0/3; nop; signal 1 2",
        "rlxsignal 0; rlxwait 2; wait 0; nop; put i0 > 2i0 1/3; put i0 > 2i0 2/3; nop; signal 2",
        "rlxsignal 0 1; wait 0 1",
    ];
    let split = lowered(&Sketch::new("broadcast", 3, [1, 1, 0], |rank, _, _| {
        programs[rank].into()
    }));
    assert_eq!(outputs(&split, 2), ["2<0i0", "2<1<0i1", "2<1<0i2"]);
    assert_eq!(payload(&split), [((0, 1), 3), ((0, 2), 1), ((1, 2), 2)]);
}

#[test]
fn it_declares_the_placement_of_the_plan_and_is_right_in_both() {
    for sketch in samples::all() {
        let mut schedule = lowered(&sketch).schedule().clone();
        assert_eq!(
            (schedule.in_place, schedule.out_of_place),
            (sketch.in_place, !sketch.in_place)
        );
        (schedule.in_place, schedule.out_of_place) = (true, true);
        verify(schedule).unwrap();
    }
}

#[test]
fn a_custom_plan_means_what_its_operations_do() {
    let custom =
        |program: &'static str| Sketch::new("custom", 1, [3, 3, 1], move |_, _, _| program.into());
    let swap = custom("copy i0 > s0; copy i1 > i0; copy s0 > i1; re i2 i0 > i2");
    assert_eq!(outputs(&lowered(&swap), 0), ["0i1", "0i0", "(0i1 + 0i2)"]);
    let shift = custom("copy o0 > o1; re o0 i0 > o0").apart();
    assert_eq!(
        outputs(&lowered(&shift), 0),
        ["(0i0 + PriorOutput(0))", "PriorOutput(0)", "-"]
    );
}

#[test]
fn many_chunks_for_one_peer_fit_the_fifos_of_msccl() {
    let plan = Sketch::new("allgather", 2, [20, 40, 0], |rank, peer, _| {
        let own = 20 * rank;
        format!(
            "rlxsignal {peer}; rlxwait {peer}; nop; put i0 > {peer}o{own} x20; nop; \
             signal {peer}; wait {peer}"
        )
    });
    assert_eq!(export(&lowered(&plan), Dialect::Azure, 1 << 30).err(), None);
}
