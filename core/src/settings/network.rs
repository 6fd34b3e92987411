//! The variables of the rendezvous, and of `tcp` and `verbs` links.

use oxccl_transports::VerbsSettings;

use super::blocks::UNSET;
use super::syntax::{self, Correction, ParseResult, leading_integer, number};
use super::variables::Variables;

/// The port that NCCL uses for an address without one.
const LAST_PORT: u16 = u16::MAX;
const LIST_SYNTAX: &str = "expected `^`, `=` or both, then names with commas between";

pub(super) fn verbs(set: &mut Variables) -> VerbsSettings {
    let mut verbs = VerbsSettings::default();
    let ports = set.read("NCCL_IB_HCA", "the fastest ports", ports);
    let is_disabled = set.switch("NCCL_IB_DISABLE", 0, |number| number != 0);
    verbs.enabled = !is_disabled && ports != Some(None);
    verbs.ports = ports.flatten().and_then(|list| list.parse().ok());
    let index = |text: &str| byte(text, "0 to 255", Some);
    verbs.gid_index = set.read("NCCL_IB_GID_INDEX", "the most routable GID", index);
    let entry = |text: &str| number(text, None, "0 to 65535", |it| it.try_into().ok());
    verbs.partition_index = set.read("NCCL_IB_PKEY", "a partition that both ports are in", entry);
    let key = set.read("NCCL_IB_PKEY_VALUE", "NCCL_IB_PKEY", entry);
    verbs.partition_key = key.filter(|&key| key != 0);
    verbs.dma_buf = set.switch("NCCL_DMABUF_ENABLE", 1, |number| number != 0);
    let mut read = |variable, field: &mut u8, expected, adjust| {
        let value = set.read(variable, *field, |text| byte(text, expected, adjust));
        *field = value.unwrap_or(*field);
    };
    let flid = &mut verbs.flid_gid_index;
    read("NCCL_IB_ROUTABLE_FLID_GID_INDEX", flid, "0 to 255", Some);
    let in_range: Adjust = |it| (it < 16).then_some(it);
    read("NCCL_IB_SL", &mut verbs.service_level, "0 to 15", in_range);
    read("NCCL_IB_TC", &mut verbs.traffic_class, "0 to 255", Some);
    let never_if_large = |it| Some(if it < 32 { it } else { 0 });
    let exponents = "1 to 31, or 0 for never";
    read(
        "NCCL_IB_TIMEOUT",
        &mut verbs.timeout,
        exponents,
        never_if_large,
    );
    let capped = |it: i64| Some(it.min(7));
    read("NCCL_IB_RETRY_CNT", &mut verbs.retries, "0 to 7", capped);
    let (pairs, clamped) = (&mut verbs.queue_pairs, |it: i64| Some(it.clamp(1, 128)));
    read("NCCL_IB_QPS_PER_CONNECTION", pairs, "1 to 128", clamped);
    let level = set.read("NCCL_NET_GDR_LEVEL", verbs.gpu_direct, syntax::level);
    verbs.gpu_direct = level.unwrap_or(verbs.gpu_direct);
    verbs
}

/// Maps the number that is set to the number to use, or to `None` for the default.
type Adjust = fn(i64) -> Option<i64>;

/// Reads a one-byte attribute of a queue pair. -1 counts as unset.
fn byte(text: &str, expected: &str, adjust: Adjust) -> ParseResult<u8> {
    number(text, Some(-1), expected, |it| adjust(it)?.try_into().ok())
}

pub(super) fn socket_threads(set: &mut Variables) -> Option<usize> {
    let adjust = |number: i64| u8::try_from(number.min(16)).ok();
    let read = |text: &str| number(text, Some(UNSET), "0 to 16", adjust);
    set.read("NCCL_SOCKET_NTHREADS", "up to 2", read)
        .map(usize::from)
}

/// A list of device names: its leading marks, and its entries that have a name.
fn split_list(text: &str) -> (&str, Vec<&str>) {
    let rest = text.strip_prefix('^').unwrap_or(text);
    let rest = rest.strip_prefix('=').unwrap_or(rest);
    let is_named = |entry: &&str| !entry.is_empty() && !entry.starts_with(':');
    let entries = rest.split(',').filter(is_named).collect();
    (&text[..text.len() - rest.len()], entries)
}

/// Splits an entry into its name and the rest, unless no device can have that name.
fn split_entry(entry: &str) -> Option<(&str, &str)> {
    let entry = entry.trim();
    let (name, rest) = entry.split_at(entry.find(':').unwrap_or(entry.len()));
    (!name.is_empty() && !name.contains(['^', '='])).then_some((name, rest))
}

/// `NCCL_IB_HCA` without the entries that match nothing, or `None` if it allows no port.
fn ports(text: &str) -> ParseResult<Option<String>> {
    let (marks, entries) = split_list(text);
    let tidy = |entry: &&str| {
        let (name, rest) = split_entry(entry)?;
        let port = rest.split(':').nth(1).unwrap_or_default();
        if port.is_empty() || port.parse::<u8>().is_ok() {
            return Some(format!("{name}{rest}"));
        }
        match leading_integer(port)?.0 {
            -1 => Some(name.to_owned()),
            port => Some(format!("{name}:{}", u8::try_from(port).ok()?)),
        }
    };
    let kept: Vec<_> = entries.iter().filter_map(tidy).collect();
    let list = format!("{marks}{}", kept.join(","));
    match (kept.is_empty(), entries.is_empty() == marks.contains('^')) {
        // To NCCL, a list with no entries matches every port.
        (true, true) => Err(Correction::using(None, "no RDMA port", LIST_SYNTAX)),
        (true, false) => Err(Correction::unset(LIST_SYNTAX)),
        _ if kept == entries => Ok(Some(Some(list))),
        _ => Err(Correction::using(Some(list.clone()), list, LIST_SYNTAX)),
    }
}

/// `NCCL_SOCKET_IFNAME` without ports and without the entries that match nothing.
pub(super) fn interfaces(text: &str) -> ParseResult<String> {
    let (marks, entries) = split_list(text);
    let names = entries.iter().filter_map(|entry| split_entry(entry));
    let kept: Vec<_> = names.map(|(name, _)| name).collect();
    let list = format!("{marks}{}", kept.join(","));
    match text.len() {
        1 => Err(Correction::unset("NCCL ignores a single character")),
        _ if kept.is_empty() => Err(Correction::unset(LIST_SYNTAX)),
        _ if kept == entries => Ok(Some(list)),
        _ => Err(Correction::using(list.clone(), list, LIST_SYNTAX)),
    }
}

/// `NCCL_COMM_ID`. An address that NCCL refuses too is left for the rendezvous to refuse.
pub(super) fn rendezvous(text: &str) -> ParseResult<String> {
    let (host, port) = text.split_once(':').unwrap_or((text, ""));
    let digits = port.split(|it: char| !it.is_ascii_digit()).next();
    let address = match digits.unwrap_or_default() {
        _ if host.starts_with('[') => text.to_owned(),
        _ if port.is_empty() => format!("{host}:{LAST_PORT}"),
        "" => text.to_owned(),
        digits => format!("{host}:{digits}"),
    };
    match address == text {
        true => Ok(Some(address)),
        false => Err(Correction::using(
            address.clone(),
            address,
            "expected HOST:PORT",
        )),
    }
}
