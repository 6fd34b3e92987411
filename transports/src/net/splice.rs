//! Zero-copy sends: splices our pages into a socket, through a pipe that each thread has.

use std::cell::Cell;
use std::fs::File;
use std::io::IoSlice;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Once;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags, fcntl, splice, vmsplice};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::pipe2;

/// About the longest write. A user's pipes may together hold only so much, and a short one would be slower than a copy.
const PIPE_BYTES: i32 = 256 << 10;

/// It is empty between two sends.
struct Pipe {
    reader: OwnedFd,
    writer: OwnedFd,
    /// Takes what the socket had no room for.
    null: File,
}

impl Pipe {
    fn new() -> Option<Self> {
        // Unlike a send, a splice has no flag against this signal. The thread is one of ours.
        SigSet::from(Signal::SIGPIPE).thread_block().ok()?;
        let (reader, writer) = pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK).ok()?;
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES)).ok()?;
        let null = File::options().write(true).open("/dev/null").ok()?;
        Some(Self {
            reader,
            writer,
            null,
        })
    }

    /// Drops the `bytes` that are in the pipe, and says whether that has worked.
    fn discard(&self, bytes: usize) -> bool {
        let flags = SpliceFFlags::SPLICE_F_NONBLOCK;
        bytes == 0 || splice(&self.reader, None, &self.null, None, bytes, flags) == Ok(bytes)
    }
}

/// As a send that never blocks, but the socket reads `bytes` until the peer has received them. It gives nothing if
/// the thread cannot have a pipe, or a sandbox forbids this.
pub fn send(socket: BorrowedFd, bytes: IoSlice, has_more: bool) -> Option<nix::Result<usize>> {
    static NOTICE: Once = Once::new();
    let outcome = through_pipe(socket, bytes, has_more);
    if outcome.is_none() {
        NOTICE.call_once(|| log::info!(target: "oxccl::net", "tcp links copy what they send, since a pipe or a splice was refused"));
    }
    outcome
}

fn through_pipe(socket: BorrowedFd, bytes: IoSlice, has_more: bool) -> Option<nix::Result<usize>> {
    thread_local!(static PIPE: Cell<Option<Pipe>> = Cell::new(Pipe::new()));
    let (pipe, mut flags) = (PIPE.take()?, SpliceFFlags::SPLICE_F_NONBLOCK);
    // SAFETY: at a pipe's writing end the system only reads the bytes, and it holds their pages itself.
    let piped = unsafe { vmsplice(&pipe.writer, &[bytes], flags) }.ok()?;
    flags.set(SpliceFFlags::SPLICE_F_MORE, has_more);
    let outcome = splice(&pipe.reader, None, socket, None, piped, flags);
    let is_refused = matches!(outcome, Err(Errno::EINVAL | Errno::ENOSYS | Errno::EPERM));
    PIPE.set(Some(pipe).filter(|pipe| !is_refused && pipe.discard(piped - outcome.unwrap_or(0))));
    (!is_refused).then_some(outcome)
}
