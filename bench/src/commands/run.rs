//! `oxccl run`: starts a program with our `libnccl.so` in place of NCCL.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use libloading::os::unix::Library;

use crate::cli::Status;
use crate::harness::nccl;
use crate::launch::Invocation;

/// Where the library lies, seen from the command's folder: as cargo installs it, and as copied by
/// hand, which may be left from an earlier release.
const PLACES: [&str; 3] = ["libnccl-oxccl", "libnccl.so", "../lib/libnccl.so"];
const HOW_TO_GET: &str = "Name one with --library. In oxccl's source, `cargo build --release` makes \
    target/release/libnccl.so";

#[derive(clap::Args)]
pub struct Run {
    /// oxccl's libnccl.so [default: the one that was installed with this command]
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// The canonical `path`, if it can be preloaded. Otherwise the loader would only warn, and the
/// program would run on NCCL.
fn checked(path: &Path) -> Result<PathBuf> {
    let whole = path.canonicalize()?;
    let text = whole.as_os_str().as_encoded_bytes();
    ensure!(
        !text.contains(&b' ') && !text.contains(&b':'),
        "LD_PRELOAD cannot hold a path with a space or a colon, so copy the file elsewhere"
    );
    // SAFETY: the user is about to run a program with this library.
    let library = unsafe { Library::new(&whole) }?;
    ensure!(nccl::is_ours(&library), "it is not oxccl's");
    Ok(whole)
}

impl Run {
    fn library(&self) -> Result<PathBuf> {
        let installed = Invocation::current().library.as_ref();
        let candidates = match self.library.as_ref().or(installed) {
            Some(path) => vec![path.clone()],
            None => {
                let program = env::current_exe()?;
                PLACES.map(|place| program.with_file_name(place)).into()
            }
        };
        let mut reasons = String::new();
        for path in candidates {
            match checked(&path) {
                Ok(library) => return Ok(library),
                Err(reason) => reasons += &format!("\n  {}: {reason:#}", path.display()),
            }
        }
        Err(anyhow!(
            "run needs oxccl's libnccl.so{reasons}\n{HOW_TO_GET}"
        ))
    }

    /// Replaces this process with the program, so it returns only on failure.
    pub fn run(&self) -> Result<Status> {
        // PyTorch's wheel ignores LD_LIBRARY_PATH. A library that is loaded answers to its SONAME.
        let mut preload = self.library()?.into_os_string();
        if let Some(others) = env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
            preload.extend([":".into(), others]);
        }
        let (program, arguments) = self.command.split_first().context("no command")?;
        let error = (Command::new(program).args(arguments))
            .env("LD_PRELOAD", preload)
            .exec();
        Err(error).with_context(|| format!("cannot run {}", program.display()))
    }
}
