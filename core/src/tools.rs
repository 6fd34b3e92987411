//! The compiler's stages and the bootstrap on their own, for the `oxccl` command and the test suites.

use oxccl_algorithms::{Algorithm, Verified};
use oxccl_kernels::cuda::{KernelKey, KernelVariant, listing, specialised_source};
use oxccl_kernels::{CallList, Operator, Rows};

use crate::init::check_size;
use crate::settings::logging;
use crate::{
    Call, Communicator, DataType, Error, Protocol, ReduceOp, RmsNorm, Settings, UniqueId, norm,
};

pub use crate::call::check_rank;
pub use crate::communicator::Trace;
pub use crate::selection::simulation::{
    Best, Bottleneck, BusyWire, Cable, CableKind, CableLoad, Cluster, Fabric, Forecast, LinkUse,
    Prediction, Simulation, SimulationReport, TopologyError,
};
pub use crate::selection::{CallOptions, SearchSpace};
pub use oxccl_kernels::cuda::{
    all_to_all_v_source, general_source, norm_source, service_source, transfers_source,
};
pub use oxccl_kernels::{Plan, SourceStep};
pub use oxccl_transports::bootstrap::{Bootstrap, RankInfo, tree_neighbours};
pub use oxccl_transports::cuda::driver_version;
pub use oxccl_transports::topology::{FabricManager, Gpu, Inventory, Probe, Topology};
pub use oxccl_transports::{Gid, GidKind, RdmaPort, rdma_ports};

/// Connects a bootstrap for the caller's own use: at `NCCL_COMM_ID` if that is set, and otherwise
/// within this node, by the name of the `job`.
pub fn rendezvous(job: &[u8], info: RankInfo, settings: &Settings) -> Result<Bootstrap, Error> {
    check_size(info.ranks)?;
    logging::init(settings);
    match settings.rendezvous {
        Some(_) => rendezvous_at(&UniqueId::new(settings)?, info),
        None => Ok(Bootstrap::join_job(job, info)?),
    }
}

/// As [`rendezvous`], for ranks that all have one `id`.
pub fn rendezvous_at(id: &UniqueId, info: RankInfo) -> Result<Bootstrap, Error> {
    check_size(info.ranks)?;
    Ok(Bootstrap::join(&id.0, info)?)
}

/// Selects one of a schedule's kernels.
#[derive(Clone, Copy)]
pub struct Variant {
    /// The protocol, or `None` for the schedule's own.
    pub protocol: Option<Protocol>,
    /// The type of the elements.
    pub data_type: DataType,
    /// The operator.
    pub op: ReduceOp,
    /// Whether the passes are off.
    pub literal: bool,
    /// Whether the kernel is for a communicator with network links.
    pub network: bool,
    /// Whether the kernel records a trace, as for `bench --trace`.
    pub traces: bool,
    /// The length of the rows that an all-reduce's kernel normalises, if its type has a norm.
    pub norm: Option<usize>,
    /// Whether it does so in stages if it can, as for a call that overflows the cache.
    pub has_stages: bool,
}

impl Default for Variant {
    fn default() -> Self {
        Self {
            protocol: None,
            data_type: DataType::F32,
            op: ReduceOp::Sum,
            literal: false,
            network: false,
            traces: false,
            norm: None,
            has_stages: false,
        }
    }
}

/// Refuses rows of `length` elements unless the kernel of `schedule` can normalise them.
pub fn check_fused(schedule: &Verified, data_type: DataType, length: usize) -> Result<(), Error> {
    let call = Call::without_buffers(schedule.schedule().collective, 0, data_type);
    let rows = norm::checked(&call, &RmsNorm::new(length, 0, 0.0))?.rows;
    let refusal = |reason| Error::Unsupported(format!("the norm is a kernel of its own: {reason}"));
    rows.fit_registers().map_err(refusal)
}

/// A schedule's kernel, and then its tables as comments.
pub fn emit(schedule: &Verified, variant: Variant) -> String {
    let mut plan = Plan::new(schedule, variant.literal);
    if variant.traces {
        plan.trace(schedule);
    }
    let wanted = (variant.protocol).unwrap_or(schedule.schedule().protocol.into());
    let protocol = plan.summary().nearest(wanted);
    let operator = Operator::new(variant.data_type, variant.op);
    let mut key = KernelKey::new(&plan, protocol, operator, variant.network);
    if let Some(rows) = variant.norm.and_then(|it| Rows::new(variant.data_type, it)) {
        key = key.with_norm(rows, variant.has_stages);
    }
    specialised_source(&key) + &listing(&plan, protocol)
}

/// The kernel that runs a group's calls of `schedule`, which sum floats with any of `protocols`.
pub fn list_source(schedule: &Verified, protocols: &[Protocol], network: bool) -> String {
    let plan = Plan::new(schedule, false);
    let operator = Operator::new(DataType::F32, ReduceOp::Sum);
    let variant = |&protocol| KernelVariant::new(&plan, protocol, operator);
    let variants = protocols.iter().map(variant).collect();
    specialised_source(&KernelKey::of_list(&CallList::default(), variants, network))
}

/// What `rank` could choose from for a call, if no schedule were loaded, and the `named` built-ins too.
pub fn search_space(
    rank: &Communicator,
    call: &Call,
    named: &[Algorithm],
) -> Result<SearchSpace, Error> {
    rank.selector.search_space(call, named)
}
