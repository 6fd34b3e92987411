//! What the links of a mesh can do.

use std::collections::{BTreeMap, BTreeSet};

use crate::Error;
use crate::link::{LinkKind, Paths};

/// Why there is no `p2p` link if [`Paths::p2p`] is off.
pub(super) const P2P_DISABLED: &str = "NCCL_P2P_DISABLE is set, or NCCL_P2P_LEVEL is LOC";

/// What holds for a mesh as a whole. All its ranks find the same.
pub struct Capabilities {
    pub(super) kinds: BTreeSet<LinkKind>,
    /// Why GPUs have no `p2p` link although the settings allow one, or nodes no better network.
    pub fallback_reason: Option<String>,
    /// Whether a warp's 128-byte store crosses every link in one piece.
    pub lines_are_atomic: bool,
    /// Whether each node's ranks may touch each other's buffers: they share a process, or have `p2p` links.
    pub allows_direct: bool,
}

impl Capabilities {
    /// The capabilities of CPU ranks, whose executor orders a line's words itself.
    pub(super) fn of_cpus(allows_direct: bool) -> Self {
        Self {
            kinds: [LinkKind::Host].into(),
            fallback_reason: None,
            lines_are_atomic: true,
            allows_direct,
        }
    }

    /// The capabilities of GPU ranks. `on_host` says which pairs have no `p2p` link, and why.
    pub(super) fn of_gpus(
        ranks: usize,
        on_host: &BTreeMap<(usize, usize), String>,
        paths: Paths,
    ) -> Result<Self, Error> {
        let pairs = ranks * (ranks - 1) / 2;
        let mut capabilities = Self {
            kinds: BTreeSet::new(),
            fallback_reason: None,
            lines_are_atomic: on_host.is_empty(),
            allows_direct: on_host.is_empty(),
        };
        if on_host.len() < pairs.max(1) {
            capabilities.kinds.insert(LinkKind::P2p);
        }
        if let Some(((a, b), why)) = on_host.first_key_value() {
            let why = format!("ranks {a} and {b}: {why}");
            if !paths.host {
                return Err(Error::NeedsNetwork(format!(
                    "there is no p2p link ({why}), NCCL_SHM_DISABLE forbids a host link"
                )));
            }
            capabilities.kinds.insert(LinkKind::Host);
            let count = on_host.len();
            capabilities.fallback_reason = (paths.p2p).then(|| {
                format!("{count} of {pairs} pairs of ranks have no p2p link, such as {why}")
            });
        }
        Ok(capabilities)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capabilities(
        ranks: usize,
        on_host: &[(usize, usize)],
        paths: Paths,
    ) -> Result<Capabilities, Error> {
        let on_host = on_host.iter().map(|&pair| (pair, "no bridge".to_owned()));
        Capabilities::of_gpus(ranks, &on_host.collect(), paths)
    }

    #[test]
    fn one_host_link_rules_out_whole_lines_and_direct_access() {
        let (p2p, host) = (true, true);
        for ranks in [1, 3] {
            let whole = capabilities(ranks, &[], Paths { p2p, host }).unwrap();
            assert_eq!(whole.kinds, [LinkKind::P2p].into());
            assert!(
                whole.lines_are_atomic && whole.allows_direct && whole.fallback_reason.is_none()
            );
        }
        let mixed = capabilities(3, &[(0, 2)], Paths { p2p, host }).unwrap();
        assert_eq!(mixed.kinds, [LinkKind::P2p, LinkKind::Host].into());
        assert!(!mixed.lines_are_atomic && !mixed.allows_direct);
        let fallback_reason = mixed.fallback_reason.unwrap();
        assert!(
            fallback_reason.contains("ranks 0 and 2: no bridge"),
            "{fallback_reason}"
        );
    }

    #[test]
    fn host_links_that_were_asked_for_are_no_fallback_and_forbidden_ones_an_error() {
        let paths = |host| Paths { p2p: false, host };
        let asked = capabilities(2, &[(0, 1)], paths(true)).unwrap();
        assert_eq!(
            (asked.kinds, asked.fallback_reason),
            ([LinkKind::Host].into(), None)
        );
        let refused = capabilities(2, &[(0, 1)], paths(false)).err().unwrap();
        assert!(refused.to_string().contains("NCCL_SHM_DISABLE"));
    }
}
