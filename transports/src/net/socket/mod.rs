//! Links over TCP.

pub(super) mod receiver;
pub(super) mod sender;
pub(super) mod worker;
