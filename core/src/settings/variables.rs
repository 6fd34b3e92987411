//! Named values from the environment and NCCL's configuration files, and their plain syntaxes.

use std::collections::HashMap;
use std::ffi::OsString;
use std::num::IntErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

/// Why settings could not be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SettingsError {
    /// A variable holds something it cannot mean.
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
    /// A configuration file could not be read.
    #[error("cannot read NCCL's configuration file {}: {cause}", path.display())]
    #[non_exhaustive]
    ConfFile {
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
}

/// Every variable that is set, and a record of those that were asked for.
pub(super) struct Variables {
    values: HashMap<OsString, OsString>,
    used: Vec<(String, String)>,
}

impl Variables {
    pub fn new<K: Into<OsString>, V: Into<OsString>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let pairs = pairs.into_iter();
        Self {
            values: pairs.map(|(k, v)| (k.into(), v.into())).collect(),
            used: Vec::new(),
        }
    }

    /// The environment and, beneath it, NCCL's configuration files.
    pub fn of_process() -> Result<Self, SettingsError> {
        let mut variables = Self::new(std::env::vars_os());
        let user_file = dirs::home_dir().map(|home| home.join(".nccl.conf"));
        variables.add_conf_files(user_file.as_deref(), "/etc/nccl.conf".as_ref())?;
        Ok(variables)
    }

    /// Adds what the files set and is not set yet. `NCCL_CONF_FILE` replaces the user's file, and
    /// is the only one that must exist.
    pub fn add_conf_files(
        &mut self,
        user: Option<&Path>,
        system: &Path,
    ) -> Result<(), SettingsError> {
        let named = self.path("NCCL_CONF_FILE");
        let first = named.as_deref().or(user.filter(|path| path.exists()));
        for path in first.into_iter().chain(system.exists().then_some(system)) {
            let text = fs::read_to_string(path).map_err(|cause| SettingsError::ConfFile {
                path: path.to_owned(),
                cause,
            })?;
            let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
            let lines = lines.filter(|line| !line.starts_with('#'));
            for (name, value) in lines.filter_map(|line| line.split_once('=')) {
                self.add(name.trim(), value.trim());
            }
        }
        Ok(())
    }

    /// Sets a variable that is not set yet.
    pub fn add(&mut self, variable: &str, value: &str) {
        let entry = self.values.entry(variable.into());
        entry.or_insert_with(|| value.into());
    }

    /// A variable's value as a path.
    pub fn path(&mut self, variable: &'static str) -> Option<PathBuf> {
        self.take(variable).map(PathBuf::from)
    }

    /// A variable's value, which must appear in no log or report. It is empty if unset.
    pub fn unreported(&mut self, variable: &'static str) -> OsString {
        (self.values.remove(&OsString::from(variable))).unwrap_or_default()
    }

    /// A variable's value as `syntax` reads it. An error from `syntax` is the reason to report.
    pub fn parse<T>(
        &mut self,
        variable: &'static str,
        syntax: impl FnOnce(&str) -> Result<T, String>,
    ) -> Result<Option<T>, SettingsError> {
        let Some(value) = self.take(variable) else {
            return Ok(None);
        };
        let text = value.to_str().ok_or_else(|| "not UTF-8".to_owned());
        let parsed = text.and_then(|text| syntax(text.trim()));
        parsed.map(Some).map_err(|reason| SettingsError::Value {
            variable,
            value: value.display().to_string(),
            reason,
        })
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
    pub fn into_used(mut self) -> Vec<(String, String)> {
        self.used.sort();
        self.used
    }

    /// An empty value counts as unset, which lets the environment cancel a file's line.
    fn take(&mut self, variable: &str) -> Option<OsString> {
        let value = self.values.remove(&OsString::from(variable));
        let value = value.filter(|value| !value.is_empty())?;
        let shown = value.display().to_string();
        self.used.push((variable.to_owned(), shown));
        Some(value)
    }
}

/// A whole number with C's prefixes: `0x` for hexadecimal, `0` for octal.
pub(super) fn integer<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    const TOO_LARGE: &str = "the number is too large";
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let (digits, radix) = match hexadecimal {
        Some(digits) => (digits, 16),
        None if text.starts_with('0') => (text, 8),
        None => (text, 10),
    };
    let number = u64::from_str_radix(digits, radix).map_err(|error| match error.kind() {
        IntErrorKind::PosOverflow => TOO_LARGE,
        _ => "expected a whole number with no size suffix, such as 4096 or 0x1000",
    })?;
    T::try_from(number).map_err(|_| TOO_LARGE.to_owned())
}

pub(super) fn positive<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    match integer::<u64>(text)? {
        0 => Err("must be at least 1".to_owned()),
        _ => integer(text),
    }
}

pub(super) fn text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

pub(super) fn switch(text: &str) -> Result<bool, String> {
    match text {
        "0" => Ok(false),
        "1" => Ok(true),
        _ => Err("expected 0 or 1".to_owned()),
    }
}

pub(super) fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.parse().ok();
    if number == Some(f64::INFINITY) {
        return Ok(Duration::MAX);
    }
    let duration = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "expected a number of seconds above zero, such as 30, 0.5 or inf".to_owned())
}

/// What `text` means in a vocabulary of words and meanings, in any case.
pub(super) fn word<T: Copy>(text: &str, vocabulary: &[(&str, T)]) -> Result<T, String> {
    let text = text.trim();
    let mut entries = vocabulary.iter();
    match entries.find(|(word, _)| word.eq_ignore_ascii_case(text)) {
        Some(&(_, meaning)) => Ok(meaning),
        None => {
            let words: Vec<_> = vocabulary.iter().map(|&(word, _)| word).collect();
            Err(format!("`{text}` is not one of {}", words.join(", ")))
        }
    }
}

/// A comma list of words, which a leading `^` turns into "all but these".
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct WordList<T> {
    pub inverted: bool,
    pub listed: Vec<T>,
}

impl<T: Copy + PartialEq> WordList<T> {
    /// A word whose meaning is `None` is accepted and lists nothing.
    pub fn parse(text: &str, vocabulary: &[(&str, Option<T>)]) -> Result<Self, String> {
        let text = text.trim();
        let inverse = text.strip_prefix('^');
        let words = inverse.unwrap_or(text).split(',');
        let meanings = words
            .filter(|text| !text.trim().is_empty())
            .map(|text| word(text, vocabulary))
            .collect::<Result<Vec<_>, _>>()?;
        if meanings.is_empty() {
            return Err("a list has no word in it".to_owned());
        }
        Ok(Self {
            inverted: inverse.is_some(),
            listed: meanings.into_iter().flatten().collect(),
        })
    }

    pub fn contains(&self, item: T) -> bool {
        self.listed.contains(&item) != self.inverted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integers_take_c_prefixes() {
        for (text, number) in [
            ("0", 0),
            ("10", 10),
            ("010", 8),
            ("0x10", 16),
            ("0XfF", 255),
        ] {
            assert_eq!(integer(text), Ok::<u32, _>(number));
        }
        for text in ["09", "0x", "1.5", "4k"] {
            assert!(integer::<u32>(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_environment_beats_the_user_file_which_beats_the_system_file() {
        let dir = tempfile::tempdir().unwrap();
        let [user, system, named] = ["user", "system", "named"].map(|name| dir.path().join(name));
        fs::write(&user, "# C=comment\nA=user\n\n B = user \nD=user\n").unwrap();
        fs::write(&system, "\u{feff}C=system\r\nA=system\r\nB=system\r\n").unwrap();
        fs::write(&named, "C=named").unwrap();
        let values = |conf_file: &Path| {
            let pairs = [("A", "env".as_ref()), ("D", "".as_ref())];
            let mut set = Variables::new(pairs.into_iter().chain([("NCCL_CONF_FILE", conf_file)]));
            set.add_conf_files(Some(&user), &system).unwrap();
            ["A", "B", "C", "D"].map(|name| set.take(name).unwrap_or_default())
        };
        assert_eq!(values("".as_ref()), ["env", "user", "system", ""]);
        assert_eq!(values(&named), ["env", "system", "named", ""]);
    }

    #[test]
    fn only_a_named_conf_file_must_exist() {
        let dir = tempfile::tempdir().unwrap();
        let absent = dir.path().join("absent.conf");
        let add = |conf_file: &Path| {
            Variables::new([("NCCL_CONF_FILE", conf_file)]).add_conf_files(Some(&absent), &absent)
        };
        add("".as_ref()).unwrap();
        let message = add(&absent).unwrap_err().to_string();
        assert!(message.contains("absent.conf"), "{message}");
    }
}
