//! Makes runs take turns at a config file.
//!
//! Some cluster file systems refuse `flock`, or keep it within one node, so a run also creates a
//! lock file. `flock` alone serves a config file whose folder cannot be written.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{Flock, FlockArg};
use oxccl::algorithms::printable;
use tempfile::TempPath;

use crate::output::files::{self, cannot_write};

const POLL: Duration = Duration::from_millis(10);

/// Both locks. The file is removed first, so the next holder of the `flock` need not wait for it.
pub struct ConfigLock {
    _file: Option<TempPath>,
    _flock: Option<Flock<File>>,
}

impl ConfigLock {
    /// Waits until no other run is changing `config`, and at most `limit` for its lock file.
    pub fn take(config: &Path, limit: Duration) -> Result<Self> {
        let (flock, start) = (flock(config)?, Instant::now());
        let target = files::target(config)?;
        let name = format!(".{}.lock", target.file_name().unwrap_or_default().display());
        let path = target.with_file_name(name);
        let file = loop {
            match File::create_new(&path) {
                Ok(_) => break Some(TempPath::try_from_path(path)?),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => thread::sleep(POLL),
                Err(_) if flock.is_some() => break None,
                Err(error) => return Err(error).with_context(|| cannot_write(&path)),
            }
            let path = printable(path.display());
            ensure!(
                start.elapsed() < limit,
                "another run holds {path}; remove it if that run has ended"
            );
        };
        Ok(Self {
            _file: file,
            _flock: flock,
        })
    }
}

fn flock(config: &Path) -> io::Result<Option<Flock<File>>> {
    loop {
        // NFS locks only what is open for writing.
        let file = File::options().write(true).open(config)?;
        let Ok(lock) = Flock::lock(file, FlockArg::LockExclusive) else {
            return Ok(None);
        };
        // The run that was waited for has put a new file in this one's place.
        if files::is_at(&lock.metadata()?, config) {
            return Ok(Some(lock));
        }
    }
}
