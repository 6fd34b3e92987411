//! Closes sockets in forked children, such as data loaders.
//!
//! A socket ends with the last process that has it. So a child that outlives a killed rank
//! would hide that rank's end.

use std::cell::Cell;
use std::io::{self, Read};
use std::mem::ManuallyDrop;
use std::net::TcpStream;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use nix::libc;

use crate::lock;

static SOCKETS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    /// The lock, while this thread forks. It has no destructor: registering one takes the loader's lock
    /// in the midst of a fork, and an exit handler that forks would come after it has run.
    static HELD: ManuallyDrop<Cell<Option<MutexGuard<'static, Vec<RawFd>>>>> =
        const { ManuallyDrop::new(Cell::new(None)) };
}

/// A socket in whose place a forked child has `/dev/null`. Each listener and each lasting connection is one.
#[derive(Debug)]
pub(crate) struct Uninherited<S: AsFd = TcpStream>(S);

impl<S: AsFd> Uninherited<S> {
    pub(crate) fn new(socket: S) -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers do not unwind, and the child's only makes system calls.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        lock(&SOCKETS).push(socket.as_fd().as_raw_fd());
        Self(socket)
    }
}

impl<S: AsFd> AsFd for Uninherited<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<S: AsFd> Deref for Uninherited<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: AsFd> DerefMut for Uninherited<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.0
    }
}

impl Read for Uninherited {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl<S: AsFd> Drop for Uninherited<S> {
    fn drop(&mut self) {
        lock(&SOCKETS).retain(|&socket| socket != self.as_fd().as_raw_fd());
    }
}

extern "C" fn before() {
    HELD.with(|held| held.set(Some(lock(&SOCKETS))));
}

extern "C" fn in_parent() {
    drop(HELD.with(|held| held.take()));
}

/// Replaces the sockets rather than closing them, since their owners may yet close the descriptors.
/// The list is emptied, so the child's own children keep whatever it opens under those numbers.
extern "C" fn in_child() {
    let Some(mut sockets) = HELD.with(|held| held.take()) else {
        return;
    };
    // SAFETY: every owner still has an open descriptor afterwards. If there is none to spare for
    // the stand-in, the calls fail and change nothing.
    unsafe {
        let stand_in = libc::open(c"/dev/null".as_ptr(), libc::O_RDWR | libc::O_CLOEXEC);
        for socket in sockets.drain(..) {
            libc::dup3(stand_in, socket, libc::O_CLOEXEC);
        }
        libc::close(stand_in);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Sender};

    use super::*;

    /// Goes through a fork's handlers when it is dropped, and tells whether they got the lock.
    struct LastFork(Sender<bool>);

    impl Drop for LastFork {
        fn drop(&mut self) {
            before();
            let is_locked = SOCKETS.try_lock().is_err();
            in_parent();
            let _ = self.0.send(is_locked);
        }
    }

    #[test]
    fn the_handlers_work_in_a_thread_that_is_ending() {
        thread_local!(static LAST: Cell<Option<LastFork>> = const { Cell::new(None) });
        let (sender, outcomes) = mpsc::channel();
        std::thread::spawn(|| {
            LAST.set(Some(LastFork(sender.clone())));
            drop(LastFork(sender));
        });
        assert_eq!(outcomes.iter().collect::<Vec<_>>(), [true; 2]);
    }
}
