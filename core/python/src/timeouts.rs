//! Every fixed duration of this crate.

use std::time::Duration;

/// How often a long call looks for Ctrl-C.
pub(crate) const SIGNAL_POLL: Duration = Duration::from_millis(50);
/// How often the watchdog looks for a failure.
pub(crate) const WATCHDOG_POLL: Duration = Duration::from_millis(250);
/// How long the watchdog leaves the program to deal with a failure itself.
pub(crate) const WATCHDOG_GRACE: Duration = Duration::from_secs(2);
