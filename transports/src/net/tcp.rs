//! A TCP connection between two proxies, which never blocks and may still be being made.
//!
//! Keepalive probes tell a network that drops everything from a peer that is merely slow or stopped:
//! the peer's kernel acknowledges them whatever its process does.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{self, POLLIN, POLLOUT, pollfd};
use nix::sys::socket::{MsgFlags, sendmsg, setsockopt, sockopt};

use crate::bootstrap::Uninherited;
use crate::timeouts::silence_limit;

/// Linux's limits for the probes' number and for the seconds between them.
const MAX_PROBES: u32 = 127;
const MAX_INTERVAL: u64 = 32767;
/// How many probes go unanswered within [`silence_limit`].
const PROBES: u64 = 18;
const TCP_SYN_SENT: u8 = 2;

/// The error for bytes that no proxy would send.
pub fn invalid_data() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it carried nonsense")
}

pub struct Connection {
    stream: Uninherited,
    write_error: OnceLock<Errno>,
}

impl Connection {
    /// `timeout` is the communicator's.
    pub fn new(stream: TcpStream, timeout: Duration) -> io::Result<Self> {
        let seconds = (silence_limit(timeout).as_secs() / PROBES).clamp(1, MAX_INTERVAL) as u32;
        setsockopt(&stream, sockopt::TcpKeepIdle, &seconds)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &seconds)?;
        setsockopt(&stream, sockopt::TcpKeepCount, &MAX_PROBES)?;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let write_error = OnceLock::new();
        Ok(Self {
            stream: Uninherited::new(stream),
            write_error,
        })
    }

    pub fn pollfd(&self, wants_to_write: bool) -> pollfd {
        pollfd {
            fd: self.stream.as_raw_fd(),
            events: POLLIN | if wants_to_write { POLLOUT } else { 0 },
            revents: 0,
        }
    }

    /// Returns how many bytes the socket took. A failed connection discards them all, and
    /// [`Self::read`] gives the error once the peer's last bytes have been read.
    pub fn write(&self, slices: &[IoSlice]) -> usize {
        match sendmsg::<()>(
            self.stream.as_raw_fd(),
            slices,
            &[],
            MsgFlags::MSG_NOSIGNAL,
            None,
        ) {
            Ok(bytes) => bytes,
            Err(Errno::EAGAIN | Errno::EINTR) => 0,
            Err(error) => {
                self.write_error.get_or_init(|| error);
                self.shut_down();
                slices.iter().map(|slice| slice.len()).sum()
            }
        }
    }

    /// Returns how many bytes have come, which may be none. The connection's end is an error.
    pub fn read(&self, slices: &mut [IoSliceMut]) -> io::Result<usize> {
        match (&*self.stream).read_vectored(slices) {
            Ok(bytes @ 1..) => Ok(bytes),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                Ok(0)
            }
            end => {
                let error = self.write_error.get().map(|&it| it.into()).or(end.err());
                let closed = || io::Error::new(ErrorKind::UnexpectedEof, "the other end closed it");
                Err(error.unwrap_or_else(closed))
            }
        }
    }

    /// Ends the connection, even while a worker holds it.
    pub fn shut_down(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }

    /// For how long the peer's node has ignored our segments. `None` while still connecting.
    pub fn silence(&self) -> Option<Duration> {
        // SAFETY: the struct is plain numbers, and the system writes at most its length.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let mut length = size_of_val(&info) as libc::socklen_t;
            let (socket, place) = (self.stream.as_raw_fd(), (&raw mut info).cast());
            libc::getsockopt(
                socket,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                place,
                &mut length,
            );
            info
        };
        // A probe that is still on its way proves nothing.
        let is_ignored = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        let milliseconds = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        let silence = Duration::from_millis(if is_ignored { milliseconds.into() } else { 0 });
        (info.tcpi_state != TCP_SYN_SENT).then_some(silence)
    }
}

#[cfg(test)]
pub mod tests {
    use std::net::TcpListener;

    use nix::sys::socket::getsockopt;

    use super::*;

    /// Both ends of a connection on loopback.
    pub fn stream_pair() -> [TcpStream; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.set_nodelay(true).unwrap();
        [listener.accept().unwrap().0, stream]
    }

    /// Sends `bytes` one by one and hangs up, with a call of `receive` after each. Gives its error.
    pub fn trickle<T>(
        mut peer: TcpStream,
        bytes: &[u8],
        mut receive: impl FnMut() -> io::Result<T>,
    ) -> ErrorKind {
        let mut bytes = bytes.iter();
        loop {
            match bytes.next() {
                Some(&byte) => io::Write::write_all(&mut peer, &[byte]).unwrap(),
                None => drop(peer.shutdown(Shutdown::Write)),
            }
            if let Err(error) = receive() {
                return error.kind();
            }
        }
    }

    #[test]
    fn a_dead_network_is_noticed_with_or_without_a_deadline() {
        for (timeout, silence, interval) in [
            (Duration::from_secs(600), 540, 30),
            (Duration::MAX, 900, 50),
        ] {
            let [stream, _peer] = stream_pair();
            let stream = Connection::new(stream, timeout).unwrap().stream;
            assert_eq!(silence_limit(timeout).as_secs(), silence);
            assert_eq!(getsockopt(&stream, sockopt::TcpKeepInterval), Ok(interval));
        }
    }
}
