//! The figures of `-I`: how the iterations of one batch differ.

use serde_json::{Value, json};

use crate::harness::slowest;
use crate::output::columns::fitted;

pub struct Iterations {
    /// Microseconds for each call, by process and then by iteration.
    processes: Vec<Vec<f64>>,
    /// The slowest process's times, without the skipped iterations, in rising order.
    sorted: Vec<f64>,
    skipped: usize,
}

impl Iterations {
    pub const TITLES: [&str; 4] = ["i_min", "i_max", "i_p99", "i_cv%"];
    pub const UNITS: [&str; 4] = ["(us)", "(us)", "(us)", "(%)"];

    /// Leaves out the first `skipped` iterations, but never the last.
    pub fn new(processes: Vec<Vec<f64>>, skipped: usize) -> Self {
        let mut sorted = slowest(&processes);
        let skipped = skipped.min(sorted.len() - 1);
        sorted.drain(..skipped);
        sorted.sort_by(f64::total_cmp);
        Self {
            processes,
            sorted,
            skipped,
        }
    }

    /// The least time that this many percent of the iterations do not exceed.
    fn percentile(&self, percent: usize) -> f64 {
        self.sorted[(self.sorted.len() * percent).div_ceil(100) - 1]
    }

    /// The mean, the standard deviation, and the latter in percent of the former.
    fn moments(&self) -> [f64; 3] {
        let count = self.sorted.len() as f64;
        let mean = self.sorted.iter().sum::<f64>() / count;
        let squares = self.sorted.iter().map(|time| (time - mean).powi(2));
        let deviation = (squares.sum::<f64>() / count).sqrt();
        let percent = 100.0 * deviation / mean.max(f64::MIN_POSITIVE);
        [mean, deviation, percent]
    }

    pub fn columns(&self) -> [String; 4] {
        let [most, high] = [100, 99].map(|percent| self.percentile(percent));
        [self.sorted[0], most, high, self.moments()[2]].map(|figure| fitted(figure, 7))
    }

    pub fn json(&self) -> Value {
        let [mean, deviation, percent] = self.moments();
        let mut json = json!({
            "skipped_iterations": self.skipped,
            "min_us": self.sorted[0],
            "max_us": self.percentile(100),
            "avg_us": mean,
            "p50_us": self.sorted[self.sorted.len() / 2],
            "p95_us": self.percentile(95),
            "p99_us": self.percentile(99),
            "stdev_us": deviation,
            "cv_pct": percent,
            "times_us": slowest(&self.processes),
        });
        if self.processes.len() > 1 {
            json["per_process_max_times_us"] = json!(self.processes);
        }
        json
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_of_the_slowest_process_after_the_skipped_iterations() {
        let iterations = Iterations::new(vec![vec![90.0, 6.0, 1.0], vec![1.0, 1.0, 2.0]], 1);
        let expected = ["   2.00", "   6.00", "   6.00", "  50.00"];
        assert_eq!(iterations.columns(), expected);
        assert_eq!(iterations.json()["times_us"], json!([90.0, 6.0, 2.0]));

        let many = Iterations::new(vec![(1..=200).map(f64::from).collect()], 0).json();
        assert_eq!([&many["p95_us"], &many["p99_us"]], [190.0, 198.0]);
    }
}
