//! Each rule of order, and how a fault against it is told.

use super::sketch::Sketch;
use super::{assert_verdict, samples};

/// An all-gather in place on two GPUs. In `program`, R is the GPU and P its peer.
pub fn pair(program: &str) -> Sketch {
    Sketch::new("allgather", 2, [1, 2, 4], |rank, peer, _| {
        program
            .replace('R', &rank.to_string())
            .replace('P', &peer.to_string())
    })
}

pub const ENTER: &str = "rlxsignal P; rlxwait P; nop";
pub const LEAVE: &str = "nop; signal P; wait P";

#[track_caller]
pub fn assert_pair(program: &str, verdict: &str, parts: &[&str]) {
    let program = program.replace("ENTER", ENTER).replace("LEAVE", LEAVE);
    assert_verdict(&pair(&program).json(), verdict, parts);
}

#[test]
fn a_peers_buffers_exist_only_during_its_call() {
    assert_pair("ENTER; put i0 > PoR; LEAVE", "ok", &[]);
    let early = "GPU 0 block 0 op 0 (put) writes GPU 1's o[0], and GPU 1 enters the call";
    assert_pair("put i0 > PoR; LEAVE", "race", &[early]);
    let late = "GPU 1 block 0 op 3 (get) reads GPU 0's i[0], and GPU 0 returns to its caller";
    assert_pair("ENTER; get Pi0 > oP", "race", &[late]);
}

#[test]
fn one_thread_signals_and_waits() {
    assert_pair(
        "rlxsignal P; rlxwait P; put i0 > PoR; LEAVE",
        "race",
        &["enters"],
    );
    assert_pair(
        "ENTER; put i0 > PoR; signal P; wait P",
        "race",
        &["returns"],
    );
    // The second thread can take the first one's signal, unless the two are joined.
    let two = "ENTER; put i0 > PoR; LEAVE; signal P P'; wait P' P";
    assert_pair(two, "deadlock", &["op 6 (wait)"]);
    assert_pair(&two.replace("LEAVE", "LEAVE; nop"), "ok", &[]);
}

#[test]
fn relaxed_signals_end_reads_but_publish_no_writes() {
    assert_pair(
        "ENTER; get Pi0 > oP; nop; ENTER",
        "ok",
        &["MSCCL++ 0.9 swaps"],
    );
    for end in ["rlxsignal P; wait P", "signal P; rlxwait P"] {
        assert_pair(
            &format!("ENTER; put i0 > PoR; nop; {end}"),
            "race",
            &["only relaxed"],
        );
    }
    let notes = ["needs NVLS", "relies on a relaxed signal"];
    assert_pair("ENTER; gstore i0 > *oR; nop; ENTER", "ok", &notes);
    assert_pair("ENTER; gstore i0 > *oR", "race", &["returns"]);
}

#[test]
fn a_flag_vouches_only_for_its_own_packet() {
    let program = "ENTER; put i0 > PoR; nop; ppkt i0 > Ps1; upkt s1 > s0";
    assert_pair(program, "race", &["op 3 (put)", "packet flags"]);
}

#[test]
fn a_slot_serves_once_in_a_call_and_must_be_free_by_the_next() {
    let once = "ppkt i0 > Ps0; upkt s0 > oP";
    assert_pair(
        once,
        "race",
        &[
            "(upkt) reads",
            "in the next call",
            "op 0 (ppkt, line 1) writes it",
        ],
    );
    assert_verdict(&pair(once).double().json(), "ok", &[]);
    let twice = pair("ppkt i0 > Ps0; upkt s0 > oP; nop; ppkt i0 > Ps0; upkt s0 > oP").double();
    assert_verdict(&twice.json(), "race", &["op 3 (ppkt"]);
    // Nothing holds the root back.
    let programs = ["ppkt i0 > 1s0", "upkt s0 > i0"];
    let one_way = Sketch::new("broadcast", 2, [1, 1, 1], |rank, _, _| {
        programs[rank].into()
    });
    assert_verdict(&one_way.double().json(), "race", &["2 calls later"]);
}

#[test]
fn plain_remote_accesses_ignore_the_half_of_scratch() {
    let plan = pair(&format!(
        "{ENTER}; put i0 > Ps0; {LEAVE}; nop; copy s0 > oP"
    ));
    assert_verdict(&plan.json(), "ok", &[]);
    assert_verdict(
        &plan.double().json(),
        "wrong-result",
        &["uninitialised", "every second call"],
    );
}

#[test]
fn a_port_works_later_and_in_order() {
    assert_pair("ENTER; pwsf port P i0 > PoR; wait port P", "ok", &[]);
    assert_pair(
        "ENTER; pws port P i0 > PoR; wait port P",
        "race",
        &["has the proxy read"],
    );
    assert_pair("ENTER; pws port P i0 > PoR; wait port P; LEAVE", "ok", &[]);
    assert_pair(
        "ENTER; put port P i0 > PoR; LEAVE",
        "race",
        &["has the proxy write"],
    );
    assert_pair(
        "ENTER; put port P i0 > PoR; flush port P; LEAVE",
        "ok",
        &["does nothing"],
    );
    let unordered = "ENTER; put port P i0 > PoR | signal port P; flush port P; wait port P";
    assert_pair(unordered, "race", &["has the proxy write"]);
    let unmade = "ppkt port P s0 > Ps1; flush port P; nop; cpkt i0 > s0; upkt s1 > oP";
    assert_verdict(
        &pair(unmade).double().json(),
        "deadlock",
        &["before they are made"],
    );
}

#[test]
fn counts_must_balance_over_any_number_of_calls() {
    let surplus = "each call adds 3 to memory channel 0 from GPU 0 to GPU 1, and takes 2";
    assert_pair("ENTER; put i0 > PoR; LEAVE; signal P", "race", &[surplus]);
    assert_pair("ENTER; put i0 > PoR; LEAVE; signal P'", "ok", &[]);
    let short = "GPU 0 block 0 op 7 (wait) waits for ever for signal 3 on memory channel 0 \
                 from GPU 1 to GPU 0, which gets only 2 in a call";
    assert_pair("ENTER; put i0 > PoR; LEAVE; wait P", "deadlock", &[short]);
    let mut plan = pair(&format!("{ENTER}; put i0 > PoR; {LEAVE}; sem_acquire 0"));
    plan.semaphores[0] = 1000;
    assert_verdict(&plan.json(), "deadlock", &["in a later call"]);
}

#[test]
fn blocks_that_share_a_counter_can_take_each_others_place() {
    let either = "ENTER; put i0 > PoR; nop; sem_release 0 | sem_release 0 | \
                  sem_acquire 0; signal P'; sem_acquire 0; wait P'";
    assert_pair(either, "race", &["op 3 (put)"]);
    let overtaken =
        "ENTER; put i0 > PoR; LEAVE; sem_release 0; sem_acquire 0; sem_release 0 | sem_acquire 0";
    assert_pair(overtaken, "deadlock", &["its place in the queue"]);
}

#[test]
fn a_barrier_needs_exactly_its_blocks() {
    assert_pair(
        "barrier 0 2 | barrier 1 2",
        "deadlock",
        &["which only 1 use"],
    );
    assert_pair(
        "barrier 0 2 | barrier 0 2 | barrier 0 2",
        "race",
        &["but 3 use it"],
    );
}

#[test]
fn groups_of_different_sizes_part_ways_at_some_remainders() {
    let half = |[a, b, c]: [usize; 3], channel| {
        format!(
            "rlxsignal {channel}; rlxwait {channel}; copy i0 > s0 {a}/2; nop; \
             put s0 > PoR {b}/4; put s0 > PoR {c}/4; nop; signal {channel}; wait {channel}"
        )
    };
    let plan = pair(&format!(
        "{} | {}",
        half([0, 0, 1], "P"),
        half([1, 2, 3], "P'")
    ))
    .json();
    assert_verdict(&plan, "race", &["it shows at 64 bytes, in chunks of 32"]);
    let only = |bytes| {
        plan.replacen(
            '{',
            &format!(r#"{{"min_message_size":{bytes},"max_message_size":{bytes},"#),
            1,
        )
    };
    assert_verdict(&only(128 * 1000), "ok", &[]);
    assert_verdict(&only(128 * 1000 + 64), "race", &[]);
}

#[test]
fn pipelines_are_checked_over_several_rounds() {
    let program = "ENTER; pipeline 4096 1 { put i0 > Ps0, nop, signal P' } | \
                   pipeline UNIT 1 { wait P', nop, copy s0 > oP }";
    assert_pair(&program.replace("UNIT", "4096"), "ok", &[]);
    assert_pair(
        &program.replace("UNIT", "2048"),
        "deadlock",
        &["op 0.0 (wait) in round 1"],
    );
    assert_pair(
        &program.replace("UNIT", "8192"),
        "race",
        &["op 0.2 (copy", "depends on the size"],
    );
    let mut credited = pair(&format!(
        "{ENTER}; put i0 > PoR; {LEAVE}; \
         pipeline 64 1 {{ sem_acquire 0 }}; pipeline 64 1 {{ sem_release 0 }}"
    ));
    credited.semaphores[0] = 20;
    assert_verdict(&credited.json(), "deadlock", &["in round 20"]);
}

#[test]
fn a_wrong_result_names_the_operation() {
    let mut plan = samples::read_reduce();
    plan.ops[1][1][3].sources.pop();
    let fault = "GPU 0's o[1] lacks GPU 0's i[1]; it was last written by GPU 1 block 1 op 3 (rres)";
    assert_verdict(&plan.json(), "wrong-result", &[fault]);
    assert_pair(
        "nop",
        "wrong-result",
        &["GPU 0's o[1] lacks GPU 1's i[0]", "no operation writes"],
    );
    let spoils = pair(&format!(
        "{ENTER}; put i0 > PoR; copy i0 > oR; {LEAVE}; nop; copy oP > i0"
    ));
    assert_verdict(
        &spoils.apart().json(),
        "wrong-result",
        &["op 9 (copy) changes GPU 0's i[0]"],
    );
}

#[test]
fn plain_data_and_packets_cannot_share_scratch() {
    assert_pair(
        "cpkt i0 > s1; copy i0 > s3",
        "malformed",
        &["op 1 (copy) uses GPU 0's s[3]", "packets of s[1]"],
    );
}
