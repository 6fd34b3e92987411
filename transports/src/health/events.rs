//! Keeps the health of several nodes in step, through the bootstrap's rank events.

use std::sync::Once;

use super::{Entry, Failure, Health, Presence, Sequence};
use crate::bootstrap::{Bootstrap, RankEvent};
use crate::spawn;
use crate::timeouts::EXIT_GRACE;

impl Health {
    /// Applies all ranks' events from now on. The `local` ranks write this memory themselves.
    pub(crate) fn follow(&self, bootstrap: &Bootstrap, local: Vec<usize>) {
        let (health, rank, first_loss) = (self.clone(), bootstrap.rank(), Once::new());
        bootstrap.listen(move |from, event| match event {
            RankEvent::Lost => {
                health.note_cause(from, Failure::of(Failure::LOST, from), "");
                first_loss.call_once(|| health.abort_after_grace());
            }
            RankEvent::Left(_) => health.set_presence(from, Presence::Left),
            _ if local.contains(&from) => {}
            RankEvent::Aborted(report) => health.import_report(from, report),
            RankEvent::Status(words) => {
                for &entry in words.as_chunks().0 {
                    health.check_call(rank, Sequence::Collectives, &Entry::from_words(entry));
                }
            }
        });
    }

    /// Returns only after the abort, if a rank has been lost. Until then its peers may finish their calls.
    pub fn await_grace(&self) {
        if self.first_failure(0).is_some() && !self.is_aborted() {
            std::thread::sleep(EXIT_GRACE);
            self.abort();
        }
    }

    fn abort_after_grace(&self) {
        let health = self.clone();
        let timer = spawn("exit grace", move || {
            std::thread::sleep(EXIT_GRACE);
            health.abort();
        });
        if timer.is_err() {
            self.abort();
        }
    }
}

/// Sends a rank's report and calls to other nodes, and remembers what it has sent.
#[derive(Default)]
pub struct HealthPublisher {
    report: Vec<u64>,
    calls: u64,
}

impl HealthPublisher {
    /// Tells all ranks of the abort and of this rank's report, if the report has changed.
    pub fn publish_report(&mut self, health: &Health, bootstrap: &Bootstrap) {
        let report = health.export_report(bootstrap.rank());
        if report != self.report {
            bootstrap.notify(RankEvent::Aborted(report.clone()));
            self.report = report;
        }
    }

    /// Has this rank's neighbours in the tree check the latest collectives. Network links forward
    /// calls too, but ranks whose calls differ may never use a common link.
    pub fn publish_calls(&mut self, health: &Health, bootstrap: &Bootstrap) {
        const LATEST: usize = 16;
        let entries = health
            .call_log
            .after(Sequence::Collectives, &mut self.calls);
        let entries: Vec<_> = entries.map(Entry::to_words).collect();
        if !entries.is_empty() {
            let latest = &entries[entries.len().saturating_sub(LATEST)..];
            bootstrap.notify(RankEvent::Status(latest.concat()));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    fn after_loss(end: impl FnOnce(&Health)) {
        let (health, loss) = (Health::on_cpus(2).unwrap(), Failure::of(Failure::LOST, 1));
        health.await_grace();
        health.note_cause(1, loss, "");
        assert!(!health.is_aborted());
        end(&health);
        assert!(health.is_aborted());
        assert_eq!(health.first_failure(0), Some((1, loss)));
    }

    #[test]
    fn a_wait_for_the_grace_does_not_shorten_it() {
        let start = Instant::now();
        after_loss(Health::await_grace);
        assert!(start.elapsed() >= EXIT_GRACE);
    }

    #[test]
    fn an_abort_ends_the_grace_and_the_loss_stays_the_cause() {
        after_loss(|health| health.fail_because(0, Failure::of(Failure::ABORTED, 0), ""));
    }
}
