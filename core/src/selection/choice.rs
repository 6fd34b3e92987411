//! The result of selection, as users see it.

use crate::{Protocol, Unfused};

/// What serves a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Choice {
    /// A loaded schedule's file name, or a built-in's name. It is `none` for an empty call.
    pub algorithm: String,
    /// How the data moves. Any rank can veto a direct call, which then runs with Simple:
    /// see [`Communicator::staged_calls`](crate::Communicator::staged_calls).
    pub protocol: Protocol,
    /// Thread blocks on each rank.
    pub blocks: u32,
    /// Each loaded schedule that does not serve the call.
    pub passed_over: Vec<PassedOver>,
    /// Where the call's norm runs, if it has one and is not empty.
    pub norm: Option<Fusion>,
}

/// Where an all-reduce's norm runs. Its bits are the same either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// In the all-reduce's kernel, from when that is loaded.
    Fused,
    /// In a kernel of its own.
    Behind(Unfused),
}

impl Choice {
    pub(crate) fn plain(algorithm: &str, protocol: Protocol, blocks: u32) -> Self {
        Self {
            algorithm: algorithm.into(),
            protocol,
            blocks,
            passed_over: Vec::new(),
            norm: None,
        }
    }
}

/// A loaded schedule that does not serve a call.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// Its file name.
    pub schedule: String,
    /// Why it does not.
    pub reason: String,
}
