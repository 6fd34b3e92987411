//! Trials of all-to-all-v.

use fastrand::Rng;
use oxccl::{AllToAllV, DataType};

use crate::{Trial, Work};

/// All ranks' arguments to an all-to-all-v of bytes.
#[derive(Clone, Debug)]
pub struct Routing {
    /// The rows by sender, and then by receiver.
    pub counts: Vec<Vec<i64>>,
    /// The rows of each input.
    pub input_rows: usize,
    /// The rows of each output.
    pub output_rows: usize,
    /// The length of a row.
    pub row_bytes: usize,
    /// Whether the rows lie at random alignments.
    pub shifted: bool,
}

impl Routing {
    /// Each rank sends up to `rows` rows, by random weights of which some are 0. Any output can hold all.
    pub fn random(ranks: usize, rows: usize, row_bytes: usize, rng: &mut Rng) -> Self {
        let counts_of_one = |_| {
            let weights: Vec<usize> = (0..ranks).map(|_| rng.usize(..4).pow(2)).collect();
            let sum = weights.iter().sum::<usize>().max(1);
            (weights.iter().map(|weight| (rows * weight / sum) as i64)).collect()
        };
        Self {
            counts: (0..ranks).map(counts_of_one).collect(),
            input_rows: rows,
            output_rows: ranks * rows,
            row_bytes,
            shifted: false,
        }
    }

    /// The trial, whose layout does not depend on the counts. It expects only as many rows as fit.
    pub fn trial(&self, seed: u64) -> Trial {
        let (ranks, row) = (self.counts.len(), self.row_bytes);
        let mut trial = Trial::empty(format!("{self:?}, seed {seed}"), DataType::U8);
        let mut rng = Rng::with_seed(row as u64);
        let call_of = |rank| {
            let mut shift = || usize::from(self.shifted) * rng.usize(..16);
            let mut add =
                |role, bytes, shift| trial.add_buffer((rank, role), bytes, shift).start as u64;
            AllToAllV {
                input: add("input", self.input_rows * row, shift()),
                input_rows: self.input_rows,
                send_counts: add("counts to send", 8 * ranks, 0),
                output: add("output", self.output_rows * row, shift()),
                output_rows: self.output_rows,
                recv_counts: add("received counts", 8 * ranks, 8),
                recv_offsets: add("received offsets", 8 * ranks, 0),
                row_elements: row,
                data_type: DataType::U8,
            }
        };
        let calls: Vec<AllToAllV> = (0..ranks).map(call_of).collect();
        trial.fill(&mut Rng::with_seed(seed));
        let put = |memory: &mut [u8], array: u64, index: usize, value: i64| {
            memory[array as usize + 8 * index..][..8].copy_from_slice(&value.to_ne_bytes());
        };
        let pairs = || (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        for (from, to) in pairs() {
            put(
                &mut trial.before,
                calls[from].send_counts,
                to,
                self.counts[from][to],
            );
        }
        trial.after = trial.before.clone();
        let (mut sent, mut received) = (vec![0; ranks], vec![0; ranks]);
        for (from, to) in pairs() {
            let room = (self.input_rows - sent[from]).min(self.output_rows - received[to]);
            let count = (self.counts[from][to] as usize).min(room);
            let source = calls[from].input as usize + sent[from] * row;
            let sink = calls[to].output as usize + received[to] * row;
            trial.after.copy_within(source..source + count * row, sink);
            put(&mut trial.after, calls[to].recv_counts, from, count as i64);
            put(
                &mut trial.after,
                calls[to].recv_offsets,
                from,
                received[to] as i64,
            );
            sent[from] += count;
            received[to] += count;
        }
        trial.work = (calls.into_iter().map(|it| vec![Work::AllToAllV(it)])).collect();
        trial
    }
}
