//! The `tune` command: finds what is fastest at each size, and writes it down for the library.

mod ab_test;
mod folder;
mod losers;
mod rules;
mod search;
mod table;
mod tuner;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use oxccl::algorithms::printable;
use oxccl::{Collective, Family, ScheduleSource, Settings};

use self::ab_test::LEAST_ROUNDS;
use self::folder::{Folder, Published};
use self::tuner::Tuner;
use super::setup::prepare_sweep;
use crate::cli::{Operation, Options, Status};
use crate::harness::{Case, Harness, Sweep};
use crate::launch::is_leader;
use crate::output::files::{self, Outputs};
use crate::output::report::Report;

#[derive(Args)]
#[command(
    mut_arg("operation", |name| name.index(1).help(
        "all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather or scatter"
    )),
    mut_arg("min_bytes", |size| size.default_value("1K")),
    mut_arg("max_bytes", |size| size.default_value("64M")),
    mut_arg("step_factor", |factor| factor.default_value("4")),
    mut_arg("schedules", |flag| flag.hide(true)),
    mut_arg("cycles", |flag| flag.hide(true)),
    mut_arg("cpu_time", |flag| flag.hide(true)),
    mut_arg("literal", |flag| flag.hide(true))
)]
pub struct TuneOptions {
    #[command(flatten)]
    shared: Options,
    /// Schedules to try beside the built-ins that the default chooses from: files, - for standard
    /// input, or further built-ins by name
    #[arg(index = 2, value_name = "FILE|NAME")]
    files: Vec<PathBuf>,
    /// Where the schedules and config.xml go. Only the entries of an earlier run for the same collective, rank count and root are replaced
    #[arg(
        long,
        value_name = "PATH",
        default_value = "tuned",
        help_heading = "Tuning"
    )]
    folder: PathBuf,
    /// Also list every schedule, protocol and block count that was timed, fastest first
    #[arg(long, help_heading = "Tuning")]
    losers: bool,
}

pub fn run(tune: &TuneOptions) -> Result<Status> {
    let (mut sweep, mut outputs) = tune.sweep()?;
    for given in &sweep.given {
        sweep.imposing(given)?;
    }
    // The cases and the folder are checked first, so that a bad request or path costs no run.
    let kind = cases(&sweep)?[0];
    let kept = is_leader().then(|| Folder::open(&tune.folder, &kind));
    let kept = kept.transpose()?;
    if let (Some(kept), Some(path)) = (&kept, &tune.shared.json) {
        outputs.reserve(&kept.config)?;
        outputs.report = Some(outputs.claim(path)?);
    }
    let harness = Harness::open(&mut sweep, LEAST_ROUNDS)?;
    let scratch = tempfile::tempdir()?;
    let mut tuner = Tuner {
        cases: cases(harness.sweep)?,
        default: harness.start_oxccl(&harness.sweep.settings)?,
        harness,
        attempts: Vec::new(),
        drafts: Folder::open(scratch.path(), &kind)?,
    };
    let mut report = Report::begin(&tuner.harness, &tuner.default, outputs)?;
    let outcome = tuner.search().and_then(|mut rules| {
        tuner.narrow(&mut rules)?;
        let status = tuner.prove(&mut rules, &mut report)?;
        if tune.losers {
            losers::print(&tuner.cases, &tuner.attempts)?;
        }
        if let Some(kept) = kept.filter(|_| status == Status::Success) {
            let published = kept.publish(&rules, &tuner.drafts)?;
            print_outcome(&kept, &published, rules.len(), tuner.cases.len())?;
        }
        Ok(status)
    });
    report.finish(&tuner.harness, &tuner.default, outcome)
}

fn print_outcome(kept: &Folder, published: &Published, won: usize, sizes: usize) -> Result<()> {
    let config = printable(kept.config.display());
    for (wanted, got) in &published.renamed {
        say!("# The folder has another {wanted}, so this run's is {got}")?;
    }
    if published.foreign > 0 {
        say!(
            "# Entries for these calls that tune did not write, or that were edited: {}. They stay, and were not timed",
            published.foreign
        )?;
    }
    match won {
        0 => say!("# Nothing beats the default, so {config} gets no entry for these calls"),
        _ => say!(
            "# {won} of {sizes} sizes beat the default. To use them: export MSCCL_CONFIG={}",
            quoted(&config)
        ),
    }?;
    Ok(())
}

/// `word` as a shell needs it.
fn quoted(word: &str) -> String {
    match word.contains(|letter: char| !letter.is_alphanumeric() && !"/._-".contains(letter)) {
        true => format!("'{}'", word.replace('\'', r"'\''")),
        false => word.into(),
    }
}

impl TuneOptions {
    fn sweep(&self) -> Result<(Sweep, Outputs)> {
        let options = &self.shared;
        let collective = match options.operation {
            Operation::Collective(collective) if collective != Collective::Custom => collective,
            other => bail!("{other} has no built-in algorithm to beat"),
        };
        ensure!(options.cycles == 1, "tune runs one cycle: leave out -N");
        ensure!(!options.cpu_time, "tune times whole calls: leave out -C");
        ensure!(
            options.rounds.is_none_or(|rounds| rounds >= LEAST_ROUNDS),
            "tune needs {LEAST_ROUNDS} rounds or more to tell a gain from luck"
        );
        let settings = Settings::from_env()?;
        ensure!(
            !options.literal && !settings.literal,
            "tune chooses protocols and blocks itself: leave out --literal and OXCCL_LITERAL"
        );
        let is_folder = |source: &ScheduleSource| {
            matches!(source, ScheduleSource::Directory(read)
                if self.folder.metadata().is_ok_and(|own| files::is_at(&own, read)))
        };
        ensure!(
            !settings.schedules.iter().any(is_folder),
            "--folder is MSCCL_ALGO_DIR, where config.xml would be read as a schedule"
        );
        let has_schedules = !settings.schedules.is_empty();
        ensure!(
            settings.algorithms.allows(collective, Family::Msccl),
            "NCCL_ALGO leaves out MSCCL, so the library would not follow what tune finds"
        );
        // The first file gives the defaults of -g and -r, but is not imposed.
        let (mut with_files, algorithms) = (options.clone(), settings.algorithms.clone());
        with_files.schedules.extend_from_slice(&self.files);
        // The report may go into the folder, so it is claimed once that exists.
        with_files.json = None;
        let (mut sweep, outputs) = prepare_sweep(&with_files, settings, None)?;
        (sweep.options, sweep.settings.algorithms) = (options.clone(), algorithms);
        sweep.options.schedules.clear();
        sweep.settings.schedules.clear();
        let notice = "MSCCL's variables load nothing here: the default has only the built-ins";
        sweep.notices.extend(has_schedules.then(|| notice.into()));
        ensure!(
            !sweep.team.is_uneven(),
            "tune takes one number of ranks, and the groups of NCCL_TESTS_SPLIT differ in size"
        );
        ensure!(
            sweep.ranks > 1,
            "one rank has nothing to tune: give the number of ranks with -g"
        );
        Ok((sweep, outputs))
    }
}

fn cases(sweep: &Sweep) -> Result<Vec<Case>> {
    let mut cases: Vec<Case> = Vec::new();
    for case in sweep.rows() {
        let kind = |case: &Case| (case.data_type, case.operator, case.root);
        ensure!(
            cases.first().is_none_or(|first| kind(first) == kind(&case)),
            "tune takes one type, one operator and one root, not `all`"
        );
        cases.extend((case.count > 0).then_some(case));
    }
    cases.sort_by_key(|case| case.count);
    cases.dedup_by_key(|case| case.count);
    ensure!(
        !cases.is_empty(),
        "every size is too small to hold an element for each rank"
    );
    Ok(cases)
}
