//! The files that commands write. None replaces an input or a schedule, or is left half written.
//!
//! A command makes one [`Outputs`], claims every path from it before any long work, and calls
//! [`Output::write`] with each file's whole text. Until then the old file stays as it is.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::iter;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use oxccl::algorithms::printable;
use oxccl::{ScheduleSource, Settings};
use tempfile::NamedTempFile;

use super::in_place;
use crate::harness::schedule::is_stdin;
use crate::launch::is_leader;

/// The most symbolic links in a row, as in Linux.
const MOST_LINKS: usize = 40;
/// How far into a file a schedule's first tag is looked for.
const SEARCHED_BYTES: u64 = 1 << 20;

/// What one run reads, and the paths that it has claimed so far.
#[derive(Default)]
pub struct Outputs {
    inputs: Vec<PathBuf>,
    /// Folders in which every file is read as a schedule.
    schedule_folders: Vec<PathBuf>,
    claimed: Vec<PathBuf>,
    /// The files of `-J` and of `compare --html`, if this process writes them.
    pub report: Option<Output>,
    pub page: Option<Output>,
}

/// A path that may be written.
pub struct Output {
    path: PathBuf,
    /// Set for a pipe, a device or an inherited descriptor, which cannot be replaced.
    stream: Option<File>,
}

impl Outputs {
    /// For a run that reads `inputs`: the files on its command line.
    pub fn new(inputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        let file = |path: &Path| match is_stdin(path) {
            true => "/dev/stdin".into(),
            false => path.into(),
        };
        Self {
            inputs: Vec::from_iter(inputs.into_iter().map(|path| file(path.as_ref()))),
            ..Self::default()
        }
    }

    /// Adds the files that `settings` name or come from, and keeps their log off this run's inputs.
    pub fn with_settings(mut self, settings: &mut Settings) -> Self {
        settings.add_inputs(self.inputs);
        self.inputs = settings.inputs();
        for source in &settings.schedules {
            if let ScheduleSource::Directory(path) = source {
                self.schedule_folders.push(path.clone());
            }
        }
        self
    }

    /// Checks that `path` can and may be written, and changes nothing on disk.
    pub fn claim(&mut self, path: &Path) -> Result<Output> {
        let stream = self.admit(path).with_context(|| cannot_write(path))?;
        let path = path.to_owned();
        Ok(Output { path, stream })
    }

    /// As [`Self::claim`], for an optional file that only the first process writes.
    pub fn claim_in_leader(&mut self, path: Option<&Path>) -> Result<Option<Output>> {
        let path = path.filter(|_| is_leader());
        path.map(|path| self.claim(path)).transpose()
    }

    /// Keeps later claims off a file that the run changes by other means.
    pub fn reserve(&mut self, path: &Path) -> io::Result<()> {
        self.claimed.push(target(path)?);
        Ok(())
    }

    fn admit(&mut self, path: &Path) -> Result<Option<File>> {
        let old = fs::metadata(path).ok();
        if let Some(old) = old.as_ref().filter(|old| !old.file_type().is_char_device()) {
            for input in &self.inputs {
                let name = printable(input.display());
                ensure!(!is_at(old, input), "it is {name}, which this run reads");
            }
        }
        ensure_replaceable(path)?;
        if let Some(stream) = old.and_then(|old| open_stream(path, &old)) {
            return Ok(Some(stream?));
        }
        let target = target(path)?;
        ensure!(
            !self.claimed.contains(&target),
            "another output of this run goes there"
        );
        let folder = fs::metadata(folder_of(&target))?;
        ensure!(
            !self.schedule_folders.iter().any(|it| is_at(&folder, it)),
            "every file in MSCCL_ALGO_DIR is read as a schedule"
        );
        ensure_writable(&target)?;
        self.claimed.push(target);
        Ok(None)
    }
}

impl Output {
    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes `text` all that the file holds. A stream gets it after what it has had.
    pub fn write(&self, text: &str) -> Result<()> {
        let write = || match self.stream.as_ref() {
            Some(mut stream) => Ok(stream.write_all(text.as_bytes())?),
            None => {
                // The check is repeated, since a run can take hours.
                ensure_replaceable(&self.path)?;
                anyhow::Ok(replace(&self.path, text)?)
            }
        };
        write().with_context(|| cannot_write(&self.path))
    }
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", printable(path.display()))
}

/// Puts `text` at `path`, whatever is there. Symbolic links, mode and owner stay.
pub fn replace(path: &Path, text: &str) -> io::Result<()> {
    let target = target(path)?;
    let old = fs::metadata(&target).ok();
    let by_renaming = || {
        let mut draft = draft_for(&target)?;
        if let Some(old) = &old {
            // Only root may give a file away, and only a member may give it to a group.
            let _ = fchown(&draft, None, Some(old.gid()));
            let _ = fchown(&draft, Some(old.uid()), None);
            draft.as_file().set_permissions(old.permissions())?;
        }
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(&target)?;
        io::Result::Ok(())
    };
    by_renaming().or_else(|error| match error.kind() {
        // The file is a mount point, as in a container, or its folder is not ours to change.
        ErrorKind::ResourceBusy | ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem
            if old.is_some() =>
        {
            in_place::rewrite(&target, text)
        }
        _ => Err(error),
    })
}

/// Puts `text` at `path` in one step, unless a file is there. Says whether it did.
pub fn create(path: &Path, text: &str) -> io::Result<bool> {
    let target = target(path)?;
    let mut draft = draft_for(&target)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(&target) {
        Ok(_) => Ok(true),
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(failure) => Err(failure.error),
    }
}

/// Fails where [`replace`] would, and for a file that its mode protects.
pub fn ensure_writable(path: &Path) -> io::Result<()> {
    match File::options().write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => draft_for(&target(path)?).map(drop),
        opened => opened.map(drop),
    }
}

/// A temporary file beside `target`. It is hidden, so that no reader takes it for a schedule.
fn draft_for(target: &Path) -> io::Result<NamedTempFile> {
    let folder = folder_of(target);
    (tempfile::Builder::new().prefix(".oxccl-"))
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
        // The error loses the temporary file's name, which means nothing to the user.
        .map_err(|error| error.kind().into())
}

fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(".".as_ref())
}

/// `path`, and then what each symbolic link points at.
fn links(path: &Path) -> impl Iterator<Item = PathBuf> {
    let next = |link: &PathBuf| Some(folder_of(link).join(fs::read_link(link).ok()?));
    iter::successors(Some(path.to_owned()), next).take(MOST_LINKS)
}

/// The canonical path of a file that need not exist yet.
pub fn target(path: &Path) -> io::Result<PathBuf> {
    match fs::canonicalize(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let last = links(path).last().unwrap_or_default();
            let names_folder = last.as_os_str().as_encoded_bytes().ends_with(b"/");
            let name = last.file_name().filter(|_| !names_folder).ok_or(error)?;
            Ok(fs::canonicalize(folder_of(&last))?.join(name))
        }
        found => found,
    }
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}

pub fn is_at(file: &Metadata, path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| is_same(file, &found))
}

/// Opens `path` if others write to it or read from it through a descriptor.
fn open_stream(path: &Path, found: &Metadata) -> Option<io::Result<File>> {
    // A second open of a redirected stream would have its own offset, and overwrite the table.
    let standard = [
        io::stdout().as_fd().try_clone_to_owned(),
        io::stderr().as_fd().try_clone_to_owned(),
    ];
    let mut standard = standard.into_iter().flatten().map(File::from);
    let own = standard.find(|stream| stream.metadata().is_ok_and(|it| is_same(found, &it)));
    let is_descriptor =
        |link: PathBuf| fs::canonicalize(folder_of(&link)).is_ok_and(|it| it.starts_with("/proc"));
    let is_stream = !found.is_file() || links(path).any(is_descriptor);
    (own.map(Ok)).or_else(|| is_stream.then(|| File::options().append(true).open(path)))
}

/// Fails if `path` starts like a kind of file that runs read, even one that does not parse.
fn ensure_replaceable(path: &Path) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    let mut start = Vec::new();
    (File::open(path)?.take(SEARCHED_BYTES)).read_to_end(&mut start)?;
    // Only the loader knows where it finds a plugin, NCCL or NVRTC.
    ensure!(
        !start.starts_with(b"\x7fELF"),
        "it holds a program or library"
    );
    // This drops blanks, a byte order mark, and the zero bytes of UTF-16.
    start.retain(|byte| byte.is_ascii_graphic() || *byte == b'\n');
    start.make_ascii_lowercase();
    let has_blocks = String::from_utf8_lossy(&start).contains("\"threadblocks\":");
    ensure!(!has_blocks, "it holds a plan");
    for piece in start.split(|byte| b"\n>".contains(byte)) {
        ensure!(!piece.starts_with(b"<algo"), "it holds a schedule");
        ensure!(!piece.starts_with(b"<system"), "it holds a topology");
        ensure!(
            !piece.starts_with(b"<msccl_algos"),
            "it holds a config file"
        );
    }
    Ok(())
}
