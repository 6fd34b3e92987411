//! Predicts how long a compiled schedule takes, from the devices' constants and the wires between.

mod wiring;

pub use wiring::{Hop, Load, NETWORK_TICKS, PathKind, Place, Speeds, Wire, Wiring};

/// With n blocks, a network's time grows by this over n squared. On the test wire 2 blocks took 33 to 39% longer
/// than many, 4 took 6 to 15% longer, and 8 about 2%.
const FEW_BLOCKS_PENALTY: f64 = 1.5;
/// A network's time grows by this if several ranks of a node send to one rank, since their writes then meet.
/// On the test wire a long all-to-all took 2 to 7% longer that way.
const FAN_IN_PENALTY: f64 = 0.06;

/// Reads and writes of one class of chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Accesses {
    /// To callers' buffers.
    pub buffer: u32,
    /// To FIFOs, where flags may add to the bytes.
    pub staged: u32,
    /// The reads among those, less the writes. A root has only one kind.
    pub excess_reads: i32,
}

impl Accesses {
    fn weight(self, protocol: &ProtocolCosts) -> f64 {
        f64::from(self.buffer) + f64::from(self.staged) * protocol.inflation
    }

    /// The weight for the block that makes them, to which reads and writes differ.
    fn block_weight(self, protocol: &ProtocolCosts) -> f64 {
        let bias = f64::from(self.excess_reads) * protocol.read_bias;
        self.weight(protocol) + bias * protocol.inflation
    }
}

/// What a schedule asks of the machine, counted in classes of chunks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    /// Ticks in the longest chain: one for each transfer, and two if it crosses a network.
    pub hops: u32,
    /// The most classes that cross one network link.
    pub network_classes: u32,
    /// Whether all ranks do alike, so that the hops of some stand for all.
    pub is_symmetric: bool,
    /// The busiest rank of each hop, summed over the hops.
    pub critical: Accesses,
    /// The busiest rank over all hops.
    pub busiest: Accesses,
    /// All ranks.
    pub total: Accesses,
    /// Different classes of callers' buffers that any rank touches.
    pub footprint: u32,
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
    /// How many such calls a sender can have on a network link at once.
    pub calls_in_flight: u32,
}

/// What one protocol costs between devices that are close. Times are microseconds, rates bytes per microsecond.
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
    /// The part of that in which memory idles, because all of a device's blocks wait at once.
    pub idle_tick: f64,
    /// Bytes on the wire for each byte of data.
    pub inflation: f64,
    /// What one block reads and writes.
    pub block_rate: f64,
    /// A block's read of a FIFO takes this fraction longer than by that rate, and its write as much less.
    pub read_bias: f64,
    /// What a call that crosses a network spends on opening and closing its links.
    pub network_start: f64,
    /// What each such hop of the longest chain spends between the kernels and the devices.
    pub network_hop: f64,
    /// What a block spends on those links in each tick.
    pub network_tick: f64,
}

/// The limits that all protocols share, in the same units.
#[derive(Clone, Copy, Debug)]
pub struct CostModel {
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
    /// The predicted microseconds for each of many calls in a row.
    pub fn predict(
        &self,
        run: &Run,
        load: &Load,
        protocol: &ProtocolCosts,
        machine: &CostModel,
    ) -> f64 {
        let weight = |accesses: Accesses| accesses.weight(protocol);
        let (blocks, further_slices) = (f64::from(run.blocks), f64::from(run.slices - 1));
        let tick = if self.network_classes > 0 {
            // A slice is on its way while the block works on the next.
            let fixed = protocol.paced_tick + protocol.network_tick;
            let work = fixed + weight(self.busiest) * run.slice_bytes / protocol.block_rate;
            fixed + (load.longest_hop - work).max(0.0) / 2.0
        } else if run.paced {
            protocol.paced_tick + load.longest_hop
        } else {
            protocol.tick
        };
        let [first, further] = [self.critical, self.busiest].map(|it| it.block_weight(protocol));
        let in_blocks = further_slices * tick
            + (first + further_slices * further) * run.slice_bytes / protocol.block_rate;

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
        // The first slice meets each depth's busiest wire in turn, and the others follow it. A network
        // takes the blocks' slices one by one, and from there on a block's need not wait for the rest.
        let (slices, busiest) = (
            f64::from(run.slices),
            load.busiest.map_or(0.0, |wire| wire.1),
        );
        let further_depths = load.critical - busiest;
        let in_turn = (load.critical_in_turn - busiest).max(0.0);
        let calls = self.overlapping_calls(load, run.calls_in_flight);
        let fill = further_depths - in_turn + in_turn / blocks + load.staging;
        let in_wires =
            (busiest + fill / slices / calls) * run.class_bytes * self.inflation(load, protocol);
        // A link has a message for each slice, and one more for each further depth among its classes.
        let further_messages = self.hops.min(self.network_classes).saturating_sub(1);
        let in_proxies = load.messages * blocks * (slices + f64::from(further_messages))
            + load.call_overhead
            + load.copies * run.class_bytes;
        // A device idles while all blocks wait for their slowest peers. A proxy that copies always has a queue.
        let penalty = match load.copies {
            0.0 => {
                FEW_BLOCKS_PENALTY / (blocks * blocks) * (1.0 - 1.0 / slices)
                    + FAN_IN_PENALTY * f64::from(load.has_fan_in)
            }
            _ => 0.0,
        };
        let in_links = match self.network_classes {
            0 => in_wires,
            _ => overlapped(in_wires * (1.0 + penalty), in_proxies),
        };
        let idle = if run.paced {
            further_slices * protocol.idle_tick
        } else {
            0.0
        };
        let outside_blocks = (in_memory.max(all / machine.cache_rate) + idle).max(in_links);
        let latency = self.latency((run.blocks, calls), load, protocol, machine);
        latency + overlapped(in_blocks, outside_blocks) + blocks * machine.block
    }

    /// A time that [`Self::predict`] does not go below, however `blocks` blocks slice `class_bytes`.
    pub fn lower_bound(
        &self,
        (class_bytes, blocks): (f64, u32),
        load: &Load,
        protocol: &ProtocolCosts,
        machine: &CostModel,
    ) -> f64 {
        let calls = self.overlapping_calls(load, u32::MAX);
        let latency = self.latency((blocks, calls), load, protocol, machine);
        let (blocks, per_device) = (f64::from(blocks), class_bytes / f64::from(machine.devices));
        let per_slice =
            (self.critical.block_weight(protocol)).min(self.busiest.block_weight(protocol));
        let in_blocks = per_slice * class_bytes / (blocks * protocol.block_rate);
        let in_cache = self.total.weight(protocol) * per_device / machine.cache_rate;
        let busiest = load.busiest.map_or(0.0, |wire| wire.1);
        let in_wires = busiest.min(load.critical) * class_bytes * self.inflation(load, protocol);
        latency + overlapped(in_blocks, in_cache.max(in_wires)) + blocks * machine.block
    }

    /// How much longer the busiest wire takes for the protocol's flags. Network links carry none.
    fn inflation(&self, load: &Load, protocol: &ProtocolCosts) -> f64 {
        match load.busiest.filter(|_| self.network_classes > 0) {
            Some((_, busiest)) => (load.within_nodes * protocol.inflation / busiest).max(1.0),
            None => protocol.inflation,
        }
    }

    /// How many calls are on their way across the network at once, and so share its latency.
    fn overlapping_calls(&self, load: &Load, calls_in_flight: u32) -> f64 {
        match load.is_one_way && !self.is_symmetric {
            true => calls_in_flight.into(),
            false => 1.0,
        }
    }

    fn latency(
        &self,
        (blocks, calls): (u32, f64),
        load: &Load,
        protocol: &ProtocolCosts,
        machine: &CostModel,
    ) -> f64 {
        const PRICED_ACCESSES: u32 = 16;
        let accesses = (self.busiest.buffer + self.busiest.staged).min(PRICED_ACCESSES);
        let is_cold = blocks > machine.overlapping_blocks;
        let (network_start, network_hops) = match self.network_classes {
            0 => (0.0, 0.0),
            _ => (
                protocol.network_start,
                load.latency / load.longest_hop.max(f64::MIN_POSITIVE),
            ),
        };
        // The second tick of a hop over a network passes while its data is on the way.
        protocol.start
            + (f64::from(self.hops) - network_hops).max(0.0) * protocol.hop
            + network_start
            + (network_hops * protocol.network_hop + load.latency) / calls
            + f64::from(accesses) * machine.access
            + if is_cold { machine.cold_start } else { 0.0 }
    }
}

/// The time under two limits, which overlap, but never perfectly.
fn overlapped(a: f64, b: f64) -> f64 {
    (a.powi(3) + b.powi(3)).cbrt()
}

#[cfg(test)]
mod tests;
