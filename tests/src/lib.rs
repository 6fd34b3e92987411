//! Suites that cross oxccl's crates.
