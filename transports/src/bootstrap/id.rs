//! What ranks need to find each other: an address and a secret.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::rendezvous::{self, Host};
use super::{interface, listen};
use crate::{Error, refused};

/// The length of an [`Id`], which is that of NCCL's.
pub(super) const ID_BYTES: usize = 128;

const MAGIC: &[u8; 8] = b"oxccl-id";

/// What a connection must know to be admitted.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Secret(pub(super) [u8; 32]);

impl Secret {
    /// The same for all who know `token`.
    pub fn from_token(token: &[u8]) -> Self {
        Self(blake3::derive_key("oxccl bootstrap secret", token))
    }

    pub(super) fn random() -> Result<Self, Error> {
        let mut bytes = [0; 32];
        let filled = getrandom::fill(&mut bytes).map_err(|error| error.to_string());
        (filled.map_err(std::io::Error::other)).map_err(refused("get random bytes"))?;
        Ok(Self(bytes))
    }

    /// Compares in constant time, as BLAKE3's hashes do.
    pub(super) fn matches(self, offered: [u8; 32]) -> bool {
        blake3::Hash::from(self.0) == blake3::Hash::from(offered)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// Names one meeting of ranks.
#[derive(Clone, Copy, Debug)]
pub struct Id {
    pub(super) address: SocketAddr,
    pub(super) secret: Secret,
    /// Rank 0 opens the rendezvous when it joins. Otherwise the id's maker has opened it.
    pub(super) is_agreed: bool,
}

impl Id {
    /// Opens a rendezvous on one of `interfaces`, which has the syntax of `NCCL_SOCKET_IFNAME`.
    ///
    /// It closes when all ranks have come, or if none comes within `timeout`.
    pub fn serve(interfaces: Option<&str>, timeout: Duration) -> Result<Self, Error> {
        Self::serve_at(interface::address(interfaces)?, Host::Maker, timeout)
    }

    pub(super) fn serve_at(ip: IpAddr, host: Host, timeout: Duration) -> Result<Self, Error> {
        let (secret, (listener, address)) = (Secret::random()?, listen((ip, 0).into())?);
        let id = Self {
            address,
            secret,
            is_agreed: false,
        };
        rendezvous::serve(listener, id, host, timeout).map(|_| id)
    }

    /// The id that every process derives from `NCCL_COMM_ID`.
    pub fn agreed(address: &str, secret: Secret) -> Result<Self, Error> {
        let found = address.to_socket_addrs().and_then(|all| {
            // Resolvers differ in their order.
            all.min().ok_or(std::io::ErrorKind::NotFound.into())
        });
        let action = format!("resolve {address} as the HOST:PORT of NCCL_COMM_ID");
        Ok(Self {
            address: found.map_err(refused(action))?,
            secret,
            is_agreed: true,
        })
    }

    /// Its form for sending.
    pub fn to_bytes(&self) -> [u8; ID_BYTES] {
        let (kind, address) = ([self.is_agreed.into()], self.address.to_string());
        let fields = [MAGIC, &self.secret.0[..], &kind, address.as_bytes()].concat();
        std::array::from_fn(|index| fields.get(index).copied().unwrap_or(0))
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8; ID_BYTES]) -> Result<Self, Error> {
        let read = || {
            let (secret, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (&kind, address) = rest.split_first()?;
            Some(Self {
                address: str::from_utf8(address)
                    .ok()?
                    .trim_end_matches('\0')
                    .parse()
                    .ok()?,
                secret: Secret(*secret),
                is_agreed: kind != 0,
            })
        };
        read().ok_or(Error::Bootstrap(
            "these bytes are not an oxccl unique id".into(),
        ))
    }
}
