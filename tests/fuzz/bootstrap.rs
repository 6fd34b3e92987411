//! No bytes from another process make the bootstrap's readers panic.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    oxccl_transports::bootstrap::read_as_from_a_peer(bytes);
});
