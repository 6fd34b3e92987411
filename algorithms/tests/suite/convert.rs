//! Repairs, FIFO needs, and files for other runtimes.

use oxccl_algorithms::tools::{Dialect, export, fifo_slots, repair};
use oxccl_algorithms::{Algorithm, Collective, Protocol, Verdict, Verified, verify, xml};
use proptest::prelude::*;

use crate::fixture::{PAIR, any_request, built_in, check, edited, seeded, sketch};
use crate::meaning::formulas;

const GIB: u64 = 1 << 30;
const DIALECTS: [Dialect; 2] = [Dialect::Microsoft, Dialect::Azure];

fn repaired(text: &str) -> Option<Verified> {
    assert_eq!(check(text).unwrap_err().verdict(), Verdict::WrongResult);
    repair(&xml::read(text).unwrap()).map(|repaired| repaired.verified)
}

/// Two ranks that each send `count` chunks before they receive.
fn swap(count: u32) -> Verified {
    let header = format!("coll='allreduce' nchunksperloop='{count}' inplace='0'");
    let steps = |peer| format!("{peer} {peer} 0: s i0 - x{count}; rrc i0 o0 x{count}");
    check(&sketch(&header, &[&[&steps(1)], &[&steps(0)]])).unwrap()
}

#[test]
fn sums_in_the_input_move_to_scratch() {
    let header = "coll='reducescatter' nchunksperloop='2' inplace='0'";
    let first = [
        "1 -1 0: s i1 -",
        "-1 1 0: rrc i0 i0 @0.0",
        "-1 -1 0: cpy i0 o0 @1.0",
    ];
    let second = ["0 0 0: r - s0; re s0 i1; cpy i0 s1 x2; s s1 -; cpy i1 o0"];
    let verified = repaired(&sketch(header, &[&first, &second])).unwrap();
    assert_eq!(
        formulas(verified.dataflow()),
        [["(>r1i0+r0i0)"], ["(r1i1+>r0i1)"]]
    );
}

#[test]
fn copy_elements_become_steps_that_come_first() {
    let header = "coll='allgather' nchunksperloop='2' inplace='0'";
    let text = sketch(
        header,
        &[&["1 1 0: s o0 -; r - o1"], &["0 0 0: s i0 -; r - o0"]],
    );
    let with_copies = |second| {
        let text = text.replacen("</gpu>", "<copy i_off='0' o_off='0'/></gpu >", 1);
        text.replace(
            "</gpu>",
            &format!("<copy i_off='0' o_off='{second}'/></gpu>"),
        )
    };
    let verified = repaired(&with_copies(1)).unwrap();
    assert_eq!(
        formulas(verified.dataflow()),
        [["r0i0", ">r1i0"], [">r0i0", "r1i0"]]
    );
    for wrong in [0, u32::MAX] {
        assert!(repaired(&with_copies(wrong)).is_none());
    }
}

#[test]
fn other_faults_are_not_repaired() {
    assert!(repaired(&edited(&[(14, "rrc", "r")])).is_none());
    // Rank 0 sums in its input, but never writes its output.
    assert!(repaired(&edited(&[(1, "inplace=\"1", "inplace=\"0")])).is_none());
}

#[test]
fn fifo_needs_follow_the_pattern() {
    let slots = |verified: Verified| [u32::MAX, 2, 1].map(|chunks| fifo_slots(&verified, chunks));
    assert_eq!(
        slots(built_in(Algorithm::Ring, Collective::Broadcast, 4)),
        [0; 3]
    );
    assert_eq!(
        slots(built_in(Algorithm::Ring, Collective::AllReduce, 4)),
        [2; 3]
    );
    assert_eq!(slots(swap(5)), [1, 3, 5]);
}

#[test]
fn headers_follow_the_dialect() {
    let mut schedule = built_in(Algorithm::Ring, Collective::ReduceScatter, 2)
        .schedule()
        .clone();
    schedule.name = format!("<\"{}", "é".repeat(200));
    let name = format!("name=\"__{}\"", "é".repeat(30));
    for (max, microsoft, azure) in [(None, 1u64 << 40, 0), (Some(4096), 4097, 4096u64)] {
        schedule.sizes.max = max;
        let verified = verify(schedule.clone()).unwrap();
        let expected = [
            format!(r#"coll="reduce_scatter" inplace="0" minBytes="0" maxBytes="{microsoft}">"#),
            format!(
                r#"coll="reducescatter" inplace="1" outofplace="1" minBytes="0" maxBytes="{azure}">"#
            ),
        ];
        for (dialect, ending) in DIALECTS.into_iter().zip(expected) {
            let text = export(&verified, dialect, GIB).unwrap().xml;
            let header = text.lines().next().unwrap();
            assert!(
                header.ends_with(&ending) && header.contains(&name),
                "{header}"
            );
        }
    }
}

#[test]
fn sizes_end_where_the_runtime_would_hang_or_run_out_of_memory() {
    let largest = |verified: &Verified, dialect| {
        let exported = export(verified, dialect, GIB).unwrap();
        let max = xml::read(&exported.xml).unwrap().sizes.max;
        assert_eq!(
            exported.remarks.concat().contains("only up to"),
            max.is_some()
        );
        max
    };
    // Two slots of 2 MiB hold four chunks of 1 MiB.
    assert_eq!(largest(&swap(4), Dialect::Azure), Some(4 << 20));
    assert_eq!(largest(&swap(2), Dialect::Azure), None);
    assert_eq!(
        largest(&check(PAIR).unwrap(), Dialect::Microsoft),
        Some(GIB)
    );
    assert_eq!(largest(&check(PAIR).unwrap(), Dialect::Azure), None);
}

#[test]
fn what_a_runtime_cannot_run_is_an_error() {
    let header = "coll='custom' nchunksperloop='1' inplace='0'";
    let eager = |peer| format!("{peer} {peer} 0: s i0 -; s i0 -; s i0 -; r - o0; r - o0; r - o0");
    let eager = check(&sketch(header, &[&[&eager(1)], &[&eager(0)]])).unwrap();
    let no_size = check(&edited(&[(1, "<algo", "<algo minBytes='9' maxBytes='9'")])).unwrap();
    let all_reduce = |algorithm, ranks| built_in(algorithm, Collective::AllReduce, ranks);
    for (verified, dialect, expected) in [
        (&eager, Dialect::Azure, "no custom schedules"),
        (
            &eager,
            Dialect::Microsoft,
            "needing 3 FIFO slots where Simple has 2",
        ),
        (&no_size, Dialect::Microsoft, "would serve no size"),
        (&swap(72), Dialect::Azure, "cnt is 72"),
        (
            &all_reduce(Algorithm::Ring, 33),
            Dialect::Azure,
            "steps in a block is 65",
        ),
        (
            &all_reduce(Algorithm::AllPairs, 34),
            Dialect::Microsoft,
            "one channel is 33",
        ),
        (
            &built_in(Algorithm::AllPairs, Collective::Gather, 2),
            Dialect::Azure,
            "no gather",
        ),
    ] {
        let message = export(verified, dialect, GIB).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn steps_that_the_loaders_would_misread_are_rewritten() {
    let header = "coll='custom' nchunksperloop='4' inplace='0'";
    let sums = format!(
        "-1 -1 0: {}; re i0 o0 x2; re o3 o2; re o2 o2",
        ["re i0 o0"; 18].join(";")
    );
    let nops = "-1 -1 0: nop - -; nop - - @0.0; cpy o0 o1; nop - - @0.0; cpy o1 s0 @0.0";
    let mut schedule = xml::read(&sketch(header, &[&[&sums, nops]])).unwrap();
    let steps = schedule.programs[0]
        .blocks
        .iter_mut()
        .flat_map(|block| &mut block.steps);
    steps
        .enumerate()
        .for_each(|(number, step)| step.publishes = number == 20);
    let verified = verify(schedule).unwrap();

    let exported = check(&export(&verified, Dialect::Microsoft, GIB).unwrap().xml).unwrap();
    assert_eq!(formulas(exported.dataflow()), formulas(verified.dataflow()));
    let blocks = &exported.schedule().programs[0].blocks;
    let publishers = (0..)
        .zip(&blocks[0].steps)
        .filter(|(_, step)| step.publishes);
    assert_eq!(
        Vec::from_iter(publishers.map(|(at, _)| at)),
        [15, 17, 19, 20]
    );
    let kinds: Vec<_> = blocks[1]
        .steps
        .iter()
        .map(|step| step.kind.name())
        .collect();
    assert_eq!(kinds, ["cpy", "cpy", "cpy", "nop", "cpy"]);
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn built_ins_keep_their_meaning_in_both_dialects((algorithm, request) in any_request(8)) {
        prop_assume!(![Collective::Gather, Collective::Scatter].contains(&request.collective));
        let mut schedule = algorithm.generate(&request)?;
        schedule.protocol = Protocol::Ll;
        let verified = verify(schedule)?;
        for dialect in DIALECTS {
            let exported = check(&export(&verified, dialect, GIB).unwrap().xml)?;
            prop_assert_eq!(formulas(exported.dataflow()), formulas(verified.dataflow()));
        }
    }
}
