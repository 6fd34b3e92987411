//! The hint for programs that MSCCLang's replication has broken, and for no other fault.

use std::path::Path;

use oxccl_algorithms::{Verdict, load_from, xml};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::fixture::{any_request, seeded, sketch};

/// A program for two ranks, in the shorthand of `sketch`, with the chunks of its input and output.
/// Rank 1 takes the index after a `|`.
struct Program(&'static str, [u32; 2], &'static [&'static str]);

/// Swaps both chunks in one step, and adds them one by one.
const SUM: Program = Program(
    "coll='allreduce' inplace='1'",
    [2, 2],
    &["s i0 - x2; r - s0 x2", "re s0 i0 x1 @0.1; re s1 i1 x1"],
);
/// The first sends its two chunks together, and the second one by one.
const GATHER: [Program; 2] = [
    Program(
        "coll='allgather' inplace='0'",
        [2, 4],
        &["cpy i0 o0|2 x1; cpy i1 o1|3 x1; s o0|2 - x2; r - o2|0 x2"],
    ),
    Program(
        "coll='allgather' inplace='0'",
        [1, 2],
        &["cpy i0 o0|1 x1; s i0 - x1; r - o1|0 x1"],
    ),
];

/// The file that MSCCLang's rules make of a program.
fn replicated(Program(header, lengths, blocks): &Program, count: u32, interleaved: bool) -> String {
    let step = |text: &str, rank: usize, instance: u32| {
        let words = Vec::from_iter(text.split_whitespace());
        let chunks: u32 = words[3][1..].parse().unwrap();
        let [src, dst] = [words[1], words[2]].map(|word| {
            let (buffer, indices) = word.split_at(1);
            let Ok(index) = indices.split('|').cycle().nth(rank).unwrap().parse::<u32>() else {
                return word.into();
            };
            let moved = match buffer {
                "s" => 2 * instance + index,
                _ if interleaved => index * count + instance * chunks,
                _ => lengths[usize::from(buffer == "o")] * instance + index,
            };
            format!("{buffer}{moved}")
        });
        let wait = words
            .get(4)
            .map(|it| it.replace("@0", &format!("@{instance}")));
        format!(
            "{} {src} {dst} x{chunks} {}",
            words[0],
            wait.unwrap_or_default()
        )
    };
    let ranks = [0, 1].map(|rank| {
        let copies = blocks
            .iter()
            .flat_map(|block| (0..count).map(move |it| (block, it)));
        Vec::from_iter(copies.map(|(block, instance)| {
            let peer = if block.contains("r -") {
                1 - rank as i32
            } else {
                -1
            };
            let steps = Vec::from_iter(block.split(';').map(|it| step(it, rank, instance)));
            format!("{peer} {peer} {instance}: {}", steps.join(";"))
        }))
    });
    let [first, second] = ranks
        .each_ref()
        .map(|it| Vec::from_iter(it.iter().map(String::as_str)));
    let header = format!("{header} nchunksperloop='{}'", lengths[1] * count);
    sketch(&header, &[&first, &second]).replace("s_chunks='4'", "")
}

/// The verdict and the hint, if the file is refused.
fn refusal(text: &str) -> Option<(Verdict, Option<String>)> {
    let refusal = load_from(text.as_bytes(), Path::new("file")).err()?;
    let mut texts = refusal.findings().iter().map(|finding| finding.text());
    let hint = texts.find(|text| text.contains("MSCCLang"));
    Some((refusal.verdict(), hint.map(String::from)))
}

#[track_caller]
fn assert_hint(text: &str, verdict: Verdict, parts: [&str; 3]) {
    let (found, hint) = refusal(text).unwrap();
    let hint = hint.unwrap();
    assert_eq!(found, verdict);
    assert!(parts.iter().all(|part| hint.contains(part)), "{hint}");
}

#[test]
fn each_layout_gets_its_cause_and_a_remedy_that_works() {
    for count in [2, 3, 4] {
        let instances = &format!("its {count} instances");
        let advice = [
            instances,
            "=True, its default",
            "Pass interleaved_replication=False",
        ];
        assert_hint(&replicated(&SUM, count, true), Verdict::Race, advice);
        assert_eq!(refusal(&replicated(&SUM, count, false)), None);

        let advice = [instances, "=True, its default", "one chunk at a time"];
        assert_hint(&replicated(&GATHER[0], count, true), Verdict::Race, advice);
        let advice = [instances, "=False mixes up", "pass True"];
        for program in &GATHER {
            assert_hint(
                &replicated(program, count, false),
                Verdict::WrongResult,
                advice,
            );
            assert_eq!(refusal(&replicated(program, 1, false)), None);
        }
        assert_eq!(refusal(&replicated(&GATHER[1], count, true)), None);
    }
}

#[test]
fn a_second_fault_in_any_instance_takes_the_hint_away() {
    for interleaved in [true, false] {
        let text = replicated(&SUM, 2, interleaved);
        let shared_scratch = (text.replace("buf='s' srcoff='2'", "buf='s' srcoff='0'"))
            .replace("buf='s' srcoff='3'", "buf='s' srcoff='1'")
            .replace("buf='s' dstoff='2'", "buf='s' dstoff='0'");
        for damaged in [
            text.replacen("depid='0'", "depid='-1'", 1),
            text.replacen("depid='1'", "depid='-1'", 1),
            text.replacen("depid='1'", "depid='0'", 1),
            shared_scratch,
        ] {
            assert_eq!(refusal(&damaged), Some((Verdict::Race, None)), "{damaged}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_built_in_gets_no_hint(
        (algorithm, request) in any_request(4),
        place in any::<Index>(),
        change in 0..4u32,
    ) {
        let text = xml::write(&algorithm.generate(&request.with_channels(2 * request.channels))?);
        let (name, value) = [("depid", -1), ("srcoff", 0), ("dstoff", 0), ("dstoff", 1)][change as usize];
        let mut pieces = Vec::from_iter(text.split('"').map(String::from));
        let places = Vec::from_iter((1..pieces.len()).filter(|&it| pieces[it - 1].contains(name)));
        if !places.is_empty() {
            pieces[*place.get(&places)] = value.to_string();
        }
        prop_assert_eq!(refusal(&pieces.join("\"")).and_then(|it| it.1), None);
    }
}
