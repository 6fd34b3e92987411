//! What ranks need to find each other: an address and a secret.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::server::{self, Owner};
use crate::bootstrap::socket::{Secret, interface, listen};
use crate::{Error, refused};

/// The length of an [`Id`], which is that of NCCL's.
pub(crate) const ID_BYTES: usize = 128;

const MAGIC: &[u8; 8] = b"oxccl-id";

/// Names one rendezvous.
#[derive(Clone, Copy, Debug)]
pub struct Id {
    pub(crate) address: SocketAddr,
    pub(crate) secret: Secret,
    /// Rank 0 opens the rendezvous when it joins. Otherwise the id's maker has opened it.
    pub(crate) is_agreed: bool,
    /// Whether the rendezvous turns away the ranks of another job than rank 0's.
    pub(crate) is_for_one_job: bool,
}

impl Id {
    /// Opens a rendezvous on one of `interfaces`, which has the syntax of `NCCL_SOCKET_IFNAME`.
    ///
    /// The rendezvous closes when all ranks have joined, or if none joins within `timeout`.
    pub fn serve(interfaces: Option<&str>, timeout: Duration) -> Result<Self, Error> {
        Self::serve_at(interface::address(interfaces)?, Owner::IdMaker, timeout)
    }

    pub(crate) fn serve_at(ip: IpAddr, owner: Owner, timeout: Duration) -> Result<Self, Error> {
        let (secret, (listener, address)) = (Secret::random()?, listen((ip, 0).into())?);
        server::start(listener, secret, None, owner, timeout)?;
        Ok(Self {
            address,
            secret,
            is_agreed: false,
            is_for_one_job: false,
        })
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
            is_for_one_job: false,
        })
    }

    /// Makes an agreed id admit no rank whose launcher's variables show another job than rank 0's.
    #[must_use]
    pub fn for_one_job(mut self) -> Self {
        self.is_for_one_job = true;
        self
    }

    /// The id as bytes to send.
    pub fn to_bytes(&self) -> [u8; ID_BYTES] {
        let kind = [self.is_agreed, self.is_for_one_job].map(u8::from);
        let address = self.address.to_string();
        let fields = [MAGIC, &self.secret.0[..], &kind, address.as_bytes()].concat();
        std::array::from_fn(|index| fields.get(index).copied().unwrap_or(0))
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8; ID_BYTES]) -> Result<Self, Error> {
        let read = || {
            let (secret, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (&[is_agreed, is_for_one_job], address) = rest.split_first_chunk()?;
            Some(Self {
                address: str::from_utf8(address)
                    .ok()?
                    .trim_end_matches('\0')
                    .parse()
                    .ok()?,
                secret: Secret(*secret),
                is_agreed: is_agreed != 0,
                is_for_one_job: is_for_one_job != 0,
            })
        };
        read().ok_or(Error::Bootstrap(
            "these bytes are not an oxccl unique id".into(),
        ))
    }
}
