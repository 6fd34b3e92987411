//! An A/B test of the default against a tuned library, and the gain that noise cannot explain.

use crate::harness::Measurement;

/// The fewest rounds of a test. With fewer, noise alone would too often win four fifths of them.
pub const LEAST_ROUNDS: usize = 15;

/// For each placement, the times of the default and of the tuned library.
pub struct AbTest(pub Vec<[Measurement; 2]>);

impl AbTest {
    /// The default's time over the tuned one's that four rounds in five reach, in every placement.
    ///
    /// A library that is no faster gets above 1 in fewer than 2 of 100 tests, however great the
    /// noise. By the medians it would in half of them.
    pub fn sure_gain(&self) -> f64 {
        let sure = |[default, tuned]: &[Measurement; 2]| {
            let rounds = default.rounds.iter().zip(&tuned.rounds);
            let mut gains = Vec::from_iter(rounds.map(|(default, tuned)| default / tuned));
            gains.sort_by(f64::total_cmp);
            gains[gains.len() / 5]
        };
        self.0.iter().map(sure).fold(f64::MAX, f64::min)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::Sample;

    /// The tuned library is twice as fast in the rounds whose bits are set, and else twice as slow.
    fn cells(wins: u32) -> [Measurement; 2] {
        let cell = |wins: u32| {
            let sample = |round| Sample {
                time: f64::from(2 - (wins >> round & 1)),
                cpu_time: 0.0,
            };
            Measurement::new(&Vec::from_iter((0..LEAST_ROUNDS).map(sample)), false)
        };
        [cell(!wins), cell(wins)]
    }

    #[test]
    fn luck_seldom_looks_like_a_gain() {
        let outcomes = 1 << LEAST_ROUNDS;
        let is_won = |&wins: &u32| AbTest(vec![cells(wins)]).sure_gain() > 1.0;
        let won = (0..outcomes).filter(is_won).count();
        assert!(50 * won < outcomes as usize, "{won} of {outcomes}");
    }

    #[test]
    fn a_few_stalls_spoil_no_gain_but_a_lost_placement_does() {
        assert_eq!(AbTest(vec![cells(!0b10101), cells(!0)]).sure_gain(), 2.0);
        assert_eq!(AbTest(vec![cells(!0), cells(0)]).sure_gain(), 0.5);
    }
}
