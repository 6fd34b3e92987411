//! How many bytes each rank of `alltoallv` sends to each other one.

use std::env;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use oxccl::algorithms::printable;

use super::lenient::{self, Parsed};

const MATRIX_FILE: &str = "NCCL_TESTS_ALLTOALLV_MATRIX_FILE";
/// The limit on a matrix file's bytes, which has room for some thousand ranks.
const LONGEST_FILE: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    /// At 0 all peers get the same. At 1 a peer's part grows with its distance, in rank order.
    Spread(f64),
    Matrix(&'static Matrix),
}

#[derive(Debug, PartialEq)]
pub struct Matrix {
    /// Indexed by sender, then by receiver. The matrix may have more ranks than the run.
    pub bytes: Vec<Vec<usize>>,
    /// What the file's values have been multiplied by.
    pub scale: f64,
    /// The most that a rank of the run sends or receives.
    pub busiest: usize,
}

pub fn matrix_file() -> Option<PathBuf> {
    let path = env::var_os(MATRIX_FILE).filter(|path| !path.is_empty());
    path.map(PathBuf::from)
}

/// A number from 0 to `most` in a variable, which is 1 by default.
fn factor(name: &str, most: f64) -> f64 {
    let read = |text: &str| match lenient::real(text) {
        Parsed(value, true) => Parsed(value.clamp(0.0, most), (0.0..=most).contains(&value)),
        Parsed(_, false) => Parsed(1.0, false),
    };
    lenient::variable(name, read).unwrap_or(1.0)
}

/// `bytes`, rounded down to whole 16-byte words.
fn in_words(bytes: f64) -> usize {
    bytes as usize & !15
}

impl Traffic {
    pub fn from_env(ranks: usize) -> Result<Self> {
        let Some(path) = matrix_file() else {
            return Ok(Self::Spread(factor("NCCL_TESTS_ALLTOALLV_SPREAD", 1.0)));
        };
        let scale = factor("NCCL_TESTS_ALLTOALLV_MATRIX_SCALE", f64::MAX);
        let read = || {
            let (mut file, mut text) = (File::open(&path)?.take(LONGEST_FILE), String::new());
            file.read_to_string(&mut text)?;
            ensure!(file.limit() > 0, "it has {LONGEST_FILE} bytes or more");
            Matrix::parse(&text, scale, ranks)
        };
        let matrix = read().with_context(|| format!("{MATRIX_FILE}={}", printable(path.display())));
        // The matrix is leaked, since every job of the run refers to it.
        Ok(Self::Matrix(Box::leak(Box::new(matrix?))))
    }

    /// The bytes from one of `ranks` to another, in a row whose even share would be `share`.
    pub fn bytes(self, (from, to): (usize, usize), ranks: usize, share: usize) -> usize {
        match self {
            Self::Matrix(matrix) => matrix.bytes[from][to],
            Self::Spread(_) if ranks == 1 => share,
            Self::Spread(spread) => {
                let distance = (to + ranks - from) % ranks;
                let (total, distances) = (share * ranks, ranks * (ranks - 1) / 2);
                let weighted = distance as f64 * total as f64 / distances as f64;
                in_words((1.0 - spread) * share as f64 + spread * weighted)
            }
        }
    }

    /// The most bytes that a rank sends or receives, in a row whose even share would be `share`.
    pub fn busiest(self, ranks: usize, share: usize) -> usize {
        match self {
            Self::Matrix(matrix) => matrix.busiest,
            Self::Spread(_) => (0..ranks).map(|to| self.bytes((0, to), ranks, share)).sum(),
        }
    }
}

impl Matrix {
    fn parse(text: &str, scale: f64, ranks: usize) -> Result<Self> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let lines = Vec::from_iter(lines.filter(|(_, line)| !line.trim().is_empty()));
        let size = lines.len();
        let mut bytes = Vec::new();
        for (number, line) in lines {
            let value = |(column, word): (usize, &str)| {
                let value = word.parse::<f64>().ok().filter(|&value| value >= 0.0);
                let value = value.map(|value| value * scale);
                let value = value.filter(|&value| value <= 2f64.powi(53)).map(in_words);
                value
                    .with_context(|| format!("line {number}, value {column} is no number of bytes"))
            };
            let row = (1..).zip(line.split_whitespace()).map(value);
            let row = row.collect::<Result<Vec<_>>>()?;
            ensure!(
                row.len() == size,
                "the matrix must be square, but it has {size} rows and line {number} has {} values",
                row.len()
            );
            bytes.push(row);
        }
        ensure!(size >= ranks, "it has {size} rows, for {ranks} ranks");
        let load = |rank: usize| {
            let sent = bytes[rank][..ranks].iter().sum::<usize>();
            sent.max(bytes[..ranks].iter().map(|row| row[rank]).sum())
        };
        Ok(Self {
            busiest: (0..ranks).map(load).max().unwrap_or(0),
            bytes,
            scale,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn far_peers_get_more_as_the_spread_grows() {
        let from_rank_1 =
            |spread| [0, 1, 2, 3].map(|to| Traffic::Spread(spread).bytes((1, to), 4, 256));
        assert_eq!(from_rank_1(0.0), [256; 4]);
        assert_eq!(from_rank_1(0.5), [384, 128, 208, 288]);
        assert_eq!(from_rank_1(1.0), [512, 0, 160, 336]);
    }

    #[test]
    fn a_matrix_is_scaled_rounded_and_cut_to_the_ranks() {
        let text = "\u{feff}0 1e2 9999\r\n\r\n 20\t50.5 0\r\n0 0 0";
        let matrix = Matrix::parse(text, 2.0, 2).unwrap();
        assert_eq!(matrix.bytes[1], [32, 96, 0]);
        assert_eq!(matrix.busiest, 192 + 96);
        for (text, words) in [
            ("", "0 rows, for 2 ranks"),
            ("1 2\n\n3", "line 3 has 1 values"),
            ("1 2\n3 -4", "line 2, value 2"),
            ("1,2\n3,4", "line 1, value 1"),
            ("1 nan\n3 4", "line 1, value 2"),
            ("1 2\n1e30 4", "line 2, value 1"),
        ] {
            let message = Matrix::parse(text, 1.0, 2).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
