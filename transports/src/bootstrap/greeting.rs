//! What a rank says first on every connection.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use super::{MAX_RANKS, RankInfo, Secret};
use crate::{Error, refused};

const VERSION_BYTES: usize = 64;
pub(super) const GREETING_BYTES: usize = 32 + 4 + 4 + 8 + 2 + VERSION_BYTES;
/// The number changes with any message, and with the layout of any memory that ranks share.
pub(super) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (format 6)");

/// It follows the secret. Its form must never change, so that ranks of different versions can tell
/// each other so.
pub(super) struct Greeting {
    pub(super) info: RankInfo,
    /// Where it listens for its children.
    pub(super) port: u16,
    pub(super) version: String,
}

impl RankInfo {
    pub(super) fn greeting(self, port: u16) -> Greeting {
        Greeting {
            info: self,
            port,
            version: VERSION.into(),
        }
    }
}

impl Greeting {
    pub(super) fn encode(&self, secret: Secret) -> Vec<u8> {
        let milliseconds = u64::try_from(self.info.timeout.as_millis()).unwrap_or(u64::MAX);
        let mut bytes = [
            &secret.0[..],
            &(self.info.rank as u32).to_le_bytes(),
            &(self.info.ranks as u32).to_le_bytes(),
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
        let info = RankInfo {
            rank: u32::from_le_bytes(*rank) as usize,
            ranks: u32::from_le_bytes(*ranks) as usize,
            timeout: match u64::from_le_bytes(*milliseconds) {
                u64::MAX => Duration::MAX,
                milliseconds => Duration::from_millis(milliseconds),
            },
        };
        let (port, version) = (
            u16::from_le_bytes(*port),
            version.trim_end_matches('\0').into(),
        );
        let is_sound = info.rank < info.ranks && info.ranks <= MAX_RANKS;
        (secret.matches(*offered) && is_sound).then_some(Self {
            info,
            port,
            version,
        })
    }
}

/// Connects to the door of `rank`, and greets it. `more` follows in the same write.
pub(super) fn knock(
    info: RankInfo,
    (rank, address): (usize, SocketAddr),
    secret: Secret,
    more: &[u8],
) -> Result<TcpStream, Error> {
    let opening = [&info.greeting(0).encode(secret), more].concat();
    let stream = TcpStream::connect_timeout(&address, info.timeout)
        .and_then(|mut stream| (stream.write_all(&opening)).map(|()| stream));
    stream.map_err(refused(format!("reach rank {rank} at {address}")))
}
