//! Named values, and a record of which were used and which were corrected.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

use oxccl_algorithms::printable;

use super::syntax::{self, Correction, ParseResult};

/// Why settings could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SettingsError {
    /// A variable holds an invalid value.
    #[error("{variable}={value}: {reason}")]
    #[non_exhaustive]
    Value {
        /// The variable's name.
        variable: &'static str,
        /// What it holds.
        value: String,
        /// What is wrong with that.
        reason: String,
    },
}

/// Every variable that is set.
#[derive(Default)]
pub(super) struct Variables {
    values: HashMap<OsString, OsString>,
    /// Values for variables that are unset, or count as unset.
    fallbacks: HashMap<String, String>,
    used: Vec<(String, String)>,
    /// The files that values come from, or would if they existed.
    pub files: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl Variables {
    pub fn new<K: Into<OsString>, V: Into<OsString>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let pairs = pairs.into_iter();
        Self {
            values: pairs.map(|(k, v)| (k.into(), v.into())).collect(),
            ..Self::default()
        }
    }

    /// Sets a variable that is not set yet, and says whether it did.
    pub fn add(&mut self, variable: &str, value: &str) -> bool {
        let is_new = !self.values.contains_key(&OsString::from(variable));
        if is_new {
            self.values.insert(variable.into(), value.into());
        }
        is_new
    }

    pub fn add_fallback(&mut self, variable: &str, value: &str) {
        self.fallbacks.insert(variable.into(), value.into());
    }

    pub fn warn(&mut self, text: impl Display) {
        self.warnings.push(printable(text));
    }

    /// A variable's value as a path.
    pub fn path(&mut self, variable: &'static str) -> Option<PathBuf> {
        self.take(variable).map(PathBuf::from)
    }

    /// A variable's value as text.
    pub fn text(&mut self, variable: &'static str) -> Option<String> {
        let value = self.take(variable)?;
        Some(value.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// A variable's value, which must appear in no log or report.
    pub fn unreported(&mut self, variable: &str) -> Option<OsString> {
        (self.values.remove(&OsString::from(variable))).filter(|value| !value.is_empty())
    }

    /// The value of a variable that is oxccl's own, or that NCCL refuses when it is wrong.
    pub fn parse<T>(
        &mut self,
        variable: &'static str,
        syntax: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, SettingsError> {
        let parse = |value: String| {
            syntax(&value).map_err(|reason| SettingsError::Value {
                variable,
                value: printable(&value),
                reason: printable(reason),
            })
        };
        self.text(variable).map(parse).transpose()
    }

    /// The value of a variable that NCCL never refuses, so a bad one gets only a warning. `default`
    /// describes, for that warning, what applies if the variable is unset.
    pub fn read<T>(
        &mut self,
        variable: &'static str,
        default: impl Display,
        syntax: impl Fn(&str) -> ParseResult<T>,
    ) -> Option<T> {
        while let Some(text) = self.text(variable) {
            let value = syntax(&text).unwrap_or_else(|Correction { reason, instead }| {
                let (value, words) = instead.unzip();
                let words = words.or_else(|| self.fallbacks.get(variable).cloned());
                let words = words.unwrap_or_else(|| format!("the default, {default}"));
                self.warn(format_args!("{variable}={text}: {reason}; using {words}"));
                value
            });
            if value.is_some() {
                return value;
            }
        }
        None
    }

    /// Whether a switch is on. `is_on` is NCCL's test of its number.
    pub fn switch(&mut self, variable: &'static str, default: u8, is_on: fn(i64) -> bool) -> bool {
        let adjust = |number| Some(u8::from(is_on(number)));
        let read = |text: &str| syntax::number(text, None, "0 or 1", adjust);
        self.read(variable, default, read).unwrap_or(default) == 1
    }

    /// The names of NCCL's variables that are set and have not been asked for, in order.
    pub fn ignored(&self) -> Vec<String> {
        let set = self.values.iter().filter(|(_, value)| !value.is_empty());
        let names = set.map(|(name, _)| name.display().to_string());
        let mut names: Vec<_> = names.filter(|name| name.starts_with("NCCL_")).collect();
        names.sort();
        names
    }

    /// The variables that were asked for and set, in order of name.
    pub fn used(&self) -> Vec<(String, String)> {
        let mut used = self.used.clone();
        used.sort();
        used
    }

    /// An empty value counts as unset, which lets the environment cancel a file's line.
    fn take(&mut self, variable: &str) -> Option<OsString> {
        let value = (self.unreported(variable))
            .or_else(|| self.fallbacks.remove(variable).map(OsString::from))?;
        let shown = value.display().to_string();
        self.used.push((variable.to_owned(), shown));
        Some(value)
    }
}
