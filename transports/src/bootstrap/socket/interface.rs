//! Chooses the network interface at which other nodes can reach this one.

use std::net::IpAddr;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;

use crate::{Error, refused};

/// Without a setting, the first of these that matches an interface decides.
const PREFERENCES: [&str; 4] = ["ib", "^docker,lo,virbr", "docker,virbr", "lo"];

/// An address of the first interface that `NCCL_SOCKET_IFNAME`'s `list` allows.
pub(crate) fn address(list: Option<&str>) -> Result<IpAddr, Error> {
    let all = getifaddrs().map_err(refused("list the network interfaces"))?;
    let all: Vec<_> = all.collect();
    let among = |flag| {
        let flagged = all.iter().filter(|it| it.flags.contains(flag)).cloned();
        choose(list, &flagged.filter_map(usable).collect::<Vec<_>>())
    };
    // As in NCCL, an interface without a carrier is passed over. A new one may not report its carrier
    // yet, and is still better than loopback, which no other node reaches.
    match among(InterfaceFlags::IFF_RUNNING) {
        Ok(ip) if list.is_some() || !ip.is_loopback() => Ok(ip),
        _ => among(InterfaceFlags::IFF_UP),
    }
}

/// `ip`, with the name of its interface.
pub(crate) fn describe(ip: IpAddr) -> String {
    let mut all = getifaddrs().into_iter().flatten().filter_map(usable);
    let found = all.find(|&(_, other)| other == ip);
    found.map_or(ip.to_string(), |(name, _)| format!("{name} ({ip})"))
}

fn usable(interface: InterfaceAddress) -> Option<(String, IpAddr)> {
    let address =
        (interface.address).filter(|_| interface.flags.contains(InterfaceFlags::IFF_UP))?;
    let ip = match address.as_sockaddr_in() {
        Some(v4) => v4.ip().into(),
        None => Some(address.as_sockaddr_in6()?.ip())
            .filter(|ip| !ip.is_unicast_link_local())?
            .into(),
    };
    Some((interface.interface_name, ip))
}

fn choose(list: Option<&str>, interfaces: &[(String, IpAddr)]) -> Result<IpAddr, Error> {
    let first = |list: &str| {
        let allowed = interfaces.iter().filter(|(name, _)| allows(list, name));
        allowed.map(|&(_, ip)| ip).min_by_key(IpAddr::is_ipv6)
    };
    let found = list.map_or_else(|| PREFERENCES.into_iter().find_map(first), first);
    found.ok_or_else(|| {
        let names: Vec<_> = interfaces
            .iter()
            .map(|(name, ip)| format!("{name} {ip}"))
            .collect();
        Error::Bootstrap(format!(
            "NCCL_SOCKET_IFNAME={} matches no interface that is up: there are {}",
            list.unwrap_or_default(),
            names.join(", ")
        ))
    })
}

/// A list holds prefixes. A leading `^` inverts it, and then a `=` makes them whole names.
fn allows(list: &str, name: &str) -> bool {
    let inverse = list.strip_prefix('^');
    let list = inverse.unwrap_or(list);
    let exact = list.strip_prefix('=');
    let words = exact.unwrap_or(list).split(',').map(str::trim);
    let mut words = words.filter(|word| !word.is_empty());
    words.any(|word| name == word || (exact.is_none() && name.starts_with(word)))
        != inverse.is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_choose_by_prefix_or_name_and_the_default_avoids_local_interfaces() {
        let names = ["lo", "docker0", "eth10", "eth1", "ib0"];
        let ip = |index: usize| IpAddr::from([127, 0, 0, index as u8]);
        let all: Vec<_> = (0..5)
            .map(|index| (names[index].into(), ip(index)))
            .collect();
        for (list, index) in [
            ("eth1", 2),
            ("=eth1", 3),
            ("^lo,docker", 2),
            ("^=lo,docker", 1),
        ] {
            assert_eq!(choose(Some(list), &all).unwrap(), ip(index), "{list}");
        }
        for (count, index) in [(5, 4), (4, 2), (2, 1), (1, 0)] {
            assert_eq!(choose(None, &all[..count]).unwrap(), ip(index));
        }
        let message = choose(Some("wlan"), &all).unwrap_err().to_string();
        assert!(message.contains("NCCL_SOCKET_IFNAME=wlan") && message.contains("eth10"));
    }
}
