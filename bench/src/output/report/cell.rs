//! The figures of one library for one job, and how they are printed.

use serde_json::{Value, json};

use crate::harness::job::Job;
use crate::harness::runner::Sample;

pub const NOT_APPLICABLE: &str = "N/A";

#[derive(Clone)]
pub struct Cell {
    /// The medians over the rounds.
    median: Sample,
    /// Whether the enqueue time is the one to show.
    shows_cpu_time: bool,
    /// The time to show, from each round.
    rounds: Vec<f64>,
    /// Wrong elements, unless nothing was checked.
    pub wrong: Option<u64>,
}

impl Cell {
    pub fn new(samples: &[Sample], shows_cpu_time: bool) -> Self {
        let times: Vec<_> = samples.iter().map(|sample| sample.time).collect();
        let cpu_times: Vec<_> = samples.iter().map(|sample| sample.cpu_time).collect();
        Self {
            median: Sample {
                time: median(&times),
                cpu_time: median(&cpu_times),
            },
            shows_cpu_time,
            rounds: if shows_cpu_time { cpu_times } else { times },
            wrong: None,
        }
    }

    /// The median that the table shows, in microseconds.
    pub fn time(&self) -> f64 {
        if self.shows_cpu_time {
            self.median.cpu_time
        } else {
            self.median.time
        }
    }

    /// The median until all ranks had finished, whichever time the table shows.
    pub fn whole_time(&self) -> f64 {
        self.median.time
    }

    /// The slowest round less the fastest, in percent of the median.
    pub fn spread(&self) -> f64 {
        100.0 * (self.slowest() - self.fastest()) / self.time()
    }

    pub fn rounds(&self) -> &[f64] {
        &self.rounds
    }

    pub fn slowest(&self) -> f64 {
        self.rounds.iter().copied().fold(f64::MIN, f64::max)
    }

    pub fn fastest(&self) -> f64 {
        self.rounds.iter().copied().fold(f64::MAX, f64::min)
    }

    /// Its time, spread and wrong elements, for a table that sets several cells side by side.
    pub fn columns(&self) -> String {
        group(
            &fitted(self.time(), 8),
            &fitted(self.spread(), 6),
            &self.wrong_text(),
        )
    }

    /// The titles of those columns.
    pub fn titles(name: &str) -> String {
        group(name, "spread", "#wrong")
    }

    pub fn units() -> String {
        group("(us)", "(%)", "")
    }

    pub fn bandwidths(&self, job: &Job) -> (f64, f64) {
        job.bandwidths(job.bytes(), self.whole_time())
    }

    pub fn wrong_text(&self) -> String {
        self.wrong
            .map_or(NOT_APPLICABLE.into(), |wrong| wrong.to_string())
    }

    pub fn json(&self, job: &Job) -> Value {
        let (algorithm, bus) = self.bandwidths(job);
        json!({
            "time": self.median.time,
            "cpu_time": self.median.cpu_time,
            "alg_bw": algorithm,
            "bus_bw": bus,
            "nwrong": self.wrong,
            "rounds": self.rounds,
            "spread_percent": self.spread(),
        })
    }
}

fn group(time: &str, spread: &str, wrong: &str) -> String {
    format!("  {time:>8}  {spread:>6}  {wrong:>6}")
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// A number with as many decimals, up to two, as fit in `width`.
pub fn fitted(value: f64, width: usize) -> String {
    let mut plain = (0..=2).rev().map(|decimals| format!("{value:.decimals$}"));
    let text = plain.find(|text| text.len() <= width);
    format!("{:>width$}", text.unwrap_or_else(|| format!("{value:.1e}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_lose_decimals_to_fit() {
        let texts = [1.0, 12345.678, 123456.7, 12345678.0].map(|value| fitted(value, 7));
        assert_eq!(texts, ["   1.00", "12345.7", " 123457", "  1.2e7"]);
    }

    #[test]
    fn a_cell_has_the_median_and_the_spread_of_its_rounds() {
        let samples = [12.0, 8.0, 30.0, 6.0].map(|time| Sample {
            time,
            cpu_time: 1.0,
        });
        let cell = Cell::new(&samples, false);
        assert_eq!((cell.time(), cell.spread()), (10.0, 240.0));
        assert_eq!(Cell::new(&samples[..3], false).time(), 12.0);
        assert_eq!(Cell::new(&samples, true).time(), 1.0);
    }
}
