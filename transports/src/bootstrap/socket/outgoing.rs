//! Makes TCP connections without blocking, since a node that drops packets would hold a thread for minutes.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};

use super::Uninherited;
use crate::bootstrap::interrupt::Interrupt;
use crate::timeouts::{ABORT_PAUSE, Deadline};

/// A non-blocking socket that can connect to `address`.
pub(crate) fn nonblocking_socket(address: SocketAddr) -> io::Result<Uninherited> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::Inet,
        SocketAddr::V6(_) => AddressFamily::Inet6,
    };
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let socket = socket::socket(family, SockType::Stream, flags, None)?;
    Ok(Uninherited::new(socket.into()))
}

/// The socket becomes writable once the attempt has ended.
pub(crate) fn begin_connecting(stream: &TcpStream, address: SocketAddr) -> io::Result<()> {
    match socket::connect(stream.as_raw_fd(), &SockaddrStorage::from(address)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A blocking stream to `address`, or [`ErrorKind::Interrupted`] after an `interrupt`. A listener that
/// answers promptly is reached even then, so that it can be told of the abort.
pub(crate) fn connect(
    address: SocketAddr,
    timeout: Duration,
    interrupt: &Interrupt,
) -> io::Result<Uninherited> {
    let (stream, deadline) = (nonblocking_socket(address)?, Deadline::after(timeout));
    begin_connecting(&stream, address)?;
    loop {
        let mut polled = [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)];
        match poll(&mut polled, ABORT_PAUSE.as_millis() as u16) {
            Ok(0) | Err(Errno::EINTR) => {}
            Ok(_) => break,
            Err(error) => return Err(error.into()),
        }
        if interrupt.is_raised() {
            return Err(ErrorKind::Interrupted.into());
        }
        if deadline.has_passed() {
            return Err(Errno::ETIMEDOUT.into());
        }
    }
    match stream.take_error()? {
        Some(error) => Err(error),
        None => stream.set_nonblocking(false).map(|()| stream),
    }
}
