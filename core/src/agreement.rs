//! Checks that ranks will choose alike, and names the difference if not.

use std::collections::BTreeSet;
use std::fmt::Display;

use oxccl_algorithms::{Algorithm, xml};
use oxccl_transports::bootstrap::Bootstrap;

use crate::catalog::{self, Loaded};
use crate::{Allowed, Collective, Error, Family, Protocol, Settings};

/// What must agree, and this rank's value of it.
type Term = (String, String);

/// Each rank's terms are compared in order, so one that says how many follow must come before them.
fn compare(all: &[Vec<Term>]) -> Result<(), Error> {
    for (rank, theirs) in all.iter().enumerate() {
        let mut pairs = all[0].iter().zip(theirs);
        if let Some(((name, first), (_, other))) = pairs.find(|(a, b)| a.1 != b.1) {
            return Err(Error::InvalidArgument(format!(
                "ranks differ in {name}: rank 0 has {first}, and rank {rank} has {other}"
            )));
        }
    }
    Ok(())
}

fn term(name: impl Display, value: impl Display) -> Term {
    (name.to_string(), value.to_string())
}

fn optional(value: Option<impl Display>) -> String {
    value.map_or("none".into(), |value| value.to_string())
}

/// A term for each collective, so that two spellings of one set agree.
fn allowed<T: Copy + PartialEq + Display>(name: &str, set: &Allowed<T>, all: &[T]) -> Vec<Term> {
    let for_one = |&collective: &Collective| {
        let kept = all.iter().filter(|&&item| set.allows(collective, item));
        let words: Vec<_> = kept.map(T::to_string).collect();
        term(
            format!("{name} for {collective}"),
            format!("[{}]", words.join(",")),
        )
    };
    Collective::ALL.iter().map(for_one).collect()
}

/// Compares the `backend` and the settings that steer a choice. The rendezvous compares versions.
pub(crate) fn on_settings(
    bootstrap: &Bootstrap,
    backend: &str,
    settings: &Settings,
) -> Result<(), Error> {
    compare(&bootstrap.gather("to give its settings", &of_settings(backend, settings))?)
}

/// Compares the settings and schedules of ranks that share a process.
pub(crate) fn in_one_process(backend: &str, all: &[&Settings]) -> Result<(), Error> {
    let terms: Vec<_> = all.iter().map(|it| of_settings(backend, it)).collect();
    compare(&terms)?;
    // Ranks that name the same sources need not each load them.
    let sources: BTreeSet<_> = all.iter().map(|it| format!("{:?}", it.schedules)).collect();
    if sources.len() == 1 {
        return Ok(());
    }
    let load = |it: &&Settings| catalog::load(&it.schedules).map(|loaded| of_schedules(&loaded));
    compare(
        &all.iter()
            .map(load)
            .collect::<Result<Vec<_>, _>>()
            .map_err(Box::new)?,
    )
}

fn of_settings(backend: &str, settings: &Settings) -> Vec<Term> {
    let built_ins = Algorithm::ALL.map(Family::BuiltIn);
    let families = [&[Family::Msccl], &built_ins[..]].concat();
    let mut terms = vec![
        term("their backend", backend),
        term("NCCL_BUFFSIZE", optional(settings.buffer_bytes)),
        term("NCCL_MAX_CTAS", optional(settings.max_blocks)),
        term("NCCL_MIN_CTAS", optional(settings.min_blocks)),
        term("OXCCL_LITERAL", u8::from(settings.literal)),
        term("NCCL_P2P_DISABLE", u8::from(!settings.p2p_links)),
        term(
            "NCCL_NET",
            optional(settings.network.as_deref().map(str::to_uppercase)),
        ),
        term("NCCL_P2P_LEVEL", optional(settings.p2p_level)),
        term("NCCL_SHM_DISABLE", u8::from(!settings.host_links)),
    ];
    terms.extend(allowed("NCCL_ALGO", &settings.algorithms, &families));
    terms.extend(allowed("NCCL_PROTO", &settings.protocols, &Protocol::ALL));
    terms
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
