//! What `doctor` has to say on one topic.

use std::fmt::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Ok,
    /// Something that only some uses need is absent.
    Note,
    Problem,
}

#[derive(Debug)]
pub struct Observation {
    pub severity: Severity,
    pub text: String,
    pub remedy: Option<String>,
}

impl Observation {
    pub fn ok(text: impl Display) -> Self {
        Self::new(Severity::Ok, text, None)
    }

    pub fn note(text: impl Display, remedy: impl Display) -> Self {
        Self::new(Severity::Note, text, Some(remedy.to_string()))
    }

    pub fn problem(text: impl Display, remedy: impl Display) -> Self {
        Self::new(Severity::Problem, text, Some(remedy.to_string()))
    }

    fn new(severity: Severity, text: impl Display, remedy: Option<String>) -> Self {
        Self {
            severity,
            text: text.to_string(),
            remedy,
        }
    }
}
