//! `NCCL_DEBUG` and its companions.

use std::path::PathBuf;

use super::syntax::{WordList, or_unset, word};
use super::variables::Variables;

/// How much is logged. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LogLevel {
    /// Nothing but warnings, on standard error.
    #[default]
    Quiet,
    /// The library's version.
    Version,
    /// Warnings, which from here on go to the log in place of standard error.
    Warn,
    /// What the chosen subsystems do.
    Info,
    /// Everything that the chosen subsystems log.
    Trace,
}

const LEVEL_WORDS: [(&str, LogLevel); 6] = [
    ("NONE", LogLevel::Quiet),
    ("VERSION", LogLevel::Version),
    ("WARN", LogLevel::Warn),
    ("INFO", LogLevel::Info),
    ("ABORT", LogLevel::Info),
    ("TRACE", LogLevel::Trace),
];

const USUAL_SUBSYSTEMS: [&str; 3] = ["INIT", "BOOTSTRAP", "ENV"];

const SUBSYSTEMS: [&str; 19] = [
    "INIT",
    "COLL",
    "P2P",
    "SHM",
    "NET",
    "GRAPH",
    "TUNING",
    "ENV",
    "ALLOC",
    "ALLOC_HOST",
    "CALL",
    "PROXY",
    "NVLS",
    "BOOTSTRAP",
    "REG",
    "PROFILE",
    "RAS",
    "DESTROY",
    "ALL",
];

/// What is logged, and where. A program with a [`log`] backend of its own decides that itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LogSettings {
    /// How much is logged (`NCCL_DEBUG`).
    pub level: LogLevel,
    /// The log file, in place of standard output (`NCCL_DEBUG_FILE`). `%h` in it stands for the
    /// host name, `%p` for the process id and `%%` for a percent sign.
    pub file: Option<PathBuf>,
    /// Warnings about any of the settings, which are logged when the log opens.
    pub warnings: Vec<String>,
    subsystems: WordList<&'static str>,
}

impl LogSettings {
    pub(super) fn read(set: &mut Variables) -> Self {
        let vocabulary = SUBSYSTEMS.map(|name| (name.into(), Some(name)));
        let level = |text: &str| or_unset(word(text, &LEVEL_WORDS));
        let subsystems = |text: &str| or_unset(WordList::parse(text, &vocabulary));
        Self {
            level: set.read("NCCL_DEBUG", "NONE", level).unwrap_or_default(),
            file: set.path("NCCL_DEBUG_FILE"),
            subsystems: (set.read("NCCL_DEBUG_SUBSYS", USUAL_SUBSYSTEMS.join(","), subsystems))
                .unwrap_or_else(|| WordList::of(USUAL_SUBSYSTEMS.map(Some))),
            warnings: Vec::new(),
        }
    }

    /// Whether `NCCL_DEBUG_SUBSYS` includes this subsystem. A name NCCL lacks counts as `INIT`.
    pub(crate) fn shows(&self, subsystem: &str) -> bool {
        let mut known = SUBSYSTEMS.into_iter();
        let name = known.find(|name| name.eq_ignore_ascii_case(subsystem));
        if self.subsystems.listed.contains(&Some("ALL")) {
            return !self.subsystems.inverted;
        }
        self.subsystems.contains(name.unwrap_or("INIT"))
    }
}
