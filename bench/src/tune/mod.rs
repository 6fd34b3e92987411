//! The `tune` command: finds what is fastest at each size, and writes it down for the library.

mod folder;
mod rules;
mod search;
mod table;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use oxccl::algorithms::Schedule;
use oxccl::{Collective, Family, Settings};

use self::folder::Folder;
use self::rules::Rule;
use crate::job::{Job, Operation};
use crate::library::{Library, Ours};
use crate::machine::Machine;
use crate::options::Options;
use crate::report::{Cell, Report};
use crate::rig::Rig;
use crate::sweep::Sweep;
use crate::{Status, team};

const ROUNDS: usize = 5;

#[derive(Args)]
#[command(
    mut_arg("min_bytes", |size| size.default_value("1K")),
    mut_arg("max_bytes", |size| size.default_value("64M")),
    mut_arg("step_factor", |factor| factor.default_value("4")),
    mut_arg("schedules", |flag| flag.hide(true))
)]
pub struct TuneOptions {
    #[command(flatten)]
    shared: Options,
    /// MSCCL XML files to try beside the built-in algorithms
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where the schedules and config.xml go. Its entries for other collectives are kept
    #[arg(
        long,
        value_name = "PATH",
        default_value = "tuned",
        help_heading = "Tuning"
    )]
    folder: PathBuf,
}

/// Times schedules the way that a user's program will get them: through a config file.
struct Tuner<'a> {
    rig: Rig<'a>,
    /// oxccl with no schedule loaded.
    default: Ours,
    /// This process's own copy of every schedule.
    drafts: Folder,
    /// One for each size, in rising order.
    jobs: Vec<Job>,
}

pub fn run(tune: &TuneOptions) -> Result<Status> {
    let (sweep, collective) = &mut tune.sweep()?;
    let given = tune.files.iter().map(|path| {
        let stem = path.file_stem().unwrap_or_default().display().to_string();
        Ok((stem, sweep.imposing(path)?.0.schedule().clone()))
    });
    let given: Vec<(String, Schedule)> = given.collect::<Result<_>>()?;
    let kept = team::is_leader().then(|| Folder::open(&tune.folder, *collective));
    let kept = kept.transpose()?;
    let machine = Machine::open(sweep)?;
    let scratch = tempfile::tempdir()?;
    let mut tuner = Tuner {
        jobs: jobs(sweep)?,
        default: Ours::new(&machine, sweep)?,
        rig: Rig::new(sweep, machine, ROUNDS)?,
        drafts: Folder::open(scratch.path(), *collective)?,
    };
    let mut report = Report::begin(&tuner.rig, &tuner.default)?;
    let outcome = tuner.search(given).and_then(|mut rules| {
        tuner.narrow(&mut rules)?;
        let status = tuner.prove(&mut rules, &mut report)?;
        if let Some(kept) = kept.filter(|_| status == Status::Success) {
            let config = kept.publish(&rules, &tuner.drafts)?;
            let (count, sizes) = (rules.len(), tuner.jobs.len());
            say!(
                "# {count} of {sizes} sizes beat the default. To use them: export MSCCL_CONFIG={}",
                config.display()
            )?;
        }
        Ok(status)
    });
    report.finish(&tuner.rig, &tuner.default, outcome)
}

impl TuneOptions {
    fn sweep(&self) -> Result<(Sweep, Collective)> {
        let options = &self.shared;
        let collective = match options.operation {
            Operation::Collective(collective) if collective != Collective::Custom => collective,
            other => bail!("{other} has no built-in algorithm to beat"),
        };
        ensure!(
            options.schedules.is_empty(),
            "tune takes its schedules as plain arguments, without --schedule"
        );
        ensure!(options.cycles == 1, "tune runs one cycle: leave out -N");
        let settings = Settings::from_env()?;
        ensure!(
            settings.algorithms.allows(collective, Family::Msccl),
            "NCCL_ALGO leaves out MSCCL, so the library would not follow what tune finds"
        );
        // The first file gives the defaults of -g and -r, but is not imposed.
        let (mut with_files, algorithms) = (options.clone(), settings.algorithms.clone());
        with_files.schedules = self.files.clone();
        let mut sweep = Sweep::new(&with_files, settings)?;
        (sweep.options, sweep.settings.algorithms) = (options.clone(), algorithms);
        sweep.settings.schedules.clear();
        Ok((sweep, collective))
    }
}

fn jobs(sweep: &Sweep) -> Result<Vec<Job>> {
    let mut jobs: Vec<Job> = Vec::new();
    sweep.for_each_row(|job| {
        let kind = |job: &Job| (job.data_type, job.operator, job.root);
        ensure!(
            jobs.first().is_none_or(|first| kind(first) == kind(&job)),
            "tune takes one type, one operator and one root, not `all`"
        );
        jobs.extend((job.count > 0).then_some(job));
        Ok(())
    })?;
    jobs.sort_by_key(|job| job.count);
    jobs.dedup_by_key(|job| job.count);
    ensure!(
        !jobs.is_empty(),
        "every size is too small to hold an element for each rank"
    );
    Ok(jobs)
}

impl Tuner<'_> {
    /// oxccl as it is when it follows `rules`.
    fn following(&self, rules: &[Rule]) -> Result<Ours> {
        let mut settings = self.rig.sweep.settings.clone();
        if !rules.is_empty() {
            let config = self.drafts.write_config(rules)?;
            settings.schedules = vec![oxccl::ScheduleSource::Config(config)];
        }
        Ours::with_settings(&self.rig.machine, self.rig.sweep, &settings)
    }

    /// For each placement, the times of the default and of `tuned`, which take turns.
    fn duel(&mut self, tuned: &mut Ours, job: &Job) -> Result<Vec<[Cell; 2]>> {
        let mut duels = Vec::new();
        for &placement in self.rig.sweep.placements() {
            let libraries: &mut [&mut dyn Library] = &mut [&mut self.default, tuned];
            let samples = self.rig.race(libraries, &job.placed(placement))?;
            duels.push([0, 1].map(|index| Cell::new(&samples[index], false)));
        }
        Ok(duels)
    }
}

/// How many times as fast as the default the tuned library is, in its worst placement.
fn least_gain(duels: &[[Cell; 2]]) -> f64 {
    let gains = duels
        .iter()
        .map(|[default, tuned]| default.time() / tuned.time());
    gains.fold(f64::MAX, f64::min)
}
