//! Chooses the protocol, blocks and slices for one schedule, by the cost model.

use std::sync::Arc;

use oxccl_algorithms::cost::{Load, ProtocolCosts};
use oxccl_kernels::{Cut, Extent, PlanSummary, WAITING_BLOCKS};

use super::{Candidate, Selection, Selector};
use crate::settings::logging;
use crate::{Call, Collective, Protocol};

/// What twice as many slices must gain across a network. By the model, ticks hide behind a busy wire.
/// But each waits for a trip whose time is only assumed, and a late proxy makes that milliseconds.
/// Asking twice as much made a long all-to-all on the test wire 3 to 6% slower, on a busy machine.
const DOUBLING_GAIN: f64 = 0.01;

/// The most blocks of a call whose proxies copy its payload. This many move more than a core can. With
/// 16, the bytes in flight left the core's cache, and 64 MiB over TCP took half as long again.
const SOCKET_BLOCKS: u32 = 4;

impl Selector {
    pub(super) fn protocols(&self, candidate: &Candidate, collective: Collective) -> Vec<Protocol> {
        let usable = |protocol: &Protocol| {
            self.settings.protocols.allows(collective, *protocol)
                && self.hardware.supports(*protocol)
                && match protocol {
                    Protocol::Direct => self.allows_direct,
                    staged => candidate.summary().nearest(*staged) == *staged,
                }
        };
        if self.settings.literal && usable(&candidate.written.0) {
            return vec![candidate.written.0];
        }
        match Protocol::ALL.iter().any(usable) {
            true => (Protocol::ALL.into_iter().filter(usable))
                .map(|protocol| self.nearest(candidate, protocol))
                .collect(),
            false => self.last_resort(collective),
        }
    }

    /// What runs when `protocol` is asked for. Each node vetoes alone, and only a plan that crosses the
    /// network takes as many ticks after a veto. With any other, the nodes' counters would drift apart.
    fn nearest(&self, candidate: &Candidate, protocol: Protocol) -> Protocol {
        let plan = candidate.summary();
        match plan.nearest(protocol) {
            Protocol::Direct if self.hardware.has_network && !plan.has_network() => {
                Protocol::Simple
            }
            nearest => nearest,
        }
    }

    /// Simple, for a call that no allowed protocol can serve. NCCL would run it with LL or LL128.
    fn last_resort(&self, collective: Collective) -> Vec<Protocol> {
        let allows = |&protocol: &Protocol| self.settings.protocols.allows(collective, protocol);
        if ![Protocol::Ll, Protocol::Ll128].iter().any(allows) {
            return Vec::new();
        }
        if self.obeys_settings(collective) {
            logging::warn_once(
                "NCCL_PROTO leaves some calls no protocol that suits their links and schedule; using Simple for those",
            );
        }
        vec![Protocol::Simple]
    }

    pub(super) fn block_counts(&self, candidate: &Candidate) -> Vec<u32> {
        let most = self.most_blocks(candidate);
        let fewest = self.settings.min_blocks.unwrap_or(1).clamp(1, most);
        if self.settings.literal {
            return vec![candidate.written.1.clamp(fewest, most)];
        }
        let overlapping = self
            .hardware
            .machine()
            .overlapping_blocks
            .clamp(fewest, most);
        let doubling = std::iter::successors(Some(fewest), |blocks| Some(blocks * 2));
        doubling
            .take_while(|&blocks| blocks < most)
            .chain([overlapping, most])
            .collect()
    }

    pub(super) fn load<'a>(&self, candidate: &'a Candidate, protocol: Protocol) -> &'a Load {
        let load = &candidate.loads[usize::from(protocol == Protocol::Direct)];
        load.get_or_init(|| candidate.summary().load(protocol, &self.topology.wiring))
    }

    /// The way to run each of `candidates` that the cost model finds fastest.
    pub(super) fn fastest_of_each(
        &self,
        candidates: &[Arc<Candidate>],
        call: &Call,
    ) -> Vec<Selection> {
        let fastest = |candidate: &Arc<Candidate>| {
            let with = |protocols| self.fastest_of(candidate, call, protocols);
            // A schedule can need longer FIFOs than the flagged protocols have.
            with(self.protocols(candidate, call.collective))
                .or_else(|| with(self.last_resort(call.collective)))
        };
        candidates.iter().filter_map(fastest).collect()
    }

    /// The fastest way with one of `protocols`.
    fn fastest_of(
        &self,
        candidate: &Arc<Candidate>,
        call: &Call,
        protocols: Vec<Protocol>,
    ) -> Option<Selection> {
        let plan = candidate.summary();
        let extent = plan.extent(call.count, call.data_type)?;
        let best_cut = |protocol, blocks| self.best_cut(candidate, &extent, protocol, blocks);
        let pin = (self.pin(candidate, &protocols))
            .filter(|&(protocol, blocks)| best_cut(protocol, blocks).is_some());
        let (protocols, block_counts) = match pin {
            Some((protocol, blocks)) => (vec![protocol], vec![blocks]),
            None => (protocols, self.block_counts(candidate)),
        };
        // Only a long direct call gives blocks back while it waits for its peers.
        let may_hold = |protocol, blocks| match self.topology.wiring.copies_payload() {
            true if plan.has_network() => blocks <= SOCKET_BLOCKS.max(block_counts[0]),
            _ => {
                blocks <= WAITING_BLOCKS.max(block_counts[0])
                    || self.settings.max_blocks.is_some()
                    || (protocol == Protocol::Direct && extent.is_long())
            }
        };
        let mut ways = Vec::with_capacity(protocols.len() * block_counts.len());
        for protocol in protocols {
            for &blocks in block_counts.iter().filter(|&&it| may_hold(protocol, it)) {
                let bound = self.lower_bound(candidate, &extent, protocol, blocks);
                ways.push((bound, ways.len(), protocol, blocks));
            }
        }
        // Trying slice counts is the slow part, so a way that cannot win is not cut. Of two that are
        // equally fast, the earlier wins.
        ways.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let (mut record, mut best) = ((f64::INFINITY, usize::MAX), None);
        for (bound, index, protocol, blocks) in ways {
            if bound > record.0 {
                break;
            }
            if let Some(timed) = best_cut(protocol, blocks).filter(|it| (it.0, index) < record) {
                (record, best) = ((timed.0, index), Some(timed));
            }
        }
        self.with_fallback(candidate, extent, best?)
    }

    fn lower_bound(
        &self,
        candidate: &Candidate,
        extent: &Extent,
        protocol: Protocol,
        blocks: u32,
    ) -> f64 {
        let (load, machine) = (self.load(candidate, protocol), self.hardware.machine());
        let [long, short] = [false, true].map(|is_short| {
            let costs = self
                .hardware
                .costs(protocol, is_short, self.topology.stages_on_host);
            (candidate.summary()).lower_bound(extent, (protocol, blocks), load, &costs, &machine)
        });
        long.min(short)
    }

    /// The constants of the kernel that runs `cut` of `plan` on aligned buffers.
    pub(super) fn costs(&self, plan: &PlanSummary, cut: &Cut) -> ProtocolCosts {
        let is_short = cut.is_short() && plan.has_rounds();
        self.hardware
            .costs(cut.protocol, is_short, self.topology.stages_on_host)
    }

    /// The fastest way to run `call` with this protocol and these blocks.
    pub(super) fn fastest_with(
        &self,
        candidate: &Arc<Candidate>,
        call: &Call,
        protocol: Protocol,
        blocks: u32,
    ) -> Option<Selection> {
        let extent = candidate.summary().extent(call.count, call.data_type)?;
        let best = self.best_cut(candidate, &extent, protocol, blocks)?;
        self.with_fallback(candidate, extent, best)
    }

    /// Completes a timed cut to a selection. A direct cut needs a staged one, in case of a veto.
    fn with_fallback(
        &self,
        candidate: &Arc<Candidate>,
        extent: Extent,
        (microseconds, cut): (f64, Cut),
    ) -> Option<Selection> {
        let fallback = match cut.protocol {
            Protocol::Direct => cut.fixed_fallback().or_else(|| {
                Some(
                    self.best_cut(candidate, &extent, Protocol::Simple, cut.blocks)?
                        .1,
                )
            })?,
            _ => cut,
        };
        Some(Selection {
            candidate: candidate.clone(),
            extent,
            cut,
            fallback,
            microseconds,
        })
    }

    /// The cut with the fastest slice count, and its microseconds. More slices fill a pipeline
    /// sooner, and each costs a tick.
    fn best_cut(
        &self,
        candidate: &Candidate,
        extent: &Extent,
        protocol: Protocol,
        blocks: u32,
    ) -> Option<(f64, Cut)> {
        let (plan, load) = (candidate.summary(), self.load(candidate, protocol));
        let machine = self.hardware.machine();
        // Every cut is made here, so no option or tuner can put a block on a link that lacks its FIFO.
        let blocks = blocks.min(self.most_blocks(candidate));
        // Calls that overlap in a row may come alone too, and then pay for every hop. Both count alike.
        let lone = load.alone();
        let timed = |slices| {
            let cut = plan.cut(extent, protocol, &self.layout, blocks, slices)?;
            let costs = self.costs(plan, &cut);
            let predict = |load| plan.predict(extent, &cut, load, &costs, &machine);
            let time = (lone.as_ref())
                .map_or_else(|| predict(load), |it| predict(load).midpoint(predict(it)));
            let margin = match plan.has_network() {
                true => DOUBLING_GAIN * f64::from(cut.slices).log2(),
                false => 0.0,
            };
            Some((time * (1.0 + margin), cut))
        };
        let mut best = timed(1)?;
        let mut wanted = best.1.slices;
        loop {
            wanted += wanted.div_ceil(2);
            match timed(wanted) {
                // The curve has shallow bumps, and ends where slices cannot get shorter.
                Some(finer) if finer.0 < 1.1 * best.0 && finer.1.slices > wanted / 2 => {
                    best = if finer.0 < best.0 { finer } else { best };
                }
                _ => break,
            }
        }
        Some(best)
    }
}

#[cfg(test)]
mod tests;
