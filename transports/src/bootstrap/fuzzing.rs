//! The entry point of `tests/fuzz`.

use std::time::Duration;

use super::ranks::RankInfo;
use super::rendezvous::{Id, Reply};
use super::socket::{Greeting, Secret, wire};
use super::tree::{self, ReconnectRequest};

/// Reads `bytes` as each kind of message that another process can send, and acts on those of the
/// tree. Returns false if they are malformed as each.
#[doc(hidden)]
pub fn read_as_from_a_peer(bytes: &[u8]) -> bool {
    let info = RankInfo {
        rank: 1,
        ranks: 4,
        timeout: Duration::ZERO,
    };
    // The secret is one that a fuzzer finds, so that it gets to the fields.
    Greeting::decode(bytes, Secret([0; 32])).is_some()
        | (bytes.first_chunk()).is_some_and(|id| Id::from_bytes(id).is_ok())
        | wire::receive::<Reply>(bytes).is_ok()
        | wire::receive::<ReconnectRequest>(bytes).is_ok()
        | tree::receive_as_from_a_parent(info, bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fuzzers_seeds_are_messages_of_this_version() {
        for seed in include_str!("../../../tests/fuzz/bootstrap.seeds").lines() {
            let bytes = [&(seed.len() as u32).to_le_bytes(), seed.as_bytes()].concat();
            assert!(read_as_from_a_peer(&bytes), "{seed}");
        }
        assert!(!read_as_from_a_peer(b"\x06\0\0\0\"news\""));
    }
}
