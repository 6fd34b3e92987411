//! Chooses the first network that all ranks can open.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::{Network, VerbsSettings};
use crate::bootstrap::{Bootstrap, RankInfo};
use crate::{Error, LinkKind};

/// What `NCCL_NET` calls TCP.
const SOCKET: &str = "Socket";

/// What the user says about links between hosts.
#[derive(Clone, Debug, Default)]
pub struct NetworkSettings {
    /// The only network that may be used (`NCCL_NET`).
    pub name: Option<String>,
    /// The interfaces that TCP may use (`NCCL_SOCKET_IFNAME`).
    pub interfaces: Option<String>,
    /// How many threads serve `tcp` links besides the proxy (`NCCL_SOCKET_NTHREADS`).
    pub socket_threads: Option<usize>,
    /// How RDMA devices are used.
    pub verbs: VerbsSettings,
    /// The plugins to try, or `none` (`NCCL_NET_PLUGIN`).
    pub plugins: Option<String>,
}

/// What a rank opens a network with.
pub(super) struct OpenArgs<'a> {
    pub(super) settings: &'a NetworkSettings,
    pub(super) seat: RankInfo,
    /// The rank's GPU, if it has one.
    pub(super) context: Option<&'a Arc<CudaContext>>,
}

/// Finds a rank's devices, or says why there are none. Gives nothing if no one would miss them.
type Open = fn(&OpenArgs) -> Result<Option<Box<dyn Network>>, String>;

/// The networks that are tried before TCP, in order: a plugin, then verbs.
const CANDIDATES: &[(LinkKind, Open)] = &[
    (LinkKind::Plugin, super::plugin::open),
    (LinkKind::Verbs, super::verbs::open),
];

/// The outcome, which is the same on all ranks.
pub(super) struct Choice {
    pub(super) kind: LinkKind,
    /// Nothing stands for TCP.
    pub(super) network: Option<Box<dyn Network>>,
    /// Why each network that was tried before it cannot be used.
    pub(super) passed_over: Vec<String>,
}

/// Why `NCCL_NET` cannot hold, if NCCL would run with it. All ranks must call this, with the same.
pub(super) fn waiver(
    bootstrap: &Bootstrap,
    settings: &NetworkSettings,
) -> Result<Option<String>, Error> {
    let is_plugin = |name: &&str| {
        !["IB", SOCKET]
            .iter()
            .any(|it| it.eq_ignore_ascii_case(name))
    };
    let Some(name) = settings.name.as_deref().filter(is_plugin) else {
        return Ok(None);
    };
    let own = super::plugin::is_only_for_nccl(settings.plugins.as_deref(), name);
    let all = bootstrap.gather("to find its plugin", &own)?;
    Ok(all.contains(&true).then(|| {
        format!("NCCL_NET={name} counts as unset: it names a version of the plugin that oxccl does not speak")
    }))
}

/// All ranks must call this, with the same `NCCL_NET`.
pub(super) fn choose(bootstrap: &Bootstrap, args: &OpenArgs) -> Result<Choice, Error> {
    let wanted = args.settings.name.as_deref();
    let is_wanted = |name: &str| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(name));
    let wants_tcp = wanted.is_some() && is_wanted(SOCKET);
    let mut passed_over = Vec::new();
    for &(kind, open) in CANDIDATES.iter().filter(|_| !wants_tcp) {
        let mut network = open(args).and_then(|network| match network {
            Some(other) if !is_wanted(other.name()) => {
                Err(format!("it is called {}", other.name()))
            }
            network => Ok(network),
        });
        let own = network.as_ref().map(Option::is_some).map_err(String::clone);
        let mut all = bootstrap.gather("to open its network", &own)?;
        if let Ok(Some(network)) = &mut network
            && all.iter().all(|outcome| *outcome == Ok(true))
        {
            let cards = bootstrap.gather("to describe its network", &network.card())?;
            let own = network.meet(cards).map(|()| true);
            all = bootstrap.gather("to pair its network devices", &own)?;
        }
        if all.iter().all(|outcome| *outcome == Ok(true)) {
            return Ok(Choice {
                kind,
                network: network.ok().flatten(),
                passed_over,
            });
        }
        passed_over.extend(obstacle(&all).map(|why| format!("no {} links: {why}", kind.name())));
    }
    match wanted {
        Some(name) if !wants_tcp => Err(Error::Bootstrap(format!(
            "NCCL_NET={name} cannot be used: it must be IB, {SOCKET} or the plugin's name{}",
            passed_over
                .iter()
                .map(|why| format!("; {why}"))
                .collect::<String>()
        ))),
        _ => Ok(Choice {
            kind: LinkKind::Tcp,
            network: None,
            passed_over,
        }),
    }
}

/// Why a network is of no use, given whether each rank found it. Nothing if none looked for it.
fn obstacle(all: &[Result<bool, String>]) -> Option<String> {
    let first = |outcome| all.iter().position(|other| *other == Ok(outcome));
    let failed = (0..)
        .zip(all)
        .find_map(|(rank, outcome)| Some((rank, outcome.as_ref().err()?)));
    match failed {
        Some((rank, why)) => Some(format!("on rank {rank}, {why}")),
        None => Some(format!(
            "rank {} has them and rank {} does not",
            first(true)?,
            first(false)?
        )),
    }
}
