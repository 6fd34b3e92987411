//! All that joins a communicator's ranks, and the order in which it is freed.

use std::sync::Arc;

use super::Mesh;
use crate::health::Health;
use crate::net::Proxy;

/// It must outlive every kernel of its ranks. The fields' order is their drop order.
pub struct Transport {
    /// Forwards the writes to network links, if any two ranks have one.
    pub proxy: Option<Arc<Proxy>>,
    /// The links.
    pub mesh: Mesh,
    /// The health of the ranks, whose abort flag ends every wait on a link.
    pub health: Health,
}
