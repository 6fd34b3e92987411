//! Tells a network that drops everything from a peer that is merely slow or stopped: the peer's
//! host acknowledges our segments and probes whatever its process does.

use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};

/// Linux's limits for the probes' number and for the seconds between them.
const MAX_PROBES: u32 = 127;
const MAX_INTERVAL: u64 = 32767;
/// Enough for a probe, which is sent after a second at the soonest, to go unanswered.
const LEAST_SILENCE: Duration = Duration::from_millis(1500);
/// The limit where there is no deadline: about as long as Linux repeats a segment by default.
const LONG_SILENCE: Duration = Duration::from_secs(900);
/// How many probes go unanswered within the limit.
const PROBES: u64 = 18;

/// Has the system probe the peer's host whenever `stream` is idle.
pub(super) fn probe(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    let seconds = (limit(timeout).as_secs() / PROBES).clamp(1, MAX_INTERVAL) as u32;
    setsockopt(stream, sockopt::TcpKeepIdle, &seconds)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &seconds)?;
    setsockopt(stream, sockopt::TcpKeepCount, &MAX_PROBES)?;
    Ok(setsockopt(stream, sockopt::KeepAlive, &true)?)
}

/// A little less than `timeout`, so that the link is blamed and not a rank that waits behind it.
pub(super) fn limit(timeout: Duration) -> Duration {
    match timeout {
        Duration::MAX => LONG_SILENCE,
        _ => (timeout / 10 * 9).max(LEAST_SILENCE),
    }
}

/// For how long the peer's host has not answered, if it has been asked.
pub(super) fn length(stream: &TcpStream) -> Duration {
    // SAFETY: the struct is plain numbers, and the system writes at most its length.
    let info = unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let mut length = size_of_val(&info) as libc::socklen_t;
        let place = (&raw mut info).cast();
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            place,
            &mut length,
        );
        info
    };
    // A full window is probed ever more rarely, so one probe on its way proves nothing.
    let is_ignored = info.tcpi_retransmits > 0 || info.tcpi_probes > 1;
    let milliseconds = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
    Duration::from_millis(if is_ignored { milliseconds.into() } else { 0 })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use nix::sys::socket::getsockopt;

    use super::*;

    #[test]
    fn a_dead_network_is_noticed_with_or_without_a_deadline() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        for (timeout, silence, interval) in [
            (Duration::from_secs(600), 540, 30),
            (Duration::MAX, 900, 50),
        ] {
            probe(&stream, timeout).unwrap();
            assert_eq!(limit(timeout).as_secs(), silence);
            assert_eq!(getsockopt(&stream, sockopt::TcpKeepInterval), Ok(interval));
        }
    }
}
