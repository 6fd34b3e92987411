//! Each verdict and its messages.

use oxccl_algorithms::{Algorithm, Collective, Request, Verdict, verify};

use crate::fixture::{PAIR, check, edited, sketch};

const CUSTOM: &str = "coll='custom' nchunksperloop='2' inplace='0'";

#[track_caller]
fn assert_refused(text: &str, verdict: Verdict, expected: &str) {
    let refusal = check(text).unwrap_err();
    assert_eq!(refusal.verdict(), verdict, "{refusal}");
    assert!(refusal.to_string().contains(expected), "{refusal}");
}

#[test]
fn the_unedited_fixture_is_accepted() {
    assert_eq!(check(PAIR).unwrap().notes(), []);
}

#[test]
#[rustfmt::skip]
fn numbers_must_name_what_exists() {
    for (edit, expected) in [
        ((1, "loop=\"1", "loop=\"0"), "nchunksperloop is 0"),
        ((1, "allreduce", "allgather"), "needs a multiple of its 2 ranks"),
        ((1, "inplace=\"1\"", "inplace='0' outofplace='0'"), "serves no call"),
        ((3, "send=\"1", "send=\"2"), "line 3: rank 0 block 0 sends to rank 2, but the last"),
        ((3, "recv=\"1", "recv=\"0"), "receives from its own rank"),
        ((3, "send=\"1", "send=\"-1"), "line 4: rank 0 block 0 step 0 (s) sends, but its block"),
        ((3, "recv=\"1", "recv=\"-1"), "(r) receives, but its block has no peer"),
        ((3, "chan=\"0", "chan=\"1"), "is on channel 1, but nchannels is 1"),
        ((4, "cnt=\"1", "cnt=\"0"), "has cnt=0"),
        ((5, "dstoff=\"0", "dstoff=\"1"), "uses s[1] with cnt=1, but scratch has 1 chunks"),
        ((8, "deps=\"1", "deps=\"2"), "waits for block 0 step 2, which does not exist"),
        ((8, "depid=\"0", "depid=\"2"), "waits for block 2 step 1, which does not exist"),
        ((7, "send=\"-1", "send=\"1"), "line 7: rank 0 blocks 0 and 1 share the connection"),
        ((13, "type=\"s", "type=\"nop"), "line 5: rank 0 block 0 step 1 (r) has no partner"),
    ] {
        assert_refused(&edited(&[edit]), Verdict::Malformed, expected);
    }
}

#[test]
fn paired_steps_must_agree_on_the_count() {
    let text = sketch(CUSTOM, &[&["1 -1 0: s i0 - x2"], &["-1 0 0: r - o0"]]);
    let expected = "sends cnt=2, but its partner rank 1 block 0 step 0 (r, line 9) takes cnt=1";
    assert_refused(&text, Verdict::Malformed, expected);
}

#[test]
#[rustfmt::skip]
fn absurd_numbers_are_refused_before_they_cost_anything() {
    for (edit, expected) in [
        ((1, "loop=\"1", "loop=\"2000000000"), "of <algo> is above the limit of 16777216"),
        ((1, "loop=\"1", "loop=\"16000000"), "the number of chunks in all buffers"),
        ((1, "nchannels=\"1", "nchannels=\"2000000000"), "above the limit"),
        ((2, "s_chunks=\"1", "s_chunks=\"2000000000"), "above the limit"),
        ((1, "ngpus=\"2", "ngpus=\"2000000000"), "above the limit of 65536"),
        ((11, "id=\"1", "id=\"65536"), "above the limit of 65535"),
        ((4, "cnt=\"1", "cnt=\"4294967295"), "above the limit"),
        ((4, "srcoff=\"0", "srcoff=\"4294967295"), "but the input has 1 chunks"),
    ] {
        assert_refused(&edited(&[edit]), Verdict::Malformed, expected);
    }
    let copies = format!("-1 -1 0: {}", ["cpy i0 o0 x500000"; 8].join(";"));
    let text = sketch("coll='custom' nchunksperloop='500000' inplace='0'", &[&[&copies]]);
    assert_refused(&text, Verdict::Malformed, "the sum of all steps' cnt is 4000000");
}

#[test]
fn a_wait_needs_a_step_that_publishes() {
    let expected = "line 8: rank 0 block 1 step 0 (re) waits forever for rank 0 block 0 step 1";
    let text = edited(&[(5, "hasdep=\"1", "hasdep=\"0")]);
    assert_refused(&text, Verdict::Deadlock, expected);
    // The wait ends at the next step that publishes, which here is the one that is needed.
    assert!(check(&edited(&[(8, "deps=\"1", "deps=\"0")])).is_ok());
}

#[test]
fn a_cycle_is_told_block_by_block() {
    let ranks: [&[&str]; 2] = [&["1 1 0: r - o0; s i0 -"], &["0 0 0: r - o0; s i0 -"]];
    let expected = "\
line 4: rank 0 block 0 step 0 (r) is in a cycle of waits: \
it waits for data from rank 1 block 0 step 1 (s, line 11), which is behind step 0
line 10: rank 1 block 0 step 0 (r) is in a cycle of waits: \
it waits for data from rank 0 block 0 step 1 (s, line 5), which is behind step 0";
    assert_refused(&sketch(CUSTOM, &ranks), Verdict::Deadlock, expected);
    let waits_for_itself = sketch(CUSTOM, &[&["-1 -1 0: cpy i0 o0 @0.0"]]);
    assert_refused(&waits_for_itself, Verdict::Deadlock, "cycle of waits");
}

#[test]
fn a_race_names_both_steps_and_outranks_the_wrong_result() {
    let expected = "line 5: rank 0 block 0 step 1 (r) writes s[0] and \
                    rank 0 block 1 step 0 (re, line 8) reads s[0]; nothing orders the two";
    let text = edited(&[(8, "depid=\"0", "depid=\"-1")]);
    assert_refused(&text, Verdict::Race, expected);
}

#[test]
fn a_race_counts_only_if_it_reaches_an_output() {
    let (first, second) = ("-1 -1 0: cpy i0 s0", "-1 -1 0: cpy i1 s0");
    let unread = "-1 -1 0: nop - - @0.0; cpy s0 s1 @1.0";
    assert!(check(&sketch(CUSTOM, &[&[first, second, unread]])).is_ok());
    let read = format!("{unread}; cpy s1 o0");
    let text = sketch(CUSTOM, &[&[first, second, &read]]);
    assert_refused(&text, Verdict::Race, "writes s[0]");
}

#[test]
fn a_copy_onto_itself_races_only_with_a_write() {
    let header = "coll='custom' nchunksperloop='2' inplace='1'";
    let onto_itself = "-1 -1 0: cpy i0 o0";
    assert!(check(&sketch(header, &[&[onto_itself, "-1 -1 0: cpy i0 o1"]])).is_ok());
    let writer = "-1 -1 0: cpy i1 o0";
    for blocks in [[onto_itself, writer], [writer, onto_itself]] {
        assert_refused(&sketch(header, &[&blocks]), Verdict::Race, "o[0]");
    }
}

#[test]
fn accesses_may_be_ordered_through_a_long_way_over_other_ranks() {
    let detour = ["nop - -"; 300].join(";");
    let there_and_back = |peer: &str| {
        let sends_then_overwrites = ["1 -1 0: s i0 -", "-1 1 0: r - i0"];
        let header = "coll='custom' nchunksperloop='1' inplace='1'";
        sketch(header, &[&sends_then_overwrites, &[peer]])
    };
    assert!(check(&there_and_back(&format!("0 0 0: r - o0; {detour}; s o0 -"))).is_ok());
    let text = there_and_back(&format!("0 0 0: {detour}; s o0 -; r - o0"));
    assert_refused(&text, Verdict::Race, "reads i[0]");
}

#[test]
fn a_sum_comes_after_a_read_only_if_it_needs_that_read() {
    let header = "coll='custom' nchunksperloop='2' inplace='1'";
    let (sends, stores) = ("1 -1 0: s i0 -", "-1 1 0: r - i0");
    let adds = "0 0 0: rrcs i0 o0";
    assert!(check(&sketch(header, &[&[sends, stores], &[adds]])).is_ok());
    let copies = "-1 -1 0: cpy i0 o1";
    let text = sketch(header, &[&[sends, stores, copies], &[adds]]);
    assert_refused(&text, Verdict::Race, "(cpy");
}

#[test]
fn a_race_in_either_declared_placement_counts() {
    let blocks = ["-1 -1 0: cpy i0 o1", "-1 -1 0: cpy i1 o0"];
    assert!(check(&sketch(CUSTOM, &[&blocks])).is_ok());
    let both = "coll='custom' nchunksperloop='2' inplace='1' outofplace='1'";
    assert_refused(&sketch(both, &[&blocks]), Verdict::Race, "in place");
}

#[test]
#[rustfmt::skip]
fn a_wrong_output_is_told_by_its_terms() {
    for (edit, expected) in [
        (
            (14, "rrc", "r"),
            "line 14: in place, rank 1's o[0] lacks rank 1's i[0]; \
             it was last written by rank 1 block 0 step 1 (r)",
        ),
        ((5, "type=\"r", "type=\"rrc"), "rank 0's o[0] wrongly includes rank 0's i[0] again"),
        ((4, "srcbuf=\"i", "srcbuf=\"s"), "wrongly includes rank 0's uninitialised scratch"),
        ((1, "<algo", "<algo outofplace='1'"), "out of place, rank 0's o[0] is never written"),
        ((1, "<algo", "<algo outofplace='1'"), "line 8: rank 0 block 1 step 0 (re) changes i[0]"),
    ] {
        assert_refused(&edited(&[edit]), Verdict::WrongResult, expected);
    }
}

#[test]
fn a_sum_with_the_right_number_of_terms_can_still_be_wrong() {
    let header = "coll='reduce' nchunksperloop='2' inplace='0'";
    let sender = ["1 -1 0: s i1 -; s i0 -"];
    let text = sketch(header, &[&sender, &["-1 0 0: rrc i0 o0; rrc i1 o1"]]);
    let expected = "o[0] lacks rank 0's i[0] and wrongly includes rank 0's i[1]";
    assert_refused(&text, Verdict::WrongResult, expected);
    let doubles = ["-1 -1 0: cpy i0 o0 x2; re i0 o0 x2"];
    let text = sketch(header, &[&doubles, &[]]);
    assert_refused(&text, Verdict::WrongResult, "rank 0's i[0] again");
}

#[test]
fn a_broadcast_has_one_root() {
    let header = "coll='broadcast' nchunksperloop='2' inplace='1'";
    let text = sketch(
        header,
        &[&["1 1 0: s i0 -; r - o1"], &["0 0 0: s i1 -; r - o0"]],
    );
    let expected = "o[1] lacks rank 0's i[1] and wrongly includes rank 1's i[1]";
    assert_refused(&text, Verdict::WrongResult, expected);
}

#[test]
fn a_long_list_of_faults_is_cut_short() {
    let text = sketch("coll='allreduce' nchunksperloop='50' inplace='0'", &[&[]]);
    assert_refused(&text, Verdict::WrongResult, "\nand 42 more");
}

/// The verifier orders a schedule of this size piece by piece.
#[test]
fn one_lost_wait_among_many_thousand_steps_is_found() {
    let request = Request::new(Collective::AllReduce, 48);
    let right = Algorithm::AllPairs.generate(&request).unwrap();
    assert!(verify(right.clone()).is_ok());
    for rank in [0, 23, 47] {
        let mut schedule = right.clone();
        let blocks = schedule.programs[rank].blocks.iter_mut();
        let mut steps = blocks.flat_map(|block| &mut block.steps);
        let sum = steps.rfind(|step| step.kind.name() == "re" && step.dependency.is_some());
        sum.unwrap().dependency = None;
        let refusal = verify(schedule).unwrap_err();
        assert_eq!(refusal.verdict(), Verdict::Race, "{refusal}");
    }
}
