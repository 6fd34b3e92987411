//! The comparison itself, with oxccl's CPU backend in NCCL's place.

use std::time::Duration;
use std::{fs, thread};

use anyhow::bail;
use clap::Parser;
use oxccl::Settings;
use serde_json::{Value, json};

use super::baselines::{Baseline, Baselines};
use super::*;
use crate::commands::setup::prepare_sweep;
use crate::harness::{Arguments, Case, Driver, Harness, Implementation, Oxccl};
use crate::output::report::Report;

#[derive(Clone, Copy)]
enum Flaw {
    None,
    Slow,
    /// Leaves out the last element.
    Short,
    Refuses,
}

struct StandIn(Oxccl, Flaw);

impl Implementation for StandIn {
    fn name(&self) -> &str {
        "stand-in"
    }

    fn defines(&self, case: &Case) -> bool {
        self.0.defines(case)
    }

    fn drivers(&mut self, threads: usize) -> Vec<Box<dyn Driver + '_>> {
        let (flaw, drivers) = (self.1, self.0.drivers(threads).into_iter());
        Vec::from_iter(drivers.map(|driver| Box::new(Flawed(driver, flaw)) as _))
    }
}

struct Flawed<'a>(Box<dyn Driver + 'a>, Flaw);

impl Driver for Flawed<'_> {
    unsafe fn enqueue(&mut self, case: &Case, calls: &[Arguments]) -> Result<()> {
        let mut case = *case;
        match self.1 {
            Flaw::None => {}
            Flaw::Slow => thread::sleep(Duration::from_millis(2)),
            Flaw::Short => case.count -= 1,
            Flaw::Refuses => bail!("no such algorithm"),
        }
        // SAFETY: the case has only become smaller.
        unsafe { self.0.enqueue(&case, calls) }
    }

    fn status(&mut self) -> Result<()> {
        self.0.status()
    }
}

fn compare(default: Flaw, variants: &[(&str, Flaw)]) -> (Status, Value, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let words = "compare all_reduce -g 2 --sizes 64,4K -n 2 --backend host -J".split(' ');
    let options = Options::parse_from(words.chain(file.path().to_str()));
    let (mut sweep, mut outputs) = prepare_sweep(&options, Settings::default(), None).unwrap();
    let mut harness = Harness::open(&mut sweep, 3).unwrap();
    let start = || harness.start_oxccl(&harness.sweep.settings).unwrap();
    let mut ours = start();
    let baseline = |&(label, flaw): &(&str, Flaw)| Baseline {
        label: label.into(),
        implementation: Box::new(StandIn(start(), flaw)),
    };
    let mut baselines = Baselines {
        default: baseline(&("default", default)),
        variants: variants.iter().map(baseline).collect(),
        refused: Vec::new(),
    };

    let html = tempfile::NamedTempFile::new().unwrap();
    outputs.page = outputs.claim_in_leader(Some(html.path())).unwrap();
    let mut report = Report::begin(&harness, &ours, outputs).unwrap();
    let best = !variants.is_empty();
    let outcome = nccl::print(&mut harness, &mut ours, &mut baselines, best, &mut report);

    let status = report.finish(&harness, &ours, outcome).unwrap();
    (
        status,
        serde_json::from_slice(&fs::read(file.path()).unwrap()).unwrap(),
        fs::read_to_string(html.path()).unwrap(),
    )
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn a_wrong_value_is_charged_to_the_library_that_made_it() {
    let (status, json, page) = compare(Flaw::Short, &[]);
    assert_eq!(status, Status::WrongValues);
    assert_eq!(json["out_of_bounds"]["count"], 4);
    assert_eq!(page.matches("its own choice: 2 wrong elements").count(), 4);
    for placement in ["out_of_place", "in_place"] {
        let cell = &json["results"][1][placement];
        assert_eq!(cell["oxccl"]["nwrong"], 0);
        assert_eq!(cell["nccl"]["nwrong"], 2);
    }
}

#[test]
fn ratios_and_means_follow_from_the_times_and_a_refusal_is_reported() {
    let (status, json, page) = compare(
        Flaw::Slow,
        &[("picky", Flaw::Refuses), ("plain", Flaw::None)],
    );
    assert_eq!(status, Status::Success);
    assert_eq!(
        json["refused_variants"],
        json!(["picky, from 64 bytes on: no such algorithm"])
    );
    assert_eq!(page.matches("<title>NCCL at its best, 4 KiB").count(), 4);
    let mut product = 1.0;
    for row in json["results"].as_array().unwrap() {
        let cell = &row["in_place"];
        let [ours, nccl, best] =
            ["oxccl", "nccl", "nccl_best"].map(|side| number(&cell[side]["time"]));
        assert_eq!(cell["nccl"]["rounds"].as_array().unwrap().len(), 3);
        assert_eq!(cell["nccl_best"]["nwrong"], 0);
        assert!((number(&cell["ratio"]) * ours / nccl - 1.0).abs() < 1e-9);
        assert!((number(&cell["best_ratio"]) * ours / best - 1.0).abs() < 1e-9);
        assert_eq!(
            cell["best_variant"],
            if best < nccl { "plain" } else { "default" }
        );
        product *= nccl / ours;
    }
    let mean = number(&json["geometric_mean"]["in_place"]["ratio"]);
    assert!((mean / product.sqrt() - 1.0).abs() < 1e-9);
    assert!(page.contains(&format!("NCCL</b> takes {mean:.2} times as long as oxccl")));
}
