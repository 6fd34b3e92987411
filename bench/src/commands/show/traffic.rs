//! The bytes that each rank sends to each other one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use oxccl::algorithms::Schedule;

use crate::output::units::bytes;

/// Up to this many ranks the terminal gets a matrix, and beyond it the busiest links.
const MATRIX_RANKS: u32 = 16;
const BUSIEST_LINKS: usize = 8;

pub struct LinkLoads {
    ranks: u32,
    pub call_bytes: u64,
    chunk_bytes: f64,
    /// The chunks on each link that is used, by sender and receiver.
    pub links: BTreeMap<(u32, u32), u64>,
}

impl LinkLoads {
    pub fn new(schedule: &Schedule, call_bytes: u64) -> Self {
        let mut links = BTreeMap::new();
        for (from, to, chunks) in schedule.sent_chunks() {
            *links.entry((from, to)).or_default() += chunks;
        }
        Self {
            ranks: schedule.ranks() as u32,
            call_bytes,
            chunk_bytes: call_bytes as f64 / f64::from(schedule.chunks),
            links,
        }
    }

    pub fn bytes(&self, chunks: u64) -> f64 {
        chunks as f64 * self.chunk_bytes
    }

    /// The size of `chunks`, with a unit.
    pub fn amount(&self, chunks: u64) -> String {
        bytes(self.bytes(chunks))
    }

    pub fn table(&self) -> String {
        let mut text = format!(
            "Bytes per link in a call of {}\n",
            bytes(self.call_bytes as f64)
        );
        if self.ranks > MATRIX_RANKS {
            let mut links = Vec::from_iter(&self.links);
            links.sort_by_key(|&(_, chunks)| Reverse(chunks));
            for &((from, to), &chunks) in links.iter().take(BUSIEST_LINKS) {
                text += &format!("  {from:>5} to {to:<5} {:>9}\n", self.amount(chunks));
            }
            if let Some((_, chunks)) = links.get(BUSIEST_LINKS) {
                let (more, most) = (links.len() - BUSIEST_LINKS, self.amount(**chunks));
                text += &format!("  and {more} more links of up to {most}\n");
            }
            return text;
        }
        let width = self.links.values().map(|&chunks| self.amount(chunks).len());
        let width = 2 + width.max().unwrap_or(2);
        let row = |label: &str, cell: &dyn Fn(u32) -> String| {
            let cells = (0..self.ranks).map(|to| format!("{:>width$}", cell(to)));
            format!("  {label:>9}{}\n", String::from_iter(cells))
        };
        text += &row("from \\ to", &|to| to.to_string());
        for from in 0..self.ranks {
            let chunks = |to| self.links.get(&(from, to));
            let cell = |to| chunks(to).map_or("-".into(), |&chunks| self.amount(chunks));
            text += &row(&from.to_string(), &cell);
        }
        text
    }
}
