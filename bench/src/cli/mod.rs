//! Flags and variables, and their parsers.

pub mod grouping;
pub mod lenient;
pub mod options;
pub mod parse;
pub mod traffic;
