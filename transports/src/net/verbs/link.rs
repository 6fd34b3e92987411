//! A link to one peer, striped over the queue pairs of its rails.

use std::time::Instant;

use super::rail::{Rail, RailInfo};
use super::stripes::{Sequencer, Splitter};
use crate::net::buffers::{ConnBuffers, RemoteWrite};
use crate::net::settings::VerbsSettings;
use crate::net::traits::{ConnectInfo, LinkError, NetLink};
use crate::timeouts::DEVICE_EVENT_INTERVAL;

/// Stripe `s` is queue pair `s / rails` of rail `s % rails`, so neighbours are on different ports.
pub(super) struct StripedLink {
    rails: Vec<Rail>,
    splitter: Splitter,
    sequencer: Sequencer,
    buffers: ConnBuffers,
    settings: VerbsSettings,
    events_read: Instant,
}

// SAFETY: libibverbs lets any thread use its objects, and the link owns what its pointers lead to.
unsafe impl Send for StripedLink {}

impl StripedLink {
    /// Each of the rails comes with the index of our port, and has `pairs` queue pairs.
    pub(super) fn new(
        rails: Vec<(usize, Rail)>,
        pairs: u16,
        buffers: &ConnBuffers,
        settings: &VerbsSettings,
    ) -> Self {
        let (ports, rails): (Vec<_>, _) = rails.into_iter().unzip();
        Self {
            splitter: Splitter::new(&ports.repeat(pairs.into())),
            rails,
            sequencer: Sequencer::default(),
            buffers: buffers.clone(),
            settings: settings.clone(),
            events_read: Instant::now(),
        }
    }

    pub(super) fn connect_info(&self) -> Result<ConnectInfo, String> {
        let infos: Vec<_> = self.rails.iter().map(Rail::info).collect();
        serde_json::to_vec(&infos).map_err(|error| error.to_string())
    }
}

impl NetLink for StripedLink {
    fn connect(&mut self, info: &[u8]) -> Result<bool, String> {
        let infos = serde_json::from_slice::<Vec<RailInfo>>(info).ok();
        let infos = infos.filter(|infos| infos.len() == self.rails.len());
        let infos = infos.ok_or("the peer's list of queue pairs makes no sense")?;
        for (rail, info) in self.rails.iter_mut().zip(&infos) {
            rail.connect(info, &self.settings)?;
        }
        Ok(true)
    }

    fn post(&mut self, write: RemoteWrite) {
        let (count, rails) = (self.rails.len(), &mut self.rails);
        match write {
            RemoteWrite::Bytes(range, subset) => {
                self.splitter.bytes(range, subset, |stripe, piece| {
                    rails[stripe % count].write(stripe / count, piece);
                })
            }
            RemoteWrite::Flag { offset, value } => {
                self.splitter.flag(offset, value, |stripe, marker| {
                    rails[stripe % count].send_marker(stripe / count, marker);
                })
            }
        }
    }

    fn progress(&mut self, _revents: i16) -> Result<bool, LinkError> {
        if self.events_read.elapsed() > DEVICE_EVENT_INTERVAL {
            self.events_read = Instant::now();
            self.rails.iter().try_for_each(Rail::check_events)?;
        }
        let mut has_moved = false;
        for rail in &mut self.rails {
            has_moved |= rail.progress(&mut self.sequencer)?;
        }
        while let Some((offset, value)) = self.sequencer.release() {
            if !self.buffers.store(offset, value) {
                return Err("the peer sent a flag for a word that it may not write"
                    .to_owned()
                    .into());
            }
        }
        Ok(has_moved)
    }

    fn has_backlog(&self) -> bool {
        self.rails.iter().any(Rail::has_backlog)
    }

    fn is_full(&self) -> bool {
        self.has_backlog()
    }

    fn is_drained(&self) -> bool {
        self.rails.iter().all(Rail::is_drained)
    }

    fn flags_stored(&self) -> u64 {
        self.sequencer.released()
    }
}
