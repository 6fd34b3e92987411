//! The loaded schedules that did not serve every row, and why.

use std::collections::BTreeMap;

use anyhow::Result;
use oxccl::Choice;
use serde::Serialize;
use serde_json::{Value, json};

use crate::output::columns::comment;

/// Different reasons printed for one schedule.
const REASONS_SHOWN: usize = 3;

/// The schedules that were passed over, by name.
#[derive(Default)]
pub struct UnusedSchedules(BTreeMap<String, Unserved>);

/// The rows that one schedule did not serve, with the keys of the JSON report.
#[derive(Serialize)]
struct Unserved {
    schedule: String,
    rows: usize,
    minimum_bytes: usize,
    maximum_bytes: usize,
    reasons: Vec<String>,
}

impl UnusedSchedules {
    pub(super) fn note(&mut self, choice: &Choice, bytes: usize) {
        for passed in &choice.passed_over {
            let entry = self.0.entry(passed.schedule.clone()).or_insert(Unserved {
                schedule: passed.schedule.clone(),
                rows: 0,
                minimum_bytes: bytes,
                maximum_bytes: bytes,
                reasons: Vec::new(),
            });
            entry.rows += 1;
            entry.minimum_bytes = entry.minimum_bytes.min(bytes);
            entry.maximum_bytes = entry.maximum_bytes.max(bytes);
            if entry.reasons.len() < REASONS_SHOWN && !entry.reasons.contains(&passed.reason) {
                entry.reasons.push(passed.reason.clone());
            }
        }
    }

    /// Prints a line for each, and returns the same as JSON.
    pub(super) fn print(&self, all_rows: usize) -> Result<Value> {
        for (schedule, entry) in &self.0 {
            let (count, smallest, largest) = (entry.rows, entry.minimum_bytes, entry.maximum_bytes);
            comment(format!(
                "Passed over {schedule} in {count} of {all_rows} rows, between {smallest} and {largest} bytes: {}",
                entry.reasons.join("; "),
            ))?;
        }
        Ok(json!(Vec::from_iter(self.0.values())))
    }
}
