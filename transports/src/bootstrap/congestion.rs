//! Replaces BBR by Reno on the links' connections within a cluster.
//!
//! BBR paces each packet by a timer, which costs a proxy about a fifth of its rate. Reno is the one
//! algorithm that Linux offers to every user. A connection that has begun with BBR stays paced, so all
//! begin with Reno, and those that carry data on a long path, which BBR is made for, change back.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::socket::{getsockopt, setsockopt, sockopt::TcpCongestion};

/// A longer round trip leaves the cluster.
const LONGEST_LOCAL_ROUND_TRIP: Duration = Duration::from_millis(2);
const RENO: &str = "reno";

/// The choice of congestion control. If the system refuses a change, its own choice holds.
pub(crate) struct CongestionControl {
    /// The system's default, if that is a version of BBR.
    replaced: Option<OsString>,
}

/// The algorithm of `socket`, if its name begins with `prefix`.
fn algorithm(socket: impl AsFd, prefix: &str) -> Option<OsString> {
    let name = getsockopt(&socket, TcpCongestion).ok()?;
    (name.as_encoded_bytes().starts_with(prefix.as_bytes())).then_some(name)
}

impl CongestionControl {
    /// The choice for the system's default, which a `new` socket has.
    pub(super) fn from_socket(new: impl AsFd) -> Self {
        let replaced = algorithm(new, "bbr");
        Self { replaced }
    }

    /// Gives Reno to a socket that has yet to connect, or to a listener.
    pub(super) fn replace_bbr(&self, socket: impl AsFd) {
        if self.replaced.is_some() {
            let _ = setsockopt(&socket, TcpCongestion, &RENO.into());
        }
    }

    /// Gives a connection the system's default if its `round_trip` is long, unless its route has named another.
    pub(crate) fn restore_bbr_on_long_path(&self, socket: impl AsFd, round_trip: Duration) {
        if let Some(default) = &self.replaced
            && round_trip > LONGEST_LOCAL_ROUND_TRIP
            && algorithm(&socket, RENO).is_some()
        {
            log::info!(target: "oxccl::net", "a tcp link keeps {default:?}, since its round trip took {round_trip:?}");
            let _ = setsockopt(&socket, TcpCongestion, default);
        }
    }
}

#[cfg(test)]
mod tests {
    mod bbr {
        use std::net::{TcpListener, TcpStream};

        use super::super::*;

        #[test]
        #[ignore = "needs BBR as the system's default"]
        fn only_a_long_path_changes_back() {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let congestion = CongestionControl::from_socket(&listener);
            congestion.replace_bbr(&listener);
            assert!(CongestionControl::from_socket(&listener).replaced.is_none());
            let _peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (socket, _) = listener.accept().unwrap();
            for (microseconds, expected) in [(30, "reno"), (2000, "reno"), (2001, "bbr")] {
                congestion.restore_bbr_on_long_path(&socket, Duration::from_micros(microseconds));
                assert!(algorithm(&socket, expected).is_some(), "{microseconds}");
            }
        }
    }
}
