//! One collective call of all ranks, and how it becomes a trial.

use std::ops::Range;

use fastrand::Rng;
use oxccl::{Call, Collective, DataType};

use crate::interpreter::by_steps;
use crate::reference::by_definition;
use crate::{Op, Setup, Trial, Values, Work};

/// Which ranks call in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placing {
    /// None. Buffers that a rank does not use are null.
    Apart,
    /// All.
    InPlace,
    /// The odd ones.
    Mixed,
}

impl Placing {
    /// Every placing.
    pub const ALL: [Self; 3] = [Self::Apart, Self::InPlace, Self::Mixed];

    fn is_in_place(self, rank: usize) -> bool {
        self == Self::InPlace || (self == Self::Mixed && rank % 2 == 1)
    }
}

/// The parameters of a call.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// What it computes.
    pub collective: Collective,
    /// Elements in a share.
    pub count: usize,
    /// Their type.
    pub data_type: DataType,
    /// The operator.
    pub op: Op,
    /// The root.
    pub root: usize,
    /// Which ranks call in place.
    pub placing: Placing,
    /// Whether buffers start some elements off alignment, differently on each rank.
    pub shifted: bool,
    /// The data. The collective's definition judges whole numbers, and the schedule's steps the rest.
    pub values: Values,
}

impl Case {
    /// A float32 sum of whole numbers, out of place and aligned, with root 0.
    pub fn new(collective: Collective, count: usize) -> Self {
        Self {
            collective,
            count,
            data_type: DataType::F32,
            op: Op::Sum,
            root: 0,
            placing: Placing::Apart,
            shifted: false,
            values: Values::Whole,
        }
    }

    /// The same with a random placing and alignment. Data that is only moved gets a random type.
    pub fn varied(self, rng: &mut Rng) -> Self {
        let data_type = match self.collective.has_operator() {
            true => self.data_type,
            false => rng.choice(DataType::ALL).unwrap(),
        };
        Self {
            data_type,
            placing: rng.choice(Placing::ALL).unwrap(),
            shifted: rng.u8(..3) == 0,
            ..self
        }
    }

    pub(crate) fn share_bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// The call of `rank`, with null buffers.
    pub fn call(&self, rank: usize) -> Call {
        Call {
            collective: self.collective,
            input: 0,
            output: 0,
            count: self.count,
            data_type: self.data_type,
            op: self.op.of_rank(self.data_type, rank),
            root: self.root,
        }
    }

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
    fn uses(&self, rank: usize) -> (bool, bool) {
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
        for (rank, input) in inputs.iter_mut().enumerate() {
            op.scale(data_type, input, rank, setup.ranks);
        }
        let mut results = if self.values == Values::Whole && self.collective != Collective::Custom {
            by_definition(self, &inputs)
        } else {
            let [schedule] = &setup.schedules_for(self)[..] else {
                panic!("{setup} does not fix the order of reduction");
            };
            by_steps(schedule.schedule(), self, &inputs, prior)
        };
        for result in &mut results {
            op.complete(data_type, result, setup.ranks);
        }
        results
    }
}
