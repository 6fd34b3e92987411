//! Authenticated connections, and the messages on them.

pub(super) mod accept_thread;
pub(super) mod acceptor;
pub(super) mod forks;
pub(super) mod greeting;
pub(super) mod interface;
pub(super) mod wire;
