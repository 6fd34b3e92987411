//! The loaded schedules that did not serve every row, and why.

use std::collections::BTreeMap;

use anyhow::Result;
use oxccl::Choice;
use serde_json::{Value, json};

use super::columns::comment;

/// Different reasons printed for one schedule.
const REASONS_SHOWN: usize = 3;

/// By the schedule's name.
#[derive(Default)]
pub struct PassedOver(BTreeMap<String, Rows>);

struct Rows {
    count: usize,
    smallest: usize,
    largest: usize,
    reasons: Vec<String>,
}

impl PassedOver {
    pub(super) fn note(&mut self, choice: &Choice, bytes: usize) {
        for passed in &choice.passed_over {
            let rows = self.0.entry(passed.schedule.clone()).or_insert(Rows {
                count: 0,
                smallest: bytes,
                largest: bytes,
                reasons: Vec::new(),
            });
            rows.count += 1;
            rows.smallest = rows.smallest.min(bytes);
            rows.largest = rows.largest.max(bytes);
            if rows.reasons.len() < REASONS_SHOWN && !rows.reasons.contains(&passed.reason) {
                rows.reasons.push(passed.reason.clone());
            }
        }
    }

    /// Prints a line for each, and returns the same as JSON.
    pub(super) fn print(&self, all_rows: usize) -> Result<Value> {
        let mut json = Vec::new();
        for (schedule, rows) in &self.0 {
            let Rows {
                count,
                smallest,
                largest,
                reasons,
            } = rows;
            comment(format!(
                "Passed over {schedule} in {count} of {all_rows} rows, between {smallest} and {largest} bytes: {}",
                reasons.join("; "),
            ))?;
            json.push(json!({
                "schedule": schedule,
                "rows": count,
                "minimum_bytes": smallest,
                "maximum_bytes": largest,
                "reasons": reasons,
            }));
        }
        Ok(json.into())
    }
}
