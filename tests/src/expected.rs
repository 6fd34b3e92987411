//! Gives a case its data, and the memory that must result.

use std::ops::Range;

use fastrand::Rng;
use oxccl::{Call, Collective};

use crate::element::accumulator;
use crate::interpreter::by_steps;
use crate::rounding::Rounding;
use crate::{Case, Op, Setup, Trial, Values, Work, by_definition};

impl Case {
    /// The case with data. The buffers lie in the same places for any seed.
    pub fn trial(&self, setup: &Setup, seed: u64) -> Trial {
        let mut rng = Rng::with_seed(seed);
        let mut trial = Trial::empty(format!("{self:?}, seed {seed}"), self.data_type);
        let (inputs, outputs): (Vec<_>, Vec<_>) = (0..setup.ranks)
            .map(|rank| self.add_buffers(&mut trial, rank, setup.ranks))
            .unzip();
        trial.fill(&mut rng);
        if self.collective.has_operator() {
            trial.accepts_any_nan = true;
            for input in &inputs {
                let input = &mut trial.before[input.clone()];
                self.values.shape(self.data_type, self.op, input, &mut rng);
            }
        }
        trial.after = trial.before.clone();
        if self.count > 0 {
            let contents = |buffers: &[Range<usize>]| -> Vec<Vec<u8>> {
                let buffers = buffers.iter().cloned();
                buffers.map(|bytes| trial.before[bytes].to_vec()).collect()
            };
            let results = self.results(setup, contents(&inputs), &contents(&outputs));
            for (rank, result) in results.iter().enumerate() {
                if self.uses(rank).1 {
                    trial.after[outputs[rank].clone()].copy_from_slice(result);
                }
            }
        }
        for (rank, (input, output)) in inputs.iter().zip(&outputs).enumerate() {
            trial.work.push(vec![Work::Call(Call {
                input: input.start as u64,
                output: output.start as u64,
                ..self.call(rank)
            })]);
        }
        trial
    }

    /// Whether `rank` has an input, and an output.
    pub(crate) fn uses(&self, rank: usize) -> (bool, bool) {
        let fans_out = matches!(self.collective, Collective::Broadcast | Collective::Scatter);
        let has_both = !self.collective.has_root() || rank == self.root;
        (has_both || !fans_out, has_both || fans_out)
    }

    /// Adds a rank's input and output. One that is null is `0..0`.
    fn add_buffers(
        &self,
        trial: &mut Trial,
        rank: usize,
        ranks: usize,
    ) -> (Range<usize>, Range<usize>) {
        let (collective, share) = (self.collective, self.share_bytes());
        let input_bytes = share * collective.input_shares(ranks);
        let output_bytes = share * collective.output_shares(ranks);
        let mut add = |role, bytes, elements: usize| {
            let shift = usize::from(self.shifted) * (elements % 5) * self.data_type.size();
            trial.add_buffer((rank, role), bytes, shift)
        };
        if self.placing.is_in_place(rank) {
            let whole = add("in-place buffer", input_bytes.max(output_bytes), rank + 3);
            let part = |index, bytes| {
                let start = whole.start + index * share;
                start..start + bytes
            };
            let (input, output) = collective.in_place_starts(rank);
            return (part(input, input_bytes), part(output, output_bytes));
        }
        let (has_input, has_output) = self.uses(rank);
        let input = has_input.then(|| add("input", input_bytes, rank + 1));
        let output = has_output.then(|| add("output", output_bytes, 3 * rank));
        (input.unwrap_or(0..0), output.unwrap_or(0..0))
    }

    fn results(&self, setup: &Setup, mut inputs: Vec<Vec<u8>>, prior: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let Self { op, data_type, .. } = *self;
        let is_order_free = self.values == Values::Whole && self.collective != Collective::Custom;
        let mut rounding = Rounding {
            at_each_step: setup.literal,
            weight: 1.0,
        };
        if op == Op::Avg && accumulator(data_type) != data_type && !setup.literal && !is_order_free
        {
            rounding.weight = (1.0 / setup.ranks as f64) as f32;
        } else {
            for (rank, input) in inputs.iter_mut().enumerate() {
                op.scale(data_type, input, rank, setup.ranks);
            }
        }
        let mut results = if is_order_free {
            by_definition(self, &inputs)
        } else {
            let [schedule] = &setup.schedules_for(self)[..] else {
                panic!("{setup} does not fix the order of reduction");
            };
            by_steps(schedule.schedule(), self, &inputs, prior, rounding)
        };
        for result in &mut results {
            op.complete(data_type, result, setup.ranks);
        }
        results
    }
}
