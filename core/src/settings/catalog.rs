//! Loads and verifies the schedules that the settings name.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use oxccl_algorithms::{Finding, Protocol, Refusal, SizeRange, Verified, printable, xml};

use super::logging::warn_once;

/// A place that schedules are loaded from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum ScheduleSource {
    /// One MSCCL XML file or MSCCL++ plan, for the sizes it names.
    File(PathBuf),
    /// An `MSCCL_CONFIG` file, which lists schedule files with their sizes and protocols.
    Config(PathBuf),
    /// Every file in a directory, in order of name.
    Directory(PathBuf),
    /// A schedule that the program has verified itself.
    Given {
        /// What reports call it.
        name: String,
        /// The schedule.
        schedule: Arc<Verified>,
        /// The call sizes it serves, in place of its own.
        sizes: SizeRange,
    },
}

/// A verified schedule, with the sizes and the protocol that it is loaded for.
#[derive(Clone, Debug)]
pub(crate) struct CatalogEntry {
    /// The file's name, without its directory.
    pub name: String,
    pub schedule: Arc<Verified>,
    pub sizes: SizeRange,
    /// The file's own protocol, unless an `MSCCL_CONFIG` entry names another.
    pub protocol: Protocol,
    pub pin: Option<Pin>,
}

impl CatalogEntry {
    pub(crate) fn new(name: impl Display, schedule: Arc<Verified>, sizes: SizeRange) -> Self {
        Self {
            name: printable(name),
            protocol: schedule.schedule().protocol,
            schedule,
            sizes,
            pin: None,
        }
    }
}

/// The protocol and block count that an `MSCCL_CONFIG` entry fixes.
pub(crate) type Pin = (crate::Protocol, u32);

/// Why the schedules that the settings name could not be loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CatalogError {
    /// A schedule file is unreadable or wrong.
    #[error("schedule {} is refused ({}):\n{refusal}", printable(path.display()), refusal.verdict())]
    #[non_exhaustive]
    Refused {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        refusal: Refusal,
    },
    /// A directory is unreadable.
    #[error("cannot read the schedules listed in {}: {cause}", printable(path.display()))]
    #[non_exhaustive]
    Unreadable {
        /// The directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// An `MSCCL_CONFIG` file is unreadable or malformed.
    #[error("MSCCL_CONFIG file {} is refused:\n{cause}", printable(path.display()))]
    #[non_exhaustive]
    Config {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: xml::ReadError,
    },
}

/// What `derive` makes of each entry's schedule. Entries that share a schedule share one call.
pub(crate) fn once_for_each<T: Clone>(
    entries: &[CatalogEntry],
    derive: impl Fn(&Verified) -> T,
) -> Vec<T> {
    let mut known = HashMap::new();
    let of = |CatalogEntry { schedule, .. }: &CatalogEntry| {
        let derived = known.entry(Arc::as_ptr(schedule));
        derived.or_insert_with(|| derive(schedule)).clone()
    };
    entries.iter().map(of).collect()
}

/// Loads every schedule of every source, in order of precedence.
pub(crate) fn load(sources: &[ScheduleSource]) -> Result<Vec<CatalogEntry>, CatalogError> {
    let mut loaded = Vec::new();
    for source in sources {
        match source {
            ScheduleSource::File(path) => loaded.push(load_file(path)?),
            ScheduleSource::Config(path) => loaded.extend(load_config(path)?),
            ScheduleSource::Directory(path) => loaded.extend(load_directory(path)?),
            ScheduleSource::Given {
                name,
                schedule,
                sizes,
            } => loaded.push(CatalogEntry::new(name, schedule.clone(), *sizes)),
        }
    }
    Ok(loaded)
}

fn load_file(path: &Path) -> Result<CatalogEntry, CatalogError> {
    let verified = oxccl_algorithms::load(path).map_err(|refusal| CatalogError::Refused {
        path: path.to_owned(),
        refusal,
    })?;
    warn_of(verified.remarks());
    let name = path.file_name().unwrap_or(path.as_os_str());
    let sizes = verified.schedule().sizes;
    Ok(CatalogEntry::new(name.display(), verified.into(), sizes))
}

fn load_config(path: &Path) -> Result<Vec<CatalogEntry>, CatalogError> {
    let config = xml::read_config_file(path).map_err(|cause| CatalogError::Config {
        path: path.to_owned(),
        cause,
    })?;
    warn_of(&config.remarks);
    warn_if_empty(&config.entries, path);
    // A tuned config names one file for many ranges of sizes.
    let mut files = HashMap::<PathBuf, CatalogEntry>::new();
    let load_entry = |entry: xml::ConfigEntry| {
        let file = match files.entry(entry.file(path)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let file = load_file(new.key())?;
                new.insert(file).clone()
            }
        };
        let protocol = entry.protocol.unwrap_or(file.protocol);
        let pinned = if entry.is_direct {
            crate::Protocol::Direct
        } else {
            protocol.into()
        };
        Ok(CatalogEntry {
            sizes: entry.sizes,
            protocol,
            pin: entry.blocks.map(|blocks| (pinned, blocks)),
            ..file
        })
    };
    config.entries.into_iter().map(load_entry).collect()
}

fn load_directory(path: &Path) -> Result<Vec<CatalogEntry>, CatalogError> {
    let mut files = Vec::new();
    for entry in fs::read_dir(path).map_err(unreadable(path))? {
        let entry = entry.map_err(unreadable(path))?;
        // Editors and volume mounts leave hidden files beside the real ones.
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if !is_hidden && !entry.path().is_dir() {
            files.push(entry.path());
        }
    }
    files.sort();
    warn_if_empty(&files, path);
    files.iter().map(|file| load_file(file)).collect()
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> CatalogError {
    |cause| CatalogError::Unreadable {
        path: path.to_owned(),
        cause,
    }
}

/// Every communicator of a process loads the same files, so each remark is logged once.
fn warn_of(remarks: &[Finding]) {
    remarks.iter().for_each(|it| warn_once(&it.to_string()));
}

fn warn_if_empty<T>(found: &[T], source: &Path) {
    if found.is_empty() {
        log::warn!(target: "oxccl::init", "{} holds no schedule", printable(source.display()));
    }
}

#[cfg(test)]
mod tests {
    use oxccl_algorithms::{Algorithm, Collective, Request};

    use super::*;

    const OWN_SIZES: SizeRange = SizeRange {
        min: 64,
        max: Some(4096),
    };

    fn write_ring(dir: &Path, name: &str) -> PathBuf {
        let request = Request::new(Collective::AllReduce, 2);
        let mut schedule = Algorithm::Ring.generate(&request).unwrap();
        schedule.sizes = OWN_SIZES;
        schedule.protocol = Protocol::Ll128;
        let path = dir.join(name);
        fs::write(&path, xml::write(&schedule)).unwrap();
        path
    }

    #[test]
    fn sources_keep_their_order_and_a_directory_goes_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let [last, _, _] = ["c.xml", "a.xml", "b"].map(|name| write_ring(dir.path(), name));
        fs::write(dir.path().join(".a.xml.swp"), "not XML").unwrap();
        fs::create_dir(dir.path().join("old")).unwrap();
        let sources = [
            ScheduleSource::File(last),
            ScheduleSource::Directory(dir.path().to_owned()),
        ];
        let loaded = load(&sources).unwrap();
        let names: Vec<_> = loaded.iter().map(|each| &each.name).collect();
        assert_eq!(names, ["c.xml", "a.xml", "b", "c.xml"]);
        assert_eq!(loaded[0].sizes, OWN_SIZES);
        assert_eq!(loaded[0].schedule.schedule().ranks(), 2);
    }

    #[test]
    fn a_config_entry_replaces_sizes_and_protocol() {
        let dir = tempfile::tempdir().unwrap();
        let ring = write_ring(dir.path(), "ring.xml").display().to_string();
        let config = dir.path().join("config.xml");
        let text = format!(
            r#"<msccl_algos>
                 <load path="{ring}" minbytes="8" maxbytes="1024" proto="LL"/>
                 <load path="{ring}"/>
               </msccl_algos>"#
        );
        fs::write(&config, text).unwrap();
        let loaded = load(&[ScheduleSource::Config(config)]).unwrap();
        let fields = |each: &CatalogEntry| (each.sizes.min, each.sizes.max, each.protocol);
        assert_eq!(
            loaded.iter().map(fields).collect::<Vec<_>>(),
            [(8, Some(1023), Protocol::Ll), (0, None, Protocol::Ll128)]
        );
        let derived = std::cell::Cell::new(0);
        let counts = once_for_each(&loaded, |_| derived.replace(derived.get() + 1));
        assert_eq!(counts, [0, 0], "the file is loaded once");
    }

    #[test]
    fn a_source_that_cannot_be_used_is_an_error_that_names_it() {
        let dir = tempfile::tempdir().unwrap();
        let [absent, broken] = ["absent", "broken.xml"].map(|name| dir.path().join(name));
        fs::write(&broken, "<algo").unwrap();
        for (source, culprit) in [
            (ScheduleSource::File(absent.clone()), "absent"),
            (ScheduleSource::Config(absent.clone()), "absent"),
            (ScheduleSource::Directory(absent), "absent"),
            (ScheduleSource::File(broken.clone()), "broken.xml"),
            (ScheduleSource::Config(broken), "broken.xml"),
            (ScheduleSource::Directory(dir.path().into()), "broken.xml"),
        ] {
            let message = load(&[source]).unwrap_err().to_string();
            assert!(message.contains(culprit), "{message}");
        }
    }
}
