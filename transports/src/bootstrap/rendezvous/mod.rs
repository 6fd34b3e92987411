//! The rendezvous: a server that tells each rank where its neighbours listen, and then closes.

mod client;
mod id;
mod job;
mod server;

pub(super) use client::{Client, rank0_is_absent};
pub(super) use id::ID_BYTES;
pub use id::Id;
pub(super) use server::{Owner, Reply};
