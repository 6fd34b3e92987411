//! Makes all ranks select alike: reconciles the settings in which they differ, or names the
//! difference in an error.

use std::collections::BTreeSet;
use std::fmt::Display;

use oxccl_algorithms::{Algorithm, xml};
use oxccl_transports::bootstrap::Bootstrap;
use oxccl_transports::topology::Level;
use serde::{Deserialize, Serialize};

use crate::settings::catalog::{self, CatalogEntry};
use crate::settings::{AllowedSet, FixedOrder, logging};
use crate::{Allowed, Collective, Error, Family, Protocol, Settings};

/// The name of something that must be equal on all ranks, and one rank's value of it.
type Field = (String, String);

/// One rank's settings that affect selection.
#[derive(Serialize, Deserialize)]
struct RankSettings {
    /// The settings that must be equal, since no value would suit two different ones.
    fields: Vec<Field>,
    buffer_bytes: Option<usize>,
    min_blocks: Option<u32>,
    max_blocks: Option<u32>,
    p2p_links: bool,
    p2p_level: Option<Level>,
    host_links: bool,
    network: Option<String>,
    keeps_rails: bool,
    algorithms: Vec<AllowedSet>,
    protocols: Vec<AllowedSet>,
    fixed_order: FixedOrder,
}

fn families() -> Vec<Family> {
    [&[Family::Msccl], &Algorithm::ALL.map(Family::BuiltIn)[..]].concat()
}

impl RankSettings {
    fn of(backend: &str, settings: &Settings) -> Self {
        Self {
            fields: vec![
                exact("their backend", backend),
                exact("OXCCL_LITERAL", u8::from(settings.literal)),
            ],
            buffer_bytes: settings.buffer_bytes,
            min_blocks: settings.min_blocks,
            max_blocks: settings.max_blocks,
            p2p_links: settings.p2p_links,
            p2p_level: settings.p2p_level,
            host_links: settings.host_links,
            network: settings.network.clone(),
            keeps_rails: settings.keeps_rails,
            algorithms: settings.algorithms.by_collective(&families()),
            protocols: settings.protocols.by_collective(&Protocol::ALL),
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
    let all = bootstrap.gather("to give its settings", &RankSettings::of(backend, settings))?;
    reconcile(&all, settings, bootstrap.rank() == 0)
}

/// The settings for ranks that share a process, which also compare their schedules.
pub(crate) fn in_one_process(backend: &str, all: &[&Settings]) -> Result<Settings, Error> {
    let ranks: Vec<_> = all.iter().map(|it| RankSettings::of(backend, it)).collect();
    let settings = reconcile(&ranks, all[0], true)?;
    // Ranks that name the same sources need not each load them.
    let sources: BTreeSet<_> = all.iter().map(|it| format!("{:?}", it.schedules)).collect();
    if sources.len() > 1 {
        let load = |it: &&Settings| catalog::load(&it.schedules).map(|it| of_schedules(&it));
        let fields: Result<Vec<_>, _> = all.iter().map(load).collect();
        compare(&fields.map_err(Box::new)?)?;
    }
    Ok(settings)
}

/// `own` with the value of each setting that keeps within every rank's limits.
fn reconcile(all: &[RankSettings], own: &Settings, warns: bool) -> Result<Settings, Error> {
    compare(&all.iter().map(|it| it.fields.clone()).collect::<Vec<_>>())?;
    let (mut settings, warnings) = (own.clone(), Vec::new());
    let mut differences = Differences { all, warnings };
    settings.buffer_bytes = differences.on("NCCL_BUFFSIZE", |it| it.buffer_bytes, least);
    let most = differences.on("NCCL_MAX_CTAS", |it| it.max_blocks, least);
    let limit = most.unwrap_or(u32::MAX);
    let largest = |all: &[Option<u32>]| Some(all.iter().copied().max()??.min(limit));
    settings.min_blocks = differences.on("NCCL_MIN_CTAS", |it| it.min_blocks, largest);
    settings.max_blocks = most;
    let mut is_allowed = |name, field: fn(&RankSettings) -> bool| {
        let any = |all: &[Option<u8>]| all.iter().copied().max()?;
        differences.on(name, |it| Some(u8::from(!field(it))), any) == Some(0)
    };
    settings.p2p_links = is_allowed("NCCL_P2P_DISABLE", |it| it.p2p_links);
    settings.host_links = is_allowed("NCCL_SHM_DISABLE", |it| it.host_links);
    // A rank that leaves the level unset has not allowed paths through a CPU.
    let nearest = |all: &[_]| least(all).filter(|&it| it <= Level::Pxb || !all.contains(&None));
    settings.p2p_level = differences.on("NCCL_P2P_LEVEL", |it| it.p2p_level, nearest);
    settings.network = differences.on_network()?;
    let cross_nic = |it: &RankSettings| it.keeps_rails.then_some(0);
    settings.keeps_rails = differences.on("NCCL_CROSS_NIC", cross_nic, least).is_some();
    settings.algorithms = differences.on_set("NCCL_ALGO", |it| &it.algorithms, &families())?;
    settings.protocols = differences.on_set("NCCL_PROTO", |it| &it.protocols, &Protocol::ALL)?;
    settings.fixed_order = (all.iter().map(|it| it.fixed_order)).fold(FixedOrder::Never, Ord::max);
    for warning in differences.warnings.iter().filter(|_| warns) {
        logging::warn_once(warning);
    }
    Ok(settings)
}

fn least<T: Ord + Copy>(all: &[Option<T>]) -> Option<T> {
    all.iter().flatten().min().copied()
}

/// All ranks' settings, and the differences found so far.
struct Differences<'a> {
    all: &'a [RankSettings],
    warnings: Vec<String>,
}

impl Differences<'_> {
    /// The value that `pick` takes from the ranks' values of `field`.
    fn on<T: Display>(
        &mut self,
        name: &str,
        field: impl Fn(&RankSettings) -> Option<T>,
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
        let name = |it: &RankSettings| it.network.as_deref().map(str::to_uppercase);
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
        field: fn(&RankSettings) -> &[AllowedSet],
        items: &[T],
    ) -> Result<Allowed<T>, Error> {
        let words = |set: &AllowedSet| {
            let kept = set.indices.iter().filter_map(|&index| items.get(index));
            format!("[{}]", kept.map(T::to_string).collect::<Vec<_>>().join(","))
        };
        let (mut common, mut warning) = (Vec::new(), None);
        for (index, collective) in Collective::ALL.into_iter().enumerate() {
            let sets = || self.all.iter().filter_map(|it| field(it).get(index));
            let is_common = |index: &usize| sets().all(|set| set.indices.contains(index));
            let set = AllowedSet {
                indices: (0..items.len()).filter(is_common).collect(),
                names_nccl_only: sets().any(|set| set.names_nccl_only),
            };
            let name = format!("{name} for {collective}");
            if let Some(difference) = difference(&name, sets().map(words).enumerate()) {
                if set.indices.is_empty() && sets().all(|set| !set.indices.is_empty()) {
                    return Err(Error::InvalidArgument(difference));
                }
                warning.get_or_insert(format!("{difference}; using {}", words(&set)));
            }
            common.push(set);
        }
        self.warnings.extend(warning);
        Ok(Allowed::from_sets(&common, items))
    }
}

/// Describes the first two ranks whose `values` differ.
fn difference(name: &str, mut values: impl Iterator<Item = (usize, String)>) -> Option<String> {
    let (first, value) = values.next()?;
    let (rank, other) = values.find(|(_, other)| *other != value)?;
    Some(format!(
        "ranks differ in {name}: rank {first} has {value}, and rank {rank} has {other}"
    ))
}

/// Fails at the first field that differs. So a count of later fields must come before them.
fn compare(all: &[Vec<Field>]) -> Result<(), Error> {
    let first = all[0].iter().enumerate().find_map(|(index, (name, _))| {
        let values = all.iter().filter_map(|fields| fields.get(index));
        difference(name, values.map(|field| field.1.clone()).enumerate())
    });
    first.map(Error::InvalidArgument).map_or(Ok(()), Err)
}

fn exact(name: impl Display, value: impl Display) -> Field {
    (name.to_string(), value.to_string())
}

fn optional(value: Option<impl Display>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

/// Compares schedules by their contents. Their files may have different names.
pub(crate) fn on_schedules(bootstrap: &Bootstrap, loaded: &[CatalogEntry]) -> Result<(), Error> {
    compare(&bootstrap.gather("to load its schedules", &of_schedules(loaded))?)
}

fn of_schedules(loaded: &[CatalogEntry]) -> Vec<Field> {
    let digests = catalog::once_for_each(loaded, |verified| {
        blake3::hash(xml::write(verified.schedule()).as_bytes())
    });
    let describe = |(loaded, digest): (&CatalogEntry, blake3::Hash)| {
        let digest = digest.to_hex();
        let (sizes, protocol) = (loaded.sizes, Protocol::from(loaded.protocol));
        let (min, max) = (sizes.min, optional(sizes.max));
        let pin = (loaded.pin)
            .map(|(protocol, blocks)| format!(", pinned to {protocol} on {blocks} blocks"));
        let pin = pin.unwrap_or_default();
        let value = format!(
            "contents {} ({protocol}, least size {min}, largest {max}{pin})",
            &digest[..16]
        );
        let name = format!("the schedule that rank 0 calls {}", loaded.name);
        (name, value)
    };
    let count = exact("the number of loaded schedules", loaded.len());
    std::iter::once(count)
        .chain(loaded.iter().zip(digests).map(describe))
        .collect()
}
