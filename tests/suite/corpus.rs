//! Other producers' files: those that the indices in `OXCCL_CORPUS` and `OXCCL_PLANS` call right.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::{env, fs};

use oxccl::algorithms::{Rank, Verified, load};
use oxccl::{Protocol, tools};
use oxccl_tests::{Backend, Case, Failures, Placing, Setup, Values, parallel_map, run_matrix};

on_both_backends!(
    #[ignore = "needs OXCCL_CORPUS and OXCCL_PLANS"]
    every_file_is_right_on_every_protocol_and_literally,
);

pub static FILES: LazyLock<Vec<(String, Arc<Verified>)>> = LazyLock::new(|| {
    let mut files = right_files("OXCCL_CORPUS", "index.tsv");
    files.extend(right_files("OXCCL_PLANS", "INDEX.tsv"));
    files
});

fn right_files(variable: &str, index: &str) -> Vec<(String, Arc<Verified>)> {
    let folder = env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set"));
    let folder = PathBuf::from(folder);
    let index = fs::read_to_string(folder.join(index)).unwrap();
    let rows = index.lines().filter(|row| !row.starts_with('#'));
    let mut rows = rows.map(|row| row.split('\t').collect::<Vec<_>>());
    let titles = rows.next().unwrap();
    let verdict = titles.iter().position(|&title| title == "verdict").unwrap();
    let valid = rows.filter(|row| ["ok", "needs-nvls"].contains(&row[verdict]));
    let names: Vec<&str> = valid.map(|row| row[0]).collect();
    assert!(!names.is_empty());
    parallel_map(&names, |_, &name| {
        let verified = load(&folder.join(name)).unwrap_or_else(|refusal| panic!("{refusal}"));
        (name.to_owned(), Arc::new(verified))
    })
}

/// The schedule on each protocol with the passes on, and then literally.
pub fn all_modes(name: &str, schedule: &Arc<Verified>) -> Vec<Setup> {
    let setup = |protocol| Setup::of_schedule(name, schedule, protocol);
    let literal = Setup {
        literal: true,
        ..setup(None)
    };
    let compiled = Protocol::ALL.into_iter().map(Some).map(setup);
    compiled.chain([literal]).collect()
}

/// A call that the schedule serves.
pub fn case_for(schedule: &Verified, count: usize) -> Case {
    let root = schedule.root().map_or(0, Rank::index);
    Case::new(schedule.schedule().collective, count).with_root(root)
}

/// Every mode gets the same data. So where the sum depends on the order, and each must match the
/// steps bit for bit, the compiled modes also match the literal one.
fn every_file_is_right_on_every_protocol_and_literally(backend: Backend) {
    let mut rows = Vec::new();
    for (name, schedule) in FILES.iter() {
        let written = schedule.schedule();
        let chunks = written.share_chunks() as usize;
        let long = 40_000 / written.collective.shares(written.ranks());
        let case = |(count, placing, values, shifted)| Case {
            placing,
            values,
            shifted,
            ..case_for(schedule, count)
        };
        let cases = [
            (16 * chunks, Placing::Apart, Values::Whole, false),
            (16 * chunks, Placing::InPlace, Values::Inexact, false),
            (chunks, Placing::InPlace, Values::Whole, false),
            (1, Placing::Mixed, Values::Whole, true),
            (21 * chunks + 1, Placing::InPlace, Values::Whole, true),
            (9 * chunks - 1, Placing::Apart, Values::Inexact, true),
            (long + 3, Placing::Mixed, Values::Inexact, false),
        ];
        for (index, mut setup) in all_modes(name, schedule).into_iter().enumerate() {
            // Short FIFOs make the long case wrap them.
            setup.buffer_bytes = ((index + rows.len() / 5) % 2 == 0).then_some(1);
            rows.push((setup, cases.map(case).to_vec()));
        }
    }
    run_matrix(backend, &rows);
}

/// Says where a plan's payload is not what the schedule's steps send.
pub fn check_payload(setup: &Setup, verified: &Verified) -> Result<(), String> {
    let mut written = BTreeMap::new();
    for (rank, program) in (0..).map(Rank).zip(&verified.schedule().programs) {
        for block in &program.blocks {
            for step in block.steps.iter().filter(|step| step.kind.sends()) {
                *written.entry((rank, block.send.unwrap())).or_default() += u64::from(step.count);
            }
        }
    }
    let protocol = setup
        .protocol
        .unwrap_or(verified.schedule().protocol.into());
    let planned = tools::Plan::new(verified, setup.literal).payload(protocol);
    match planned == written {
        true => Ok(()),
        false => Err(format!(
            "{setup}: the plan moves {planned:?}, not {written:?}"
        )),
    }
}

#[test]
#[ignore = "needs OXCCL_CORPUS and OXCCL_PLANS"]
fn the_passes_keep_the_payload_of_every_pair_of_ranks() {
    let mut failures = Failures::default();
    for (name, schedule) in FILES.iter() {
        for setup in all_modes(name, schedule) {
            failures.note(check_payload(&setup, schedule));
        }
    }
    failures.finish();
}
