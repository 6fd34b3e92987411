//! From flags to settings and the rows of a table.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use oxccl::algorithms::{Placement, SizeRange, Verified, printable};
use oxccl::{Allowed, Collective, DataType, Family, ScheduleSource, Settings};

use super::case::Case;
use super::machine::cpu;
use super::machine::devices::Gpus;
use super::schedule::{self, Given, Source};
use crate::cli::parse::OrAll;
use crate::cli::traffic::Traffic;
use crate::cli::{Grouping, OpName, Operation, Options, Placements};
use crate::launch::{Team, threads};

const CUSTOM: Operation = Operation::Collective(Collective::Custom);

/// Applies the flags to `settings`, and joins the other processes of the run.
pub fn join_team(options: &Options, settings: &mut Settings) -> Result<Team> {
    options.validate()?;
    settings.literal |= options.literal;
    if options.timeout > 0 {
        settings.timeout = Duration::from_secs(options.timeout as u64);
    }
    let ranks_each = options.threads * options.ranks_per_thread.unwrap_or(1);
    Team::join(settings, ranks_each, |process| {
        Grouping::from_env().group_of(process)
    })
}

/// The flags, with every default that depends on another flag filled in.
pub struct Sweep {
    pub options: Options,
    pub settings: Settings,
    /// What `--schedule` names. The settings make the first serve every call.
    pub given: Vec<Given>,
    /// The first file among them.
    pub schedule: Option<Arc<Verified>>,
    pub team: Team,

    /// The ranks in all processes of this one's group.
    pub ranks: usize,
    /// The ranks in each process.
    pub ranks_each: usize,
    /// Whether the table has room for the figures of `-I`.
    pub shows_iterations: bool,
    /// The upper limit of the rows' sizes.
    pub max_bytes: usize,
    /// Lines for the header about what differs from the request.
    pub notices: Vec<String>,
    data_types: Vec<DataType>,
    operators: Vec<OpName>,
    roots: Vec<usize>,
}

impl Sweep {
    /// `team` must come from [`join_team`] with the same options.
    pub fn new(options: &Options, mut settings: Settings, team: Team) -> Result<Self> {
        let given = load_schedules(options, &team)?;
        if let Some(first) = given.first() {
            impose(first, &mut settings);
        }
        let first_file = given.iter().find(|given| given.file().is_some());
        let schedule = first_file.and_then(Given::file).cloned();
        let its_ranks = schedule.as_ref().map(|file| file.schedule().ranks());
        let its_root = schedule.as_ref().and_then(|file| file.root());
        let per_thread = match (its_ranks, options.ranks_per_thread, team.processes()) {
            (Some(ranks), None, 1) => ranks.div_ceil(options.threads),
            (_, given, _) => given.unwrap_or(1),
        };
        let (processes, threads) = (team.members().count(), options.threads);
        let (ranks_each, ranks) = (threads * per_thread, processes * threads * per_thread);
        if let Some((wanted, file)) = its_ranks.zip(first_file) {
            ensure!(
                wanted == ranks,
                "{} is for {wanted} ranks, but the number of processes is {processes}, -t is \
                 {threads} and -g is {per_thread}",
                printable(file.word.display())
            );
        }
        let sizes = team.group_sizes().into_iter();
        let sizes = Vec::from_iter(sizes.map(|processes| processes * ranks_each));
        let fewest = sizes.iter().copied().fold(ranks, usize::min);
        let default_root = OrAll::One(its_root.map_or(0, |root| root.index()));
        let mut roots = match options.root.unwrap_or(default_root) {
            _ if !options.operation.has_root() => vec![0],
            OrAll::All => (0..fewest).collect(),
            OrAll::One(root) if root < fewest => vec![root],
            OrAll::One(root) => bail!("-r {root} is no rank: there are {fewest}"),
        };
        let (mut options, mut notices) = (options.clone(), Vec::new());
        match &mut options.operation {
            Operation::AllToAllV(traffic) => *traffic = Traffic::from_env(ranks)?,
            Operation::Hypercube => {
                if let Some(odd) = sizes.iter().find(|ranks| !ranks.is_power_of_two()) {
                    notices.push(format!(
                        "All rows are left out: hypercube needs a power of 2 of ranks, not {odd}"
                    ));
                    roots.clear();
                }
            }
            _ => {}
        }
        let data_types = match options.data_type {
            OrAll::All => DataType::ALL.to_vec(),
            OrAll::One(data_type) => vec![data_type],
        };
        let largest_listed = options.sizes.iter().copied().max();
        Ok(Self {
            settings,
            given,
            schedule,
            team,
            ranks,
            ranks_each,
            shows_iterations: false,
            max_bytes: largest_listed.unwrap_or(options.max_bytes),
            notices,
            data_types,
            operators: operators(&options)?,
            roots,
            options,
        })
    }

    /// Settings that make one of [`Self::given`] serve every call.
    pub fn imposing(&self, given: &Given) -> Result<Settings> {
        if let Some(verified) = given.file() {
            let (file, ranks) = (printable(given.word.display()), verified.schedule().ranks());
            ensure!(
                ranks == self.ranks,
                "{file} is for {ranks} ranks, not {}",
                self.ranks
            );
            if let Some(root) = verified.root() {
                ensure!(
                    self.roots == [root.index()],
                    "{file} is for root {root} alone"
                );
            }
        }
        let mut settings = self.settings.clone();
        impose(given, &mut settings);
        Ok(settings)
    }

    /// The ranks in this process.
    pub fn local_ranks(&self) -> Range<usize> {
        let before = self.team.members().filter(|&it| it < self.team.process());
        let first = before.count() * self.ranks_each;
        first..first + self.ranks_each
    }

    /// Whether each rank is created by a call of its own, which [`Self::create_each`] makes.
    pub fn creates_each(&self) -> bool {
        self.team.processes() > 1 || self.options.parallel_init
    }

    /// Calls `create` with each local rank's index and rank. Each call waits for all others,
    /// so it gets a thread.
    pub fn create_each<T: Send>(
        &self,
        create: impl Fn(usize, usize) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        threads::for_each(self.local_ranks().collect(), |local, rank, _| {
            create(local, rank)
        })
    }

    /// Leaves out, with a notice, the flags and the rows that `gpus`, or else the CPU, cannot run.
    pub fn fit(&mut self, gpus: Option<&Gpus>) -> Result<()> {
        if self.options.times_iterations && !self.shows_iterations {
            self.options.times_iterations = false;
            self.notices
                .push("-I is ignored: only bench has its columns".into());
        }
        let has_stream_each = gpus.is_some_and(|gpus| gpus.all.len() == gpus.ranks);
        let ignored = self.options.settle(gpus.is_some(), has_stream_each);
        self.notices.extend(ignored);
        let room_for_each_rank = match gpus {
            Some(gpus) => gpus.room_for_each_rank()?,
            None => cpu::room()? / (self.team.processes() * self.ranks_each),
        };
        let reduces_fp8 = gpus.is_none_or(|gpus| gpus.all.iter().all(|gpu| gpu.sm >= 90));
        let own = (room_for_each_rank / 2, reduces_fp8);
        let all = self.team.gather("to open its device", own)?;
        self.shrink_to(all.iter().map(|each| each.0).fold(own.0, usize::min))?;
        if let Operation::AllToAllV(Traffic::Matrix(matrix)) = self.options.operation {
            let (needed, size) = (matrix.busiest, self.max_bytes);
            ensure!(
                self.sizes().all(|each| each == size),
                "with a traffic matrix -b and -e must be equal, as in nccl-tests"
            );
            ensure!(
                needed <= size,
                "the traffic matrix needs buffers of {needed} bytes, but -e and memory allow {size}"
            );
        }
        let reduces_all =
            self.options.data_type == OrAll::All && self.options.operation.has_operator();
        if reduces_all && !all.iter().all(|each| each.1) {
            self.data_types
                .retain(|data_type| !matches!(data_type, DataType::F8E4M3 | DataType::F8E5M2));
            self.notices
                .push("8-bit floats are left out: they need sm_90".into());
        }
        Ok(())
    }

    /// Leaves out the sizes above `room`. If `-b` is above it, `room` is the only size, as in nccl-tests.
    fn shrink_to(&mut self, room: usize) -> Result<()> {
        if self.max_bytes > room {
            self.max_bytes = room;
            self.options.min_bytes = self.options.min_bytes.min(room);
            let notice = format!(
                "memory allows sizes up to {room} bytes on {} ranks",
                self.ranks
            );
            let Some(first) = self.sizes().next() else {
                bail!("{notice}");
            };
            if self.options.step_factor > 1 || !self.options.sizes.is_empty() {
                self.max_bytes = self.sizes().fold(first, usize::max);
            }
            self.notices
                .push(format!("Larger sizes are left out: {notice}"));
        }
        Ok(())
    }

    pub fn placements(&self) -> &'static [Placement] {
        match self.options.placement {
            Placements::Out => &[Placement::OutOfPlace],
            Placements::In => &[Placement::InPlace],
            Placements::Both => &[Placement::OutOfPlace, Placement::InPlace],
        }
    }

    /// Each row, out of place, in the order of nccl-tests.
    pub fn rows(&self) -> impl Iterator<Item = Case> {
        self.cycles().flat_map(|_| self.series().flatten())
    }

    /// One item for each repeat of the sweep. Without rows there is none, or `-N 0` would only spin.
    pub fn cycles(&self) -> Range<usize> {
        match self.options.cycles {
            _ if self.roots.is_empty() => 0..0,
            0 => 0..usize::MAX,
            cycles => 0..cycles,
        }
    }

    /// The rows of one cycle: a series of sizes for each type, operator and root.
    pub fn series(&self) -> impl Iterator<Item = impl Iterator<Item = Case>> {
        let mut kinds = Vec::new();
        for &data_type in &self.data_types {
            for &operator in &self.operators {
                kinds.extend(self.roots.iter().map(|&root| (data_type, operator, root)));
            }
        }
        kinds.into_iter().map(move |(data_type, operator, root)| {
            self.sizes().map(move |size| Case {
                operation: self.options.operation,
                ranks: self.ranks,
                count: self.count(size, data_type),
                data_type,
                operator,
                root,
                placement: Placement::OutOfPlace,
                unalign: self.options.unalign,
            })
        })
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let options = &self.options;
        let next = |&size: &usize| match options.step_factor {
            0 | 1 => size.checked_add(options.step_bytes.max(1)),
            factor => size.checked_mul(factor).map(|next| next.max(1)),
        };
        let first = options.sizes.is_empty().then_some(options.min_bytes);
        let fits = |&size: &usize| size <= self.max_bytes;
        let listed = options.sizes.iter().copied().filter(fits);
        listed.chain(iter::successors(first, next).take_while(fits))
    }

    /// The elements of one share: whole 16-byte words if there are several, as in nccl-tests.
    fn count(&self, size: usize, data_type: DataType) -> usize {
        if let Operation::AllToAllV(Traffic::Matrix(_)) = self.options.operation {
            return 0;
        }
        let elements = size / data_type.size();
        let shape = self.options.operation.shape();
        let (count, unit) = match (shape, &self.schedule) {
            (Collective::Custom, Some(file)) => (elements, file.schedule().chunks as usize),
            (
                Collective::AllReduce
                | Collective::Broadcast
                | Collective::Reduce
                | Collective::Custom,
                _,
            ) => (elements, 1),
            _ => (elements / self.ranks, 16 / data_type.size()),
        };
        count - count % unit
    }
}

/// Reads each schedule once, since it may come through a pipe.
fn load_schedules(options: &Options, team: &Team) -> Result<Vec<Given>> {
    let (words, wanted) = (&options.schedules, options.operation);
    ensure!(
        wanted != CUSTOM || !words.is_empty(),
        "custom needs --schedule FILE"
    );
    ensure!(
        team.processes() == 1 || !words.iter().any(|word| schedule::is_stdin(word)),
        "each process reads the schedule, and only one has the launcher's standard input: give a file"
    );
    let all = Given::all(words)?;
    for given in &all {
        let Operation::Collective(collective) = wanted else {
            bail!("{wanted} is made of sends and receives, and takes no schedule");
        };
        given.ensure_serves(collective)?;
    }
    Ok(all)
}

/// Makes `given` serve every call.
fn impose(given: &Given, settings: &mut Settings) {
    let family;
    (family, settings.schedules) = match &given.source {
        &Source::BuiltIn(algorithm) => (Family::BuiltIn(algorithm), Vec::new()),
        Source::File(verified) => {
            let source = ScheduleSource::Given {
                name: printable(given.name().display()),
                schedule: verified.clone(),
                sizes: SizeRange::default(),
            };
            (Family::Msccl, vec![source])
        }
    };
    settings.algorithms = Allowed::only(&[family]);
}

fn operators(options: &Options) -> Result<Vec<OpName>> {
    // A custom schedule does not say which of its outputs are sums, to be scaled.
    let fits = |operator: &OpName| options.operation != CUSTOM || !operator.scales();
    match options.operator {
        _ if !options.operation.names_operator() => Ok(vec![OpName::Sum]),
        OrAll::All => Ok(OpName::ALL.into_iter().filter(fits).collect()),
        OrAll::One(operator) if fits(&operator) => Ok(vec![operator]),
        OrAll::One(operator) => bail!("-o {operator} is not implemented for custom"),
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn a_first_size_that_does_not_fit_becomes_the_largest_that_does() {
        let words = "bench all_reduce -b 8G -e 16G -f 2".split(' ');
        let (options, mut settings) = (Options::parse_from(words), Settings::default());
        let team = join_team(&options, &mut settings).unwrap();
        let mut sweep = Sweep::new(&options, settings, team).unwrap();
        sweep.shrink_to(5000).unwrap();
        assert_eq!(Vec::from_iter(sweep.sizes()), [5000]);
    }
}
