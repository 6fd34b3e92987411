//! Admits the connections that open with the right secret, and waits for none of the others.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::{MAX_RANKS, Seat, Secret};
use crate::{Error, refused};

/// Connections that have yet to greet. A rank greets at once, so the oldest makes way.
const MAX_WAITING: usize = 128;
/// How long [`Door::admit`] waits.
const PAUSE_MILLISECONDS: u8 = 20;
const VERSION_BYTES: usize = 64;
const GREETING_BYTES: usize = 32 + 4 + 4 + 8 + 2 + VERSION_BYTES;
/// The number changes with any message, and with the layout of any memory that ranks share.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (format 2)");

/// What a rank says first, behind the secret. Its form must never change, so that ranks of different
/// versions can tell each other so.
pub(super) struct Greeting {
    pub(super) seat: Seat,
    /// Where it listens for its children.
    pub(super) port: u16,
    pub(super) version: String,
}

impl Greeting {
    pub(super) fn encode(&self, secret: Secret) -> Vec<u8> {
        let milliseconds = u64::try_from(self.seat.timeout.as_millis()).unwrap_or(u64::MAX);
        let mut bytes = [
            &secret.0[..],
            &(self.seat.rank as u32).to_le_bytes(),
            &(self.seat.ranks as u32).to_le_bytes(),
            &milliseconds.to_le_bytes(),
            &self.port.to_le_bytes(),
            self.version.as_bytes(),
        ]
        .concat();
        bytes.resize(GREETING_BYTES, 0);
        bytes
    }

    pub(super) fn decode(bytes: &[u8], secret: Secret) -> Option<Self> {
        let (offered, bytes) = bytes.split_first_chunk()?;
        let (rank, bytes) = bytes.split_first_chunk()?;
        let (ranks, bytes) = bytes.split_first_chunk()?;
        let (milliseconds, bytes) = bytes.split_first_chunk()?;
        let (port, bytes) = bytes.split_first_chunk()?;
        let version = String::from_utf8_lossy(bytes.first_chunk::<VERSION_BYTES>()?);
        let seat = Seat {
            rank: u32::from_le_bytes(*rank) as usize,
            ranks: u32::from_le_bytes(*ranks) as usize,
            timeout: Duration::from_millis(u64::from_le_bytes(*milliseconds)),
        };
        let (port, version) = (
            u16::from_le_bytes(*port),
            version.trim_end_matches('\0').into(),
        );
        let is_sound = seat.rank < seat.ranks && seat.ranks <= MAX_RANKS;
        (secret.matches(*offered) && is_sound).then_some(Self {
            seat,
            port,
            version,
        })
    }
}

/// Connects to the door of `rank`, and greets it.
pub(super) fn knock(
    seat: Seat,
    rank: usize,
    address: SocketAddr,
    secret: Secret,
) -> Result<TcpStream, Error> {
    knock_with(seat, rank, address, secret, &[])
}

/// As [`knock`], with `more` in the same write as the greeting.
pub(super) fn knock_with(
    seat: Seat,
    rank: usize,
    address: SocketAddr,
    secret: Secret,
    more: &[u8],
) -> Result<TcpStream, Error> {
    let opening = [&seat.greeting(0).encode(secret), more].concat();
    let stream = TcpStream::connect_timeout(&address, seat.timeout)
        .and_then(|mut stream| (stream.write_all(&opening)).map(|()| stream));
    stream.map_err(refused(format!("reach rank {rank} at {address}")))
}

pub(super) trait Listener: AsFd {
    type Stream: Read + AsFd;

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
    sockets: impl Iterator<Item = std::os::fd::BorrowedFd<'a>>,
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
    listener: L,
    secret: Secret,
    /// Each with as much of its greeting as has come, oldest first.
    waiting: VecDeque<(L::Stream, Vec<u8>)>,
    /// How many ranks may all have connected before any greets.
    pub(super) slow_callers: usize,
}

impl<L: Listener> Door<L> {
    pub(super) fn new(listener: L, secret: Secret) -> Result<Self, Error> {
        set_flags(&listener, OFlag::O_NONBLOCK)?;
        Ok(Self {
            listener,
            secret,
            waiting: VecDeque::new(),
            slow_callers: 0,
        })
    }

    /// Waits for a moment, and returns the connections that have greeted by then.
    pub(super) fn admit(&mut self) -> Result<Vec<(L::Stream, Greeting)>, Error> {
        self.admit_within(PAUSE_MILLISECONDS)
    }

    /// The connections that have yet to greet, and then the listener.
    pub(super) fn sockets(&self) -> impl Iterator<Item = std::os::fd::BorrowedFd<'_>> {
        let waiting = self.waiting.iter().map(|(stream, _)| stream.as_fd());
        waiting.chain([self.listener.as_fd()])
    }

    pub(super) fn admit_within(
        &mut self,
        milliseconds: u8,
    ) -> Result<Vec<(L::Stream, Greeting)>, Error> {
        let ready = readable(self.sockets(), milliseconds)?;
        let mut admitted = Vec::new();
        for ((mut stream, mut bytes), &is_ready) in
            std::mem::take(&mut self.waiting).into_iter().zip(&ready)
        {
            let rest = (GREETING_BYTES - bytes.len()) as u64;
            match is_ready.then(|| stream.by_ref().take(rest).read_to_end(&mut bytes)) {
                None => self.waiting.push_back((stream, bytes)),
                Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.waiting.push_back((stream, bytes));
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
                self.waiting.push_back((stream, Vec::new()));
            }
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(nix::libc::EMFILE | nix::libc::ENFILE)
                ) =>
            {
                (self.waiting.pop_front()).ok_or_else(|| refused("accept a rank")(error))?;
            }
            // No one is there, or a caller has hung up or belongs to another user.
            Err(_) => {}
        }
        Ok(admitted)
    }
}
