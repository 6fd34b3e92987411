//! What the tables of `bench`, `compare` and `tune` have in common, and the JSON report.

mod header;
pub mod iterations;
mod passed_over;
mod ran;

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use oxccl::Choice;
use oxccl::algorithms::{Placement, printable};
use serde_json::{Value, json};

use self::passed_over::UnusedSchedules;
pub use self::ran::WhatRan;
use super::columns::{group, protocols};
use super::comparison::Page;
use super::files::{Output, Outputs};
use crate::cli::Status;
use crate::harness::{Case, Harness, Oxccl};

/// The least width of the `algorithm` column: that of the longest built-in's name.
const ALGORITHM_WIDTH: usize = 12;

/// A row whose kernels are ready.
pub struct Row {
    /// What serves each placement that runs. Only the protocol can differ between them.
    pub choices: Vec<Choice>,
    /// What the row's JSON object holds so far.
    pub json: Value,
}

pub struct Report {
    /// The document so far, without the rows.
    pub json: Value,
    pub passed_over: UnusedSchedules,
    /// The points of `compare --html`, and their file.
    pub page: Page,
    page_file: Option<Output>,
    /// The document's file and rows, if this process writes it.
    file: Option<(Output, Vec<Value>)>,
    /// With `-N 0`, the rows of a cycle.
    cycle_rows: Option<usize>,
    rows: usize,
    longest_preparation: Duration,
    timestamps: bool,
    algorithm_width: usize,
}

impl Report {
    /// Prints the header.
    pub fn begin(harness: &Harness, ours: &Oxccl, outputs: Outputs) -> Result<Self> {
        let options = &harness.sweep.options;
        let words = crate::launch::Invocation::current().arguments();
        let arguments = Vec::from_iter(words.map(|word| word.display().to_string()));
        let mut report = Self {
            json: json!({
                "version": 3,
                "oxccl_version": env!("CARGO_PKG_VERSION"),
                "start_time": now(),
                "args": arguments,
                "config": header::print(harness, ours)?,
            }),
            page: Page::default(),
            page_file: outputs.page,
            file: outputs.report.map(|file| (file, Vec::new())),
            cycle_rows: (options.cycles == 0).then(|| harness.sweep.series().flatten().count()),
            rows: 0,
            passed_over: UnusedSchedules::default(),
            longest_preparation: Duration::ZERO,
            timestamps: options.timestamps,
            algorithm_width: ALGORITHM_WIDTH,
        };
        let names = harness.sweep.given.iter().map(|given| given.name());
        report.make_room_for(names.map(|name| printable(name.display()).len()));
        Ok(report)
    }

    /// Widens the column that names what ran.
    pub fn make_room_for(&mut self, name_lengths: impl Iterator<Item = usize>) {
        self.algorithm_width = name_lengths.fold(self.algorithm_width, usize::max);
    }

    /// Prints the titles for [`Self::print`]: the measurements of each `side_by_side`,
    /// then `more`.
    pub fn titles(&self, compared: &[&[&str]], more: &str) -> Result<()> {
        let (mut names, mut units) = (String::from("  place"), " ".repeat(7));
        for each in compared {
            names.extend(each.iter().map(|name| group(name, "spread", "#wrong")));
            names += "   ratio";
            units += &(group("(us)", "(%)", "").repeat(each.len()) + &" ".repeat(8));
        }
        let width = self.algorithm_width;
        let last = format!("  {:>width$}  protocol  blocks", "algorithm");
        self.titles_with(&(names + more), &units, &last)
    }

    /// Prints the column titles, with a command's own in the middle and at the end.
    pub fn titles_with(&self, names: &str, units: &str, last: &str) -> Result<()> {
        let stamp = self.timestamps.then_some("            timestamp");
        let stamp = stamp.unwrap_or_default();
        say!("#       size         count      type   redop    root{names}{stamp}{last}")?;
        say!("#        (B)    (elements){:26}{}", "", units.trim_end())?;
        Ok(())
    }

    /// Has oxccl prepare for a row, and notes what will serve it.
    pub fn open_row(&mut self, harness: &mut Harness, ours: &mut Oxccl, case: Case) -> Result<Row> {
        // An endless run can only be interrupted, so each cycle leaves its report.
        if matches!(&self.file, Some((_, rows)) if Some(rows.len()) == self.cycle_rows) {
            self.note_checks(harness);
            self.write(None)?;
        }
        let (start, mut choices) = (Instant::now(), Vec::new());
        for &placement in harness.sweep.placements() {
            let case = case.placed(placement);
            choices.push(ours.prepare(&case, &harness.call(&case))?);
        }
        let (choice, preparation) = (&choices[0], start.elapsed());
        self.longest_preparation = self.longest_preparation.max(preparation);
        self.passed_over.note(choice, case.bytes());
        let (redop, root) = redop_and_root(&case);
        let mut json = json!({
            "size": case.bytes(),
            "count": case.count,
            "type": case.data_type.name(),
            "redop": redop,
            "root": root,
            "actual_iterations": harness.limited(&case, harness.iterations)?,
            "algorithm": choice.algorithm,
            "protocol": protocols(&choices),
            "blocks": choice.blocks,
            "prepare_seconds": preparation.as_secs_f64(),
            "timestamp": now(),
        });
        let times_copy = self.file.is_some() && case.bytes() > 0;
        if let Some(machine) = harness.machine.gpu().filter(|_| times_copy) {
            let copy = machine.time_copy(case.bytes())?;
            json["copy_time"] = json!(copy);
            if !harness.sweep.team.is_split() {
                json["memory_floor"] = json!(copy * copies(&case, machine.gpus.in_use()));
            }
        }
        Ok(Row { choices, json })
    }

    /// Prints a line of a comparison: the placement, a command's own columns, and what ran.
    pub fn print(&self, case: &Case, columns: &str, choice: &Choice) -> Result<()> {
        let (algorithm, width) = (printable(&choice.algorithm), self.algorithm_width);
        let (protocol, blocks) = (choice.protocol, choice.blocks);
        let last = format!("  {algorithm:>width$}  {protocol:>8}  {blocks:6}");
        let place = if case.in_place() { "in" } else { "out" };
        self.print_with(case, &format!("  {place:>5}{columns}"), &last)
    }

    /// Prints a line of the table, with a command's own columns in the middle and at the end.
    pub fn print_with(&self, case: &Case, columns: &str, last: &str) -> Result<()> {
        let (redop, root) = redop_and_root(case);
        let stamp = self.timestamps.then(|| format!("  {}", now()));
        let stamp = stamp.unwrap_or_default();
        say!(
            "{:12}  {:12}  {:>8}  {redop:>6}  {root:>6}{columns}{stamp}{last}",
            case.bytes(),
            case.count,
            case.data_type,
        )?;
        Ok(())
    }

    pub fn close_row(&mut self, row: Row) {
        self.rows += 1;
        if let Some((_, results)) = &mut self.file {
            results.push(row.json);
        }
    }

    fn note_checks(&mut self, harness: &Harness) {
        let (count, okay) = (harness.failed_checks, harness.failed_checks == 0);
        self.json["out_of_bounds"] = json!({ "count": count, "okay": okay.to_string() });
    }

    /// Writes the JSON report, if there is one, with the rows since the last time.
    fn write(&mut self, error: Option<&anyhow::Error>) -> Result<()> {
        let Some((file, results)) = &mut self.file else {
            return Ok(());
        };
        self.json["errors"] = json!(error.map(|error| format!("{error:#}")).as_slice());
        self.json["results"] = Value::Array(std::mem::take(results));
        self.json["end_time"] = json!(now());
        file.write(&format!("{:#}\n", self.json))
    }

    /// Prints the footer's line on checks.
    pub fn print_verdict(&mut self, harness: &Harness) -> Result<Status> {
        let (count, okay) = (harness.failed_checks, harness.failed_checks == 0);
        say!("# Out of bounds values : {count} {}", verdict(okay))?;
        self.note_checks(harness);
        Ok(if okay {
            Status::Success
        } else {
            Status::WrongValues
        })
    }

    /// Ends the run. The page and the JSON file get the rows so far even if `outcome` is a failure.
    pub fn finish(
        mut self,
        harness: &Harness,
        ours: &Oxccl,
        outcome: Result<Status>,
    ) -> Result<Status> {
        let outcome = match &self.page_file {
            Some(file) => self.page.write(file, &self.json, outcome),
            None => outcome,
        };
        let outcome = outcome.and_then(|status| self.print_footer(harness, ours).map(|()| status));
        if outcome.is_err() {
            ours.abort();
        }
        self.write(outcome.as_ref().err())?;
        // No process may exit yet, since a launcher ends all as soon as one reports wrong values.
        if outcome.is_ok() {
            harness.sweep.team.gather("to finish its report", ())?;
        }
        outcome
    }

    fn print_footer(&mut self, harness: &Harness, ours: &Oxccl) -> Result<()> {
        self.json["passed_over"] = self.passed_over.print(self.rows)?;
        let staged = ours.ranks[0].staged_calls();
        if staged > 0 {
            say!("# Direct calls that ran staged: {staged}")?;
        }
        let creation = ours.creation.as_secs_f64();
        let first_call = self.longest_preparation.as_secs_f64();
        say!(
            "# Set-up of oxccl      : {creation:.3} s to create, at most {first_call:.3} s to prepare a first call"
        )?;
        let held = ours.ranks.iter().map(|rank| rank.memory_bytes());
        let memory = held.max().unwrap_or(0);
        if harness.sweep.options.memory {
            say!("# Memory held by oxccl : {memory} bytes for each rank")?;
        }
        say!(
            "#\n# Collective test concluded: {}_perf\n#",
            harness.sweep.options.operation
        )?;
        self.json["staged_calls"] = json!(staged);
        self.json["create_seconds"] = json!(creation);
        self.json["first_call_seconds"] = json!(first_call);
        self.json["memory_bytes"] = json!(memory);
        Ok(())
    }
}

pub fn verdict(okay: bool) -> &'static str {
    if okay { "OK" } else { "FAILED" }
}

/// A placement's key in a JSON object.
pub fn placement_key(placement: Placement) -> &'static str {
    match placement {
        Placement::InPlace => "in_place",
        Placement::OutOfPlace => "out_of_place",
    }
}

/// The `redop` and `root` fields, as nccl-tests fills them.
fn redop_and_root(case: &Case) -> (String, String) {
    let redop = (case.operation.names_operator()).then(|| case.operator.to_string());
    let root = case.operation.has_root().then(|| case.root.to_string());
    (redop.unwrap_or("none".into()), root.unwrap_or("-1".into()))
}

/// How many copies of the case's size move as many bytes as the busiest GPU must: each input of its
/// ranks read once, and each output written once.
fn copies(case: &Case, gpus: usize) -> f64 {
    let elements = |rank| {
        usize::from(case.reads_input(rank)) * case.input_len()
            + usize::from(case.writes_output(rank)) * case.output_len()
    };
    let on_gpu = |gpu| (gpu..case.ranks).step_by(gpus).map(elements).sum::<usize>();
    let busiest = (0..gpus).map(on_gpu).max().unwrap_or(0);
    (busiest * case.data_type.size()) as f64 / (2 * case.bytes()) as f64
}

/// The date and time in UTC, as `2030-01-31 23:59:59`.
fn now() -> String {
    let text = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    text.trim_end_matches('Z').replace('T', " ")
}
