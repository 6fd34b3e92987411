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

pub use self::trial::{Difference, GUARD, Region, Trial};
use self::trial::{Expectation, PERIOD, Part, Tiling};
use super::job::Job;
use crate::cli::Operation;
use crate::cli::traffic::Traffic;

/// Each rank's output of `alltoallv`. Both buffers hold their shares in rank order, without gaps.
fn uneven_outputs(job: &Job, traffic: Traffic, inputs: &[Tiling]) -> Vec<Vec<Part>> {
    let (width, mut unsent) = (job.data_type.size(), inputs.to_vec());
    let output = |to| {
        let (mut parts, mut index) = (Vec::new(), 0);
        for (from, rest) in unsent.iter_mut().enumerate() {
            let (len, tiling) = (
                traffic.bytes((from, to), job.ranks, job.count * width) / width,
                *rest,
            );
            parts.push(Part { index, len, tiling });
            (index, *rest) = (index + len, rest.skip(len));
        }
        parts
    };
    (0..job.ranks).map(output).collect()
}

impl Trial {
    /// A trial with data of its own for each `seed`. Only `custom` looks at `schedule`, which comes
    /// with whether it runs literally.
    pub fn new(job: &Job, schedule: Option<(&Verified, bool)>, seed: u64) -> Self {
        let mut trial = Self {
            data_type: job.data_type,
            tables: Vec::new(),
            fills: Vec::new(),
            expectations: Vec::new(),
            first_rank: 0,
        };
        let custom = schedule.filter(|(file, _)| file.schedule().collective == Collective::Custom);
        let period = job.input_len().clamp(1, PERIOD);
        let mut sources = |first: usize| -> Vec<_> {
            let table = |source| (0..period).map(move |i| pattern::input(job, seed, source, i));
            (first..first + job.ranks)
                .map(|source| trial.add(table(source)))
                .collect()
        };
        let inputs = sources(0);
        // A custom schedule may read its output, so that starts as data rather than poison.
        let priors = custom.map(|_| sources(job.ranks));
        let outputs = match custom.zip(priors.as_ref()) {
            Some((file, priors)) => custom::outputs(&mut trial, job, file, &inputs, priors),
            None => trial.outputs(job, &inputs),
        };
        for (rank, parts) in outputs.iter().enumerate() {
            let prior = priors.as_ref().map(|priors| priors[rank]);
            trial.lay_out(job, rank, inputs[rank], prior, parts);
        }
        trial.fills.retain(|region| region.len > 0);
        trial
            .expectations
            .retain(|expected| expected.region.len > 0);
        trial
    }

    /// Each rank's output, by the definition of the operation.
    fn outputs(&mut self, job: &Job, inputs: &[Tiling]) -> Vec<Vec<Part>> {
        if let Operation::AllToAllV(traffic) = job.operation {
            return uneven_outputs(job, traffic, inputs);
        }
        let source = if job.operation.has_operator() {
            self.reduction(job, inputs)
        } else {
            inputs[job.root]
        };
        let shares = |rank: usize| match job.operation {
            _ if !job.writes_output(rank) => Vec::new(),
            Operation::SendRecv => vec![inputs[job.neighbours(rank).1]],
            Operation::Hypercube
            | Operation::Collective(Collective::AllGather | Collective::Gather) => inputs.to_vec(),
            Operation::Collective(Collective::AllToAll) => inputs
                .iter()
                .map(|input| input.skip(rank * job.count))
                .collect(),
            Operation::Collective(Collective::ReduceScatter | Collective::Scatter) => {
                vec![source.skip(rank * job.count)]
            }
            _ => vec![source],
        };
        let part = |(share, tiling)| Part {
            index: share * job.count,
            len: job.count,
            tiling,
        };
        (0..job.ranks)
            .map(|rank| shares(rank).into_iter().enumerate().map(part).collect())
            .collect()
    }

    fn reduction(&mut self, job: &Job, inputs: &[Tiling]) -> Tiling {
        let mut column = Vec::new();
        let reduce = |index| {
            column.clear();
            column.extend(inputs.iter().map(|input| self.tables[input.start + index]));
            number::reduce(job.data_type, job.operator, &column)
        };
        let table: Vec<_> = (0..inputs[0].period).map(reduce).collect();
        self.add(table)
    }

    /// Adds one rank's fills and expectations.
    fn lay_out(
        &mut self,
        job: &Job,
        rank: usize,
        data: Tiling,
        prior: Option<Tiling>,
        parts: &[Part],
    ) {
        let (input, output) = job.buffers(rank);
        let flip = number::mask(job.data_type);
        // The complement of the right value is sure to be noticed if nothing overwrites it.
        let poison = |tiling| Tiling { flip, ..tiling };
        for &Part { index, len, tiling } in parts {
            let start = output.plus(index);
            let region = Region { start, len, tiling };
            let tiling = poison(tiling);
            self.fills.push(Region { tiling, ..region });
            self.expectations.push(Expectation {
                region,
                tolerance: pattern::tolerance(job),
                buffer: "output",
                index,
            });
        }
        if let Some(tiling) = prior {
            let (start, len) = (output, job.output_len());
            self.fills.push(Region { start, len, tiling });
        }

        let (input_len, output_len) = (job.input_len(), job.output_len());
        let input = Region {
            start: input,
            len: input_len,
            tiling: data,
        };
        let mut end = output_len;
        if job.in_place() {
            end = end.max(input.start.element + input_len - output.element);
            self.fills.extend(job.reads_input(rank).then_some(input));
        } else {
            self.keep("input", 0, input);
            if !job.writes_output(rank) {
                let (start, len, tiling) = (output, output_len, poison(data));
                self.keep("unused output", 0, Region { start, len, tiling });
            }
        }
        let (start, len, tiling) = (output.plus(end), GUARD, poison(data));
        self.keep(
            "beyond the buffer, output",
            end,
            Region { start, len, tiling },
        );
    }

    /// Fills a region that the call must not change.
    fn keep(&mut self, buffer: &'static str, index: usize, region: Region) {
        self.fills.push(region);
        self.expectations.push(Expectation {
            region,
            tolerance: 0,
            buffer,
            index,
        });
    }
}
