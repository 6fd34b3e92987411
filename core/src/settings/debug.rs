//! `NCCL_DEBUG` and its companions.

use std::path::PathBuf;

use super::variables::{SettingsError, Variables, WordList, word};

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
    subsystems: WordList<&'static str>,
}

impl Default for LogSettings {
    fn default() -> Self {
        Self {
            level: LogLevel::default(),
            file: None,
            subsystems: WordList {
                inverted: false,
                listed: vec!["INIT", "BOOTSTRAP", "ENV"],
            },
        }
    }
}

impl LogSettings {
    pub(super) fn read(set: &mut Variables) -> Result<Self, SettingsError> {
        let default = Self::default();
        let vocabulary = SUBSYSTEMS.map(|name| (name, Some(name)));
        Ok(Self {
            level: set
                .parse("NCCL_DEBUG", |text| word(text, &LEVEL_WORDS))?
                .unwrap_or(default.level),
            file: set.path("NCCL_DEBUG_FILE"),
            subsystems: set
                .parse("NCCL_DEBUG_SUBSYS", |text| {
                    WordList::parse(text, &vocabulary)
                })?
                .unwrap_or(default.subsystems),
        })
    }

    /// Whether `NCCL_DEBUG_SUBSYS` lets this subsystem speak. A name NCCL lacks counts as `INIT`.
    pub(crate) fn shows(&self, subsystem: &str) -> bool {
        let mut known = SUBSYSTEMS.into_iter();
        let name = known.find(|name| name.eq_ignore_ascii_case(subsystem));
        if self.subsystems.listed.contains(&"ALL") {
            return !self.subsystems.inverted;
        }
        self.subsystems.contains(name.unwrap_or("INIT"))
    }
}
