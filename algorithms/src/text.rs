//! Text from a file, made safe to show.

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
