//! Small schedules for the tests, and ways to vary them.

use oxccl_algorithms::{Algorithm, Collective, Rank, Refusal, Request, Verified, verify, xml};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

/// An in-place all-reduce on two ranks. Rank 0 adds in a second block, and rank 1 as it receives.
pub const PAIR: &str = include_str!("../fixtures/pair.xml");

/// `PAIR` with each `(line, old, new)` applied.
pub fn edited(edits: &[(usize, &str, &str)]) -> String {
    let mut lines: Vec<_> = PAIR.lines().map(String::from).collect();
    for &(line, old, new) in edits {
        let text = &mut lines[line - 1];
        assert!(text.contains(old), "line {line} has no {old}");
        *text = text.replacen(old, new, 1);
    }
    lines.join("\n")
}

pub fn built_in(algorithm: Algorithm, collective: Collective, ranks: u32) -> Verified {
    let schedule = algorithm.generate(&Request::new(collective, ranks));
    verify(schedule.unwrap()).unwrap()
}

pub fn check(text: &str) -> Result<Verified, Refusal> {
    verify(xml::read(text)?)
}

/// XML from shorthand. `header` holds `coll`, `nchunksperloop` and the placements. Each rank is a
/// list of blocks `"SEND RECV CHAN: STEP; STEP"`, and a step is `TYPE SRC DST`, then optionally
/// `xCOUNT` and `@BLOCK.STEP`. An operand is a buffer and an offset, as in `o1`, or `-`.
pub fn sketch(header: &str, ranks: &[&[&str]]) -> String {
    let mut text = format!("<algo proto='Simple' {header}>\n");
    for (rank, blocks) in ranks.iter().enumerate() {
        text += &format!("<gpu id='{rank}' s_chunks='4'>\n");
        for (id, block) in blocks.iter().enumerate() {
            let (peers, steps) = block.split_once(':').unwrap();
            let peers: Vec<_> = peers.split(' ').collect();
            let (send, recv, chan) = (peers[0], peers[1], peers[2]);
            text += &format!("<tb id='{id}' send='{send}' recv='{recv}' chan='{chan}'>\n");
            text.extend(steps.split(';').map(sketch_step));
            text += "</tb>\n";
        }
        text += "</gpu>\n";
    }
    text + "</algo>\n"
}

fn sketch_step(step: &str) -> String {
    let words: Vec<_> = step.split_whitespace().collect();
    let option = |mark| words[3..].iter().find_map(|word| word.strip_prefix(mark));
    let (depid, deps) = option('@').unwrap_or("-1.-1").split_once('.').unwrap();
    let ((srcbuf, srcoff), (dstbuf, dstoff)) = (words[1].split_at(1), words[2].split_at(1));
    format!(
        "<step type='{}' srcbuf='{srcbuf}' srcoff='{srcoff}' dstbuf='{dstbuf}' dstoff='{dstoff}' \
         cnt='{}' depid='{depid}' deps='{deps}' hasdep='1'/>\n",
        words[0],
        option('x').unwrap_or("1"),
    )
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Every algorithm with every collective that it serves.
pub fn built_ins() -> Vec<(Algorithm, Collective)> {
    let pairs = Algorithm::ALL.map(|algorithm| Collective::ALL.map(|c| (algorithm, c)));
    let pairs = pairs.into_iter().flatten();
    pairs
        .filter(|(algorithm, c)| algorithm.serves(*c))
        .collect()
}

pub fn any_request(max_ranks: u32) -> impl Strategy<Value = (Algorithm, Request)> {
    let numbers = (select(built_ins()), 1..=max_ranks, 0..max_ranks, 1..4u32);
    numbers.prop_map(|((algorithm, collective), ranks, root, channels)| {
        let request = Request::new(collective, ranks)
            .with_root(Rank(root % ranks))
            .with_channels(channels);
        (algorithm, request)
    })
}
