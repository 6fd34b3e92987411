//! Tables, JSON, pages and charts.

pub mod chart;
pub mod comparison;
pub mod files;
pub mod html;
pub mod report;
pub mod trace;
pub mod units;
