//! What `doctor` has to say on one topic.

use std::fmt::Display;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ok,
    /// Something that only some uses need is absent.
    Note,
    Problem,
}

#[derive(Debug)]
pub struct Finding {
    pub verdict: Verdict,
    pub text: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn ok(text: impl Display) -> Self {
        Self::new(Verdict::Ok, text, None)
    }

    pub fn note(text: impl Display, remedy: impl Display) -> Self {
        Self::new(Verdict::Note, text, Some(remedy.to_string()))
    }

    pub fn problem(text: impl Display, remedy: impl Display) -> Self {
        Self::new(Verdict::Problem, text, Some(remedy.to_string()))
    }

    fn new(verdict: Verdict, text: impl Display, remedy: Option<String>) -> Self {
        Self {
            verdict,
            text: text.to_string(),
            remedy,
        }
    }
}
