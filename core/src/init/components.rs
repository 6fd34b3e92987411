//! A rank's components. Every way of making ranks gets the common ones from [`Common::connect`].

use std::sync::Arc;

use oxccl_algorithms::{Nodes, Rank};
use oxccl_transports::Transport;
use oxccl_transports::bootstrap::{Bootstrap, ReconnectListener};
use oxccl_transports::link::LinkLayout;
use oxccl_transports::topology::Topology;

use super::agreement;
use super::resources::Resources;
use crate::backend::{Backend, CpuRank};
use crate::health::Monitor;
use crate::selection::{HardwareModel, Purpose, Selector, large};
use crate::settings::{catalog, logging};
use crate::{Error, Settings};

/// The most ranks. What each spends on creation and on a first call grows in step with them.
const MAX_RANKS: usize = 8192;
/// The most ranks on one node, which has links for all their pairs.
const MAX_NODE_RANKS: usize = 512;
/// More link memory than this on one rank gets a warning.
const LARGE_LINKS_BYTES: u64 = 512 << 20;

/// What one rank's `Communicator` is made of. The fields' order is their drop order.
pub(crate) struct Components {
    pub(crate) rank: usize,
    pub(crate) backend: Backend,
    pub(crate) shared: Common,
    pub(crate) listener: Option<ReconnectListener>,
}

/// The components that a communicator's ranks in this process share.
#[derive(Clone)]
pub(crate) struct Common {
    pub(crate) selector: Arc<Selector>,
    pub(crate) resources: Arc<Resources>,
}

pub(crate) fn check_size(ranks: usize) -> Result<(), Error> {
    match (1..=MAX_RANKS).contains(&ranks) {
        true => Ok(()),
        false => Err(Error::InvalidArgument(format!(
            "a communicator has 1 to {MAX_RANKS} ranks, not {ranks}"
        ))),
    }
}

fn check_node(ranks: usize) -> Result<(), Error> {
    match ranks <= MAX_NODE_RANKS {
        true => Ok(()),
        false => Err(Error::InvalidArgument(format!(
            "a communicator has at most {MAX_NODE_RANKS} ranks on one node, not {ranks}"
        ))),
    }
}

impl Common {
    /// Loads the schedules, which decide the link layout, and has `make` set up such links.
    pub(super) fn connect(
        topology: &Topology,
        hardware: HardwareModel,
        settings: &Settings,
        bootstrap: Option<&Arc<Bootstrap>>,
        make: impl FnOnce(LinkLayout) -> Result<Transport, oxccl_transports::Error>,
    ) -> Result<Self, Error> {
        logging::init(settings);
        for (name, value) in settings.variables() {
            log::info!(target: "oxccl::env", "{name} is set to {value}");
        }
        if let ignored @ [_, ..] = settings.ignored_variables() {
            log::info!(target: "oxccl::env", "these have no effect, unless a network plugin reads them: {}", ignored.join(", "));
        }
        let loaded = catalog::load(&settings.schedules).map_err(Box::new)?;
        if let Some(bootstrap) = bootstrap {
            agreement::on_schedules(bootstrap, &loaded)?;
        }
        let ranks = topology.gpus().len();
        let nodes = Nodes::new(topology.nodes()).expect("a topology has each rank once");
        (nodes.members().iter()).try_for_each(|node| check_node(node.len()))?;
        (loaded.iter()).try_for_each(|entry| large::check_peers(entry, &nodes))?;
        let purpose = match bootstrap.filter(|_| large::is_large(&nodes, settings)) {
            Some(bootstrap) => Purpose::RunningRank(Rank(bootstrap.rank() as u32)),
            None => Purpose::Running,
        };
        let mut selector = Selector::new(&loaded, &nodes, hardware, settings, purpose);
        let layout = selector.layout;
        if settings
            .min_blocks
            .is_some_and(|blocks| blocks > layout.block_count)
        {
            logging::warn_once(&format!(
                "the least block count asked for is more than a rank can have: using {}",
                layout.block_count
            ));
        }
        let across = layout.cross_rail_blocks();
        let fewest = settings.min_blocks.unwrap_or(1).min(layout.block_count);
        if fewest > across && nodes.have_two_levels() {
            logging::warn_once(&format!(
                "the least block count asked for is more than links across rails serve: using {across} for calls on those"
            ));
        }
        let bytes = nodes.members().iter().map(Vec::len).fold(1, usize::max) as u64 * layout.bytes;
        if bytes > LARGE_LINKS_BYTES {
            let mebibytes = bytes >> 20;
            log::warn!(target: "oxccl::init", "links take {mebibytes} MiB on each rank, for NCCL_BUFFSIZE or a loaded schedule");
        }
        let transport = Arc::new(make(layout)?);
        let mesh = &transport.mesh;
        selector.fit_to(&loaded, &transport, topology);
        let is_first = mesh.local_ranks().contains(&0);
        if is_first {
            selector.tuning = selector.ask_tuner();
        }
        if let Some(bootstrap) = bootstrap {
            selector.tuning = bootstrap
                .gather("to ask its tuner", &selector.tuning)?
                .swap_remove(0);
        }
        if let Some(notice) = mesh
            .capabilities()
            .fallback_reason
            .as_deref()
            .filter(|_| is_first)
        {
            log::warn!(target: "oxccl::init", "{notice}");
        }
        log::info!(
            target: "oxccl::init",
            "{ranks} ranks on {} links, with up to {} blocks each and FIFOs of {} bytes",
            mesh.kinds().join(" and "), layout.block_count, layout.simple_bytes
        );

        Ok(Self {
            selector: Arc::new(selector),
            resources: Arc::new(Resources {
                retired: Default::default(),
                monitor: Arc::new(Monitor::start(&transport, bootstrap, settings.timeout)?),
                transport,
                bootstrap: bootstrap.cloned(),
            }),
        })
    }

    pub(super) fn components(&self, rank: usize, backend: Backend) -> Components {
        Components {
            rank,
            backend,
            shared: self.clone(),
            listener: None,
        }
    }

    pub(super) fn start_cpu_rank(&self, rank: usize) -> Result<Components, Error> {
        let cpu = CpuRank::start(
            &self.resources.transport,
            rank,
            self.selector.settings.timeout,
        )?;
        Ok(self.components(rank, Backend::Cpu(cpu)))
    }
}
