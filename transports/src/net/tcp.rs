//! A TCP connection between two proxies, which never blocks and may still be being made.
//!
//! Keepalive probes tell a network that drops everything from a peer that is merely slow or stopped:
//! the peer's kernel acknowledges them whatever its process does.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::OnceLock;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{self, POLLIN, POLLOUT, pollfd};
use nix::sys::socket::{MsgFlags, sendmsg, setsockopt, sockopt};

use super::splice;
use crate::bootstrap::{CongestionControl, Uninherited};
use crate::timeouts::silence_limit;

/// Linux's limits for the probes' number and for the seconds between them.
const MAX_PROBES: u32 = 127;
const MAX_INTERVAL: u64 = 32767;
/// How many probes go unanswered within [`silence_limit`].
const PROBES: u64 = 18;
const TCP_SYN_SENT: u8 = 2;
/// Fewer bytes are copied sooner than their pages are spliced, which takes two system calls more.
const LENT_BYTES: usize = 32 << 10;

/// The error for bytes that no proxy would send.
pub fn invalid_data() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it carried nonsense")
}

fn length(slices: &[IoSlice]) -> usize {
    slices.iter().map(|slice| slice.len()).sum()
}

pub struct Connection {
    stream: Uninherited,
    write_error: OnceLock<Errno>,
}

impl Connection {
    /// `timeout` is the communicator's.
    pub fn new(stream: Uninherited, timeout: Duration) -> io::Result<Self> {
        let seconds = (silence_limit(timeout).as_secs() / PROBES).clamp(1, MAX_INTERVAL) as u32;
        setsockopt(&stream, sockopt::TcpKeepIdle, &seconds)?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &seconds)?;
        setsockopt(&stream, sockopt::TcpKeepCount, &MAX_PROBES)?;
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let write_error = OnceLock::new();
        Ok(Self {
            stream,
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
        self.taken(self.send(slices, false), slices)
    }

    /// As [`Self::write`], but long slices are not copied, and must not change until the peer has them.
    pub fn send_zero_copy(&self, slices: &[IoSlice]) -> usize {
        let (all, mut taken) = (length(slices), 0);
        for run in slices.chunk_by(|a, b| a.len().max(b.len()) < LENT_BYTES) {
            let end = taken + length(run);
            if end == taken {
                continue;
            }
            let long = Some(run[0]).filter(|it| it.len() >= LENT_BYTES);
            let spliced = long.and_then(|it| splice::send(self.stream.as_fd(), it, end < all));
            taken += self.taken(spliced.unwrap_or_else(|| self.send(run, end < all)), run);
            if taken < end {
                break;
            }
        }
        taken
    }

    fn send(&self, slices: &[IoSlice], has_more: bool) -> nix::Result<usize> {
        let more = MsgFlags::from_bits_retain(if has_more { libc::MSG_MORE } else { 0 });
        sendmsg::<()>(
            self.stream.as_raw_fd(),
            slices,
            &[],
            MsgFlags::MSG_NOSIGNAL | more,
            None,
        )
    }

    fn taken(&self, outcome: nix::Result<usize>, slices: &[IoSlice]) -> usize {
        match outcome {
            Ok(bytes) => bytes,
            Err(Errno::EAGAIN | Errno::EINTR) => 0,
            Err(error) => {
                self.write_error.get_or_init(|| error);
                self.shut_down();
                length(slices)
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

    fn info(&self) -> libc::tcp_info {
        // SAFETY: the struct is plain numbers, and the system writes at most its length.
        unsafe {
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
        }
    }

    /// To be called once the connection is made, and its round trip known.
    pub fn restore_bbr_on_long_path(&self, congestion: &CongestionControl) {
        let round_trip = Duration::from_micros(self.info().tcpi_min_rtt.into());
        congestion.restore_bbr_on_long_path(&self.stream, round_trip);
    }

    /// Whether the socket holds bytes that it has not put on the network. A reset would discard them.
    pub fn has_unsent(&self) -> bool {
        self.info().tcpi_notsent_bytes > 0
    }

    /// For how long the peer's node has ignored our segments. `None` while still connecting.
    pub fn silence(&self) -> Option<Duration> {
        let info = self.info();
        // A probe that is still on its way proves nothing.
        let is_ignored = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
        let milliseconds = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        let silence = Duration::from_millis(if is_ignored { milliseconds.into() } else { 0 });
        (info.tcpi_state != TCP_SYN_SENT).then_some(silence)
    }
}

#[cfg(test)]
pub mod tests {
    use std::net::{TcpListener, TcpStream};

    use nix::sys::signal::{SigSet, Signal};
    use nix::sys::socket::getsockopt;

    use super::*;

    /// Both ends of a connection on loopback.
    pub fn stream_pair() -> [Uninherited; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.set_nodelay(true).unwrap();
        [listener.accept().unwrap().0, stream].map(Uninherited::new)
    }

    /// Sends `bytes` one by one and hangs up, with a call of `receive` after each. Gives its error.
    pub fn trickle<T>(
        mut peer: Uninherited,
        bytes: &[u8],
        mut receive: impl FnMut() -> io::Result<T>,
    ) -> ErrorKind {
        let mut bytes = bytes.iter();
        loop {
            match bytes.next() {
                Some(&byte) => io::Write::write_all(&mut *peer, &[byte]).unwrap(),
                None => drop(peer.shutdown(Shutdown::Write)),
            }
            if let Err(error) = receive() {
                return error.kind();
            }
        }
    }

    /// The slices are longer than the socket's buffers, so some are taken only in part.
    #[test]
    fn lent_bytes_arrive_once_and_in_order_and_a_closed_peer_raises_no_signal() {
        let [ours, theirs] = stream_pair();
        setsockopt(&ours, sockopt::SndBuf, &(64 << 10)).unwrap();
        let [ours, theirs] = [ours, theirs].map(|it| Connection::new(it, Duration::MAX).unwrap());
        let mut random = fastrand::Rng::with_seed(1);
        let parts = [24, 3 << 20, 0, 24, LENT_BYTES, LENT_BYTES + 1, 100]
            .map(|bytes| Vec::from_iter((0..bytes).map(|_| random.u8(..))));
        let (expected, mut all) = (parts.concat(), parts.each_ref().map(|it| IoSlice::new(it)));
        let (mut unsent, mut received, mut count) = (&mut all[..], vec![0; expected.len() + 1], 0);
        while count < expected.len() {
            for _ in 0..3 {
                let taken = ours.send_zero_copy(unsent);
                IoSlice::advance_slices(&mut unsent, taken);
            }
            count += theirs
                .read(&mut [IoSliceMut::new(&mut received[count..])])
                .unwrap();
        }
        assert!(received[..count] == expected);
        drop(theirs);
        while ours.write_error.get().is_none() {
            ours.send_zero_copy(&[IoSlice::new(&parts[1])]);
        }
        assert!(SigSet::thread_get_mask().unwrap().contains(Signal::SIGPIPE));
    }

    #[test]
    fn a_socket_has_unsent_bytes_until_its_peer_makes_room() {
        let [ours, theirs] = stream_pair().map(|it| Connection::new(it, Duration::MAX).unwrap());
        let (mut bytes, mut unread) = (vec![0; 1 << 20], 0);
        assert!(!ours.has_unsent());
        while let taken @ 1.. = ours.write(&[IoSlice::new(&bytes)]) {
            unread += taken;
        }
        assert!(ours.has_unsent());
        while unread > 0 {
            unread -= theirs.read(&mut [IoSliceMut::new(&mut bytes)]).unwrap();
        }
        assert!(!ours.has_unsent());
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
