//! Times, and how those of threads, processes and rounds combine.

use serde::{Deserialize, Serialize};

use super::case::Case;

/// Microseconds for each call of one timed batch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    /// The time until all ranks had finished.
    pub time: f64,
    /// The time until all calls were enqueued.
    pub cpu_time: f64,
}

impl Sample {
    /// One sample for all threads of all processes, by the `mode` of `-a`.
    pub fn combined(all: &[Self], mode: usize) -> Self {
        let combine = |part: fn(&Self) -> f64| {
            let times = all.iter().map(part);
            match mode {
                0 => part(&all[0]),
                1 => times.sum::<f64>() / all.len() as f64,
                2 => times.fold(f64::MAX, f64::min),
                _ => times.fold(f64::MIN, f64::max),
            }
        };
        Self {
            time: combine(|sample| sample.time),
            cpu_time: combine(|sample| sample.cpu_time),
        }
    }
}

/// The greatest time of each iteration.
pub fn slowest<'a>(all: impl IntoIterator<Item = &'a Vec<f64>>) -> Vec<f64> {
    let mut all = all.into_iter();
    let mut slowest = all.next().cloned().unwrap_or_default();
    for times in all {
        (slowest.iter_mut().zip(times)).for_each(|(most, &time)| *most = most.max(time));
    }
    slowest
}

/// One library's figures for one case.
#[derive(Clone)]
pub struct Measurement {
    /// The medians over the rounds.
    pub median: Sample,

    /// Each round's time: the enqueue time with `-C`, or else the whole.
    pub rounds: Vec<f64>,
    /// Wrong elements, unless nothing was checked.
    pub wrong: Option<u64>,
}

impl Measurement {
    pub fn new(samples: &[Sample], shows_cpu_time: bool) -> Self {
        let times: Vec<_> = samples.iter().map(|sample| sample.time).collect();
        let cpu_times: Vec<_> = samples.iter().map(|sample| sample.cpu_time).collect();
        Self {
            median: Sample {
                time: median(&times),
                cpu_time: median(&cpu_times),
            },
            rounds: if shows_cpu_time { cpu_times } else { times },
            wrong: None,
        }
    }

    /// The median that the table shows, in microseconds.
    pub fn time(&self) -> f64 {
        median(&self.rounds)
    }

    /// The slowest round less the fastest, in percent of the median.
    pub fn spread(&self) -> f64 {
        100.0 * (self.slowest() - self.fastest()) / self.time()
    }

    pub fn slowest(&self) -> f64 {
        self.rounds.iter().copied().fold(f64::MIN, f64::max)
    }

    pub fn fastest(&self) -> f64 {
        self.rounds.iter().copied().fold(f64::MAX, f64::min)
    }

    pub fn bandwidths(&self, case: &Case) -> (f64, f64) {
        case.bandwidths(case.bytes(), self.median.time)
    }
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_measurement_has_the_median_and_the_spread_of_its_rounds() {
        let samples = [12.0, 8.0, 30.0, 6.0].map(|time| Sample {
            time,
            cpu_time: 1.0,
        });
        let timed = Measurement::new(&samples, false);
        assert_eq!((timed.time(), timed.spread()), (10.0, 240.0));
        assert_eq!(Measurement::new(&samples[..3], false).time(), 12.0);
        assert_eq!(Measurement::new(&samples, true).time(), 1.0);
    }

    #[test]
    fn times_combine_as_in_nccl_tests() {
        let all = [2.0, 1.0, 6.0].map(|time| Sample {
            time,
            cpu_time: time / 2.0,
        });
        let combined = [0, 1, 2, 3].map(|mode| Sample::combined(&all, mode));
        assert_eq!(combined.map(|sample| sample.time), [2.0, 3.0, 1.0, 6.0]);
        assert_eq!(combined[3].cpu_time, 3.0);
        assert_eq!(slowest(&[vec![1.0, 4.0], vec![3.0, 2.0]]), [3.0, 4.0]);
    }
}
