//! RDMA devices, and the memory that they may pin.

use anyhow::Result;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use oxccl::tools::{GidKind, RdmaPort};

use super::observation::Observation;

/// The MTU that RoCE reaches with jumbo frames.
const FULL_MTU: u32 = 4096;

pub fn ports(found: &Result<Vec<RdmaPort>, String>) -> Observation {
    let ports = match found {
        Ok(ports) => ports,
        Err(why) => {
            return Observation::note(
                format!("{why}, so nodes talk over a plugin or TCP"),
                "if there are RDMA cards, install rdma-core and give a container /dev/infiniband",
            );
        }
    };
    let text = ports.iter().map(RdmaPort::to_string);
    let text = text.collect::<Vec<_>>().join("\n");
    let active = || ports.iter().filter(|port| port.is_active());
    let roce = || active().filter(|port| port.is_ethernet);
    let is_routable = |port: &RdmaPort| {
        let mut gids = port.gids.iter();
        gids.any(|gid| gid.kind == GidKind::RoceV2 && !gid.address.is_unicast_link_local())
    };
    if active().next().is_none() {
        let remedy =
            "no port is active: check the cable, `ip link`, or InfiniBand's subnet manager";
        Observation::problem(text, remedy)
    } else if let Some(RdmaPort { device, .. }) = roce().find(|port| !is_routable(port)) {
        let remedy =
            format!("{device} has no routable RoCE v2 GID: give its interface an IP address");
        Observation::problem(text, remedy)
    } else if let Some(RdmaPort { device, .. }) = roce().find(|port| port.mtu < FULL_MTU) {
        let remedy = format!(
            "for full speed give {device}'s interface, and the switches, an MTU of 4200 or more"
        );
        Observation::note(text, remedy)
    } else {
        Observation::ok(text)
    }
}

/// The bytes that this process may lock, unless there is no limit.
pub fn lock_limit() -> Result<Option<u64>> {
    let (soft, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    Ok(Some(soft).filter(|&bytes| bytes != RLIM_INFINITY))
}

pub fn locked_memory(limit: Option<u64>, has_rdma: bool) -> Observation {
    match limit.map(|bytes| bytes >> 10) {
        None => Observation::ok("unlimited"),
        Some(kibibytes) if has_rdma => Observation::problem(
            format!("{kibibytes} KiB, and RDMA links lock all their memory"),
            "`ulimit -l unlimited`, which /etc/security/limits.conf must allow, or Docker's \
             `--ulimit memlock=-1`",
        ),
        Some(kibibytes) => Observation::ok(format!(
            "{kibibytes} KiB, which only RDMA would need more of"
        )),
    }
}

#[cfg(test)]
mod tests {
    use oxccl::tools::Gid;

    use super::super::observation::Severity;
    use super::*;

    #[test]
    fn a_port_needs_a_link_an_address_and_jumbo_frames() {
        for (state, address, mtu, remedy) in [
            ("down", "::ffff:192.0.2.1", 4096, Some("no port is active")),
            ("active", "fe80::1", 4096, Some("rxe0 has no routable")),
            ("active", "::ffff:192.0.2.1", 1024, Some("an MTU of 4200")),
            ("active", "::ffff:192.0.2.1", 4096, None),
        ] {
            let mut port = RdmaPort::default();
            (port.device, port.state, port.is_ethernet, port.mtu) =
                ("rxe0".into(), state, true, mtu);
            port.gids.push(Gid {
                index: 1,
                kind: GidKind::RoceV2,
                address: address.parse().unwrap(),
            });
            let found = ports(&Ok(vec![port]));
            assert!(
                found.text.contains(&format!("MTU {mtu}, RoCE v2 GID 1")),
                "{found:?}"
            );
            let is_expected = match (&found.remedy, remedy) {
                (Some(given), Some(words)) => given.contains(words),
                (given, words) => given.is_none() && words.is_none(),
            };
            assert!(is_expected, "{found:?}");
        }
        let severity =
            [false, true].map(|has_rdma| locked_memory(Some(8 << 20), has_rdma).severity);
        assert_eq!(severity, [Severity::Ok, Severity::Problem]);
    }
}
