//! Chooses the first network that all ranks can open.

use std::sync::Arc;

use cudarc::driver::CudaContext;

use crate::bootstrap::{Bootstrap, DataPort};
use crate::net::settings::NetworkSettings;
use crate::net::socket::{self, SocketNetwork};
use crate::net::traits::{Network, OpenArgs};
use crate::net::{plugin, verbs};
use crate::{Error, LinkKind};

/// Finds a rank's devices, or says why there are none. `None` means that no one asked for them.
type Open = fn(&OpenArgs) -> Result<Option<Box<dyn Network>>, String>;

/// The networks that are tried before TCP, in order.
const CANDIDATES: &[(LinkKind, Open)] = &[
    (LinkKind::Plugin, plugin::open),
    (LinkKind::Verbs, verbs::open),
    (LinkKind::Plugin, plugin::open_wrapper),
];

/// A kind of link, its network, and why no better one is used if the user should be told.
type ChosenNetwork = (LinkKind, Box<dyn Network>, Option<String>);

/// All ranks must call this with the same `NCCL_NET`, and all get the same kind.
pub fn network(
    bootstrap: &Bootstrap,
    settings: &NetworkSettings,
    context: Option<&Arc<CudaContext>>,
    port: &Arc<DataPort>,
    cores: usize,
) -> Result<ChosenNetwork, Error> {
    let (info, wanted) = (bootstrap.info(), settings.name.as_deref());
    let args = OpenArgs {
        settings,
        info,
        port,
        context,
    };
    let wants_tcp = wanted.is_some_and(|name| name.eq_ignore_ascii_case(socket::NAME));
    let (mut found, mut reasons) = (None, Vec::new());
    for &(kind, open) in CANDIDATES.iter().filter(|_| !wants_tcp) {
        match open_on_all_ranks(bootstrap, open, &args)? {
            Ok(network) => {
                found = Some((kind, network));
                break;
            }
            Err(why) => reasons.extend(why.map(|why| format!("; no {} links: {why}", kind.name()))),
        }
    }
    let (kind, network) = match (found, wanted) {
        (Some(found), _) => found,
        (None, Some(name)) if !wants_tcp => {
            return Err(Error::Bootstrap(format!(
                "NCCL_NET={name} cannot be used: it must be IB, Socket or the plugin's name{}",
                reasons.concat()
            )));
        }
        (None, _) => {
            let network = SocketNetwork::new(port, cores, settings.socket_threads)?;
            (LinkKind::Tcp, Box::new(network) as _)
        }
    };
    reasons.extend(network.notice().map(|why| format!("; {why}")));
    let is_fallback = wanted.is_none() && (kind == LinkKind::Tcp || !reasons.is_empty());
    let notice = format!("nodes talk over {} links{}", kind.name(), reasons.concat());
    Ok((kind, network, is_fallback.then_some(notice)))
}

/// The network if every rank can use it. Otherwise the reason, unless no rank asked for it.
type OpenResult = Result<Box<dyn Network>, Option<String>>;

fn open_on_all_ranks(
    bootstrap: &Bootstrap,
    open: Open,
    args: &OpenArgs,
) -> Result<OpenResult, Error> {
    let network = open(args);
    let own = network.as_ref().map(Option::is_some).map_err(String::clone);
    let all = bootstrap.gather("to open its network", &own)?;
    let (Ok(Some(mut network)), None) = (network, obstacle(&all)) else {
        return Ok(Err(obstacle(&all)));
    };
    let addresses = bootstrap.gather("to describe its network", &network.addresses())?;
    let own = network.set_addresses(addresses).map(|()| true);
    let all = bootstrap.gather("to pair its network devices", &own)?;
    Ok(obstacle(&all).map_or(Ok(network), |why| Err(Some(why))))
}

/// Given whether each rank found a network, the first rank's error or else how the ranks differ.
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
