//! The passes, one to a file. `driver` runs them, and `ancestry` is an analysis for `in_place`.

mod ancestry;
pub(super) mod classes;
pub(super) mod depth;
pub(super) mod direct;
pub(super) mod form;
pub(super) mod fuse;
pub(super) mod in_place;
pub(super) mod network;
pub(super) mod progress;
