//! Predicts how long a compiled schedule takes, from constants for each kind of link.

/// Reads and writes of one class of chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Accesses {
    /// To callers' buffers.
    pub buffer: u32,
    /// To FIFOs, where flags may add to the bytes.
    pub staged: u32,
}

/// What a schedule asks of the machine, counted in classes of chunks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    /// Transfers in the longest chain.
    pub hops: u32,
    /// The busiest rank of each hop, summed over the hops.
    pub critical: Accesses,
    /// The busiest rank over all hops.
    pub busiest: Accesses,
    /// All ranks.
    pub total: Accesses,
    /// Different classes of callers' buffers that any rank touches.
    pub footprint: u32,
    /// The most that one rank sends, or receives.
    pub link: u32,
    /// The most tasks that one rank has.
    pub tasks: u32,
}

/// One way to run a workload.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// Bytes of one class.
    pub class_bytes: f64,
    /// Bytes of one class that a block handles in one tick.
    pub slice_bytes: f64,
    /// Slices for each block.
    pub slices: u32,
    /// Blocks for each rank.
    pub blocks: u32,
    /// Whether blocks wait for their peers at each tick.
    pub paced: bool,
}

/// What one protocol costs on one kind of link. Times are microseconds, rates bytes per microsecond.
#[derive(Clone, Copy, Debug)]
pub struct ProtocolCosts {
    /// Paid once for a call.
    pub start: f64,
    /// Paid for each hop of the longest chain.
    pub hop: f64,
    /// Paid for each further tick, if paced.
    pub tick: f64,
    /// Bytes on the wire for each byte of data.
    pub inflation: f64,
    /// What one block reads and writes.
    pub block_rate: f64,
}

/// The limits that all protocols share, in the same units.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// What one rank can send, or receive.
    pub link_rate: f64,
    /// What one device's memory reads and writes.
    pub memory_rate: f64,
    /// What its cache reads and writes.
    pub cache_rate: f64,
    /// The data that stays in that cache from call to call.
    pub cache_bytes: f64,
    /// How many devices the ranks are spread over.
    pub devices: u32,
    /// The price of one more block, which the caller's own kernels then lack.
    pub block: f64,
}

impl Workload {
    /// The predicted microseconds for one call.
    pub fn predict(&self, run: &Run, protocol: &ProtocolCosts, machine: &Machine) -> f64 {
        let weight = |accesses: Accesses| {
            f64::from(accesses.buffer) + f64::from(accesses.staged) * protocol.inflation
        };
        let further_slices = f64::from(run.slices - 1);
        let pacing = if run.paced { protocol.tick } else { 0.0 };
        let latency = protocol.start + f64::from(self.hops) * protocol.hop;
        let in_blocks = further_slices * pacing
            + (weight(self.critical) + further_slices * weight(self.busiest)) * run.slice_bytes
                / protocol.block_rate;

        let per_device = run.class_bytes / f64::from(machine.devices);
        let footprint = f64::from(self.footprint) * per_device;
        let in_memory = match footprint > machine.cache_bytes {
            true => footprint / machine.memory_rate,
            false => 0.0,
        };
        let in_cache = weight(self.total) * per_device / machine.cache_rate;
        let in_links =
            f64::from(self.link) * run.class_bytes * protocol.inflation / machine.link_rate;
        // The limits overlap, but never perfectly.
        let limits = [in_blocks, in_memory, in_cache, in_links];
        let moving = limits
            .iter()
            .map(|limit| limit.powi(4))
            .sum::<f64>()
            .sqrt()
            .sqrt();
        latency + moving + f64::from(run.blocks) * machine.block
    }
}
