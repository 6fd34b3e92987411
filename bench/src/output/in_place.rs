//! Rewrites a file that cannot be renamed over, such that it always holds one whole text.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicI32, Ordering};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

/// The signals by which users, schedulers and limits end a run.
const DEFERRED: [Signal; 6] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGXCPU,
    Signal::SIGXFSZ,
];

static PENDING: AtomicI32 = AtomicI32::new(0);

/// Makes `text` all that `path` holds. The old text is touched only once the new one is on disk
/// behind it, and a write that fails before then is undone.
pub fn rewrite(path: &Path, text: &str) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    let store = |bytes: &[u8], at| file.write_all_at(bytes, at).and_then(|()| file.sync_all());
    let old_length = file.metadata()?.len();
    // The padding keeps the text's two places from overlapping.
    let padding = " ".repeat(text.len().saturating_sub(old_length as usize));
    with_signals_deferred(|| {
        store((padding + text).as_bytes(), old_length)
            .inspect_err(|_| _ = file.set_len(old_length))?;
        store(text.as_bytes(), 0)?;
        file.set_len(text.len() as u64)
    })
}

/// A signal can reach any thread, so it takes a handler and not a mask to hold it back.
fn with_signals_deferred(work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    extern "C" fn note(signal: i32) {
        PENDING.store(signal, Ordering::SeqCst);
    }
    let handler = SigHandler::Handler(note);
    let noting = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler only stores to an atomic.
    let earlier = DEFERRED.map(|signal| unsafe { sigaction(signal, &noting) });
    let outcome = work();
    for (signal, action) in DEFERRED.into_iter().zip(earlier) {
        // SAFETY: the process had this action before.
        unsafe { sigaction(signal, &action?) }?;
    }
    if let Ok(signal) = Signal::try_from(PENDING.swap(0, Ordering::SeqCst)) {
        raise(signal)?;
    }
    outcome
}
