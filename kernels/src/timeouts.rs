//! The crate's fixed durations.

use std::time::Duration;

/// How long a wide call waits for its peers before it goes on with fewer blocks.
pub(crate) const LATE_PEER: Duration = Duration::from_millis(1);
/// How long a failed call leaves its buffers to peers that are still reading or writing them.
pub(crate) const PEER_ACCESS: Duration = Duration::from_millis(250);

/// How long to wait for another process that compiles the same kernel. That process may be stopped.
pub(crate) const CACHE_LOCK: Duration = Duration::from_secs(10);
pub(crate) const CACHE_LOCK_POLL: Duration = Duration::from_millis(10);
/// How long a kernel must have been in use before its compilation may take a proxy's core. All calls then take
/// half as long again or more for some seconds, also if the compiler is given a higher nice value.
pub(crate) const COMPILE_DELAY_WITHOUT_SPARE_CORE: Duration = Duration::from_secs(60);

/// How long a graph capture or a `prepare` waits for earlier calls to end, so that a kernel can load.
pub(crate) const IDLE_WAIT: Duration = Duration::from_secs(1);
/// How long a plain call waits for the program's work to end, for the same purpose.
pub(crate) const DRAIN_WAIT: Duration = Duration::from_millis(250);
/// A probe that takes longer has had to wait for other work.
pub(crate) const PROBE_LIMIT: Duration = Duration::from_millis(2);
pub(crate) const IDLE_POLL: Duration = Duration::from_micros(100);

/// The bounds on one sleep of a CPU rank that waits for its peers.
pub(crate) const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(5);
