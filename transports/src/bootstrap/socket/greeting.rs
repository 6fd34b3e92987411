//! The secret and the greeting that open every connection.

use std::fmt;
use std::io::{ErrorKind, Write};
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::outgoing;
use crate::bootstrap::Uninherited;
use crate::bootstrap::interrupt::{Interrupt, aborted};
use crate::bootstrap::ranks::{MAX_RANKS, RankInfo};
use crate::{Error, refused};

const VERSION_BYTES: usize = 32;
pub(crate) const GREETING_BYTES: usize =
    32 + 4 + 4 + 8 + 2 + VERSION_BYTES + size_of::<JobHashes>();
/// The number changes with any message, and with the layout of any memory that ranks share.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (format 10)");
const _: () = assert!(VERSION.len() < VERSION_BYTES);

/// What a connection must know to be accepted.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Secret(pub(crate) [u8; 32]);

impl Secret {
    /// The same secret for all who know `token`.
    pub fn from_token(token: &[u8]) -> Self {
        Self(blake3::derive_key("oxccl bootstrap secret", token))
    }

    pub(crate) fn random() -> Result<Self, Error> {
        let mut bytes = [0; 32];
        let filled = getrandom::fill(&mut bytes).map_err(|error| error.to_string());
        (filled.map_err(std::io::Error::other)).map_err(refused("get random bytes"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// The hashes of the variables that name a rank's job. 0 stands for one that says nothing.
#[derive(Clone, Copy, Default)]
pub(crate) struct JobHashes(pub(crate) [u32; Self::LENGTH]);

impl JobHashes {
    pub(crate) const LENGTH: usize = 8;
}

/// What follows the secret on a new connection. Its format must never change, so that ranks of
/// different versions can report the difference.
pub(crate) struct Greeting {
    pub(crate) info: RankInfo,
    /// Where the rank listens for its children.
    pub(crate) port: u16,
    pub(crate) version: String,
    pub(crate) job: JobHashes,
}

impl RankInfo {
    pub(crate) fn greeting(self, port: u16) -> Greeting {
        Greeting {
            info: self,
            port,
            version: VERSION.into(),
            job: JobHashes::default(),
        }
    }
}

impl Greeting {
    pub(crate) fn encode(&self, secret: Secret) -> Vec<u8> {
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
        bytes.resize(GREETING_BYTES - size_of::<JobHashes>(), 0);
        bytes.extend(self.job.0.into_iter().flat_map(u32::to_le_bytes));
        bytes
    }

    pub(crate) fn decode(bytes: &[u8], secret: Secret) -> Option<Self> {
        let (theirs, bytes) = bytes.split_first_chunk()?;
        let (rank, bytes) = bytes.split_first_chunk()?;
        let (ranks, bytes) = bytes.split_first_chunk()?;
        let (milliseconds, bytes) = bytes.split_first_chunk()?;
        let (port, bytes) = bytes.split_first_chunk()?;
        let (version, bytes) = bytes.split_first_chunk::<VERSION_BYTES>()?;
        let version = String::from_utf8_lossy(version);
        let job = JobHashes(bytes.as_chunks().0.first_chunk()?.map(u32::from_le_bytes));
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
        let is_valid = info.rank < info.ranks && info.ranks <= MAX_RANKS;
        // BLAKE3's hashes compare in constant time.
        let knows_secret = blake3::Hash::from(secret.0) == blake3::Hash::from(*theirs);
        (knows_secret && is_valid).then_some(Self {
            info,
            port,
            version,
            job,
        })
    }
}

/// Connects to `rank`, and sends the greeting. `more` follows in the same write.
pub(crate) fn dial(
    info: RankInfo,
    (rank, address): (usize, SocketAddr),
    secret: Secret,
    more: &[u8],
    interrupt: &Interrupt,
) -> Result<Uninherited, Error> {
    let opening = [&info.greeting(0).encode(secret), more].concat();
    let stream = outgoing::connect(address, info.timeout, interrupt)
        .and_then(|mut stream| (stream.write_all(&opening)).map(|()| stream));
    stream.map_err(|error| match error.kind() {
        ErrorKind::Interrupted => aborted(),
        _ => refused(format!("reach rank {rank} at {address}"))(error),
    })
}
