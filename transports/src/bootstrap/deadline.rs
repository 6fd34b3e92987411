//! The time that a wait for other ranks has, and what it says when that is long or over.

use std::time::{Duration, Instant};

use crate::Error;

/// After a failure, a rank that has not answered for this long counts as stopped.
pub const ANSWER_TIME: Duration = Duration::from_secs(1);
/// A wait gets a warning each time that this has passed. This crate's own tests cannot take a minute.
pub const LONG_WAIT: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 60 });
/// How often a wait looks for an abort.
pub const ABORT_PAUSE: Duration = Duration::from_millis(50);

/// A deadline that no timeout is too long for. [`Duration::MAX`] means none.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    timeout: Duration,
    /// How long the wait had lasted at its latest warning.
    warned_at: Duration,
}

impl Deadline {
    /// For a wait that begins now.
    pub fn after(timeout: Duration) -> Self {
        Self {
            start: Instant::now(),
            timeout,
            warned_at: Duration::ZERO,
        }
    }

    /// The time that is left, unless none is.
    pub fn left(self) -> Option<Duration> {
        (self.timeout.checked_sub(self.start.elapsed())).filter(|left| !left.is_zero())
    }

    /// Says that `missing` ranks have not done what was `awaited`.
    pub(super) fn missed(self, missing: impl IntoIterator<Item = usize>, awaited: &str) -> Error {
        let (timeout, names) = (self.timeout, names(missing));
        Error::Bootstrap(format!(
            "waited {timeout:?} (OXCCL_TIMEOUT) for {names} {awaited}"
        ))
    }

    /// Warns that they have not yet, if that is due. A wait that cannot tell who is missing gives none.
    pub fn remind(&mut self, missing: impl IntoIterator<Item = usize>, awaited: &str) {
        let waited = self.start.elapsed();
        if waited - self.warned_at >= LONG_WAIT {
            self.warned_at = waited;
            let (seconds, names) = (waited.as_secs(), names(missing));
            let end = match self.timeout {
                Duration::MAX => "has no deadline".into(),
                timeout => format!("gives up after {timeout:?}"),
            };
            log::warn!(target: "oxccl::init", "has waited {seconds} s for {names} {awaited}, and {end} (OXCCL_TIMEOUT)");
        }
    }
}

pub(super) fn names(ranks: impl IntoIterator<Item = usize>) -> String {
    const NAMED: usize = 8;
    let mut ranks = ranks.into_iter();
    let named = ranks.by_ref().take(NAMED);
    let mut names: Vec<_> = named.map(|rank| format!("rank {rank}")).collect();
    if let more @ 1.. = ranks.count() {
        names.push(format!("{more} more"));
    }
    match names.is_empty() {
        true => "the other ranks".into(),
        false => names.join(", "),
    }
}
