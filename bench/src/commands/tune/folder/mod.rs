//! A folder of schedules with the `MSCCL_CONFIG` file that lists them.
//!
//! A schedule in it is never changed or removed: a starting job, another config file or another
//! run may need it. The config file changes last and in one step, so it names only files that exist.

mod lock;

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use oxccl::Protocol;
use oxccl::algorithms::xml::{self, ConfigEntry};
use oxccl::algorithms::{self, Schedule, printable};

use self::lock::ConfigLock;
use super::rules::Rule;
use crate::cli::Operation;
use crate::harness::Case;
use crate::output::files::{self, cannot_write};

const CONFIG: &str = "config.xml";
/// A run holds the lock for milliseconds, so one this old was left by a run that was killed.
const LOCK_WAIT: Duration = Duration::from_secs(30);

pub struct Folder {
    path: PathBuf,
    pub config: PathBuf,
    /// The calls that are being tuned, whatever their size.
    kind: Case,
    /// What the names of the files for this collective, rank count and root start with.
    prefix: String,
}

/// What a user should know about a config file that has got new entries.
pub struct Published {
    /// The schedules whose names others had, with the names that they got.
    pub renamed: Vec<(String, String)>,
    /// The entries for the same calls that tune did not write.
    pub foreign: usize,
}

impl Folder {
    /// Opens the folder for calls like `case`, of any size. Makes it if need be, and checks its files.
    pub fn open(path: &Path, case: &Case) -> Result<Self> {
        let cannot_create = || format!("cannot create {}", printable(path.display()));
        fs::create_dir_all(path).with_context(cannot_create)?;
        let mut prefix = format!("{}-{}r-", case.operation, case.ranks);
        if case.operation.has_root() {
            prefix += &format!("root{}-", case.root);
        }
        let path = path::absolute(path)?;
        let folder = Self {
            config: path.join(CONFIG),
            path,
            kind: *case,
            prefix,
        };
        if folder.config.exists() {
            ensure!(
                folder.config.is_file(),
                "{}: it is no file",
                folder.cannot_add()
            );
            xml::read_config_file(&folder.config).with_context(|| folder.cannot_add())?;
        }
        files::ensure_writable(&folder.config).with_context(|| cannot_write(&folder.config))?;
        let schedule = folder.path.join(&folder.prefix);
        files::ensure_writable(&schedule).with_context(|| cannot_write(&folder.path))?;
        folder.place()?;
        Ok(folder)
    }

    fn cannot_add(&self) -> String {
        format!("cannot add to {}", printable(self.config.display()))
    }

    /// What entries have before a file's name: nothing, unless the config file is a link into
    /// another folder, where it must work too.
    fn place(&self) -> Result<PathBuf> {
        let (folder, config) = (fs::canonicalize(&self.path)?, files::target(&self.config)?);
        if config.parent() == Some(&folder) {
            return Ok(PathBuf::new());
        }
        let is_text = (folder.to_str()).is_some_and(|text| !text.contains(char::is_control));
        ensure!(
            is_text,
            "{}: XML cannot hold its folder's path",
            self.cannot_add()
        );
        Ok(folder)
    }

    pub fn file_name(&self, name: &str) -> String {
        let plain = name.replace(
            |letter: char| letter.is_whitespace() || letter.is_control(),
            "_",
        );
        format!("{}{plain}.xml", self.prefix)
    }

    /// Writes a schedule, and gives its file's name.
    pub fn add(&self, name: &str, schedule: &Schedule) -> Result<String> {
        self.store(&self.file_name(name), &xml::write(schedule))
    }

    /// Gives the name of a file that holds `text`: `wanted`, with a number if that holds something else.
    fn store(&self, wanted: &str, text: &str) -> Result<String> {
        let (mut file, mut number) = (wanted.to_owned(), 1);
        loop {
            let path = self.path.join(&file);
            let is_vacant = path.symlink_metadata().is_err();
            let is_new =
                is_vacant && files::create(&path, text).with_context(|| cannot_write(&path))?;
            if is_new || read_plain(&path).is_some_and(|found| found == text) {
                return Ok(file);
            }
            number += 1;
            file = format!("{}-{number}.xml", wanted.trim_end_matches(".xml"));
        }
    }

    /// Writes a config file that lists only `rules`. Gives the file's path.
    pub fn write_config(&self, rules: &[Rule]) -> Result<PathBuf> {
        let text = xml::write_config(&entries(rules));
        fs::write(&self.config, text).with_context(|| cannot_write(&self.config))?;
        Ok(self.config.clone())
    }

    /// Takes the schedules that `rules` name from `drafts`, and lists them in place of the entries
    /// of an earlier run.
    pub fn publish(&self, rules: &[Rule], drafts: &Self) -> Result<Published> {
        let mut names = BTreeMap::new();
        for Rule { candidate, .. } in rules {
            if !names.contains_key(&candidate.file) {
                let text = fs::read_to_string(drafts.path.join(&candidate.file))?;
                names.insert(candidate.file.clone(), self.store(&candidate.file, &text)?);
            }
        }
        let (mut entries, place) = (entries(rules), self.place()?);
        for entry in &mut entries {
            entry.path = place.join(&names[&entry.path.display().to_string()]);
        }
        let listed = self.list(&entries).map_err(|error| {
            let (failed, unlisted) = (self.cannot_add(), xml::write_config(&entries));
            anyhow!(
                "{failed}: {error:#}\nThis run's schedules are saved. Its entries are:\n{unlisted}"
            )
        })?;
        let others = listed.iter().filter(|entry| !entries.contains(entry));
        Ok(Published {
            foreign: others.filter(|entry| self.is_for_kind(entry)).count(),
            renamed: Vec::from_iter(names.into_iter().filter(|(wanted, got)| wanted != got)),
        })
    }

    /// Puts `entries` into the config file, and gives all that it then has.
    fn list(&self, entries: &[ConfigEntry]) -> Result<Vec<ConfigEntry>> {
        if !self.config.exists() {
            files::create(&self.config, &xml::write_config(&[]))?;
        }
        // The file is read only now, since another run may have added to it while this one was timing.
        let _lock = ConfigLock::take(&self.config, LOCK_WAIT)?;
        let old = fs::read_to_string(&self.config)?;
        let new = xml::edit_config(&old, entries, |entry| self.is_own(entry))?;
        let listed = xml::read_config(&new)?.entries;
        files::replace(&self.config, &new)?;
        Ok(listed)
    }

    /// Whether an entry and its file are as an earlier run for these calls left them.
    fn is_own(&self, entry: &ConfigEntry) -> bool {
        let file = entry.file(&self.config);
        let name = file.file_name().unwrap_or_default().display().to_string();
        let is_named = name.starts_with(&self.prefix)
            && (entry.path == Path::new(&name)
                || self
                    .place()
                    .is_ok_and(|place| entry.path == place.join(&name)));
        let is_complete = entry.is_beside
            && entry.sizes.max.is_some()
            && entry.protocol.is_some()
            && entry.blocks.is_some();
        let is_gone = || (file.metadata()).is_err_and(|it| it.kind() == ErrorKind::NotFound);
        let is_as_written = |text: String| xml::read(&text).is_ok_and(|it| xml::write(&it) == text);
        is_named && is_complete && read_plain(&file).map_or_else(is_gone, is_as_written)
    }

    fn is_for_kind(&self, entry: &ConfigEntry) -> bool {
        let (file, kind) = (entry.file(&self.config), &self.kind);
        let loaded = file.is_file().then(|| algorithms::load(&file));
        loaded.and_then(Result::ok).is_some_and(|verified| {
            let schedule = verified.schedule();
            Operation::Collective(schedule.collective) == kind.operation
                && schedule.ranks() == kind.ranks
                && verified.root().is_none_or(|root| root.index() == kind.root)
        })
    }
}

/// The text of a regular file. Tune writes no links, and a pipe could keep it waiting.
fn read_plain(path: &Path) -> Option<String> {
    let is_plain = path.symlink_metadata().is_ok_and(|found| found.is_file());
    is_plain.then(|| fs::read_to_string(path).ok())?
}

/// The entries for `rules`. Neighbours that differ only in their sizes become one.
fn entries(rules: &[Rule]) -> Vec<ConfigEntry> {
    let mut entries: Vec<ConfigEntry> = Vec::new();
    for next in rules.iter().map(entry) {
        let continues = |last: &&mut ConfigEntry| {
            let sizes = next.sizes;
            last.sizes.max == sizes.min.checked_sub(1)
                && ConfigEntry {
                    sizes,
                    ..(*last).clone()
                } == next
        };
        match entries.last_mut().filter(continues) {
            Some(last) => last.sizes.max = next.sizes.max,
            None => entries.push(next),
        }
    }
    entries
}

fn entry(
    Rule {
        candidate, sizes, ..
    }: &Rule,
) -> ConfigEntry {
    ConfigEntry {
        path: candidate.file.clone().into(),
        is_beside: true,
        sizes: *sizes,
        protocol: Some(match candidate.protocol {
            Protocol::Ll => algorithms::Protocol::Ll,
            Protocol::Ll128 => algorithms::Protocol::Ll128,
            _ => algorithms::Protocol::Simple,
        }),
        is_direct: candidate.protocol == Protocol::Direct,
        blocks: Some(candidate.blocks),
    }
}

#[cfg(test)]
mod tests;
