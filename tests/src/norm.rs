//! An all-reduce with a norm: its memory, and what must result by the definition, in float64.

use fastrand::Rng;
use oxccl::{Call, Collective, DataType, Error, Fp8, RmsNorm, Scaling};

use crate::{Arena, Backend, Team, from_float, to_float};

const GUARD: u8 = 0xa5;
const EPSILON: f32 = 1e-5;
/// Makes some results saturate.
const STATIC_SCALE: f32 = 0.007;

/// Which of a norm's buffers are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// None.
    Apart,
    /// The result replaces the input, and the new residual the old.
    InPlace,
    /// There is no residual, and the sum replaces the input.
    SumOverInput,
    /// There is no residual, and the sum is not kept.
    NoResidual,
}

/// One call of all ranks.
#[derive(Clone, Debug)]
pub struct NormCase {
    /// The type of its elements.
    pub data_type: DataType,
    /// Elements in a row.
    pub length: usize,
    /// A seed for each row, which alone decides its data.
    pub rows: Vec<u64>,
    /// Its placement.
    pub sharing: Sharing,
    /// Its FP8 output.
    pub scaling: Option<Scaling>,
    /// What is added to the weights.
    pub bias: f32,
    /// Whether the odd ranks' buffers start one element past an aligned address.
    pub is_unaligned: bool,
    /// Whether their weights do, which keeps only the norm from being fused.
    pub has_unaligned_weights: bool,
    /// Whether no sum of inputs rounds, so that all schedules agree. If not, the ranks must add in order.
    pub is_exact: bool,
}

/// A rank's buffers, in the order in which they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    Input,
    Output,
    Weight,
    Residual,
    NewResidual,
    Fp8,
    Scales,
}
use Part::*;
const PARTS: [Part; 7] = [
    Input,
    Output,
    Weight,
    Residual,
    NewResidual,
    Part::Fp8,
    Scales,
];

impl NormCase {
    /// So many `rows` of bfloat16, with exact sums and every buffer apart.
    pub fn new(rows: u64, length: usize) -> Self {
        Self {
            data_type: DataType::Bf16,
            length,
            rows: (0..rows).collect(),
            sharing: Sharing::Apart,
            scaling: None,
            bias: 0.0,
            is_unaligned: false,
            has_unaligned_weights: false,
            is_exact: true,
        }
    }

    /// Takes the other choices from `random`.
    pub fn varied(mut self, random: &mut Rng) -> Self {
        use Sharing::*;
        self.sharing = random
            .choice([Apart, InPlace, InPlace, SumOverInput, NoResidual])
            .unwrap();
        self.scaling = random
            .choice([None, Some(Scaling::Static), Some(Scaling::Dynamic)])
            .unwrap();
        self.bias = random.u8(..2).into();
        self.rows.fill_with(|| random.u64(..1 << 32));
        self
    }

    fn count(&self) -> usize {
        self.rows.len() * self.length
    }

    /// The type and the number of a buffer's elements.
    fn shape(&self, part: Part) -> (DataType, usize) {
        match part {
            Weight => (self.data_type, self.length),
            Part::Fp8 => (DataType::F8E4M3, self.count()),
            Scales => (DataType::F32, self.rows.len()),
            _ => (self.data_type, self.count()),
        }
    }

    /// Where one of the buffers of `rank` starts in its memory. With none, that memory's length.
    fn offset(&self, rank: usize, part: Option<Part>) -> usize {
        let earlier = PARTS.iter().take_while(|&&it| Some(it) != part);
        let shapes = earlier.map(|&it| self.shape(it));
        let start = shapes.fold(64, |at, it| {
            (at + it.0.size() * it.1 + 64).next_multiple_of(64)
        });
        let is_unaligned =
            self.is_unaligned || (self.has_unaligned_weights && part == Some(Weight));
        let is_shifted = is_unaligned && rank % 2 == 1;
        start
            + part
                .filter(|_| is_shifted)
                .map_or(0, |it| self.shape(it).0.size())
    }

    /// The buffers of the result, of the residual and of the new residual.
    fn parts(&self) -> (Part, Option<Part>, Option<Part>) {
        match self.sharing {
            Sharing::Apart => (Output, Some(Residual), Some(NewResidual)),
            Sharing::InPlace => (Input, Some(Residual), Some(Residual)),
            Sharing::SumOverInput => (Output, None, Some(Input)),
            Sharing::NoResidual => (Output, None, None),
        }
    }

    fn rounded(&self, value: f64) -> f64 {
        to_float(self.data_type, from_float(self.data_type, value))
    }

    /// What a buffer of `rank` holds before the call. Rows differ widely in size, and some are all zeros.
    fn given(&self, rank: usize, part: Part) -> Vec<f64> {
        let row = |seed: u64, size: f64| {
            let mut random = Rng::with_seed(seed << 16 | (rank as u64) << 4 | part as u64);
            (0..self.length).map(move |_| match part {
                Input if self.is_exact => f64::from(random.i8(-15..=15)) / 16.0 * size,
                _ => self.rounded((random.f64() * 4.0 - 2.0) * size),
            })
        };
        let size = |seed: u64| [1.0, 1.0 / 512.0, 64.0, 0.25, 1.0, 8.0, 0.0][seed as usize % 7];
        match part {
            Weight => row(0, 1.0).collect(),
            _ => self.rows.iter().flat_map(|&it| row(it, size(it))).collect(),
        }
    }

    fn put(&self, memory: &mut [u8], (rank, part): (usize, Part), values: &[f64]) {
        let (data_type, _) = self.shape(part);
        let places = memory[self.offset(rank, Some(part))..].chunks_mut(data_type.size());
        for (place, &value) in places.zip(values) {
            place.copy_from_slice(&from_float(data_type, value).to_le_bytes()[..place.len()]);
        }
    }

    fn get(&self, memory: &[u8], (rank, part): (usize, Part)) -> Vec<f64> {
        let (data_type, count) = self.shape(part);
        let places = memory[self.offset(rank, Some(part))..].chunks(data_type.size());
        let bits = |place: &[u8]| place.iter().rfold(0, |bits, &it| bits << 8 | u64::from(it));
        (places.take(count).map(|it| to_float(data_type, bits(it)))).collect()
    }

    fn before(&self, rank: usize) -> Vec<u8> {
        let mut memory = vec![GUARD; self.offset(rank, None)];
        for part in [Input, Weight, Residual] {
            self.put(&mut memory, (rank, part), &self.given(rank, part));
        }
        self.put(&mut memory, (rank, Scales), &[STATIC_SCALE.into()]);
        memory
    }

    /// The memory of each rank that `team` has in this process.
    pub fn load(&self, backend: Backend, team: &Team) -> Vec<Arena> {
        let memories = team.ranks.iter().map(|rank| self.before(rank.rank()));
        let arena = |memory: Vec<u8>| {
            let mut arena = Arena::new(backend, memory.len());
            arena.write(0, &memory);
            arena
        };
        memories.map(arena).collect()
    }

    /// Puts back what [`Self::load`] gave `rank`.
    pub fn reload(&self, rank: usize, arena: &mut Arena) {
        arena.write(0, &self.before(rank));
    }

    /// The arguments of `rank`, whose memory is `arena`.
    pub fn arguments(&self, rank: usize, arena: &Arena) -> (Call, RmsNorm) {
        let at = |part| arena.address(self.offset(rank, Some(part)), 0);
        let (result, residual, new_residual) = self.parts();
        let call = Call {
            input: at(Input),
            output: at(result),
            ..Call::without_buffers(Collective::AllReduce, self.count(), self.data_type)
        };
        let fp8 = |scaling| Fp8 {
            output: at(Part::Fp8),
            scaling,
            scales: at(Scales),
        };
        let norm = RmsNorm {
            weight_bias: self.bias,
            residual: residual.map(at),
            residual_out: new_residual.map(at),
            fp8: self.scaling.map(fp8),
            ..RmsNorm::new(self.length, at(Weight), EPSILON)
        };
        (call, norm)
    }

    /// Enqueues the call of `team.ranks[index]`, on its own stream.
    ///
    /// # Safety
    ///
    /// `arenas` must be from [`Self::load`], and last until the team has finished.
    pub unsafe fn issue(
        &self,
        backend: Backend,
        team: &mut Team,
        index: usize,
        arenas: &[Arena],
    ) -> Result<(), Error> {
        let rank = &mut team.ranks[index];
        let (call, norm) = self.arguments(rank.rank(), &arenas[index]);
        // SAFETY: the caller's promise, and streams last.
        unsafe { rank.enqueue_norm(&call, &norm, backend.stream(index)) }
    }

    /// Checks all memory of a team that has finished, and gives the results of its first rank.
    pub fn check(&self, team: &Team, arenas: &[Arena]) -> Result<Vec<f64>, String> {
        let mut sums = vec![-0f32; self.count()];
        for rank in 0..team.ranks[0].ranks() {
            (sums.iter_mut().zip(self.given(rank, Input))).for_each(|(sum, it)| *sum += it as f32);
        }
        let mut results = Vec::new();
        for (rank, arena) in team.ranks.iter().map(|it| it.rank()).zip(arenas) {
            let outcome = self.check_rank(rank, &sums, &arena.read(0, arena.bytes()));
            let (
                NormCase {
                    data_type,
                    length,
                    sharing,
                    scaling,
                    ..
                },
                rows,
            ) = (self, self.rows.len());
            results.push(outcome.map_err(|fault| {
                format!("{rows} rows of {length} x {data_type}, {sharing:?}, {scaling:?}, rank {rank}: {fault}")
            })?);
        }
        Ok(results.swap_remove(0))
    }

    /// A result must be the nearest value to the definition's, but for the error of float32. All else is exact.
    fn check_rank(&self, rank: usize, sums: &[f32], actual: &[u8]) -> Result<Vec<f64>, String> {
        let ((result, residual, new_residual), mut expected) = (self.parts(), self.before(rank));
        let mut rows = residual.map_or(vec![0.0; sums.len()], |it| self.given(rank, it));
        for (value, &sum) in rows.iter_mut().zip(sums) {
            *value = self.rounded(*value + self.rounded(sum.into()));
        }
        let (results, weights) = (self.get(actual, (rank, result)), self.given(rank, Weight));
        let pairs = rows.chunks(self.length).zip(results.chunks(self.length));
        for (number, (row, results)) in pairs.enumerate() {
            let mean = row.iter().map(|it| it * it).sum::<f64>() / self.length as f64;
            let factor = (mean + f64::from(EPSILON)).sqrt().recip();
            for (column, result) in results.iter().enumerate() {
                let exact = row[column] * factor * (f64::from(self.bias) + weights[column]);
                let [a, b] = [1.0 - 1e-6, 1.0 + 1e-6].map(|it| self.rounded(exact * it));
                if !(a.min(b)..=a.max(b)).contains(result) {
                    return Err(format!(
                        "row {number} has {result} at {column}, not {exact}"
                    ));
                }
            }
        }
        self.put(&mut expected, (rank, result), &results);
        if let Some(part) = new_residual {
            self.put(&mut expected, (rank, part), &rows);
        }
        self.quantize(&mut expected, rank, &results);
        let Some(at) = actual.iter().zip(&expected).position(|(a, b)| a != b) else {
            return Ok(results);
        };
        let part = PARTS
            .into_iter()
            .rfind(|&it| self.offset(rank, Some(it)) <= at);
        let within = at - part.map_or(0, |_| self.offset(rank, part));
        Err(format!(
            "byte {within} of {part:?} is {:#x}, not {:#x}",
            actual[at], expected[at]
        ))
    }

    fn quantize(&self, memory: &mut [u8], rank: usize, results: &[f64]) {
        let Some(scaling) = self.scaling else { return };
        let largest = |row: &[f64]| {
            row.iter()
                .fold(2f64.powi(-9), |most, it| most.max(it.abs()))
        };
        let scale = |row| f64::from(largest(row) as f32 / 448.0);
        let scales = Vec::from_iter(results.chunks(self.length).map(scale));
        let scaled = results
            .iter()
            .enumerate()
            .map(|(index, &value)| match scaling {
                Scaling::Static => f64::from(value as f32 * (1.0 / STATIC_SCALE)),
                Scaling::Dynamic => f64::from(value as f32 / scales[index / self.length] as f32),
            });
        self.put(memory, (rank, Part::Fp8), &Vec::from_iter(scaled));
        if scaling == Scaling::Dynamic {
            self.put(memory, (rank, Scales), &scales);
        }
    }
}
