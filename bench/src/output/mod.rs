//! Tables, JSON, pages and charts, and the files that they go to.

pub mod chart;
pub mod columns;
pub mod comparison;
pub mod files;
pub mod html;
mod in_place;
pub mod link_use;
pub mod progress;
pub mod report;
pub mod trace;
pub mod units;
