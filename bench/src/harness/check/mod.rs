//! The check of a call's results.
//!
//! The CPU builds short tables of inputs and of what they must turn into. A buffer holds a table
//! repeated, so a machine only has to tile and compare, and knows no type, operator or collective.

mod custom;
pub mod number;
mod pattern;
#[cfg(test)]
mod tests;
mod trial;

use oxccl::Collective;
use oxccl::algorithms::Verified;

pub use self::trial::{Difference, GUARD, Stretch, Trial};
use self::trial::{Expectation, PERIOD, Part, Repetition};
use super::case::Case;
use crate::cli::Operation;
use crate::cli::traffic::Traffic;

/// Each rank's output of `alltoallv`. Both buffers hold their shares in rank order, without gaps.
fn uneven_outputs(case: &Case, traffic: Traffic, inputs: &[Repetition]) -> Vec<Vec<Part>> {
    let (width, mut unsent) = (case.data_type.size(), inputs.to_vec());
    let output = |to| {
        let (mut parts, mut index) = (Vec::new(), 0);
        for (from, rest) in unsent.iter_mut().enumerate() {
            let (len, tiling) = (
                traffic.bytes((from, to), case.ranks, case.count * width) / width,
                *rest,
            );
            parts.push(Part { index, len, tiling });
            (index, *rest) = (index + len, rest.skip(len));
        }
        parts
    };
    (0..case.ranks).map(output).collect()
}

impl Trial {
    /// A trial with data of its own for each `seed`. Only `custom` looks at `schedule`, which comes
    /// with whether it runs literally.
    pub fn new(case: &Case, schedule: Option<(&Verified, bool)>, seed: u64) -> Self {
        let mut trial = Self {
            data_type: case.data_type,
            tables: Vec::new(),
            fills: Vec::new(),
            expectations: Vec::new(),
            first_rank: 0,
        };
        let custom = schedule.filter(|(file, _)| file.schedule().collective == Collective::Custom);
        let period = case.input_len().clamp(1, PERIOD);
        let mut sources = |first: usize| -> Vec<_> {
            let table = |source| (0..period).map(move |i| pattern::input(case, seed, source, i));
            (first..first + case.ranks)
                .map(|source| trial.add(table(source)))
                .collect()
        };
        let inputs = sources(0);
        // A custom schedule may read its output, so that starts as data rather than poison.
        let priors = custom.map(|_| sources(case.ranks));
        let outputs = match custom.zip(priors.as_ref()) {
            Some((file, priors)) => custom::outputs(&mut trial, case, file, &inputs, priors),
            None => trial.outputs(case, &inputs),
        };
        for (rank, parts) in outputs.iter().enumerate() {
            let prior = priors.as_ref().map(|priors| priors[rank]);
            trial.lay_out(case, rank, inputs[rank], prior, parts);
        }
        trial.fills.retain(|region| region.len > 0);
        trial
            .expectations
            .retain(|expected| expected.region.len > 0);
        trial
    }

    /// Each rank's output, by the definition of the operation.
    fn outputs(&mut self, case: &Case, inputs: &[Repetition]) -> Vec<Vec<Part>> {
        if let Operation::AllToAllV(traffic) = case.operation {
            return uneven_outputs(case, traffic, inputs);
        }
        let source = if case.operation.has_operator() {
            self.reduction(case, inputs)
        } else {
            inputs[case.root]
        };
        let shares = |rank: usize| match case.operation {
            _ if !case.writes_output(rank) => Vec::new(),
            Operation::SendRecv => vec![inputs[case.neighbours(rank).1]],
            Operation::Hypercube
            | Operation::Collective(Collective::AllGather | Collective::Gather) => inputs.to_vec(),
            Operation::Collective(Collective::AllToAll) => inputs
                .iter()
                .map(|input| input.skip(rank * case.count))
                .collect(),
            Operation::Collective(Collective::ReduceScatter | Collective::Scatter) => {
                vec![source.skip(rank * case.count)]
            }
            _ => vec![source],
        };
        let part = |(share, tiling)| Part {
            index: share * case.count,
            len: case.count,
            tiling,
        };
        (0..case.ranks)
            .map(|rank| shares(rank).into_iter().enumerate().map(part).collect())
            .collect()
    }

    fn reduction(&mut self, case: &Case, inputs: &[Repetition]) -> Repetition {
        let mut column = Vec::new();
        let reduce = |index| {
            column.clear();
            column.extend(inputs.iter().map(|input| self.tables[input.start + index]));
            number::reduce(case.data_type, case.operator, &column)
        };
        let table: Vec<_> = (0..inputs[0].period).map(reduce).collect();
        self.add(table)
    }

    /// Adds one rank's fills and expectations.
    fn lay_out(
        &mut self,
        case: &Case,
        rank: usize,
        data: Repetition,
        prior: Option<Repetition>,
        parts: &[Part],
    ) {
        let (input, output) = case.buffers(rank);
        let flip = number::mask(case.data_type);
        // The complement of the right value is sure to be noticed if nothing overwrites it.
        let poison = |tiling| Repetition { flip, ..tiling };
        for &Part { index, len, tiling } in parts {
            let start = output.plus(index);
            let region = Stretch { start, len, tiling };
            let tiling = poison(tiling);
            self.fills.push(Stretch { tiling, ..region });
            self.expectations.push(Expectation {
                region,
                tolerance: pattern::tolerance(case),
                buffer: "output",
                index,
            });
        }
        if let Some(tiling) = prior {
            let (start, len) = (output, case.output_len());
            self.fills.push(Stretch { start, len, tiling });
        }

        let (input_len, output_len) = (case.input_len(), case.output_len());
        let input = Stretch {
            start: input,
            len: input_len,
            tiling: data,
        };
        let mut end = output_len;
        if case.in_place() {
            end = end.max(input.start.element + input_len - output.element);
            self.fills.extend(case.reads_input(rank).then_some(input));
        } else {
            self.keep("input", 0, input);
            if !case.writes_output(rank) {
                let (start, len, tiling) = (output, output_len, poison(data));
                self.keep("unused output", 0, Stretch { start, len, tiling });
            }
        }
        let (start, len, tiling) = (output.plus(end), GUARD, poison(data));
        self.keep(
            "beyond the buffer, output",
            end,
            Stretch { start, len, tiling },
        );
    }

    /// Fills a region that the call must not change.
    fn keep(&mut self, buffer: &'static str, index: usize, region: Stretch) {
        self.fills.push(region);
        self.expectations.push(Expectation {
            region,
            tolerance: 0,
            buffer,
            index,
        });
    }
}
