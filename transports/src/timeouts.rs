//! Every duration of this crate, and the [`Deadline`] of a wait.

use std::time::{Duration, Instant};

use crate::Error;

// Any wait

/// After a failure, a rank that has not answered for this long counts as stopped.
pub const ANSWER_TIME: Duration = Duration::from_secs(1);
/// A wait logs a warning each time that this has passed. This crate's tests cannot take a minute.
pub const LONG_WAIT: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 60 });
/// How often a wait looks for an abort.
pub const ABORT_PAUSE: Duration = Duration::from_millis(50);
/// A call's wait is noted in its rank's report once it has lasted this long.
pub const NOTED_WAIT: Duration = Duration::from_millis(50);

// Bootstrap

/// The pause between attempts to connect or accept.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// The longest poll of a listener while ranks are expected.
pub(crate) const ACCEPT_POLL: Duration = Duration::from_millis(20);
/// The longest poll of a socket that may stay quiet for long.
pub(crate) const IDLE_POLL: Duration = Duration::from_millis(250);
/// The longest attempt to connect to a rendezvous. It covers three lost packets.
pub(crate) const CONNECT_ATTEMPT: Duration = Duration::from_secs(8);
/// How long a rank with no deadline dials an agreed address, whose rendezvous may be over. NCCL
/// gives up after a minute.
pub(crate) const CONNECT_LIMIT: Duration = Duration::from_secs(600);
/// How much longer a rank waits than the rendezvous does, which knows who is missing.
pub(crate) const RENDEZVOUS_GRACE: Duration = Duration::from_secs(1);
/// How long rank 0 keeps a failed rendezvous open, for the ranks that have yet to arrive.
pub(crate) const RANK0_LINGER: Duration = Duration::from_secs(60);
/// How long a failed rendezvous holds rank 0 back, for the ranks that are connecting just then.
pub(crate) const SHORT_LINGER: Duration = Duration::from_millis(200);
/// How often a rank checks that a child which has not connected still listens.
pub(crate) const CHILD_PROBE: Duration = Duration::from_millis(250);
/// How long a call waits for a peer before it checks that the peer still listens, and between checks.
pub const PEER_PROBE: Duration = Duration::from_secs(1);
/// The longest attempt to connect for such a check.
pub(crate) const PROBE_ATTEMPT: Duration = Duration::from_millis(250);
/// How long a leaving rank waits for its neighbours to close. Closing first could reset the
/// connection and lose its last messages.
pub(crate) const TREE_CLOSE: Duration = Duration::from_millis(500);
/// How long a message that is on its way through the tree can take. A rank forwards it to one
/// neighbour after another, so the first one's reaction can overtake it.
pub(crate) const TREE_DELAY: Duration = Duration::from_millis(500);

// Memory and health

/// How long the other ranks go on after a rank's process has ended. It may have finished a call that they have not.
pub(crate) const EXIT_GRACE: Duration = Duration::from_millis(250);
/// How often deferred idle work checks whether the process's calls have ended.
pub(crate) const IDLE_WORK_PAUSE: Duration = Duration::from_millis(2);
/// How far that pause grows while other kernels keep the GPU busy.
pub(crate) const BUSY_GPU_PAUSE: Duration = Duration::from_millis(100);
/// The limit of a test write. It takes microseconds, but processes on one GPU may take turns.
pub(crate) const TEST_WRITE_LIMIT: Duration = Duration::from_secs(10);
/// How often a test write is polled.
pub(crate) const TEST_WRITE_PAUSE: Duration = Duration::from_micros(100);
/// How long a capture or a registration waits for the peers to map or unmap a region.
pub(crate) const MAPPING_LIMIT: Duration = Duration::from_millis(500);
/// How long other calls wait for that.
pub(crate) const BRIEF_MAPPING_LIMIT: Duration = Duration::from_millis(3);
/// How often those waits poll.
pub(crate) const MAPPING_PAUSE: Duration = Duration::from_micros(50);
/// How often a rank looks for mapped regions that the program has freed.
pub(crate) const SWEEP_PAUSE: Duration = Duration::from_millis(50);
/// How long a shortage of GPU memory limits what plain calls map. It outlasts a training step.
pub(crate) const SHORTAGE_MEMORY: Duration = Duration::from_secs(60);
/// How long a graph's launch waits for the check of its buffers, before its calls are staged.
pub(crate) const CHECK_LIMIT: Duration = Duration::from_millis(100);
/// How long a rank spins for the next such request. Graphs that follow closer would feel a sleep.
pub(crate) const CHECK_SPIN: Duration = Duration::from_millis(10);
/// How often it looks in that time if its core is shared.
pub(crate) const SHARED_CORE_CHECK_POLL: Duration = Duration::from_micros(10);
/// How often it looks after that, and how often once none has come for a while.
pub(crate) const CHECK_POLL: Duration = Duration::from_micros(50);
pub(crate) const RARE_CHECK_POLL: Duration = Duration::from_millis(1);
pub(crate) const CHECKS_EXPECTED_FOR: Duration = Duration::from_secs(2);
/// A yield that takes this long shows that the core is shared. The thread then does not spin for a while.
pub(crate) const LOST_CORE: Duration = Duration::from_micros(500);
/// The least and the most of that while.
pub(crate) const FIRST_LOST_CORE_PAUSE: Duration = Duration::from_millis(2);
pub(crate) const LOST_CORE_PAUSE: Duration = Duration::from_secs(1);
/// The longest that a thread keeps a core which it shares.
pub(crate) const TIME_SLICE: Duration = Duration::from_millis(8);
/// How long a proxy spins on a shared core, if its rank has two, to be moved to an idle one.
pub(crate) const MIGRATION_TIME: Duration = Duration::from_millis(50);
/// How long a peer may take to send or to take one descriptor. It may be stopped.
pub(crate) const DESCRIPTOR_LIMIT: Duration = Duration::from_secs(2);
/// How long a reader of the call log waits for the rank that has claimed a slot to fill it.
pub(crate) const SLOT_FILL_LIMIT: Duration = Duration::from_millis(100);

// Network links

/// How long the proxy spins after its last work, unless another of the process is needed. On a busy machine
/// a sleeper wakes on the core of whoever woke it, and then shares that for many calls.
pub(crate) const PROXY_SPIN: Duration = Duration::from_millis(50);
/// How long it spins otherwise, and how long a socket worker does.
pub(crate) const BRIEF_SPIN: Duration = Duration::from_millis(1);
/// How long the proxy spins after its last work while a call or a graph may need it.
pub(crate) const NEEDED_PROXY_SPIN: Duration = Duration::from_secs(2);
/// How often it looks after that, and while its core is shared.
pub(crate) const NEEDED_PROXY_POLL: Duration = Duration::from_micros(20);
/// The time over which a spinning proxy judges whether it shares its core.
pub(crate) const SHARING_WINDOW: Duration = Duration::from_millis(1);
/// The longest pause between its searches for an idle core.
pub(crate) const CORE_SEARCH_PAUSE: Duration = Duration::from_millis(64);
/// How long a thread yields to see whether another wants its core.
pub(crate) const IDLE_CORE_TEST: Duration = Duration::from_micros(30);
/// How often a spinning proxy yields. In a sandbox each system call takes microseconds.
pub(crate) const YIELD_INTERVAL: Duration = Duration::from_micros(10);
/// The pause between an idle proxy's polls of its sockets. Those system calls slow a thread that shares the physical core.
pub(crate) const SOCKET_POLL_PAUSE: Duration = Duration::from_micros(2);
/// The longest sleep of a proxy that no call or graph needs.
pub(crate) const PROXY_MAX_SLEEP: Duration = Duration::from_millis(1);
/// How long a short call's credit waits for the next call's flag to take its place. It spans a call, and
/// no more: a peer whose next calls use other links may come round to the same slot and wait for it.
pub(crate) const CREDIT_DELAY: Duration = Duration::from_micros(50);
/// The same over TCP, where a call takes longer.
pub(crate) const SOCKET_CREDIT_DELAY: Duration = Duration::from_micros(200);
/// The pause between two tries to connect a link.
pub(crate) const CONNECT_POLL: Duration = Duration::from_micros(200);
/// How often a busy proxy polls its control connections and its port, once its links are open.
pub(crate) const CONTROL_POLL_INTERVAL: Duration = Duration::from_micros(200);
/// How often it looks into the mailboxes of all channels, and for how long after a send or receive it
/// does so in every round.
pub(crate) const FULL_SCAN_INTERVAL: Duration = Duration::from_micros(200);
pub(crate) const CHANNELS_EXPECTED_FOR: Duration = Duration::from_millis(2);
/// How often the proxy checks its peers for silence, and sends them the call log unasked.
pub(crate) const PEER_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How often a `verbs` link reads its devices' asynchronous events.
pub(crate) const DEVICE_EVENT_INTERVAL: Duration = Duration::from_millis(200);
/// How long the end of a connection, or a peer's abort, waits for a report of its cause.
pub(crate) const CAUSE_WAIT: Duration = Duration::from_millis(500);
/// How long a link has to close.
pub(crate) const LINK_CLOSE_TIME: Duration = Duration::from_secs(1);
/// How long a rank that is exiting, or has aborted, waits for its peers to hang up.
pub(crate) const QUICK_LEAVE_TIME: Duration = Duration::from_secs(1);
/// How often an idle `plugin` link sends an empty message. Plugins give up on a receive that waits long.
pub(crate) const PLUGIN_HEARTBEAT: Duration = Duration::from_secs(5);

/// How long a peer's node may be silent, given the communicator's `timeout`.
pub(crate) fn silence_limit(timeout: Duration) -> Duration {
    match timeout {
        // This is about as long as Linux repeats a segment by default.
        Duration::MAX => Duration::from_secs(900),
        // The link must be blamed before a rank that waits behind it, but the first probe takes a second.
        _ => (timeout / 10 * 9).max(Duration::from_millis(1500)),
    }
}

/// The end of a wait. A timeout of [`Duration::MAX`] never passes.
#[derive(Clone, Copy)]
pub struct Deadline {
    start: Instant,
    timeout: Duration,
    /// How long the wait had lasted at its latest warning.
    warned_at: Duration,
}

impl Deadline {
    /// The deadline of a wait that begins now.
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

    /// Whether the timeout has run out.
    pub fn has_passed(self) -> bool {
        self.left().is_none()
    }

    /// The error for `missing` ranks that have not done what was `awaited`.
    pub(crate) fn missed(self, missing: impl IntoIterator<Item = usize>, awaited: &str) -> Error {
        let (timeout, names) = (self.timeout, names(missing));
        Error::Bootstrap(format!(
            "waited {timeout:?} (OXCCL_TIMEOUT) for {names} {awaited}"
        ))
    }

    /// Logs the `missing` ranks every [`LONG_WAIT`]. The list is empty if they are unknown.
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

/// Lists `ranks` for a message.
pub(crate) fn names(ranks: impl IntoIterator<Item = usize>) -> String {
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
