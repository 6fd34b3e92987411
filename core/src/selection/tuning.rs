//! What a tuner plugin (`NCCL_TUNER_PLUGIN`) wants for each collective and size.
//!
//! Rank 0 asks it for all sizes when the communicator is made, and tells the other ranks. So all choose
//! alike, whatever their own tuners would say.

use oxccl_algorithms::Algorithm;
use oxccl_kernels::WAITING_BLOCKS;
use oxccl_transports::{TunedCollective, Tuner, TunerAdvice};

use super::{CallOptions, Selector, Tuning};
use crate::settings::logging;
use crate::{Call, Collective, Family, Protocol};

const COLLECTIVES: [(Collective, TunedCollective); 5] = [
    (Collective::Broadcast, TunedCollective::Broadcast),
    (Collective::Reduce, TunedCollective::Reduce),
    (Collective::AllGather, TunedCollective::AllGather),
    (Collective::ReduceScatter, TunedCollective::ReduceScatter),
    (Collective::AllReduce, TunedCollective::AllReduce),
];
/// The rows and columns of [`TunerAdvice::pairs`].
const ALGORITHMS: [Algorithm; 2] = [Algorithm::Tree, Algorithm::Ring];
const PROTOCOLS: [Protocol; 3] = [Protocol::Ll, Protocol::Ll128, Protocol::Simple];
/// Longer calls get the advice for this many bytes.
const MAX_BYTES: u64 = 1 << 40;
/// How many sizes are asked for between two powers of two, besides those that find a change.
const SIZES_PER_DOUBLING: u64 = 8;

/// Finds one change, to the byte, between each two sampled sizes whose advice differs.
fn changes(
    mut advise: impl FnMut(u64) -> Result<TunerAdvice, String>,
) -> Result<Vec<(u64, TunerAdvice)>, String> {
    let (mut size, mut advice) = (1, advise(1)?);
    let mut changes = vec![(0, advice)];
    while size < MAX_BYTES {
        let mut next = size + (1u64 << size.ilog2()).div_ceil(SIZES_PER_DOUBLING);
        let (mut same, sampled, later) = (size, next, advise(next)?);
        if later != advice {
            while next - same > 1 {
                let middle = same.midpoint(next);
                match advise(middle)? == advice {
                    true => same = middle,
                    false => next = middle,
                }
            }
            changes.push((next, later));
        }
        (size, advice) = (sampled, later);
    }
    Ok(changes)
}

impl Selector {
    /// Asks the tuner that the settings name. One that fails gets a warning, and is not followed.
    pub(crate) fn ask_tuner(&self) -> Tuning {
        let name = self.settings.tuner_plugin.as_deref();
        let Some(name) = name.filter(|name| !name.eq_ignore_ascii_case("none")) else {
            return Tuning::default();
        };
        self.ask(name).unwrap_or_else(|why| {
            logging::warn_once(&format!(
                "NCCL_TUNER_PLUGIN={name} cannot be used: {why}; using the cost model alone"
            ));
            Tuning::default()
        })
    }

    fn ask(&self, name: &str) -> Result<Tuning, String> {
        let nodes: Vec<_> = self.topology.nodes.members().iter().map(Vec::len).collect();
        let mut tuner = Tuner::load(name, &nodes)?;
        let ask = |(collective, tuned): (Collective, _)| {
            let settings = &self.settings;
            // NCCL has trees for all-reduce alone.
            let offers = |algorithm, protocol| {
                (algorithm == Algorithm::Ring || collective == Collective::AllReduce)
                    && (settings.algorithms).allows(collective, Family::BuiltIn(algorithm))
                    && settings.protocols.allows(collective, protocol)
            };
            let offered = ALGORITHMS.map(|algorithm| PROTOCOLS.map(|it| offers(algorithm, it)));
            changes(|bytes| tuner.advise(tuned, bytes as usize, offered))
        };
        let tuning = COLLECTIVES.into_iter().map(ask).collect::<Result<_, _>>()?;
        log::info!(target: "oxccl::tuning", "following tuner plugin {}", tuner.name());
        Ok(tuning)
    }

    /// The tuner's advice for `call`, if it has any.
    pub(super) fn tuned_options(&self, call: &Call) -> Option<CallOptions> {
        let index = COLLECTIVES.iter().position(|it| it.0 == call.collective)?;
        let (changes, bytes) = (self.tuning.get(index)?, call.bytes(self.ranks));
        let (_, advice) = changes[..changes.partition_point(|it| it.0 <= bytes)].last()?;
        let mut options = CallOptions::default();
        for (algorithm, row) in ALGORITHMS.into_iter().zip(advice.pairs) {
            let wanted = PROTOCOLS.into_iter().zip(row).filter(|it| it.1);
            wanted.for_each(|(protocol, _)| options.select(algorithm, protocol));
        }
        // The user's least count wins, and no call may hold more blocks while it waits.
        let least = self.settings.min_blocks.unwrap_or(1);
        let blocks = (advice.channels).map(|it| it.min(WAITING_BLOCKS).max(least));
        (options.min_blocks, options.max_blocks) = (blocks, blocks);
        (options != CallOptions::default()).then_some(options)
    }
}
