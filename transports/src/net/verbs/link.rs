//! A link to one peer, striped over the queue pairs of its rails.

use super::VerbsSettings;
use super::rail::{Rail, RailOffer};
use super::stripes::{Sequencer, Splitter};
use crate::net::{ConnBuffers, Link, RemoteWrite};

/// Stripe `s` is queue pair `s / rails` of rail `s % rails`, so neighbours are on different ports.
pub(super) struct StripedLink {
    rails: Vec<Rail>,
    splitter: Splitter,
    sequencer: Sequencer,
    buffers: ConnBuffers,
    settings: VerbsSettings,
    /// Whether we were asked to send bytes that are in no FIFO.
    has_strayed: bool,
}

impl StripedLink {
    /// Each of the rails has `pairs` queue pairs.
    pub(super) fn new(
        rails: Vec<Rail>,
        pairs: u16,
        buffers: &ConnBuffers,
        settings: &VerbsSettings,
    ) -> Self {
        Self {
            splitter: Splitter::new(rails.len() * usize::from(pairs)),
            rails,
            sequencer: Sequencer::default(),
            buffers: buffers.clone(),
            settings: settings.clone(),
            has_strayed: false,
        }
    }

    pub(super) fn offer(&self) -> Result<Vec<u8>, String> {
        let offers: Vec<_> = self.rails.iter().map(Rail::offer).collect();
        serde_json::to_vec(&offers).map_err(|error| error.to_string())
    }
}

impl Link for StripedLink {
    fn connect(&mut self, offer: &[u8]) -> Result<bool, String> {
        let offers = serde_json::from_slice::<Vec<RailOffer>>(offer).ok();
        let offers = offers.filter(|offers| offers.len() == self.rails.len());
        let offers = offers.ok_or("the peer's offer of queue pairs makes no sense")?;
        for (rail, offer) in self.rails.iter_mut().zip(&offers) {
            rail.connect(offer, &self.settings)?;
        }
        Ok(true)
    }

    fn post(&mut self, write: RemoteWrite) {
        let (count, rails) = (self.rails.len(), &mut self.rails);
        match write {
            RemoteWrite::Bytes(range) => self.splitter.bytes(range, |stripe, piece| {
                self.has_strayed |= !rails[stripe % count].write(stripe / count, piece);
            }),
            RemoteWrite::Flag { offset, value } => {
                self.splitter.flag(offset, value, |stripe, marker| {
                    rails[stripe % count].mark(stripe / count, marker);
                })
            }
        }
    }

    fn progress(&mut self) -> Result<bool, String> {
        if self.has_strayed {
            return Err("a kernel posted bytes that lie outside the link's FIFOs".to_owned());
        }
        let mut has_moved = false;
        for rail in &mut self.rails {
            has_moved |= rail.progress(&mut self.sequencer)?;
        }
        while let Some((offset, value)) = self.sequencer.release() {
            if !self.buffers.store(offset, value) {
                return Err("the peer sent a flag for a word that it may not write".to_owned());
            }
        }
        Ok(has_moved)
    }

    fn is_drained(&self) -> bool {
        self.rails.iter().all(Rail::is_drained)
    }

    fn has_stored(&self, flags: u64) -> bool {
        self.sequencer.released() >= flags
    }
}
