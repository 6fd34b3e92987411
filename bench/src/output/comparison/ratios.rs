//! One library's or schedule's time over another's, across rows.

use anyhow::Result;
use oxccl::algorithms::{Placement, printable};
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct Ratios {
    log_sum: f64,
    count: u32,
    losses: u32,
    lowest: Option<f64>,
}

impl Ratios {
    pub fn add(&mut self, ratio: f64) {
        self.log_sum += ratio.ln();
        self.count += 1;
        self.losses += u32::from(ratio < 1.0);
        self.lowest = Some(self.lowest.map_or(ratio, |lowest| lowest.min(ratio)));
    }

    /// The geometric mean.
    pub fn mean(&self) -> f64 {
        (self.log_sum / f64::from(self.count)).exp()
    }

    /// Prints a line and returns the same as JSON, unless there was no row.
    pub fn print(&self, [baseline, ours]: [&str; 2], placement: Placement) -> Result<Value> {
        let Some(lowest) = self.lowest else {
            return Ok(Value::Null);
        };
        let (mean, count, losses) = (self.mean(), self.count, self.losses);
        let [baseline, ours] = [baseline, ours].map(printable);
        say!(
            "# Geometric mean of {baseline} / {ours}, {placement}: {mean:.2}; lowest {lowest:.2}; {ours} is slower in {losses} of {count} rows",
        )?;
        Ok(json!({ "ratio": mean, "lowest": lowest, "losses": losses, "rows": count }))
    }
}
