//! Chooses a rank's ports, and the address of each.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};

use super::ports::{Gid, GidKind, Partition, RdmaPort};
use crate::net::settings::VerbsSettings;
use crate::topology::{Level, PciPlace};

/// A port with one GID, as its peers know it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Endpoint {
    pub(super) device: String,
    pub(super) port: u8,
    pub(super) gid: Gid,
    /// The bits of the GID that name its subnet.
    pub(super) netmask: Ipv6Addr,
    pub(super) lid: u16,
    pub(super) needs_grh: bool,
    /// The InfiniBand partitions that the settings allow.
    pub(super) partitions: Vec<Partition>,
    pub(super) mtu: u32,
    /// How far the port is from its rank's GPU. Unknown counts as farthest.
    pub(super) distance: Level,
}

impl Endpoint {
    pub(super) fn is_ethernet(&self) -> bool {
        self.gid.kind != GidKind::InfiniBand
    }

    pub(super) fn shares_subnet(&self, other: &Self) -> bool {
        let netmask = self.netmask | other.netmask;
        self.gid.address & netmask == other.gid.address & netmask
    }

    /// The device, and the port unless it is the first.
    pub(super) fn name(&self) -> String {
        match self.port {
            1 => self.device.clone(),
            port => format!("{}:{port}", self.device),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}", self.name(), self.gid)?;
        if !self.is_ethernet() {
            write!(f, ", LID {}", self.lid)?;
        }
        Partition::write_all(&self.partitions, f)?;
        f.write_str(")")
    }
}

/// This node's IP addresses with their netmasks, in the form of GIDs.
pub(super) fn subnets() -> Vec<[Ipv6Addr; 2]> {
    let subnet = |address: SockaddrStorage, netmask: SockaddrStorage| match address.as_sockaddr_in()
    {
        Some(address) => {
            let host_bits = u128::from(!netmask.as_sockaddr_in()?.ip().to_bits());
            Some([address.ip().to_ipv6_mapped(), (!host_bits).into()])
        }
        None => Some([address.as_sockaddr_in6()?, netmask.as_sockaddr_in6()?].map(|it| it.ip())),
    };
    let interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten();
    interfaces
        .filter_map(|interface| subnet(interface.address?, interface.netmask?))
        .collect()
}

/// The ports that a rank may use, or why there are none.
pub(super) fn select(
    ports: &[RdmaPort],
    subnets: &[[Ipv6Addr; 2]],
    gpu: Option<&PciPlace>,
    settings: &VerbsSettings,
) -> Result<Vec<Endpoint>, String> {
    let (mut usable, mut obstacles) = (Vec::new(), Vec::new());
    for port in ports {
        let gid = choose_gid(port, settings);
        match gid.and_then(|gid| Ok((gid, allowed_partitions(port, settings)?))) {
            Ok(choices) => usable.push((port, choices)),
            Err(why) => obstacles.push(format!("{}:{} {why}", port.device, port.number)),
        }
    }
    if usable.is_empty() {
        return Err(obstacles.join(", and "));
    }
    // Stripes are equally wide, so a port of half the rate or less would only hold the others back.
    let fastest = usable.iter().filter_map(|(port, _)| port.megabits).max();
    if let (None, Some(fastest @ 1..)) = (&settings.ports, fastest) {
        usable.retain(|(port, _)| port.megabits.is_none_or(|rate| rate > fastest / 2));
    }
    let endpoint = |(port, (gid, partitions)): (&RdmaPort, (Gid, _))| {
        let subnet = subnets.iter().find(|[address, _]| *address == gid.address);
        let usual_host_bits = match gid.address.to_canonical() {
            IpAddr::V4(_) => 8,
            IpAddr::V6(_) => 64,
        };
        let netmask = match port.is_ethernet {
            true => subnet.map_or((u128::MAX << usual_host_bits).into(), |subnet| subnet[1]),
            // The ports of one subnet differ in their floating LIDs.
            false => Ipv6Addr::new(0xffff, 0xffff, 0, 0xffff, 0, 0, 0, 0),
        };
        let distance = gpu.and_then(|gpu| Some(gpu.distance(&PciPlace::at(&port.path)?)));
        Endpoint {
            device: port.device.clone(),
            port: port.number,
            gid,
            netmask,
            lid: port.lid,
            needs_grh: port.needs_grh,
            partitions,
            mtu: port.mtu,
            distance: distance.unwrap_or(Level::Sys),
        }
    };
    Ok(usable.into_iter().map(endpoint).collect())
}

/// The port's GID. An error completes a sentence that starts with the port.
fn choose_gid(port: &RdmaPort, settings: &VerbsSettings) -> Result<Gid, String> {
    if let Some(list) = &settings.ports
        && !list.allows(&port.device, port.number)
    {
        return Err(format!("is left out by NCCL_IB_HCA={list}"));
    }
    if !port.is_active() {
        return Err(format!("is {}", port.state));
    }
    // EFA and iWARP devices are listed too, and have no connections that we can make.
    if !port.is_ethernet && port.lid == 0 {
        return Err("is neither RoCE nor InfiniBand".to_owned());
    }
    let fits = |gid: &Gid| port.is_ethernet != (gid.kind == GidKind::InfiniBand);
    let mut gids = port.gids.iter().copied().filter(fits);
    if let Some(index) = settings.gid_index.filter(|_| port.is_ethernet) {
        let found = gids.find(|gid| gid.index == index);
        return found.ok_or_else(|| format!("has no GID at NCCL_IB_GID_INDEX={index}"));
    }
    let cost = |gid: &Gid| {
        let is_routed = gid.index == settings.flid_gid_index && gid.flid().is_some();
        let is_ipv6 = gid.address.to_canonical().is_ipv6();
        match gid.kind {
            GidKind::InfiniBand => (!is_routed, false, false, gid.index),
            kind => (
                kind == GidKind::RoceV1,
                gid.is_link_local(),
                is_ipv6,
                gid.index,
            ),
        }
    };
    let best = gids.min_by_key(cost);
    best.ok_or_else(|| "has no GID that can be used".to_owned())
}

/// The port's partitions that may be used. An error completes a sentence that starts with the port.
fn allowed_partitions(port: &RdmaPort, settings: &VerbsSettings) -> Result<Vec<Partition>, String> {
    let mut partitions = port.partitions.clone();
    let lack = match (settings.partition_key, settings.partition_index) {
        (Some(key), _) => {
            partitions.retain(|it| it.number() == key & !Partition::FULL);
            format!("is not in the partition of NCCL_IB_PKEY_VALUE={key:#x}")
        }
        (None, Some(index)) => {
            partitions.retain(|it| it.index == index);
            format!("has no partition key at NCCL_IB_PKEY={index}")
        }
        (None, None) => "is in no partition".to_owned(),
    };
    match port.is_ethernet || !partitions.is_empty() {
        true => Ok(partitions),
        false => Err(lack),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    pub(crate) fn port(device: &str, gids: &[(u8, &str, GidKind)]) -> RdmaPort {
        let gid = |&(index, address, kind): &(u8, &str, GidKind)| Gid {
            index,
            address: address.parse().unwrap(),
            kind,
        };
        RdmaPort {
            device: device.into(),
            number: 1,
            state: "active",
            is_ethernet: gids.iter().all(|gid| gid.2 != InfiniBand),
            lid: 7,
            needs_grh: false,
            partitions: vec![Partition {
                index: 0,
                key: 0xffff,
            }],
            mtu: 4096,
            megabits: Some(200_000),
            gids: gids.iter().map(gid).collect(),
            path: Default::default(),
        }
    }

    #[test]
    fn the_most_routable_gid_is_chosen_across_gaps() {
        let worst_first = [
            (0, "fe80::1", RoceV1),
            (2, "::ffff:10.0.0.1", RoceV1),
            (5, "fe80::1", RoceV2),
            (6, "::ffff:169.254.0.1", RoceV2),
            (9, "fd00::1", RoceV2),
            (200, "::ffff:10.0.0.1", RoceV2),
        ];
        for (best, gid) in worst_first.iter().enumerate() {
            let port = port("a", &worst_first[..=best]);
            let chosen = choose_gid(&port, &VerbsSettings::default()).unwrap();
            assert_eq!(chosen.index, gid.0);
        }
        let with_index = |port: &RdmaPort, index| {
            let settings = VerbsSettings {
                gid_index: Some(index),
                ..Default::default()
            };
            choose_gid(port, &settings).map(|gid| gid.index)
        };
        let roce = port("a", &worst_first);
        assert_eq!(with_index(&roce, 5), Ok(5));
        let refusal = with_index(&roce, 3).unwrap_err();
        assert!(refusal.contains("NCCL_IB_GID_INDEX=3"), "{refusal}");
        let infiniband = port("a", &[(0, "fe80::1", InfiniBand)]);
        assert_eq!(with_index(&infiniband, 3), Ok(0));
        let (mut efa, mut iwarp) = (infiniband.clone(), infiniband);
        (efa.lid, iwarp.is_ethernet) = (0, true);
        assert!(with_index(&efa, 0).is_err() && with_index(&iwarp, 0).is_err());
    }

    #[test]
    fn slow_ports_are_used_only_on_request_and_every_obstacle_is_named() {
        let mut ports = ["a", "b", "slow", "off"].map(|name| port(name, &[(1, "fd00::1", RoceV2)]));
        (ports[2].megabits, ports[3].state) = (Some(100_000), "down");
        ports[1].gids.clear();
        let names = |list: Option<&str>| {
            let settings = VerbsSettings {
                ports: list.map(|list| list.parse().unwrap()),
                ..Default::default()
            };
            let ends = select(&ports, &[], None, &settings)?;
            Ok::<Vec<_>, String>(ends.iter().map(Endpoint::name).collect())
        };
        assert_eq!(names(None).unwrap(), ["a"]);
        assert_eq!(names(Some("a,s")).unwrap(), ["a", "slow"]);
        let refusal = names(Some("b,off")).unwrap_err();
        for words in [
            "a:1 is left out by NCCL_IB_HCA=b,off",
            "b:1 has no GID",
            "off:1 is down",
        ] {
            assert!(refusal.contains(words), "{refusal}");
        }
    }

    #[test]
    fn a_gid_has_the_netmask_of_its_interface() {
        let ports = ["::ffff:127.0.0.1", "::ffff:126.0.0.1"]
            .map(|address| port("a", &[(1, address, RoceV2)]));
        let ends = select(&ports, &subnets(), None, &VerbsSettings::default()).unwrap();
        assert_eq!(ends[0].netmask.to_bits(), u128::MAX << 24);
        assert!(!ends[0].shares_subnet(&ends[1]));
    }
}
