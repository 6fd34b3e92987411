//! Accepts the connections that open with the right secret, and never blocks on the others.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc::{EMFILE, ENFILE};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, Backlog, getsockopt, sockopt::PeerCredentials};

use super::forks::Uninherited;
use super::greeting::{GREETING_BYTES, Greeting, Secret};
use crate::timeouts::{ANSWER_TIME, Deadline};
use crate::{Error, refused};

/// The most connections that have yet to greet. A rank greets at once, so the oldest is dropped.
const MAX_PENDING: usize = 128;

pub(crate) type Accepted<S = Uninherited> = Result<Vec<(S, Greeting)>, Error>;

/// A listener, and the address that it got.
pub(crate) fn listen(address: SocketAddr) -> Result<(Uninherited<TcpListener>, SocketAddr), Error> {
    let bound = TcpListener::bind(address).and_then(|listener| {
        // Clients can queue up before anyone accepts, and one that finds no room loses a second.
        socket::listen(&listener, Backlog::MAXALLOWABLE)?;
        let address = listener.local_addr()?;
        Ok((Uninherited::new(listener), address))
    });
    bound.map_err(refused(format!("listen at {address}")))
}

pub(crate) trait Listener: AsFd + Send + Sync + 'static {
    type Stream: Read + AsFd + Send;

    fn take(&self) -> io::Result<Self::Stream>;
}

impl Listener for Uninherited<TcpListener> {
    type Stream = Uninherited;

    fn take(&self) -> io::Result<Uninherited> {
        Ok(Uninherited::new(self.accept()?.0))
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    fn take(&self) -> io::Result<UnixStream> {
        same_user(self.accept()?.0)
    }
}

/// Passes `stream` on if its other end belongs to our user.
pub(crate) fn same_user(stream: UnixStream) -> io::Result<UnixStream> {
    match getsockopt(&stream, PeerCredentials)?.uid() == nix::unistd::geteuid().as_raw() {
        true => Ok(stream),
        false => Err(io::Error::other("the other end belongs to another user")),
    }
}

pub(crate) fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(EMFILE | ENFILE))
}

fn set_flags(socket: impl AsFd, flags: OFlag) -> Result<(), Error> {
    (fcntl(socket, FcntlArg::F_SETFL(flags)).map(drop)).map_err(refused("set up a socket"))
}

/// Which of `sockets` have data or have ended, after waiting for that at most `timeout`.
pub(crate) fn readable<'a>(
    sockets: impl Iterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> Result<Vec<bool>, Error> {
    let mut polled: Vec<_> = sockets
        .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
        .collect();
    match poll(&mut polled, timeout.as_millis() as u16) {
        Ok(_) | Err(Errno::EINTR) => Ok(polled.iter().map(|fd| fd.any() != Some(false)).collect()),
        Err(error) => Err(refused("wait for a socket")(error)),
    }
}

/// A listener that authenticates its connections.
pub(crate) struct Acceptor<L: Listener> {
    pub(crate) listener: Arc<L>,
    secret: Secret,
    /// Connections that have yet to greet, oldest first, each with the bytes that have come.
    pending: VecDeque<(L::Stream, Vec<u8>, Deadline)>,
    /// How many ranks may all have connected before any greets.
    pub(crate) extra_pending: usize,
}

impl<L: Listener> Acceptor<L> {
    pub(crate) fn new(listener: L, secret: Secret) -> Result<Self, Error> {
        set_flags(&listener, OFlag::O_NONBLOCK)?;
        Ok(Self {
            listener: Arc::new(listener),
            secret,
            pending: VecDeque::new(),
            extra_pending: 0,
        })
    }

    /// The connections that have yet to greet, and then the listener.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let pending = self.pending.iter().map(|(stream, ..)| stream.as_fd());
        pending.chain([self.listener.as_fd()])
    }

    /// Waits at most `timeout`, and returns the connections that have greeted by then.
    pub(crate) fn accept(&mut self, timeout: Duration) -> Accepted<L::Stream> {
        let ready = readable(self.sockets(), timeout)?;
        let mut accepted = Vec::new();
        for ((mut stream, mut bytes, deadline), &is_ready) in
            std::mem::take(&mut self.pending).into_iter().zip(&ready)
        {
            let rest = (GREETING_BYTES - bytes.len()) as u64;
            match is_ready.then(|| stream.by_ref().take(rest).read_to_end(&mut bytes)) {
                None => self.pending.push_back((stream, bytes, deadline)),
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.pending.push_back((stream, bytes, deadline));
                }
                Some(_) => {
                    if let Some(greeting) = Greeting::decode(&bytes, self.secret) {
                        set_flags(&stream, OFlag::empty())?;
                        accepted.push((stream, greeting));
                    }
                }
            }
        }
        match self.listener.take() {
            Ok(stream) => {
                set_flags(&stream, OFlag::O_NONBLOCK)?;
                if self.pending.len() == MAX_PENDING + self.extra_pending {
                    self.pending.pop_front();
                }
                self.pending
                    .push_back((stream, Vec::new(), Deadline::after(ANSWER_TIME)));
            }
            Err(error) if lacks_descriptors(&error) => {
                match self.pending.front() {
                    // The accepted connections' descriptors may soon be free again.
                    _ if !accepted.is_empty() => {}
                    None => return Err(refused("accept a rank")(error)),
                    Some((.., deadline)) if deadline.has_passed() => {
                        self.pending.pop_front();
                    }
                    // The oldest may be a rank, which would not learn why it was dropped.
                    Some(_) => std::thread::sleep(timeout.min(Duration::from_millis(1))),
                }
            }
            // No client is there, or it has closed or belongs to another user.
            Err(_) => {}
        }
        Ok(accepted)
    }
}
