//! Detects failures, and finds their cause.

pub(crate) mod blame;
pub(crate) mod descriptor;
pub(crate) mod diagnosis;
pub(crate) mod recorder;
pub(crate) mod release;
pub(crate) mod status;
pub(crate) mod watchdog;
