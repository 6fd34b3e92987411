//! How ranks reach each other again after start-up.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::bootstrap::Uninherited;
use crate::bootstrap::interrupt::Interrupt;
use crate::bootstrap::ranks::RankInfo;
use crate::bootstrap::socket::{Secret, dial, wire};
use crate::{Error, refused};

/// Why a rank reconnects. The request follows the greeting.
#[derive(Serialize, Deserialize)]
pub(crate) enum ReconnectRequest {
    /// To be our child among these ranks.
    Shrink(Vec<usize>),
    /// To be our child in this tree, since its parent has left.
    Repair,
}

/// Where each rank listens for reconnections, and for which secret.
#[derive(Clone)]
pub(crate) struct Contacts {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) secret: Secret,
}

impl Contacts {
    pub(crate) fn call(
        &self,
        info: RankInfo,
        rank: usize,
        request: &ReconnectRequest,
        interrupt: &Interrupt,
    ) -> Result<Uninherited, Error> {
        let request = wire::encode(request).map_err(refused("encode a message"))?;
        let address = self.addresses[rank];
        dial(info, (rank, address), self.secret, &request, interrupt)
    }
}
