//! How a team's communicators are made.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use oxccl::algorithms::dataflow::Origin;
use oxccl::algorithms::{Algorithm, Nodes, Rank, Request, SizeRange, Verified, verify};
use oxccl::{Allowed, Choice, Collective, Family, Kernels, Protocol, ScheduleSource, Settings};

use crate::{Case, Links};

/// What may serve a team's calls.
#[derive(Clone)]
pub enum Source {
    /// Whichever built-in the library picks.
    Any,
    /// This built-in.
    BuiltIn(Algorithm),
    /// This schedule, under this name, at every size.
    Schedule(String, Arc<Verified>),
}

/// The rank count and settings of a team. `None` leaves a choice to the library.
#[derive(Clone)]
pub struct Setup {
    /// How many ranks.
    pub ranks: usize,
    /// What serves their calls.
    pub source: Source,
    /// With which protocol.
    pub protocol: Option<Protocol>,
    /// Whether the passes are off.
    pub literal: bool,
    /// Which kernels a GPU runs.
    pub kernels: Kernels,
    /// The FIFOs' length.
    pub buffer_bytes: Option<usize>,
    /// Blocks for every call.
    pub blocks: Option<u32>,
    /// The deadline, in place of the backend's.
    pub timeout: Option<Duration>,
    /// A seed for stepping the host backend's blocks in random order.
    pub shuffle: Option<u64>,
    /// The links between its ranks, if each has a process of the running job.
    pub links: Option<Links>,
    /// Whether it counts as a large job, if it has several nodes.
    pub is_large: bool,
}

impl Setup {
    /// These ranks, source and protocol, and otherwise the defaults.
    pub fn new(ranks: usize, source: Source, protocol: Option<Protocol>) -> Self {
        Self {
            ranks,
            source,
            protocol,
            literal: false,
            kernels: Kernels::Specialised,
            buffer_bytes: None,
            blocks: None,
            timeout: None,
            shuffle: None,
            links: None,
            is_large: false,
        }
    }

    /// For one built-in on one protocol.
    pub fn forced(ranks: usize, algorithm: Algorithm, protocol: Protocol) -> Self {
        Self::new(ranks, Source::BuiltIn(algorithm), Some(protocol))
    }

    /// The same with a deadline of so many milliseconds.
    pub fn with_timeout_ms(mut self, milliseconds: u64) -> Self {
        self.timeout = Some(Duration::from_millis(milliseconds));
        self
    }

    /// For a loaded schedule.
    pub fn of_schedule(name: &str, schedule: &Arc<Verified>, protocol: Option<Protocol>) -> Self {
        let source = Source::Schedule(name.into(), schedule.clone());
        Self::new(schedule.schedule().ranks(), source, protocol)
    }

    /// What its communicators are made with.
    pub fn settings(&self) -> Settings {
        let mut settings = base_settings();
        match &self.source {
            Source::Any => {}
            Source::BuiltIn(algorithm) => {
                settings.algorithms = Allowed::only(&[Family::BuiltIn(*algorithm)]);
            }
            Source::Schedule(name, schedule) => {
                settings.algorithms = Allowed::only(&[Family::Msccl]);
                settings.schedules = vec![ScheduleSource::Given {
                    name: name.clone(),
                    schedule: schedule.clone(),
                    sizes: SizeRange::default(),
                }];
            }
        }
        if let Some(protocol) = self.protocol {
            settings.protocols = Allowed::only(&[protocol]);
        }
        (settings.literal, settings.kernels) = (self.literal, self.kernels);
        settings.buffer_bytes = self.buffer_bytes;
        settings.counts_as_large = self.is_large;
        (settings.min_blocks, settings.max_blocks) = (self.blocks, self.blocks);
        settings
    }

    /// The schedules that may serve `case`.
    pub(crate) fn schedules_for(&self, case: &Case) -> Vec<Arc<Verified>> {
        let nodes = Links::nodes(self.links, self.ranks);
        let generate = |algorithm| built_in_on(algorithm, case.collective, &nodes, case.root);
        match &self.source {
            Source::Any => (Algorithm::ALL.into_iter())
                .filter(|algorithm| algorithm.serves(case.collective))
                .map(generate)
                .collect(),
            Source::BuiltIn(algorithm) => vec![generate(*algorithm)],
            Source::Schedule(_, schedule) => vec![schedule.clone()],
        }
    }

    /// Whether the library's choice for a call is what this setup asks for.
    pub fn agrees_with(&self, choice: &Choice) -> bool {
        self.source_name()
            .is_none_or(|name| name == choice.algorithm)
            && self
                .protocol
                .is_none_or(|asked| self.runs_as(asked) == choice.protocol)
            && self.blocks.is_none_or(|asked| asked == choice.blocks)
    }

    /// Literal plans have no direct form, nor have custom schedules that add or read their output.
    fn runs_as(&self, asked: Protocol) -> Protocol {
        let is_staged_only = |schedule: &Verified| {
            let mut origins = schedule.dataflow().values.iter().map(|value| value.origin);
            schedule.schedule().collective == Collective::Custom
                && origins.any(|origin| matches!(origin, Origin::Sum(..) | Origin::PriorOutput(_)))
        };
        let is_staged = self.literal
            || matches!(&self.source, Source::Schedule(_, schedule) if is_staged_only(schedule));
        if is_staged && asked == Protocol::Direct {
            Protocol::Simple
        } else {
            asked
        }
    }

    fn source_name(&self) -> Option<&str> {
        match &self.source {
            Source::Any => None,
            Source::BuiltIn(algorithm) => Some(algorithm.name()),
            Source::Schedule(name, _) => Some(name),
        }
    }
}

impl fmt::Display for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = self.source_name().unwrap_or("any built-in");
        let protocol = self.protocol.map_or("any protocol", Protocol::name);
        write!(f, "{source} on {} ranks, {protocol}", self.ranks)?;
        let details = [
            self.literal.then(|| "literal".to_owned()),
            self.buffer_bytes
                .map(|bytes| format!("FIFOs of {bytes} bytes")),
            self.blocks.map(|blocks| format!("{blocks} blocks")),
            self.shuffle.map(|seed| format!("shuffled by {seed}")),
            self.links.map(|links| format!("{links:?} links")),
        ];
        let mut details = details.into_iter().flatten();
        details.try_for_each(|detail| write!(f, ", {detail}"))
    }
}

/// The defaults, but for where the environment says that NVRTC and the kernel cache are.
pub fn base_settings() -> Settings {
    let (user, mut settings) = (Settings::from_env().unwrap(), Settings::default());
    (settings.nvrtc, settings.cache_dir) = (user.nvrtc, user.cache_dir);
    settings
}

/// Each built-in with each collective that it serves.
pub fn built_ins() -> impl Iterator<Item = (Algorithm, Collective)> {
    let pairs = Algorithm::ALL.map(|algorithm| Collective::ALL.map(|each| (algorithm, each)));
    let pairs = pairs.into_iter().flatten();
    pairs.filter(|(algorithm, collective)| algorithm.serves(*collective))
}

/// The schedule that a communicator on one node runs for a built-in.
pub fn built_in(
    algorithm: Algorithm,
    collective: Collective,
    ranks: usize,
    root: usize,
) -> Arc<Verified> {
    built_in_on(algorithm, collective, &Links::nodes(None, ranks), root)
}

fn built_in_on(
    algorithm: Algorithm,
    collective: Collective,
    nodes: &Nodes,
    root: usize,
) -> Arc<Verified> {
    type Known = HashMap<(Algorithm, Request, Nodes), Arc<Verified>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let request = Request::new(collective, nodes.ranks()).with_root(Rank(root as u32));
    let generate = || Arc::new(verify(algorithm.generate_on(&request, nodes).unwrap()).unwrap());
    let mut known = KNOWN.lock().unwrap();
    let schedule = known
        .entry((algorithm, request, nodes.clone()))
        .or_insert_with(generate);
    schedule.clone()
}
