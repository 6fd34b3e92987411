//! Cubins, or PTX in their place, on disk. The cache is disposable: a fault in it costs a compilation, never a result.
//!
//! An entry is a hash of its key and its cubin, then the cubin. It appears by a rename, so
//! processes that fill the cache at once never see each other's partial files.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use blake3::Hash;
use nix::errno::Errno;
use nix::fcntl::{Flock, FlockArg};

use crate::timeouts::{CACHE_LOCK, CACHE_LOCK_POLL};

fn path(folder: &Path, key: &Hash) -> PathBuf {
    folder.join(format!("{key}.cubin"))
}

fn checksum(key: &Hash, cubin: &[u8]) -> Hash {
    blake3::keyed_hash(key.as_bytes(), cubin)
}

/// The cubin stored under `key`, unless it is missing or damaged, or another user could have
/// written it. Root may, as when an image comes with a full cache.
pub(super) fn read(folder: &Path, key: &Hash) -> Option<Vec<u8>> {
    // Opening a pipe would wait.
    let flags = nix::libc::O_NONBLOCK;
    let mut file = (File::options().read(true).custom_flags(flags))
        .open(path(folder, key))
        .ok()?;
    let is_private = |it: &std::fs::Metadata| {
        it.is_file()
            && [0, nix::unistd::geteuid().as_raw()].contains(&it.uid())
            && it.mode() & 0o022 == 0
    };
    let mut entry = Vec::new();
    file.metadata().ok().filter(is_private)?;
    file.read_to_end(&mut entry).ok()?;
    let (stored, cubin) = entry.split_at_checked(blake3::OUT_LEN)?;
    (checksum(key, cubin) == *stored).then(|| cubin.to_vec())
}

/// A file lock on an entry that is being compiled, so that the ranks of a node do not all compile it.
pub(super) struct CompileLock(
    PathBuf,
    #[expect(dead_code, reason = "it holds the lock")] Flock<File>,
);

impl Drop for CompileLock {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Locks `key`, waiting for its holder. A caller that gets no lock compiles all the same.
pub(super) fn lock(folder: &Path, key: &Hash) -> Option<CompileLock> {
    create(folder).ok()?;
    let (path, start) = (folder.join(format!("{key}.lock")), Instant::now());
    let flags = nix::libc::O_NONBLOCK | nix::libc::O_NOFOLLOW;
    let mut options = File::options();
    options.append(true).create(true).mode(0o600);
    let mut file = options.custom_flags(flags).open(&path).ok()?;
    loop {
        file = match Flock::lock(file, FlockArg::LockExclusiveNonblock) {
            Ok(lock) => return Some(CompileLock(path, lock)),
            Err((file, Errno::EWOULDBLOCK)) if start.elapsed() < CACHE_LOCK => file,
            Err(_) => return None,
        };
        std::thread::sleep(CACHE_LOCK_POLL);
    }
}

fn create(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Stores a cubin. A folder that cannot be written costs one warning.
pub(super) fn keep(folder: &Path, key: &Hash, cubin: &[u8]) {
    static WARNING: std::sync::Once = std::sync::Once::new();
    if let Err(error) = write(folder, key, cubin) {
        let folder = folder.display();
        WARNING.call_once(|| {
            log::warn!(target: "oxccl::init", "cannot keep compiled kernels in {folder} (OXCCL_CACHE_DIR): {error}");
        });
    }
}

fn write(folder: &Path, key: &Hash, cubin: &[u8]) -> io::Result<()> {
    create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(checksum(key, cubin).as_bytes())?;
    file.write_all(cubin)?;
    file.persist(path(folder, key))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn entries_are_private_and_others_are_not_trusted() {
        let parent = tempfile::tempdir().unwrap();
        let (folder, key) = (parent.path().join("new"), blake3::hash(b"source"));
        write(&folder, &key, b"machine code").unwrap();
        let entry = path(&folder, &key);
        for private in [&folder, &entry] {
            assert_eq!(fs::metadata(private).unwrap().mode() & 0o077, 0);
        }
        fs::set_permissions(&entry, fs::Permissions::from_mode(0o602)).unwrap();
        assert_eq!(read(&folder, &key), None);
    }

    #[test]
    fn a_damaged_entry_is_a_miss_and_can_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, key) = (folder.path(), blake3::hash(b"source"));
        assert_eq!(read(folder, &key), None);
        write(folder, &key, b"machine code").unwrap();
        let whole = fs::read(path(folder, &key)).unwrap();
        let mut flipped = whole.clone();
        *flipped.last_mut().unwrap() ^= 1;
        for damaged in [
            &whole[..0],
            &whole[..20],
            &whole[..whole.len() - 1],
            &flipped,
        ] {
            fs::write(path(folder, &key), damaged).unwrap();
            assert_eq!(read(folder, &key), None);
        }
        write(folder, &key, b"machine code").unwrap();
        assert_eq!(read(folder, &key).unwrap(), b"machine code");
    }

    #[test]
    fn only_the_first_of_several_compiles_and_no_lock_is_left() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, key) = (folder.path().join("new"), blake3::hash(b"source"));
        let compile = || {
            let _lock = lock(&folder, &key).unwrap();
            let is_missing = read(&folder, &key).is_none();
            std::thread::sleep(2 * CACHE_LOCK_POLL);
            is_missing && write(&folder, &key, b"machine code").is_ok()
        };
        let compiled = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(compile))
                .map(|it| it.join().unwrap())
        });
        assert_eq!(compiled.iter().filter(|&&it| it).count(), 1);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }

    #[test]
    fn an_entry_under_another_name_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, key, other) = (folder.path(), blake3::hash(b"a"), blake3::hash(b"b"));
        write(folder, &key, b"machine code").unwrap();
        fs::rename(path(folder, &key), path(folder, &other)).unwrap();
        assert_eq!(read(folder, &other), None);
    }

    #[test]
    fn concurrent_writers_never_show_a_partial_entry() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, key) = (folder.path().join("new"), blake3::hash(b"source"));
        let cubin = vec![7; 1 << 18];
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for _ in 0..10 {
                        write(&folder, &key, &cubin).unwrap();
                        assert!(read(&folder, &key).is_some_and(|read| read == cubin));
                    }
                });
            }
        });
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
