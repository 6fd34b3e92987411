//! Loads the schedules that commands are given: files, `-` for standard input, and built-ins' names.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use oxccl::Collective;
use oxccl::algorithms::{Algorithm, Refusal, Verdict, Verified, printable, tools, xml};

use crate::launch::is_leader;

/// The most ranks that `emit` and `show` compile, since a plan's tables grow with the square of the
/// ranks.
pub const PLANNED_RANKS: usize = 1024;

/// A schedule on a command line that also takes the names of built-ins.
#[derive(Clone)]
pub struct Given {
    /// As it was typed.
    pub word: PathBuf,
    pub source: Source,
}

#[derive(Clone)]
pub enum Source {
    /// The command lays it out for its own collective and ranks.
    BuiltIn(Algorithm),
    /// A file, or standard input.
    File(Arc<Verified>),
}

impl Given {
    /// Loads each of `words`. A file goes before a built-in of the same name.
    pub fn all(words: &[PathBuf]) -> Result<Vec<Self>> {
        ensure_one_stdin(words)?;
        words.iter().map(|word| Self::new(word)).collect()
    }

    fn new(word: &Path) -> Result<Self> {
        let source = match built_in(word) {
            Some(algorithm) => Source::BuiltIn(algorithm),
            None => Source::File(Arc::new(accept(verify(word)).map_err(|refusal| {
                let is_bare = !word.to_string_lossy().contains(['.', '/']);
                let text = refused(word, &refusal);
                match is_bare && refusal.verdict() == Verdict::Unreadable {
                    true => anyhow!("{text}\n  Nor is it a built-in: {}", names(|_| true)),
                    false => anyhow!(text),
                }
            })?)),
        };
        let word = word.into();
        Ok(Self { word, source })
    }

    pub fn file(&self) -> Option<&Arc<Verified>> {
        match &self.source {
            Source::File(verified) => Some(verified),
            Source::BuiltIn(_) => None,
        }
    }

    /// A short name, without folders.
    pub fn name(&self) -> &Path {
        match self.source {
            Source::BuiltIn(algorithm) => algorithm.name().as_ref(),
            Source::File(_) if is_stdin(&self.word) => "stdin".as_ref(),
            Source::File(_) => self.word.file_name().unwrap_or_default().as_ref(),
        }
    }

    pub fn ensure_serves(&self, wanted: Collective) -> Result<()> {
        match &self.source {
            Source::File(verified) => {
                let (file, own) = (self.word.display(), verified.schedule().collective);
                let file = printable(file);
                ensure!(
                    own == wanted,
                    "{file} is a schedule for {own}, not {wanted}"
                );
            }
            Source::BuiltIn(_) if wanted == Collective::Custom => {
                return Err(anyhow!("no built-in serves custom: give a file"));
            }
            Source::BuiltIn(algorithm) => ensure!(
                algorithm.serves(wanted),
                "{algorithm} does not serve {wanted}. These do: {}",
                names(|other| other.serves(wanted))
            ),
        }
        Ok(())
    }
}

fn built_in(word: &Path) -> Option<Algorithm> {
    let is_file = word.exists() && !word.is_dir();
    word.to_str()?.parse().ok().filter(|_| !is_file)
}

fn names(is_wanted: impl FnMut(&Algorithm) -> bool) -> String {
    let wanted = Algorithm::ALL.into_iter().filter(is_wanted);
    Vec::from_iter(wanted.map(Algorithm::name)).join(", ")
}

pub fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

pub fn ensure_one_stdin(paths: &[PathBuf]) -> Result<()> {
    let count = paths.iter().filter(|path| is_stdin(path)).count();
    ensure!(
        count <= 1,
        "standard input holds one schedule: give `-` once"
    );
    Ok(())
}

/// Reads a file, or standard input, without verifying it.
pub fn read(path: &Path) -> Result<xml::Reading, Refusal> {
    match is_stdin(path) {
        true => tools::read_from(io::stdin().lock()),
        false => tools::read_path(path),
    }
}

/// The verifier's outcome for a file, or for standard input.
pub fn verify(path: &Path) -> Result<Verified, Refusal> {
    tools::verify_file(read(path), path)
}

/// Reads and verifies a schedule that a command cannot do without.
pub fn load(path: &Path) -> Result<Verified> {
    accept(verify(path)).map_err(|refusal| anyhow!(refused(path, &refusal)))
}

/// Warns of what a file holds in vain.
fn accept(outcome: Result<Verified, Refusal>) -> Result<Verified, Refusal> {
    let remarks = outcome.iter().flat_map(Verified::remarks);
    for remark in remarks.filter(|_| is_leader()) {
        warn!("warning: {remark}");
    }
    outcome
}

/// The line with the verdict, and the explanation.
pub fn refused(path: &Path, refusal: &Refusal) -> String {
    let mut explanation = refusal.to_string();
    if let Some(algorithm) = built_in(path) {
        explanation += &format!(
            "\nFor the built-in, pipe `oxccl gen {algorithm} COLLECTIVE --ranks N` into `-`"
        );
    }
    format!(
        "{}: {}\n{}",
        printable(path.display()),
        refusal.verdict(),
        indented(&explanation)
    )
}

/// `text` as it stands below a verdict.
pub fn indented(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(|line| format!("  {line}")).collect();
    lines.join("\n")
}
