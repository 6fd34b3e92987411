//! One rank's arguments to a collective, and their checks.

use std::fmt::Display;
use std::ops::Range;

use oxccl_kernels::Buffers;

use crate::{Collective, DataType, Error, ReduceOp};

/// One rank's part of a collective. All ranks must agree on everything but the addresses and the
/// scalar of a premultiplied sum.
///
/// A call is *in place* if the smaller buffer is the rank's own share of the larger one, or if
/// buffers of equal length are the same. Any other overlap is an error.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// What to compute.
    pub collective: Collective,
    /// The address of the data to send. Off the root, broadcast and scatter ignore it.
    pub input: u64,
    /// The address of the result. Off the root, reduce and gather ignore it.
    pub output: u64,
    /// Elements in one share: see [`Collective::input_shares`] and [`Collective::output_shares`].
    pub count: usize,
    /// The type of the elements.
    pub data_type: DataType,
    /// The operator, if the collective has one.
    pub op: ReduceOp,
    /// The root, if the collective has one.
    pub root: usize,
}

impl Call {
    /// A call with no buffers, `Sum` and root 0, to ask about selection.
    #[doc(hidden)]
    pub fn without_buffers(collective: Collective, count: usize, data_type: DataType) -> Self {
        Self {
            collective,
            input: 0,
            output: 0,
            count,
            data_type,
            op: ReduceOp::Sum,
            root: 0,
        }
    }

    /// Validates the call, and gives its ignored arguments the same values on all ranks.
    pub(crate) fn checked(&self, rank: usize, ranks: usize) -> Result<Self, Error> {
        let (collective, data_type) = (self.collective, self.data_type);
        let invalid = |message| Err(Error::InvalidArgument(message));
        let root = if collective.has_root() { self.root } else { 0 };
        check_rank("root", root, ranks)?;
        let op = if collective.has_operator() {
            self.op
        } else {
            ReduceOp::Sum
        };
        if let ReduceOp::PreMulSum(scalar) = op
            && scalar.data_type() != data_type
        {
            return invalid(format!(
                "a {} scalar cannot multiply {data_type} data",
                scalar.data_type()
            ));
        }
        let most = (1 << 59) / (collective.shares(ranks) * data_type.size());
        if self.count > most {
            return invalid(format!(
                "a count of {} is more than memory can hold",
                self.count
            ));
        }
        let (uses_input, uses_output) = buffers_used(collective, rank == root);
        Ok(Self {
            input: if uses_input { self.input } else { 0 },
            output: if uses_output { self.output } else { 0 },
            op,
            root,
            ..*self
        })
    }

    /// The size of the larger buffer.
    pub(crate) fn bytes(&self, ranks: usize) -> u64 {
        (self.count * self.data_type.size() * self.collective.shares(ranks)) as u64
    }

    /// The bytes that a checked call uses on `rank`: its input, its output and its scalar.
    pub(crate) fn spans(&self, rank: usize, ranks: usize) -> Result<[Range<u64>; 3], Error> {
        let share = (self.count * self.data_type.size()) as u64;
        let (uses_input, uses_output) = buffers_used(self.collective, rank == self.root);
        let length = |used, shares: usize| if used { share * shares as u64 } else { 0 };
        let input_bytes = length(uses_input, self.collective.input_shares(ranks));
        let output_bytes = length(uses_output, self.collective.output_shares(ranks));
        Ok([
            span("input", self.input, input_bytes)?,
            span("output", self.output, output_bytes)?,
            match self.op {
                ReduceOp::PreMulSumAt(at) => span("scalar", at, self.data_type.size() as u64)?,
                _ => 0..0,
            },
        ])
    }

    /// Validates the buffers of a checked call that is not empty.
    pub(crate) fn buffers(&self, rank: usize, ranks: usize) -> Result<Buffers, Error> {
        let share = (self.count * self.data_type.size()) as u64;
        let [input, output, _] = self.spans(rank, ranks)?;
        let in_place = input.start < output.end && output.start < input.end;
        let (input_start, output_start) = self.collective.in_place_starts(rank);
        let base =
            |buffer: &Range<u64>, start: usize| buffer.start.wrapping_sub(share * start as u64);
        if in_place && base(&input, input_start) != base(&output, output_start) {
            return Err(Error::InvalidArgument(format!(
                "rank {rank}'s input {input:#x?} and output {output:#x?} overlap, but not as an in-place {} does",
                self.collective
            )));
        }
        Ok(Buffers {
            input: self.input,
            output: self.output,
            in_place,
            bytes: [input, output].map(|buffer| buffer.end - buffer.start),
            views: None,
            stale_word: 0,
            data_type: self.data_type,
            op: self.op,
            epilogue: None,
        })
    }
}

/// Whether a rank has an input, and an output.
pub(crate) fn buffers_used(collective: Collective, is_root: bool) -> (bool, bool) {
    match collective {
        Collective::Broadcast | Collective::Scatter => (is_root, true),
        Collective::Reduce | Collective::Gather => (true, is_root),
        _ => (true, true),
    }
}

/// Refuses a `rank` that is not one of `ranks`. The C interface has signed ones.
pub fn check_rank<T>(name: &str, rank: T, ranks: T) -> Result<(), Error>
where
    T: Copy + Default + Display + PartialOrd,
{
    let text = || format!("{name} {rank} is not one of {ranks} ranks");
    match (T::default()..ranks).contains(&rank) {
        true => Ok(()),
        false => Err(Error::InvalidArgument(text())),
    }
}

/// The addresses of a buffer, which must not be null or wrap around.
pub(crate) fn span(name: &str, address: u64, bytes: u64) -> Result<Range<u64>, Error> {
    match address.checked_add(bytes) {
        Some(end) if address != 0 || bytes == 0 => Ok(address..end),
        _ => Err(Error::InvalidArgument(format!(
            "the {name} of {bytes} bytes cannot be at {address:#x}"
        ))),
    }
}
