//! The figures of `-I`: how the iterations of one batch differ.

use serde_json::{Value, json};

use crate::harness::slowest;
use crate::output::columns::fitted;

pub const TITLES: [&str; 4] = ["i_min", "i_max", "i_p99", "i_cv%"];
pub const UNITS: [&str; 4] = ["(us)", "(us)", "(us)", "(%)"];

/// The columns and the JSON object for the slowest of `processes`, each of which has the microseconds
/// of a call by iteration. Leaves out the first `skipped` iterations, but never the last.
pub fn figures(processes: &[Vec<f64>], skipped: usize) -> ([String; 4], Value) {
    let times = slowest(processes);
    let skipped = skipped.min(times.len() - 1);
    let mut sorted = times[skipped..].to_vec();
    sorted.sort_by(f64::total_cmp);
    // The least time that this many percent of the iterations do not exceed.
    let percentile = |percent: usize| sorted[(sorted.len() * percent).div_ceil(100) - 1];
    let count = sorted.len() as f64;
    let mean = sorted.iter().sum::<f64>() / count;
    let squares = sorted.iter().map(|time| (time - mean).powi(2));
    let deviation = (squares.sum::<f64>() / count).sqrt();
    let variation = 100.0 * deviation / mean.max(f64::MIN_POSITIVE);
    let mut json = json!({
        "skipped_iterations": skipped,
        "min_us": sorted[0],
        "max_us": percentile(100),
        "avg_us": mean,
        "p50_us": sorted[sorted.len() / 2],
        "p95_us": percentile(95),
        "p99_us": percentile(99),
        "stdev_us": deviation,
        "cv_pct": variation,
        "times_us": times,
    });
    if processes.len() > 1 {
        json["per_process_max_times_us"] = json!(processes);
    }
    let shown = [sorted[0], percentile(100), percentile(99), variation];
    (shown.map(|figure| fitted(figure, 7)), json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_figures_are_of_the_slowest_process_after_the_skipped_iterations() {
        let (columns, json) = figures(&[vec![90.0, 6.0, 1.0], vec![1.0, 1.0, 2.0]], 1);
        let expected = ["   2.00", "   6.00", "   6.00", "  50.00"];
        assert_eq!(columns, expected);
        assert_eq!(json["times_us"], json!([90.0, 6.0, 2.0]));

        let (_, many) = figures(&[(1..=200).map(f64::from).collect()], 0);
        assert_eq!([&many["p95_us"], &many["p99_us"]], [190.0, 198.0]);
    }
}
