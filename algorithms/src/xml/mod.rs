//! MSCCL's XML files: schedules in every dialect, and the lists that `MSCCL_CONFIG` names.

mod attribute;
mod config;
mod document;
mod read;
mod source;
mod write;

#[doc(hidden)]
pub use config::{ConfigEntry, read_config, read_config_file, write_config};
pub use read::{read, read_file};
pub use write::write;
pub(crate) use write::write_in;

use crate::Finding;

const SCHEDULE_ROOT: &str = "algo";
const CONFIG_ROOT: &str = "msccl_algos";

/// Why a text is not a schedule or a config file, with the line where there is one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ReadError(pub(crate) Finding);

impl ReadError {
    fn new(line: u32, text: impl Into<String>) -> Self {
        Self(Finding::new(line, text))
    }
}

/// The start of some text from a file, quoted so that it stays on one line.
fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
