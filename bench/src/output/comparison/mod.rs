//! The page and the means of `compare`.

pub mod page;
pub mod ratios;
pub mod setup;
