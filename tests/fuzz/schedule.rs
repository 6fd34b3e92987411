//! No text makes the readers, the verifier or the converter panic, and what they write is right.
#![no_main]

use libfuzzer_sys::{Corpus, fuzz_target};
use oxccl_algorithms::tools::{Dialect, export, repair, trace};
use oxccl_algorithms::{Schedule, Verdict, Verified, load_from, verify, xml};

/// Inputs with more chunks are tried too, but breeding from them would slow everything down.
const BRED_CHUNKS: u32 = 256;

fuzz_target!(|text: &str| -> Corpus {
    let _ = xml::read_config(text);
    let plan = || load_from(text.as_bytes(), "plan".as_ref()).map(|it| it.schedule().clone());
    let Ok(schedule) = xml::read(text).or_else(|_| plan()) else {
        return Corpus::Keep;
    };
    examine(&schedule);
    let mut scratch = schedule.programs.iter().map(|rank| rank.scratch_chunks);
    match schedule.chunks > BRED_CHUNKS || scratch.any(|chunks| chunks > BRED_CHUNKS) {
        true => Corpus::Reject,
        false => Corpus::Keep,
    }
});

fn examine(schedule: &Schedule) {
    let verified = match verify(schedule.clone()) {
        Ok(verified) => Some(verified),
        Err(refusal) => {
            let trace = (schedule.placements().next()).and_then(|first| trace(schedule, first));
            let is_stuck = trace.is_some_and(|trace| trace.times.contains(&None));
            assert_eq!(is_stuck, refusal.verdict() == Verdict::Deadlock);
            let is_wrong = refusal.verdict() == Verdict::WrongResult;
            (is_wrong.then(|| repair(schedule)).flatten()).map(|repaired| repaired.verified)
        }
    };
    let Some(verified) = verified else { return };
    let rewritten = accepted(&xml::write(verified.schedule()));
    assert_eq!(rewritten.dataflow(), verified.dataflow());
    for dialect in [Dialect::Microsoft, Dialect::Azure] {
        if let Ok(exported) = export(&verified, dialect, 1 << 30) {
            accepted(&exported.xml);
        }
    }
}

fn accepted(text: &str) -> Verified {
    verify(xml::read(text).unwrap()).unwrap()
}
