//! Admits the connections that open with the right secret, and waits for none of the others.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, Backlog, getsockopt, sockopt::PeerCredentials};

use super::greeting::{GREETING_BYTES, Greeting};
use super::{ANSWER_TIME, Secret};
use crate::{Error, refused};

/// Connections that have yet to greet. A rank greets at once, so the oldest makes way.
const MAX_WAITING: usize = 128;
/// How long [`Door::admit`] waits.
const PAUSE_MILLISECONDS: u8 = 20;

pub(super) type Arrivals<S = TcpStream> = Result<Vec<(S, Greeting)>, Error>;

/// A listener, and the address that it got.
pub(super) fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr), Error> {
    let bound = TcpListener::bind(address).and_then(|listener| {
        // Callers can pile up before it is served, and one that finds no room loses a second.
        socket::listen(&listener, Backlog::MAXALLOWABLE)?;
        let address = listener.local_addr()?;
        Ok((listener, address))
    });
    bound.map_err(refused(format!("listen at {address}")))
}

pub(super) trait Listener: AsFd + Send + Sync + 'static {
    type Stream: Read + AsFd + Send;

    fn take(&self) -> io::Result<Self::Stream>;
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    fn take(&self) -> io::Result<TcpStream> {
        Ok(self.accept()?.0)
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    fn take(&self) -> io::Result<UnixStream> {
        same_user(self.accept()?.0)
    }
}

/// Passes `stream` on if its other end belongs to our user.
pub(super) fn same_user(stream: UnixStream) -> io::Result<UnixStream> {
    match getsockopt(&stream, PeerCredentials)?.uid() == nix::unistd::geteuid().as_raw() {
        true => Ok(stream),
        false => Err(io::Error::other("the other end belongs to another user")),
    }
}

fn set_flags(socket: impl AsFd, flags: OFlag) -> Result<(), Error> {
    (fcntl(socket, FcntlArg::F_SETFL(flags)).map(drop)).map_err(refused("set up a socket"))
}

/// Which of `sockets` have data or have ended, after waiting for that at most `milliseconds`.
pub(super) fn readable<'a>(
    sockets: impl Iterator<Item = BorrowedFd<'a>>,
    milliseconds: u8,
) -> Result<Vec<bool>, Error> {
    let mut polled: Vec<_> = sockets
        .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
        .collect();
    match poll(&mut polled, milliseconds) {
        Ok(_) | Err(Errno::EINTR) => Ok(polled.iter().map(|fd| fd.any() != Some(false)).collect()),
        Err(error) => Err(refused("wait for a socket")(error)),
    }
}

pub(super) struct Door<L: Listener> {
    pub(super) listener: Arc<L>,
    secret: Secret,
    /// Each with as much of its greeting as has come and the time of its call, oldest first.
    waiting: VecDeque<(L::Stream, Vec<u8>, Instant)>,
    /// How many ranks may all have connected before any greets.
    pub(super) slow_callers: usize,
}

impl<L: Listener> Door<L> {
    pub(super) fn new(listener: L, secret: Secret) -> Result<Self, Error> {
        set_flags(&listener, OFlag::O_NONBLOCK)?;
        Ok(Self {
            listener: Arc::new(listener),
            secret,
            waiting: VecDeque::new(),
            slow_callers: 0,
        })
    }

    /// Waits for a moment, and returns the connections that have greeted by then.
    pub(super) fn admit(&mut self) -> Arrivals<L::Stream> {
        self.admit_within(PAUSE_MILLISECONDS)
    }

    /// The connections that have yet to greet, and then the listener.
    pub(super) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let waiting = self.waiting.iter().map(|(stream, ..)| stream.as_fd());
        waiting.chain([self.listener.as_fd()])
    }

    pub(super) fn admit_within(&mut self, milliseconds: u8) -> Arrivals<L::Stream> {
        let ready = readable(self.sockets(), milliseconds)?;
        let mut admitted = Vec::new();
        for ((mut stream, mut bytes, since), &is_ready) in
            std::mem::take(&mut self.waiting).into_iter().zip(&ready)
        {
            let rest = (GREETING_BYTES - bytes.len()) as u64;
            match is_ready.then(|| stream.by_ref().take(rest).read_to_end(&mut bytes)) {
                None => self.waiting.push_back((stream, bytes, since)),
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.waiting.push_back((stream, bytes, since));
                }
                Some(_) => {
                    if let Some(greeting) = Greeting::decode(&bytes, self.secret) {
                        set_flags(&stream, OFlag::empty())?;
                        admitted.push((stream, greeting));
                    }
                }
            }
        }
        match self.listener.take() {
            Ok(stream) => {
                set_flags(&stream, OFlag::O_NONBLOCK)?;
                if self.waiting.len() == MAX_WAITING + self.slow_callers {
                    self.waiting.pop_front();
                }
                self.waiting.push_back((stream, Vec::new(), Instant::now()));
            }
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(nix::libc::EMFILE | nix::libc::ENFILE)
                ) =>
            {
                match self.waiting.front() {
                    // Their descriptors may soon be free again.
                    _ if !admitted.is_empty() => {}
                    None => return Err(refused("accept a rank")(error)),
                    Some((.., since)) if since.elapsed() > ANSWER_TIME => {
                        self.waiting.pop_front();
                    }
                    // It may be a rank, which would not learn why it was dropped.
                    Some(_) => {
                        std::thread::sleep(Duration::from_millis(milliseconds.min(1).into()))
                    }
                }
            }
            // No one is there, or a caller has hung up or belongs to another user.
            Err(_) => {}
        }
        Ok(admitted)
    }
}
