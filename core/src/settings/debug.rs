//! `NCCL_DEBUG` and its companions.

use std::path::PathBuf;

use super::syntax::{WordList, word};
use super::variables::{Doubt, Variables};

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
    /// Everything that the chosen subsystems can tell.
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
    /// How much (`NCCL_DEBUG`).
    pub level: LogLevel,
    /// Where, in place of standard output (`NCCL_DEBUG_FILE`). `%h` in it stands for the host's
    /// name, `%p` for the process id and `%%` for a percent sign.
    pub file: Option<PathBuf>,
    /// What to say when the log opens, about any of the settings.
    pub warnings: Vec<String>,
    subsystems: WordList<&'static str>,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self {
            level: LogLevel::default(),
            file: None,
            warnings: Vec::new(),
            subsystems: WordList::of(USUAL_SUBSYSTEMS.map(Some)),
        }
    }
}

impl LogSettings {
    pub(super) fn read(set: &mut Variables) -> Self {
        let default = Self::default();
        let vocabulary = SUBSYSTEMS.map(|name| (name, Some(name)));
        let level = |text: &str| word(text, &LEVEL_WORDS).map(Some).map_err(Doubt::unset);
        let subsystems = |text: &str| {
            let list = WordList::parse(text, &vocabulary);
            list.map(Some).map_err(Doubt::unset)
        };
        Self {
            level: set
                .read("NCCL_DEBUG", "NONE", level)
                .unwrap_or(default.level),
            file: set.path("NCCL_DEBUG_FILE"),
            subsystems: (set.read("NCCL_DEBUG_SUBSYS", USUAL_SUBSYSTEMS.join(","), subsystems))
                .unwrap_or(default.subsystems),
            ..default
        }
    }

    /// Whether `NCCL_DEBUG_SUBSYS` lets this subsystem speak. A name NCCL lacks counts as `INIT`.
    pub(crate) fn shows(&self, subsystem: &str) -> bool {
        let mut known = SUBSYSTEMS.into_iter();
        let name = known.find(|name| name.eq_ignore_ascii_case(subsystem));
        if self.subsystems.listed.contains(&Some("ALL")) {
            return !self.subsystems.inverted;
        }
        self.subsystems.contains(name.unwrap_or("INIT"))
    }
}
