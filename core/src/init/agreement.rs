//! Makes ranks choose alike: settles the settings in which they differ, or names the difference.

use std::collections::BTreeSet;
use std::fmt::Display;

use oxccl_algorithms::{Algorithm, xml};
use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::topology::Level;
use serde::{Deserialize, Serialize};

use crate::catalog::{self, Loaded};
use crate::settings::{FixedOrder, Row};
use crate::{Allowed, Collective, Error, Family, Protocol, Settings, logging};

/// What must agree, and this rank's value of it.
type Term = (String, String);

/// One rank's settings that steer a choice.
#[derive(Serialize, Deserialize)]
struct Request {
    /// Those for which there is nothing between two values.
    terms: Vec<Term>,
    buffer_bytes: Option<usize>,
    min_blocks: Option<u32>,
    max_blocks: Option<u32>,
    p2p_links: bool,
    p2p_level: Option<Level>,
    host_links: bool,
    network: Option<String>,
    algorithms: Vec<Row>,
    protocols: Vec<Row>,
    fixed_order: FixedOrder,
}

fn families() -> Vec<Family> {
    [&[Family::Msccl], &Algorithm::ALL.map(Family::BuiltIn)[..]].concat()
}

impl Request {
    fn of(backend: &str, settings: &Settings) -> Self {
        Self {
            terms: vec![
                term("their backend", backend),
                term("OXCCL_LITERAL", u8::from(settings.literal)),
            ],
            buffer_bytes: settings.buffer_bytes,
            min_blocks: settings.min_blocks,
            max_blocks: settings.max_blocks,
            p2p_links: settings.p2p_links,
            p2p_level: settings.p2p_level,
            host_links: settings.host_links,
            network: settings.network.clone(),
            algorithms: settings.algorithms.rows(&families()),
            protocols: settings.protocols.rows(&Protocol::ALL),
            fixed_order: settings.fixed_order,
        }
    }
}

/// The settings for all ranks of `bootstrap`, which also compare their `backend`. The rendezvous
/// compares versions.
pub(crate) fn on_settings(
    bootstrap: &Bootstrap,
    backend: &str,
    settings: &Settings,
) -> Result<Settings, Error> {
    let all = bootstrap.gather("to give its settings", &Request::of(backend, settings))?;
    settle(&all, settings, bootstrap.rank() == 0)
}

/// The settings for ranks that share a process, which also compare their schedules.
pub(crate) fn in_one_process(backend: &str, all: &[&Settings]) -> Result<Settings, Error> {
    let requests: Vec<_> = all.iter().map(|it| Request::of(backend, it)).collect();
    let settings = settle(&requests, all[0], true)?;
    // Ranks that name the same sources need not each load them.
    let sources: BTreeSet<_> = all.iter().map(|it| format!("{:?}", it.schedules)).collect();
    if sources.len() > 1 {
        let load = |it: &&Settings| catalog::load(&it.schedules).map(|it| of_schedules(&it));
        let terms: Result<Vec<_>, _> = all.iter().map(load).collect();
        compare(&terms.map_err(Box::new)?)?;
    }
    Ok(settings)
}

/// `own` with the value of each setting that keeps within every rank's limits.
fn settle(all: &[Request], own: &Settings, warns: bool) -> Result<Settings, Error> {
    compare(&all.iter().map(|it| it.terms.clone()).collect::<Vec<_>>())?;
    let (mut settings, mut survey) = (own.clone(), Survey::new(all));
    settings.buffer_bytes = survey.on("NCCL_BUFFSIZE", |it| it.buffer_bytes, least);
    let most = survey.on("NCCL_MAX_CTAS", |it| it.max_blocks, least);
    let largest = |all: &[Option<u32>]| {
        all.iter()
            .flatten()
            .max()
            .map(|&it| it.min(most.unwrap_or(it)))
    };
    settings.min_blocks = survey.on("NCCL_MIN_CTAS", |it| it.min_blocks, largest);
    settings.max_blocks = most;
    let mut is_allowed = |name, field: fn(&Request) -> bool| {
        let any = |all: &[Option<u8>]| all.iter().copied().max()?;
        survey.on(name, |it| Some(u8::from(!field(it))), any) == Some(0)
    };
    settings.p2p_links = is_allowed("NCCL_P2P_DISABLE", |it| it.p2p_links);
    settings.host_links = is_allowed("NCCL_SHM_DISABLE", |it| it.host_links);
    // A rank that leaves the level unset has not allowed paths through a CPU.
    let nearest = |all: &[_]| least(all).filter(|&it| it <= Level::Pxb || !all.contains(&None));
    settings.p2p_level = survey.on("NCCL_P2P_LEVEL", |it| it.p2p_level, nearest);
    settings.network = survey.on_network()?;
    settings.algorithms = survey.on_set("NCCL_ALGO", |it| &it.algorithms, &families())?;
    settings.protocols = survey.on_set("NCCL_PROTO", |it| &it.protocols, &Protocol::ALL)?;
    settings.fixed_order = (all.iter().map(|it| it.fixed_order)).fold(FixedOrder::Never, Ord::max);
    if warns {
        survey.warnings.iter().for_each(|it| logging::warn_once(it));
    }
    Ok(settings)
}

fn least<T: Ord + Copy>(all: &[Option<T>]) -> Option<T> {
    all.iter().flatten().min().copied()
}

/// All ranks' requests, and the differences found so far.
struct Survey<'a> {
    all: &'a [Request],
    warnings: Vec<String>,
}

impl<'a> Survey<'a> {
    fn new(all: &'a [Request]) -> Self {
        let warnings = Vec::new();
        Self { all, warnings }
    }

    /// The value that `pick` takes from the ranks' values of `field`.
    fn on<T: Display>(
        &mut self,
        name: &str,
        field: impl Fn(&Request) -> Option<T>,
        pick: impl Fn(&[Option<T>]) -> Option<T>,
    ) -> Option<T> {
        let values: Vec<_> = self.all.iter().map(field).collect();
        let value = pick(&values);
        let words = values.iter().map(|it| optional(it.as_ref()));
        if let Some(difference) = difference(name, words.enumerate()) {
            let used = value.as_ref().map_or("the default".into(), T::to_string);
            self.warnings.push(format!("{difference}; using {used}"));
        }
        value
    }

    /// The network that some ranks name, if none names another.
    fn on_network(&mut self) -> Result<Option<String>, Error> {
        let name = |it: &Request| it.network.as_deref().map(str::to_uppercase);
        let named = (self.all.iter().enumerate()).filter_map(|(rank, it)| Some((rank, name(it)?)));
        if let Some(difference) = difference("NCCL_NET", named) {
            return Err(Error::InvalidArgument(difference));
        }
        let first = self.all.iter().find_map(|it| it.network.clone());
        self.on("NCCL_NET", name, |_| first.clone());
        Ok(first)
    }

    /// For each collective, the `items` that every rank allows. Ranks that each allow some must have
    /// one in common.
    fn on_set<T: Copy + PartialEq + Display>(
        &mut self,
        name: &str,
        field: fn(&Request) -> &[Row],
        items: &[T],
    ) -> Result<Allowed<T>, Error> {
        let words = |row: &Row| {
            let kept = row.places.iter().filter_map(|&place| items.get(place));
            format!("[{}]", kept.map(T::to_string).collect::<Vec<_>>().join(","))
        };
        let (mut common, mut warning) = (Vec::new(), None);
        for (index, collective) in Collective::ALL.into_iter().enumerate() {
            let rows = || self.all.iter().filter_map(|it| field(it).get(index));
            let is_common = |place: &usize| rows().all(|row| row.places.contains(place));
            let row = Row {
                places: (0..items.len()).filter(is_common).collect(),
                names_nccls_own: rows().any(|row| row.names_nccls_own),
            };
            let name = format!("{name} for {collective}");
            if let Some(difference) = difference(&name, rows().map(words).enumerate()) {
                if row.places.is_empty() && rows().all(|row| !row.places.is_empty()) {
                    return Err(Error::InvalidArgument(difference));
                }
                warning.get_or_insert(format!("{difference}; using {}", words(&row)));
            }
            common.push(row);
        }
        self.warnings.extend(warning);
        Ok(Allowed::from_rows(&common, items))
    }
}

/// Words for the first two ranks whose `values` differ.
fn difference(name: &str, mut values: impl Iterator<Item = (usize, String)>) -> Option<String> {
    let (first, value) = values.next()?;
    let (rank, other) = values.find(|(_, other)| *other != value)?;
    Some(format!(
        "ranks differ in {name}: rank {first} has {value}, and rank {rank} has {other}"
    ))
}

/// Each rank's terms are compared in order, so one that says how many follow must come before them.
fn compare(all: &[Vec<Term>]) -> Result<(), Error> {
    let first = all[0].iter().enumerate().find_map(|(index, (name, _))| {
        let values = all.iter().filter_map(|terms| terms.get(index));
        difference(name, values.map(|term| term.1.clone()).enumerate())
    });
    first.map(Error::InvalidArgument).map_or(Ok(()), Err)
}

fn term(name: impl Display, value: impl Display) -> Term {
    (name.to_string(), value.to_string())
}

fn optional(value: Option<impl Display>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

/// Compares schedules by what they say. Their files may have different names.
pub(crate) fn on_schedules(bootstrap: &Bootstrap, loaded: &[Loaded]) -> Result<(), Error> {
    compare(&bootstrap.gather("to load its schedules", &of_schedules(loaded))?)
}

fn of_schedules(loaded: &[Loaded]) -> Vec<Term> {
    let describe = |loaded: &Loaded| {
        let digest = blake3::hash(xml::write(loaded.schedule.schedule()).as_bytes()).to_hex();
        let (sizes, protocol) = (loaded.sizes, Protocol::from(loaded.protocol));
        let (min, max) = (sizes.min, optional(sizes.max));
        let pin = (loaded.pin)
            .map(|(protocol, blocks)| format!(", pinned to {protocol} on {blocks} blocks"));
        let pin = pin.unwrap_or_default();
        let value = format!(
            "contents {} ({protocol}, least size {min}, largest {max}{pin})",
            &digest[..16]
        );
        term(
            format!("the schedule that rank 0 calls {}", loaded.name),
            value,
        )
    };
    let count = term("the number of loaded schedules", loaded.len());
    std::iter::once(count)
        .chain(loaded.iter().map(describe))
        .collect()
}
