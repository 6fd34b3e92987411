//! Lists this node's RDMA ports.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use ibverbs::GidEntry;
use ibverbs_sys::{self as sys, ibv_port_state};
use nix::libc::{ELIBACC, ENOSYS};
use serde::{Deserialize, Serialize};

use super::device::Device;

/// The protocol that a GID belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE in Ethernet frames, which no router forwards.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gid {
    /// The GID's place in the port's table, which may have gaps.
    pub index: u8,
    /// The address. An IPv4 one is mapped.
    pub address: Ipv6Addr,
    /// The protocol that the GID is for.
    pub kind: GidKind,
}

impl Gid {
    /// Whether the address holds only on the port's own cable or switch.
    pub(super) fn is_link_local(&self) -> bool {
        match self.address.to_canonical() {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        }
    }

    /// The *floating LID*, by which other InfiniBand subnets reach the port through a router.
    pub(super) fn flid(&self) -> Option<u16> {
        Some(self.address.segments()[2]).filter(|&it| it != 0 && self.kind == GidKind::InfiniBand)
    }
}

/// An entry of an InfiniBand port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Partition {
    pub(super) index: u16,
    pub(super) key: u16,
}

impl Partition {
    /// The bit of a key that makes the port a full member. Limited members talk only to full ones.
    pub(super) const FULL: u16 = 0x8000;

    pub(super) fn number(self) -> u16 {
        self.key & !Self::FULL
    }

    pub(super) fn is_full(self) -> bool {
        self.key & Self::FULL != 0
    }

    /// Writes the keys, unless they are those of a subnet without partitions.
    pub(super) fn write_all(all: &[Self], f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match all {
            [Self { key: u16::MAX, .. }] => Ok(()),
            _ => all.iter().try_for_each(|it| {
                let membership = if it.is_full() { "full" } else { "limited" };
                write!(
                    f,
                    ", partition key {} {:#06x} ({membership})",
                    it.index, it.key
                )
            }),
        }
    }
}

/// One port of an RDMA device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RdmaPort {
    /// The device's name.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// `active`, `armed`, `initialising` or `down`.
    pub state: &'static str,
    /// Whether this is a RoCE port, and not an InfiniBand one.
    pub is_ethernet: bool,
    /// The port's address within an InfiniBand subnet.
    pub(crate) lid: u16,
    /// Whether packets must carry GIDs even within the subnet, as for a virtual function.
    pub(super) needs_grh: bool,
    /// The partitions of an InfiniBand port.
    pub(super) partitions: Vec<Partition>,
    /// The most bytes of data in a packet.
    pub mtu: u32,
    /// The port's rate in Mb/s, unless sysfs hides it.
    pub megabits: Option<u32>,
    /// The entries of the GID table that are set and can be read.
    pub gids: Vec<Gid>,
    /// The device in sysfs, below the PCI devices that lead to it.
    pub path: PathBuf,
}

impl RdmaPort {
    /// Whether the port can carry traffic.
    pub fn is_active(&self) -> bool {
        self.state == "active"
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            GidKind::InfiniBand => "InfiniBand",
            GidKind::RoceV1 => "RoCE v1",
            GidKind::RoceV2 => "RoCE v2",
        };
        let address = self.address.to_canonical();
        write!(f, "{kind} GID {} {address}", self.index)
    }
}

impl fmt::Display for RdmaPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (device, number, state, mtu) = (&self.device, self.number, self.state, self.mtu);
        write!(f, "{device}:{number} {state}, MTU {mtu}")?;
        if let Some(megabits) = self.megabits {
            write!(f, ", {} Gb/s", f64::from(megabits) / 1e3)?;
        }
        if !self.is_ethernet {
            write!(f, ", LID {}", self.lid)?;
        }
        Partition::write_all(&self.partitions, f)?;
        self.gids.iter().try_for_each(|gid| write!(f, ", {gid}"))
    }
}

/// The ports of every RDMA device that can be opened, in order of name, or why there are none.
pub fn rdma_ports() -> Result<Vec<RdmaPort>, String> {
    const NONE: &str = "there is no RDMA device";
    let devices = ibverbs::devices().map_err(|error| match error.raw_os_error() {
        Some(ELIBACC) => "libibverbs.so.1 is not on the loader's path".to_owned(),
        Some(ENOSYS) => NONE.to_owned(),
        _ => format!("the RDMA devices cannot be listed: {error}"),
    })?;
    let (mut ports, mut obstacle) = (Vec::new(), NONE.to_owned());
    for listed in &devices {
        let name = listed.name().unwrap_or_default().to_string_lossy();
        match Device::open(&name) {
            Ok(device) => ports.extend(ports_of(&listed, &device)),
            Err(error) => obstacle = format!("{name} cannot be opened: {error}"),
        }
    }
    ports.sort_by(|a, b| a.device.cmp(&b.device));
    match ports.is_empty() {
        true => Err(obstacle),
        false => Ok(ports),
    }
}

fn ports_of(listed: &ibverbs::Device, device: &Device) -> Vec<RdmaPort> {
    let all = (1..=u8::MAX).map_while(|number| Some((number, device.port(number).ok()?)));
    let all: Vec<_> = all.collect();
    // The crate reads all GIDs in one call, but only while port 1 is up and none is unreadable.
    let is_up = all.first().map(|(_, port)| port.state) == Some(ibv_port_state::IBV_PORT_ACTIVE);
    let context = is_up.then(|| listed.open().ok()).flatten();
    let path = Path::new("/sys/class/infiniband").join(&device.name);
    let describe = |(number, port): (u8, sys::ibv_port_attr)| {
        let entries: Vec<_> = match &context {
            Some(context) => context.gid_table().to_vec(),
            None => (0..port.gid_tbl_len as u32)
                .filter_map(|index| device.gid(number, index))
                .collect(),
        };
        let entries = (entries.iter()).filter(|entry| entry.port_num == u32::from(number));
        let is_ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        let partition = |index| {
            let key = device.partition_key(number, index)?;
            Some(Partition { index, key }).filter(|it| it.number() != 0)
        };
        let partitions = 0..if is_ethernet { 0 } else { port.pkey_tbl_len };
        RdmaPort {
            device: device.name.clone(),
            number,
            state: match port.state {
                ibv_port_state::IBV_PORT_ACTIVE => "active",
                ibv_port_state::IBV_PORT_ARMED => "armed",
                ibv_port_state::IBV_PORT_INIT => "initialising",
                _ => "down",
            },
            is_ethernet,
            lid: port.lid,
            needs_grh: u32::from(port.flags) & sys::IBV_QPF_GRH_REQUIRED != 0,
            partitions: partitions.filter_map(partition).collect(),
            mtu: 128 << port.active_mtu.min(5),
            megabits: megabits(&path.join(format!("ports/{number}/rate"))),
            gids: entries.filter_map(gid).collect(),
            path: path.canonicalize().unwrap_or_else(|_| path.clone()),
        }
    };
    all.into_iter().map(describe).collect()
}

/// The rate in a sysfs file that reads like `200 Gb/sec (4X HDR)`.
fn megabits(file: &Path) -> Option<u32> {
    let text = fs::read_to_string(file).ok()?;
    let gigabits: f64 = text.split(' ').next()?.parse().ok()?;
    Some((gigabits * 1e3) as u32)
}

/// Gives `None` for an entry that no connection can use.
fn gid(entry: &GidEntry) -> Option<Gid> {
    let halves = [entry.gid.subnet_prefix(), entry.gid.interface_id()].map(u128::from);
    let gid = Gid {
        index: entry.gid_index.try_into().ok()?,
        address: (halves[0] << 64 | halves[1]).into(),
        kind: match entry.gid_type {
            sys::IBV_GID_TYPE_IB => GidKind::InfiniBand,
            sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            _ => return None,
        },
    };
    (!gid.address.is_unspecified()).then_some(gid)
}
