//! Faults of pipelines that show only at larger sizes, and the note on the sizes checked.

use super::sketch::Sketch;
use super::verdicts::{ENTER, LEAVE, assert_pair, pair};
use super::{assert_verdict, report};

const GATHER: &str = "ENTER; put i0 > PoR; LEAVE";

fn up_to(plan: &str, bytes: u64) -> String {
    plan.replacen('{', &format!(r#"{{"max_message_size":{bytes},"#), 1)
}

/// Takes a semaphore in every round, and gives all back at the end.
fn borrower(initial: usize) -> String {
    let mut plan = pair(&format!(
        "{ENTER}; put i0 > PoR; {LEAVE}; \
         pipeline 64 1 {{ sem_acquire 0 }}; pipeline 64 1 {{ sem_release 0 }}"
    ));
    plan.semaphores[0] = initial;
    plan.json()
}

#[test]
fn a_chunk_outgrows_a_round() {
    // The first of four chunks is read after one round.
    let plan = Sketch::new("allgather", 2, [4, 8, 4], |rank, peer, _| {
        let (own, other, rest) = (4 * rank, 4 * peer, 4 * peer + 1);
        format!(
            "rlxsignal {peer}; rlxwait {peer}; nop; \
             pipeline 4096 4 {{ put o{own} > {peer}s0 x4, nop, signal {peer} }}; signal {peer}; \
             wait {peer}; nop; copy s0 > o{other}; pipeline 4096 4 {{ wait {peer} }}; nop; \
             copy s1 > o{rest} x3"
        )
    });
    assert_verdict(&plan.json(), "race", &["in chunks of 4112"]);
    assert_verdict(&up_to(&plan.json(), 8 * 4096), "ok", &["to 32768 bytes"]);
}

#[test]
fn a_blocks_slice_outgrows_a_round() {
    let program = "ENTER; pipeline 4096 1 { put i0 > Ps0 0/8, nop, signal P }; \
                   put i0 > PoR; nop; signal P; wait P; nop; copy s0 > s1 0/8; \
                   pipeline 4096 1 { wait P }";
    assert_pair(program, "race", &["in chunks of 32784"]);
}

#[test]
fn signals_ahead_of_a_pipeline_are_used_up() {
    for credit in [1, 3, 10] {
        let [signals, waits] = ["signal P'; ", "wait P'; "].map(|it| it.repeat(credit));
        let program = format!(
            "{GATHER}; {signals} pipeline 64 1 {{ wait P' }}; pipeline 64 1 {{ signal P' }}; {waits}"
        );
        assert_pair(&program, "deadlock", &[&format!("in round {credit}")]);
    }
}

#[test]
fn credits_add_up_along_a_chain() {
    let mut plan = pair(&format!(
        "{ENTER}; put i0 > PoR; {LEAVE}; \
         pipeline 64 1 {{ sem_acquire 1 }}; pipeline 64 1 {{ sem_release 0 }} | \
         pipeline 64 1 {{ sem_acquire 0, sem_release 1 }}"
    ));
    plan.semaphores = [6, 6];
    assert_verdict(&plan.json(), "deadlock", &["in round 12"]);
}

#[test]
fn barriers_outside_a_pipeline_are_credits() {
    let barriers = "barrier 0 2; ".repeat(6);
    let program = format!(
        "{GATHER}; {barriers} pipeline 64 1 {{ barrier 0 2 }} | \
         pipeline 64 1 {{ barrier 0 2 }}; {barriers}"
    );
    // The sizes checked reach over the 24 barriers of both GPUs, and two rounds more.
    assert_pair(&program, "ok", &["from 32 to 3360 bytes"]);
}

#[test]
fn a_faster_pipeline_uses_up_credit_slowly() {
    let mut plan = pair(&format!(
        "{ENTER}; put i0 > PoR; {LEAVE}; \
         pipeline 272 1 {{ sem_release 0 }}; pipeline 256 1 {{ sem_acquire 0 }}; \
         pipeline 256 1 {{ sem_release 0 }}; pipeline 272 1 {{ sem_acquire 0 }}"
    ));
    plan.semaphores[0] = 2;
    assert_verdict(&plan.json(), "deadlock", &["depends on the size"]);
}

#[test]
fn a_semaphore_is_used_up() {
    assert_verdict(&borrower(128), "deadlock", &["in round 128"]);
    assert_verdict(&borrower(2000), "deadlock", &["in round 2000"]);
    let note = "checked only at each whole and half round from 32 to 16384 bytes";
    let within = report(&up_to(&borrower(128), 2 * 64 * 128));
    assert!(
        within.starts_with("ok") && within.ends_with(note),
        "{within}"
    );
}

#[test]
fn the_note_says_where_the_work_ended() {
    let parts = [
        "from 32 to",
        ", and at ",
        "up to 2560000288, beyond the limit of work",
    ];
    assert_verdict(&borrower(10_000_000), "ok", &parts);
}
