//! How one port addresses another: by subnet, router and partition.

use super::endpoint::Endpoint;
use super::ports::Partition;

/// The ways in which two ports may be joined. The first three are known to work, and the best is first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    InfiniBandSubnet,
    InfiniBandRouter,
    EthernetSubnet,
    /// The subnets differ, and no router is known.
    OtherInfiniBand,
    OtherEthernet,
    /// Every cable has the same link-local prefix, which no router forwards.
    LinkLocal,
}

impl Reach {
    /// Gives `None` if the ports differ in protocol or IP version, or have no partition in common.
    pub(super) fn between(a: &Endpoint, b: &Endpoint) -> Option<Self> {
        let protocol = |end: &Endpoint| (end.gid.kind, end.gid.address.to_canonical().is_ipv4());
        if protocol(a) != protocol(b) || !(a.is_ethernet() || partition(a, b).is_some()) {
            return None;
        }
        Some(match (a.is_ethernet(), a.shares_subnet(b)) {
            (false, true) => Self::InfiniBandSubnet,
            (false, _) if a.gid.flid().and(b.gid.flid()).is_some() => Self::InfiniBandRouter,
            (false, _) => Self::OtherInfiniBand,
            (true, _) if a.gid.is_link_local() || b.gid.is_link_local() => Self::LinkLocal,
            (true, true) => Self::EthernetSubnet,
            (true, false) => Self::OtherEthernet,
        })
    }
}

/// Our entry for the partition in which the ports talk. Both ends choose the same partition.
pub(super) fn partition(here: &Endpoint, there: &Endpoint) -> Option<Partition> {
    let with_theirs = |ours| there.partitions.iter().map(move |theirs| (ours, theirs));
    let all = here.partitions.iter().flat_map(with_theirs);
    let usable = all.filter(|(a, b)| a.number() == b.number() && (a.is_full() || b.is_full()));
    // A port may list a partition twice. If each end took its limited entry, they could not talk.
    let first = usable.min_by_key(|(a, b)| {
        let limited = u8::from(!a.is_full()) + u8::from(!b.is_full());
        (limited, u32::from(a.index) + u32::from(b.index), a.number())
    });
    first.map(|(&ours, _)| ours)
}

/// What a queue pair needs besides the peer's GID.
pub(super) struct Path {
    pub(super) partition_index: u16,
    pub(super) lid: u16,
    /// Whether packets carry GIDs.
    pub(super) is_global: bool,
}

impl Path {
    pub(super) fn between(here: &Endpoint, there: &Endpoint) -> Self {
        // Routers tell InfiniBand subnets apart by the last 16 bits of the prefix.
        let is_routed = here.gid.address.segments()[3] != there.gid.address.segments()[3];
        Self {
            partition_index: partition(here, there).map_or(0, |it| it.index),
            lid: there.gid.flid().filter(|_| is_routed).unwrap_or(there.lid),
            is_global: here.is_ethernet() || is_routed || here.needs_grh || there.needs_grh,
        }
    }
}
