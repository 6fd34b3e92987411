//! Diagnostics: why a text or a schedule is not accepted.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::ir::{Location, Placement, Rank};

/// The kind of fault. A schedule with several gets the first of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// It breaks the format, names something that does not exist, or is beyond the limits.
    Malformed,
    /// It cannot finish, however deep the FIFOs are.
    Deadlock,
    /// An output depends on the timing of two steps.
    Race,
    /// An output is wrong, or an out-of-place run changes its input.
    WrongResult,
    /// The file is missing, or the system will not let it be read. Nothing is known of its content.
    Unreadable,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Malformed => "malformed",
            Self::Deadlock => "deadlock",
            Self::Race => "race",
            Self::WrongResult => "wrong-result",
            Self::Unreadable => "unreadable",
        })
    }
}

/// One line about a schedule, shown after its file and line where those are known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    path: Option<PathBuf>,
    line: u32,
    pub(crate) text: String,
}

impl Finding {
    /// A finding at `line`, where 0 means no line.
    pub(crate) fn new(line: u32, text: impl Into<String>) -> Self {
        Self {
            path: None,
            line,
            text: text.into(),
        }
    }

    /// The line of the file that it is about, if there is one.
    pub fn line(&self) -> Option<u32> {
        (self.line > 0).then_some(self.line)
    }

    /// What it says.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The same, for a reader who knows which file it is about.
    #[doc(hidden)]
    pub fn without_path(&self) -> Self {
        Self::new(self.line, self.text.clone())
    }

    pub(crate) fn place_in(findings: &mut [Self], path: &Path) {
        for finding in findings {
            finding.path = Some(path.to_owned());
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.path, self.line) {
            (Some(path), 0) => write!(f, "{}: ", printable(path.display()))?,
            (Some(path), line) => write!(f, "{}:{line}: ", printable(path.display()))?,
            (None, 0) => {}
            (None, line) => write!(f, "line {line}: ")?,
        }
        f.write_str(&printable(&self.text))
    }
}

/// What one fault is about. Steps are numbered through by rank, block and position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Culprit {
    /// The step at fault.
    pub step: Option<u32>,
    /// The step that it waits for or races with.
    pub other: Option<u32>,
    /// The chunk that ends up wrong.
    pub chunk: Option<(Rank, Location)>,
    /// The placement in which it shows, where that matters.
    pub placement: Option<Placement>,
}

impl Culprit {
    pub(crate) fn steps(step: u32, other: Option<u32>) -> Self {
        Self {
            step: Some(step),
            other,
            ..Self::default()
        }
    }
}

/// A verdict and its explanation. It displays the explanation, one finding a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub(crate) verdict: Verdict,
    pub(crate) findings: Vec<Finding>,
    culprits: Vec<Culprit>,
}

impl Refusal {
    pub(crate) fn malformed(line: u32, text: impl Into<String>) -> Self {
        Self {
            verdict: Verdict::Malformed,
            findings: vec![Finding::new(line, text)],
            culprits: Vec::new(),
        }
    }

    /// The kind of fault.
    pub fn verdict(&self) -> Verdict {
        self.verdict
    }

    /// The lines of the explanation.
    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }

    /// What the first findings are about, in their order, and then the faults that they only count.
    #[doc(hidden)]
    pub fn culprits(&self) -> &[Culprit] {
        &self.culprits
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.findings.iter().map(Finding::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl std::error::Error for Refusal {}

/// Collects faults of one kind, describing the first few and counting the rest.
#[derive(Default)]
pub(crate) struct Faults {
    described: Vec<Finding>,
    culprits: Vec<Culprit>,
    total: usize,
}

impl Faults {
    const DESCRIBED: usize = 8;
    const CULPRITS: usize = 1 << 16;

    pub fn add(&mut self, culprit: Culprit, describe: impl FnOnce() -> Finding) {
        self.total += 1;
        if self.total <= Self::CULPRITS {
            self.culprits.push(culprit);
        }
        if self.total <= Self::DESCRIBED {
            self.described.push(describe());
        }
    }

    /// Refuses with `verdict` if there is any fault.
    pub fn refuse_as(mut self, verdict: Verdict) -> Result<(), Refusal> {
        if self.total == 0 {
            return Ok(());
        }
        if self.total > Self::DESCRIBED {
            let more = format!("and {} more", self.total - Self::DESCRIBED);
            self.described.push(Finding::new(0, more));
        }
        Err(Refusal {
            verdict,
            findings: self.described,
            culprits: self.culprits,
        })
    }
}

/// A number, and a noun that agrees with it.
#[doc(hidden)]
pub fn counted(number: usize, noun: &str) -> String {
    let stem = noun.strip_suffix('y');
    match stem.filter(|stem| !stem.ends_with(['a', 'e', 'o', 'u'])) {
        _ if number == 1 => format!("1 {noun}"),
        Some(stem) => format!("{number} {stem}ies"),
        None => format!("{number} {noun}s"),
    }
}

/// `text` with its control characters escaped, so that it can neither start a line of a log nor
/// command a terminal.
#[doc(hidden)]
pub fn printable(text: impl std::fmt::Display) -> String {
    let escape = |c: char| match c.is_control() {
        true => c.escape_default().to_string(),
        false => c.into(),
    };
    text.to_string().chars().map(escape).collect()
}
