//! From flags to settings and the rows of a table.

use std::iter;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use oxccl::algorithms::{Placement, SizeRange, Verified};
use oxccl::{Allowed, Collective, DataType, Family, ScheduleSource, Settings};

use crate::files;
use crate::job::{Job, Operation, Operator};
use crate::machine::Devices;
use crate::options::{Options, Placements};
use crate::parse::OrAll;
use crate::team::Team;

const CUSTOM: Operation = Operation::Collective(Collective::Custom);

/// The flags, with every default that depends on another flag filled in.
pub struct Sweep {
    pub options: Options,
    pub settings: Settings,
    pub schedule: Option<Arc<Verified>>,
    pub team: Team,
    /// In all processes together.
    pub ranks: usize,
    /// No row is larger.
    pub max_bytes: usize,
    /// Lines for the header about what differs from the request.
    pub notices: Vec<String>,
    data_types: Vec<DataType>,
    operators: Vec<Operator>,
    roots: Vec<usize>,
}

impl Sweep {
    pub fn new(options: &Options, mut settings: Settings) -> Result<Self> {
        options.validate()?;
        settings.literal |= options.literal;
        if options.timeout > 0 {
            settings.timeout = Duration::from_secs(options.timeout as u64);
        }
        let team = Team::join(&mut settings)?;
        ensure!(
            team.processes().is_none() || options.ranks.unwrap_or(1) == 1,
            "under a launcher each process has one rank: leave out -g"
        );
        let schedule = match options.schedules.first() {
            Some(path) => Some(impose(path, options, &team, &mut settings)?),
            None if options.operation == CUSTOM => bail!("custom needs --schedule FILE"),
            None => None,
        };
        let its_ranks = schedule.as_ref().map(|file| file.schedule().ranks());
        let its_root = schedule.as_ref().and_then(|file| file.root());
        let ranks = team
            .processes()
            .or(options.ranks)
            .or(its_ranks)
            .unwrap_or(1);
        let default_root = OrAll::One(its_root.map_or(0, |root| root.index()));
        let roots = match options.root.unwrap_or(default_root) {
            _ if !options.operation.has_root() => vec![0],
            OrAll::All => (0..ranks).collect(),
            OrAll::One(root) if root < ranks => vec![root],
            OrAll::One(root) => bail!("-r {root} is no rank: there are {ranks}"),
        };
        let data_types = match options.data_type {
            OrAll::All => DataType::ALL.to_vec(),
            OrAll::One(data_type) => vec![data_type],
        };
        let largest_listed = options.sizes.iter().copied().max();
        Ok(Self {
            options: options.clone(),
            settings,
            schedule,
            team,
            ranks,
            max_bytes: largest_listed.unwrap_or(options.max_bytes),
            notices: Vec::new(),
            data_types,
            operators: operators(options)?,
            roots,
        })
    }

    /// A further schedule for the same calls, and settings that make it serve them all.
    pub fn imposing(&self, path: &Path) -> Result<(Arc<Verified>, Settings)> {
        let (mut settings, file) = (self.settings.clone(), path.display());
        let verified = impose(path, &self.options, &self.team, &mut settings)?;
        let ranks = verified.schedule().ranks();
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
        Ok((verified, settings))
    }

    /// The ranks in this process.
    pub fn local_ranks(&self) -> Range<usize> {
        let first = self.team.first_rank();
        first..first + self.ranks / self.team.processes().unwrap_or(1)
    }

    /// Leaves out, with a notice, the rows that these devices cannot run.
    pub fn fit(&mut self, devices: &Devices) -> Result<()> {
        let own = (devices.room_for_each_buffer()?, devices.reduce_fp8());
        let all = self.team.gather("to open its device", own)?;
        let room = all.iter().map(|each| each.0).fold(own.0, usize::min);
        if self.max_bytes > room {
            self.max_bytes = room;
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

    pub fn placements(&self) -> &'static [Placement] {
        match self.options.placement {
            Placements::Out => &[Placement::OutOfPlace],
            Placements::In => &[Placement::InPlace],
            Placements::Both => &[Placement::OutOfPlace, Placement::InPlace],
        }
    }

    /// Calls `visit` for each row, out of place, in the order of nccl-tests.
    pub fn for_each_row(&self, mut visit: impl FnMut(Job) -> Result<()>) -> Result<()> {
        let cycles = self.options.cycles;
        for _ in (0..).take_while(|&cycle| cycles == 0 || cycle < cycles) {
            for &data_type in &self.data_types {
                for &operator in &self.operators {
                    for &root in &self.roots {
                        self.sizes().try_for_each(|size| {
                            visit(Job {
                                operation: self.options.operation,
                                ranks: self.ranks,
                                count: self.count(size, data_type),
                                data_type,
                                operator,
                                root,
                                placement: Placement::OutOfPlace,
                                unalign: self.options.unalign,
                            })
                        })?;
                    }
                }
            }
        }
        Ok(())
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

/// Makes the file at `path` serve every call.
fn impose(
    path: &Path,
    options: &Options,
    team: &Team,
    settings: &mut Settings,
) -> Result<Arc<Verified>> {
    let verified = Arc::new(files::load(path)?);
    let (collective, ranks) = (verified.schedule().collective, verified.schedule().ranks());
    let (file, wanted) = (path.display(), options.operation);
    ensure!(
        wanted == Operation::Collective(collective),
        "{file} is a schedule for {collective}, not {wanted}"
    );
    let asked = (team
        .processes()
        .map(|wanted| ("the number of processes", wanted)))
    .or(options.ranks.map(|wanted| ("-g", wanted)));
    if let Some((source, wanted)) = asked {
        ensure!(
            wanted == ranks,
            "{file} is for {ranks} ranks, but {source} is {wanted}"
        );
    }
    let name = Path::new(path.file_name().unwrap_or_default());
    settings.schedules = vec![ScheduleSource::Given {
        name: name.display().to_string(),
        schedule: verified.clone(),
        sizes: SizeRange::default(),
    }];
    settings.algorithms = Allowed::only(&[Family::Msccl]);
    Ok(verified)
}

fn operators(options: &Options) -> Result<Vec<Operator>> {
    // A custom schedule does not say which of its outputs are sums, to be scaled.
    let fits = |operator: &Operator| options.operation != CUSTOM || !operator.scales();
    match options.operator {
        _ if !options.operation.has_operator() => Ok(vec![Operator::Sum]),
        OrAll::All => Ok(Operator::ALL.into_iter().filter(fits).collect()),
        OrAll::One(operator) if fits(&operator) => Ok(vec![operator]),
        OrAll::One(operator) => bail!("-o {operator} is not implemented for custom"),
    }
}
