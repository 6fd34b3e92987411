//! Plans as people save, edit and break them.

use fastrand::Rng;
use oxccl_algorithms::{Protocol, SizeRange, Verdict};

use super::verdicts::{ENTER, LEAVE, assert_pair, pair};
use super::{assert_verdict, load, samples};

const SWAP: &str = include_str!("../../fixtures/swap.json");

fn edited(old: &str, new: &str) -> String {
    assert!(SWAP.contains(old), "no {old}");
    SWAP.replacen(old, new, 1)
}

#[test]
fn the_header_carries_over() {
    let verified = load(SWAP).unwrap();
    let (schedule, min) = (verified.schedule(), 1024);
    assert_eq!(
        (schedule.name.as_str(), schedule.protocol),
        ("swap", Protocol::Simple)
    );
    assert_eq!(
        schedule.sizes,
        SizeRange {
            min,
            max: Some(65536)
        }
    );
    assert_eq!(verified.notes(), []);
    for unbounded in [
        "18446744073709551615",
        "18446744073709552000",
        "1.8446744073709552e+19",
    ] {
        let sizes = load(&edited("65536", unbounded)).unwrap().schedule().sizes;
        assert_eq!(sizes, SizeRange { min, max: None });
    }
}

#[test]
fn the_way_it_is_saved_does_not_matter() {
    for text in [
        format!("\u{feff}\n  {SWAP}"),
        SWAP.replace('\n', "\r\n"),
        SWAP.replace(['\n', ' '], ""),
        edited("1024", "1024.0"),
        edited("allgather", "all_gather"),
    ] {
        assert_eq!(load(&text).unwrap(), load(SWAP).unwrap());
    }
}

#[test]
fn what_has_no_effect_is_pointed_out() {
    let misspelt = edited(r#""inplace""#, r#""use_double_scratch": true, "inplace""#);
    assert_verdict(
        &misspelt,
        "ok",
        &[
            "plan:2: the field",
            "did you mean `use_double_scratch_buffer`?",
        ],
    );
    let unknown = samples::read_reduce()
        .json()
        .replace("allreduce", "alreduce");
    assert_verdict(
        &unknown,
        "ok",
        &["its result unchecked; did you mean `allreduce`?"],
    );
}

#[test]
fn an_unknown_collective_needs_equal_buffers() {
    let parts = [
        "custom on 2 GPUs needs them in the ratio 1 to 1",
        "is unknown",
    ];
    assert_verdict(&edited("allgather", "mine"), "malformed", &parts);
}

#[test]
fn an_empty_size_range_is_told_in_its_own_terms() {
    let note = "no size lies between its minimum and maximum message sizes";
    assert_verdict(&edited("65536", "16"), "ok", &[note]);
}

#[test]
fn each_channel_of_an_operation_needs_a_thread() {
    let plan = samples::read_reduce().json();
    let with = |threads| plan.replacen('{', &format!(r#"{{"num_threads_per_block":{threads},"#), 1);
    assert_verdict(&with("2"), "ok", &[]);
    let few = "op 0 (rlxsignal): needs a thread for each of its 2 channels";
    assert_verdict(&with("1"), "malformed", &[few]);
    for threads in ["0", "1025", r#""many""#] {
        assert_verdict(&with(threads), "malformed", &["from 1 to 1024"]);
    }
}

#[test]
fn what_outgrows_the_tables_of_mscclpp_gets_a_note() {
    let gather = format!("{ENTER}; put i0 > PoR; {LEAVE}; ");
    let fits = pair(&format!("{gather}{}", "nop; ".repeat(57))).json();
    assert_eq!(load(&fits).unwrap().notes(), []);
    for (more, note) in [
        (
            "nop; ".repeat(58),
            "GPU 0 block 0 needs room for 65 operations, but MSCCL++ 0.9 has it for 64",
        ),
        (
            format!("signal{}", " P'".repeat(9)),
            "op 7 (signal) needs room for 9 channels",
        ),
        (
            format!("nop; re{} > s0", " i0".repeat(11)),
            "op 8 (re) needs room for 11 sources",
        ),
        (
            "barrier 16 1".into(),
            "op 7 (barrier) needs room for 17 barriers",
        ),
    ] {
        assert_pair(&format!("{gather}{more}"), "ok", &[note]);
    }
    let channels = edited(
        r#""channel_ids": [0]"#,
        &format!(r#""channel_ids": {:?}"#, [0; 17]),
    );
    assert_verdict(&channels, "ok", &["block 0 needs room for 17 channels"]);
    let semaphores = (pair(&format!("{gather}sem_release 0")).json())
        .replace(
            r#""semaphores":["#,
            &format!(r#""semaphores":[{}"#, r#"{"init_value":0},"#.repeat(15)),
        )
        .replace(r#""semaphore_ids":[0]"#, r#""semaphore_ids":[16]"#);
    assert_verdict(&semaphores, "ok", &["GPU 0 needs room for 17 semaphores"]);
}

#[test]
fn a_fault_has_its_line_and_its_subject() {
    #[rustfmt::skip]
    let cases = [
        (r#""size": 1}]}"#, r#""size": 2}]}"#, "plan:17: GPU 0 block 0 op 3 (put): one operand's size is 1, another's 2"),
        (r#""buffer_id": 0"#, r#""buffer_id": 1"#, "plan:18: GPU 0 block 0 op 3 (put): dst_buff[0].buffer_id is 1"),
        (r#""index": 1"#, r#""index": 2"#, "plan:38: GPU 1 block 0 op 3 (put): uses GPU 0's o[2] with size 1, but its output has 2"),
        (r#""index": 0"#, r#""index": -1"#, "src_buff[0].index is -1, but must be a whole number"),
        (r#", "size": 1"#, "", "plan:18: GPU 0 block 0 op 3 (put): src_buff[0].size is missing"),
        (r#""nop""#, r#""sync""#, r#"plan:16: GPU 0 block 0: ops[2].name is "sync", but must be one of nop,"#),
        (r#""put""#, r#""pws""#, r#"channel_type is "memory", but must be one of port"#),
        (r#""put""#, r#""ppkt""#, "has packets in o[0], but they must be in scratch"),
        (r#""connected_to": [1]"#, r#""connected_to": [2]"#, "plan:7: GPU 0: channels[0].connected_to[0] is 2"),
        (r#""id": 1"#, r#""id": 0"#, "plan:26: gpus[1].id is 0, but must be its position, 1"),
        (r#""input_chunks": 1"#, r#""input_chunks": 2"#, "needs them in the ratio 1 to 2"),
        ("true", "True", "plan:2: this is not valid JSON"),
        ("input_chunks", "inputChunks", "the schema of MSCCL++ 0.7 and older"),
        ("gpus", "rows", "not an MSCCL++ plan"),
    ];
    for (old, new, finding) in cases {
        assert_verdict(&edited(old, new), "malformed", &[finding]);
    }
    assert_verdict(&SWAP[..500], "malformed", &["cut off"]);
    assert_verdict(&"[".repeat(1 << 20), "malformed", &["cut off"]);
}

#[test]
fn large_numbers_in_a_short_file_are_refused() {
    let huge = SWAP.replace(r#"ut_chunks": 1,"#, r#"ut_chunks": 8000000,"#);
    let huge = huge.replace(r#"ut_chunks": 2,"#, r#"ut_chunks": 16000000,"#);
    assert_verdict(&huge, "malformed", &["the limit"]);
    let mut rounds = samples::pipelined();
    rounds.ops[0][0][3].numbers = vec![(1, 0), (1 << 24, 0)];
    assert_verdict(&rounds.json(), "malformed", &["the limit"]);
}

#[test]
fn no_number_makes_it_panic() {
    let numbers = [
        "0",
        "1",
        "2",
        "3",
        "7",
        "1023",
        "16777216",
        "4294967295",
        "2147483647",
        "1e19",
    ];
    let optional = r#"{"buffer_alignment":16,"min_message_size":0,"max_message_size":9999999,"reuse_resources":true,"#;
    let texts = samples::all().map(|sketch| sketch.json().replacen('{', optional, 1));
    let (mut rng, mut well_formed) = (Rng::with_seed(1), 0);
    for _ in 0..1500 {
        let mut text = rng.choice(&texts).unwrap().clone();
        for _ in 0..rng.u32(1..3) {
            // Single values, since the lists of ids would take most draws.
            let starts = text.match_indices(':').map(|it| it.0 + 1);
            let starts = Vec::from_iter(starts.filter(|&it| text.as_bytes()[it].is_ascii_digit()));
            let start = rng.choice(starts).unwrap();
            let length = text[start..].find([',', '}']).unwrap();
            text.replace_range(start..start + length, rng.choice(numbers).unwrap());
        }
        well_formed += u32::from(!load(&text).is_err_and(|it| it.verdict() == Verdict::Malformed));
    }
    assert!(well_formed > 100, "{well_formed}");
}
