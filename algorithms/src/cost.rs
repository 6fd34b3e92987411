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
    /// The most peers that one rank sends to, or receives from.
    pub partners: u32,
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
    /// Paid for each further slice.
    pub tick: f64,
    /// Paid instead if blocks wait for their peers at each tick.
    pub paced_tick: f64,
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
    /// How much longer that takes for each partner after the first, as a fraction.
    pub crowding: f64,
    /// What one device's memory reads and writes.
    pub memory_rate: f64,
    /// What its cache reads and writes.
    pub cache_rate: f64,
    /// The data that stays in that cache.
    pub cache_bytes: f64,
    /// How many devices the ranks are spread over.
    pub devices: u32,
    /// The price of one more block, which the caller's own kernels then lack.
    pub block: f64,
    /// The price of each of a rank's first accesses, which it prepares one after the other.
    pub access: f64,
    /// With up to so many blocks, a call's start overlaps with the end of the one before.
    pub overlapping_blocks: u32,
    /// What a start costs more without that.
    pub cold_start: f64,
}

impl Workload {
    /// The predicted microseconds for one call.
    pub fn predict(&self, run: &Run, protocol: &ProtocolCosts, machine: &Machine) -> f64 {
        let weight = |accesses: Accesses| {
            f64::from(accesses.buffer) + f64::from(accesses.staged) * protocol.inflation
        };
        let (blocks, further_slices) = (f64::from(run.blocks), f64::from(run.slices - 1));
        let tick = if run.paced {
            protocol.paced_tick
        } else {
            protocol.tick
        };
        let in_blocks = further_slices * tick
            + (weight(self.critical) + further_slices * weight(self.busiest)) * run.slice_bytes
                / protocol.block_rate;

        let per_device = run.class_bytes / f64::from(machine.devices);
        let (all, footprint) = (
            weight(self.total) * per_device,
            f64::from(self.footprint) * per_device,
        );
        // Data that waits a tick for its reader is the likelier to leave the cache, the more a tick moves.
        let busy_hops = (f64::from(run.slices) / f64::from(self.hops + 1)).min(1.0);
        let per_tick = match self.hops {
            0 => 0.0,
            _ => {
                weight(self.total) * busy_hops * run.slice_bytes * blocks
                    / f64::from(machine.devices)
            }
        };
        let spilled = (all - footprint) * per_tick / (per_tick + machine.cache_bytes);
        let in_memory = match footprint.max(per_tick) > machine.cache_bytes {
            true => (footprint + spilled) / machine.memory_rate,
            false => 0.0,
        };
        let crowded = 1.0 + machine.crowding * f64::from(self.partners.saturating_sub(1));
        let in_links = f64::from(self.link) * run.class_bytes * protocol.inflation
            / machine.link_rate
            * crowded;
        let outside_blocks = in_memory.max(all / machine.cache_rate).max(in_links);
        // The two limits overlap, but never perfectly.
        let moving = (in_blocks.powi(3) + outside_blocks.powi(3)).cbrt();
        self.latency(run, protocol, machine) + moving + blocks * machine.block
    }

    fn latency(&self, run: &Run, protocol: &ProtocolCosts, machine: &Machine) -> f64 {
        const PRICED_ACCESSES: u32 = 16;
        let accesses = (self.busiest.buffer + self.busiest.staged).min(PRICED_ACCESSES);
        let is_cold = run.blocks > machine.overlapping_blocks;
        protocol.start
            + f64::from(self.hops) * protocol.hop
            + f64::from(accesses) * machine.access
            + if is_cold { machine.cold_start } else { 0.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROTOCOL: ProtocolCosts = ProtocolCosts {
        start: 2.0,
        hop: 1.0,
        tick: 0.0,
        paced_tick: 1.0,
        inflation: 1.0,
        block_rate: 1e5,
    };
    const MACHINE: Machine = Machine {
        link_rate: 1e4,
        crowding: 0.0,
        memory_rate: 1e9,
        cache_rate: 1e9,
        cache_bytes: 1e7,
        devices: 8,
        block: 0.0,
        access: 0.0,
        overlapping_blocks: 64,
        cold_start: 0.0,
    };

    fn time(hops: u32, link: u32, class_bytes: f64) -> f64 {
        let workload = Workload {
            hops,
            link,
            ..Workload::default()
        };
        let run = Run {
            class_bytes,
            slice_bytes: class_bytes / 16.0,
            slices: 1,
            blocks: 16,
            paced: true,
        };
        workload.predict(&run, &PROTOCOL, &MACHINE)
    }

    #[test]
    fn hops_decide_small_calls_and_the_busiest_link_large_ones() {
        let (flat, chain) = (|bytes| time(1, 7, bytes), |bytes| time(7, 1, bytes));
        assert!(flat(1e3) < chain(1e3));
        assert!(flat(1e8) > chain(1e8));
        assert_eq!(chain(1e8), 2.0 + 7.0 + 1e4);
    }
}
