//! Work for every rank, with the memory it starts from and the memory it must leave.

use std::fmt::Write;
use std::ops::Range;

use fastrand::Rng;
use oxccl::{AllToAllV, Call, DataType, Direction, Transfer};

use crate::element::{element, is_nan, show};

const GUARD_BYTES: usize = 64;
const WRONG_ELEMENTS_SHOWN: usize = 3;
const WRONG_BUFFERS_SHOWN: usize = 3;

/// One call of one rank.
#[derive(Clone, Debug)]
pub enum Work {
    /// A collective.
    Call(Call),
    /// A group of sends and receives.
    Group(Vec<Transfer>),
    /// An all-to-all-v.
    AllToAllV(AllToAllV),
}

/// One stretch of memory that holds all ranks' buffers, with guards between them.
///
/// It starts out as random bytes, which poisons outputs. All of it is compared afterwards, which
/// shows any write to a guard or an input.
#[derive(Clone)]
pub struct Trial {
    /// Its parameters, for reports.
    pub name: String,
    /// Each rank's calls. Addresses are offsets into the memory, and 0 is null.
    pub(crate) work: Vec<Vec<Work>>,
    pub(crate) before: Vec<u8>,
    pub(crate) after: Vec<u8>,
    /// What reports show elements as.
    data_type: DataType,
    /// Whether any NaN will do where one is expected. Arithmetic leaves its bits open.
    pub(crate) accepts_any_nan: bool,
    buffers: Vec<(usize, &'static str, Range<usize>)>,
}

impl Trial {
    pub(crate) fn empty(name: String, data_type: DataType) -> Self {
        Self {
            name,
            work: Vec::new(),
            before: Vec::new(),
            after: Vec::new(),
            data_type,
            accepts_any_nan: false,
            buffers: Vec::new(),
        }
    }

    /// Adds a buffer that starts `shift` bytes after an aligned address.
    pub(crate) fn add_buffer(
        &mut self,
        (rank, role): (usize, &'static str),
        bytes: usize,
        shift: usize,
    ) -> Range<usize> {
        let start = self.end_of_last_guard() + shift;
        self.buffers.push((rank, role, start..start + bytes));
        start..start + bytes
    }

    fn end_of_last_guard(&self) -> usize {
        let end = self.buffers.last().map_or(0, |(_, _, bytes)| bytes.end);
        (end + GUARD_BYTES).next_multiple_of(GUARD_BYTES)
    }

    /// Makes the memory, once all buffers are added.
    pub(crate) fn fill(&mut self, rng: &mut Rng) {
        self.before = vec![0; self.end_of_last_guard()];
        rng.fill(&mut self.before);
    }

    /// The trial in a copy of the memory that only `rank` works on.
    pub fn seen_by(mut self, rank: usize) -> Self {
        for (_, _, bytes) in self.buffers.iter().filter(|buffer| buffer.0 != rank) {
            self.after[bytes.clone()].copy_from_slice(&self.before[bytes.clone()]);
        }
        self
    }

    /// The same, but each rank has its receives finish before its sends begin.
    #[must_use]
    pub fn with_receives_first(mut self) -> Self {
        let split = |work: &Work| match work {
            Work::Call(_) | Work::AllToAllV(_) => vec![work.clone()],
            Work::Group(group) => {
                let (receives, sends) =
                    group.iter().partition(|it| it.direction == Direction::Recv);
                vec![Work::Group(receives), Work::Group(sends)]
            }
        };
        (self.work.iter_mut()).for_each(|work| *work = work.iter().flat_map(split).collect());
        self
    }

    /// The trial that expects whatever `actual` has in its results, and no other change.
    pub(crate) fn with_any_results(mut self, actual: &[u8]) -> Self {
        for (_, _, bytes) in &self.buffers {
            if self.before[bytes.clone()] != self.after[bytes.clone()] {
                self.after[bytes.clone()].copy_from_slice(&actual[bytes.clone()]);
            }
        }
        self
    }

    /// The calls of `rank` if the memory is at `address`.
    pub fn work(&self, rank: usize, address: u64) -> Vec<Work> {
        let moved = |offset: &mut u64| *offset += if *offset == 0 { 0 } else { address };
        let mut work = self.work[rank].clone();
        for each in &mut work {
            match each {
                Work::Call(call) => [&mut call.input, &mut call.output]
                    .into_iter()
                    .for_each(moved),
                Work::Group(group) => group.iter_mut().for_each(|each| moved(&mut each.address)),
                Work::AllToAllV(call) => [
                    &mut call.input,
                    &mut call.send_counts,
                    &mut call.output,
                    &mut call.recv_counts,
                    &mut call.recv_offsets,
                ]
                .into_iter()
                .for_each(moved),
            }
        }
        work
    }

    /// Says where `actual` is not the memory that must result.
    pub(crate) fn check(&self, actual: &[u8]) -> Result<(), String> {
        if actual == self.after {
            return Ok(());
        }
        let mut faults = Vec::new();
        let mut guard_start = 0;
        for (rank, role, bytes) in &self.buffers {
            if actual[guard_start..bytes.start] != self.after[guard_start..bytes.start] {
                faults.push(format!("the guard before rank {rank}'s {role} changed"));
            }
            if let Some(wrong) = self.wrong_elements(bytes, actual) {
                faults.push(format!("rank {rank}'s {role} has {wrong}"));
            }
            guard_start = bytes.end;
        }
        if actual[guard_start..] != self.after[guard_start..] {
            faults.push("the guard after the last buffer changed".into());
        }
        let count = faults.len();
        faults.truncate(WRONG_BUFFERS_SHOWN);
        match count {
            0 => Ok(()),
            _ => Err(format!(
                "{}: {count} faults\n  {}",
                self.name,
                faults.join("\n  ")
            )),
        }
    }

    fn wrong_elements(&self, bytes: &Range<usize>, actual: &[u8]) -> Option<String> {
        let (data_type, count) = (self.data_type, bytes.len() / self.data_type.size());
        let at = |memory: &[u8], index| element(data_type, &memory[bytes.clone()], index);
        let is_wrong = |&index: &usize| {
            let pair = [at(&self.after, index), at(actual, index)];
            let both_nan = || pair.iter().all(|&bits| is_nan(data_type, bits));
            pair[0] != pair[1] && !(self.accepts_any_nan && both_nan())
        };
        let wrong: Vec<usize> = (0..count).filter(is_wrong).collect();
        let mut text = format!(
            "{} of {count} wrong, up to [{}]",
            wrong.len(),
            wrong.last()?
        );
        for &index in wrong.iter().take(WRONG_ELEMENTS_SHOWN) {
            let [expected, found] =
                [&self.after[..], actual].map(|memory| show(data_type, at(memory, index)));
            let untouched = at(actual, index) == at(&self.before, index);
            let remark = if untouched { " as before" } else { "" };
            write!(text, "; [{index}] is {found}{remark}, not {expected}").unwrap();
        }
        Some(text)
    }
}
