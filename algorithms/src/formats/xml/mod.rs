//! MSCCL's XML files: schedules in every dialect, and the lists that `MSCCL_CONFIG` names.

mod attribute;
mod config;
mod document;
mod log;
mod read;
mod source;
pub(crate) mod write;

#[doc(hidden)]
pub use config::{Config, ConfigEntry, edit_config, read_config, read_config_file, write_config};
pub(super) use log::Tally;
#[doc(hidden)]
pub use read::Reading;
pub(crate) use read::read_bytes;
pub use read::{read, read_file};
pub(super) use source::{open, unreadable};
pub use write::write;

/// Why a text is not a schedule or a config file: each fault on a line of its own.
pub type ReadError = crate::Refusal;

const SCHEDULE_ROOT: &str = "algo";
const CONFIG_ROOT: &str = "msccl_algos";

/// Whether two words differ at most in letter case, underscores and hyphens.
pub(super) fn is_same_word(a: &str, b: &str) -> bool {
    fn letters(word: &str) -> impl Iterator<Item = u8> {
        let kept = word.bytes().filter(|byte| !b"_-".contains(byte));
        kept.map(|byte| byte.to_ascii_lowercase())
    }
    a == b || letters(a).eq(letters(b))
}

/// A question to end a remark with, if `word` looks like a slip for one of `names`.
pub(super) fn suggestion<'a>(word: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let word = String::from_iter(word.chars().take(32)).to_lowercase();
    let likeness = |name: &'a str| (strsim::jaro(&word, &name.to_lowercase()), name);
    let best = (names.into_iter().map(likeness)).max_by(|a, b| a.0.total_cmp(&b.0));
    match best {
        Some((0.85.., name)) => format!("; did you mean `{name}`?"),
        _ => String::new(),
    }
}

/// The start of some text from a file, quoted so that it stays on one line.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
