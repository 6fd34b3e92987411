//! The outputs of a `custom` schedule, found by evaluating its data flow.

use oxccl::algorithms::Verified;
use oxccl::algorithms::dataflow::Origin;

use super::number;
use super::trial::{PERIOD, Part, Tiling, Trial};
use crate::harness::job::Job;

/// The parts of each rank's output that have a defined value. The count must be whole chunks.
pub(super) fn outputs(
    trial: &mut Trial,
    job: &Job,
    file: &Verified,
    inputs: &[Tiling],
    priors: &[Tiling],
) -> Vec<Vec<Part>> {
    let (schedule, dataflow) = (file.schedule(), file.dataflow());
    let starts_as_input = job.in_place() || !schedule.out_of_place;
    let priors = if starts_as_input { inputs } else { priors };
    let len = job.count / schedule.chunks as usize;
    let period = len.clamp(1, PERIOD);

    // `None` stands for a value that depends on unwritten scratch.
    let mut values: Vec<Option<Tiling>> = Vec::with_capacity(dataflow.values.len());
    for value in &dataflow.values {
        let rank = value.rank.index();
        values.push(match value.origin {
            Origin::Input(chunk) => Some(inputs[rank].skip(chunk as usize * len)),
            Origin::PriorOutput(chunk) => Some(priors[rank].skip(chunk as usize * len)),
            Origin::Undefined => None,
            Origin::Received(sent) => values[sent.index()],
            Origin::Sum(a, b) => values[a.index()].zip(values[b.index()]).map(|(a, b)| {
                let sum = |index| {
                    let (a, b) = (trial.element(a, index), trial.element(b, index));
                    number::combine(job.data_type, job.operator, a, b)
                };
                let table: Vec<_> = (0..period).map(sum).collect();
                trial.add(table)
            }),
        });
    }

    let ranks = dataflow.outputs.iter().zip(priors);
    ranks
        .map(|(chunks, prior)| {
            let parts = chunks.iter().enumerate().filter_map(|(chunk, value)| {
                let index = chunk * len;
                let tiling = value.map_or(Some(prior.skip(index)), |id| values[id.index()])?;
                Some(Part { index, len, tiling })
            });
            parts.collect()
        })
        .collect()
}
