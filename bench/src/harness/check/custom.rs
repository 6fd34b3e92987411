//! The outputs of a `custom` schedule, found by evaluating its data flow.

use std::collections::{HashMap, HashSet};

use oxccl::algorithms::Verified;
use oxccl::algorithms::dataflow::{Origin, ValueId};
use oxccl::tools::Plan;

use super::number;
use super::trial::{PERIOD, Part, Repetition, Trial};
use crate::harness::case::Case;

/// The parts of each rank's output that have a defined value. The count must be whole chunks.
pub(super) fn outputs(
    trial: &mut Trial,
    case: &Case,
    (file, literal): (&Verified, bool),
    inputs: &[Repetition],
    priors: &[Repetition],
) -> Vec<Vec<Part>> {
    let (schedule, dataflow) = (file.schedule(), file.dataflow());
    let starts_as_input = case.in_place() || !schedule.out_of_place;
    let priors = if starts_as_input { inputs } else { priors };
    let len = case.count / schedule.chunks as usize;
    let period = len.clamp(1, PERIOD);

    let (data_type, wide) = (case.data_type, number::accumulator(case.data_type));
    let stored: Option<HashSet<_>> =
        (wide != data_type).then(|| Plan::new(file, literal).stored_values().collect());
    // The sums that stay in the accumulator's type, until their one use.
    let mut unrounded: HashMap<ValueId, Vec<u64>> = HashMap::new();
    // `None` stands for one of those, or for a value that depends on unwritten scratch.
    let mut values: Vec<Option<Repetition>> = Vec::with_capacity(dataflow.values.len());
    for (id, value) in (0..).map(ValueId).zip(&dataflow.values) {
        let rank = value.rank.index();
        values.push(match value.origin {
            Origin::Input(chunk) => Some(inputs[rank].skip(chunk as usize * len)),
            Origin::PriorOutput(chunk) => Some(priors[rank].skip(chunk as usize * len)),
            Origin::Undefined => None,
            Origin::Received(sent) => values[sent.index()],
            Origin::Sum(a, b) => {
                let [a, b] = [a, b].map(|operand| {
                    unrounded.remove(&operand).or_else(|| {
                        let tiling = values[operand.index()]?;
                        let widened =
                            |at| number::convert(trial.element(tiling, at), data_type, wide);
                        Some((0..period).map(widened).collect())
                    })
                });
                a.zip(b).and_then(|(a, b)| {
                    let pairs = a.into_iter().zip(b);
                    let sums = pairs.map(|(a, b)| number::combine(wide, case.operator, a, b));
                    if stored.as_ref().is_some_and(|stored| !stored.contains(&id)) {
                        unrounded.insert(id, sums.collect());
                        return None;
                    }
                    Some(trial.add(sums.map(|sum| number::convert(sum, wide, data_type))))
                })
            }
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
