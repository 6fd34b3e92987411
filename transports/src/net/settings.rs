//! The user's settings for links between nodes.

use std::fmt;
use std::str::FromStr;

use crate::topology::Level;

/// Which network joins the nodes, and how.
#[derive(Clone, Debug, Default)]
pub struct NetworkSettings {
    /// The only network that may be used (`NCCL_NET`).
    pub name: Option<String>,
    /// The interfaces that TCP may use (`NCCL_SOCKET_IFNAME`).
    pub interfaces: Option<String>,
    /// How many threads serve `tcp` links besides the proxy (`NCCL_SOCKET_NTHREADS`).
    pub socket_threads: Option<usize>,
    /// Whether a link must have devices of one rail at its ends (`NCCL_CROSS_NIC=0`).
    pub keeps_rails: bool,
    /// How RDMA devices are used.
    pub verbs: VerbsSettings,
    /// The plugins to try, or `none` (`NCCL_NET_PLUGIN`).
    pub plugins: Option<String>,
}

/// How `verbs` links are made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VerbsSettings {
    /// Whether `verbs` links may be used (`NCCL_IB_DISABLE` turns it off).
    pub enabled: bool,
    /// The ports that may be used, or `None` for the fastest (`NCCL_IB_HCA`).
    pub ports: Option<PortList>,
    /// The GID of every RoCE port, or `None` to choose one for each (`NCCL_IB_GID_INDEX`).
    pub gid_index: Option<u8>,
    /// The GID in which an InfiniBand port has a floating LID, if any (`NCCL_IB_ROUTABLE_FLID_GID_INDEX`).
    pub flid_gid_index: u8,
    /// The entry of each InfiniBand port's table of partition keys, or `None` for any (`NCCL_IB_PKEY`).
    pub partition_index: Option<u16>,
    /// The partition by its key, which overrides the index (`NCCL_IB_PKEY_VALUE`).
    pub partition_key: Option<u16>,
    /// The traffic class of routed packets (`NCCL_IB_TC`).
    pub traffic_class: u8,
    /// The service level, up to 15 (`NCCL_IB_SL`).
    pub service_level: u8,
    /// A packet is sent again after 4.096 µs times 2 to this power, up to 31 (`NCCL_IB_TIMEOUT`).
    pub timeout: u8,
    /// How often a packet is sent again, up to 7 (`NCCL_IB_RETRY_CNT`).
    pub retries: u8,
    /// Queue pairs between two ports of a link, from 1 to 128 (`NCCL_IB_QPS_PER_CONNECTION`).
    pub queue_pairs: u8,
    /// The farthest path from a GPU to a device that may touch its memory (`NCCL_NET_GDR_LEVEL`).
    pub gpu_direct: Level,
    /// Whether GPU memory may be registered as a dma-buf (`NCCL_DMABUF_ENABLE`).
    pub dma_buf: bool,
}

impl Default for VerbsSettings {
    fn default() -> Self {
        Self {
            enabled: true,
            ports: None,
            gid_index: None,
            flid_gid_index: 1,
            partition_index: None,
            partition_key: None,
            traffic_class: 0,
            service_level: 0,
            timeout: 20,
            retries: 7,
            queue_pairs: 1,
            gpu_direct: Level::P2c,
            dma_buf: true,
        }
    }
}

/// A choice of RDMA ports, in the syntax of `NCCL_IB_HCA`.
///
/// It is a comma list of `name` or `name:port`. Names are prefixes. A leading `^` inverts the list,
/// and then a `=` makes them whole names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortList {
    text: String,
    is_inverted: bool,
    is_exact: bool,
    entries: Vec<(String, Option<u8>)>,
}

impl PortList {
    pub(super) fn allows(&self, device: &str, port: u8) -> bool {
        let is_listed = self.entries.iter().any(|(name, number)| {
            let rest = device.strip_prefix(name);
            rest.is_some_and(|rest| rest.is_empty() || !self.is_exact)
                && number.is_none_or(|number| number == port)
        });
        is_listed != self.is_inverted
    }
}

impl FromStr for PortList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let inverse = text.strip_prefix('^');
        let exact = inverse.unwrap_or(text).strip_prefix('=');
        let entry = |word: &str| {
            // NCCL allows a rail and a plane after the port. Ports are paired by subnet instead.
            let mut parts = word.split(':');
            let name = (parts.next()).filter(|name| !name.is_empty() && !name.contains(['^', '=']));
            let port = parts.next().filter(|port| !port.is_empty());
            match (name, port.map(str::parse).transpose()) {
                (Some(name), Ok(port)) => Ok((name.to_owned(), port)),
                _ => Err(format!("`{word}` is not like mlx5_0 or mlx5_0:1")),
            }
        };
        let words = exact.or(inverse).unwrap_or(text).split(',').map(str::trim);
        let words = words.filter(|word| !word.is_empty());
        let entries = words.map(entry).collect::<Result<Vec<_>, _>>()?;
        if entries.is_empty() {
            return Err("the list has no device in it".to_owned());
        }
        Ok(Self {
            text: text.to_owned(),
            is_inverted: inverse.is_some(),
            is_exact: exact.is_some(),
            entries,
        })
    }
}

impl fmt::Display for PortList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_choose_by_prefix_name_and_port() {
        let ports = [("mlx5_1", 1), ("mlx5_1", 2), ("mlx5_10", 1), ("rxe0", 1)];
        for (text, expected) in [
            ("mlx5_1", [true, true, true, false]),
            ("=mlx5_1", [true, true, false, false]),
            ("mlx5:1, rxe,", [true, false, true, true]),
            ("^mlx5_1", [false, false, false, true]),
            ("^=mlx5_1:2,rxe", [true, false, true, true]),
            ("mlx5_1:2:0:1,rxe0::3", [false, true, false, true]),
            ("MLX5", [false; 4]),
        ] {
            let list: PortList = text.parse().unwrap();
            let allowed = ports.map(|(name, port)| list.allows(name, port));
            assert_eq!(allowed, expected, "{text}");
        }
        for text in ["^", ",", ":1", "mlx5:one", "mlx5:256", "=^mlx5", "a,^b"] {
            assert!(text.parse::<PortList>().is_err(), "{text}");
        }
    }
}
