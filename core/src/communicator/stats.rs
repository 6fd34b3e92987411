//! Counts one rank's calls by what served them, for the log.

use crate::Protocol;

#[derive(Clone, Copy, Default)]
struct Count {
    calls: u64,
    bytes: u64,
}

impl Count {
    fn add(&mut self, bytes: u64) {
        self.calls += 1;
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

pub(crate) struct CallStats {
    /// The start of each line, such as `rank 0 of 4`.
    prefix: String,
    /// Whether new rows are logged. All ranks select alike, so only rank 0 logs them.
    logs_rows: bool,
    /// The counts by collective, schedule and protocol, as the summary words them.
    rows: Vec<(String, Count)>,
    transfers: Count,
}

impl CallStats {
    pub(crate) fn new(rank: usize, ranks: usize, name: Option<&str>) -> Self {
        let name = name.map(|name| format!(" in {name}")).unwrap_or_default();
        Self {
            prefix: format!("rank {rank} of {ranks}{name}"),
            logs_rows: rank == 0,
            rows: Vec::new(),
            transfers: Count::default(),
        }
    }

    /// The index of a choice's row, which is logged if it is new. `bytes` is the size that led to it.
    pub(crate) fn row(
        &mut self,
        collective: &str,
        schedule: &str,
        protocol: Protocol,
        bytes: u64,
    ) -> usize {
        let key = format!("{collective} by {schedule} with {protocol}");
        let known = self.rows.iter().position(|(known, _)| *known == key);
        known.unwrap_or_else(|| {
            if self.logs_rows {
                log::info!(target: "oxccl::init", "{}: {collective} runs {schedule} with {protocol}, first at {bytes} bytes", self.prefix);
            }
            self.rows.push((key, Count::default()));
            self.rows.len() - 1
        })
    }

    pub(crate) fn count(&mut self, row: usize, bytes: u64) {
        self.rows[row].1.add(bytes);
    }

    pub(crate) fn count_transfer(&mut self, bytes: usize) {
        self.transfers.add(bytes as u64);
    }

    /// A line for each row that has served a call. `staged` of the direct calls were vetoed, and
    /// `general` calls ran on the general kernel.
    pub(crate) fn summary(&self, staged: u64, general: u64) -> Vec<String> {
        let prefix = &self.prefix;
        let transfers = ("sends and receives".to_owned(), self.transfers);
        let lines = (self.rows.iter().chain([&transfers]))
            .filter(|(_, count)| count.calls > 0)
            .map(|(what, Count { calls, bytes })| {
                format!("{prefix} summary: {what}: {calls} calls, {bytes} bytes")
            });
        let slower = [
            (staged, "Direct calls ran staged"),
            (general, "calls ran on the general kernel"),
        ];
        let slower = slower.into_iter().filter(|(calls, _)| *calls > 0);
        (lines.chain(slower.map(|(calls, how)| format!("{prefix} summary: {calls} {how}"))))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_are_summed_by_choice_and_unused_choices_left_out() {
        let mut stats = CallStats::new(1, 4, Some("dp"));
        for (schedule, protocol, bytes) in [
            ("a.xml", Protocol::Ll, 8),
            ("ring", Protocol::Simple, 1000),
            ("a.xml", Protocol::Ll, 16),
        ] {
            let row = stats.row("all_reduce", schedule, protocol, bytes);
            stats.count(row, bytes);
        }
        stats.row("reduce", "tree", Protocol::Ll, 4);
        stats.count_transfer(5);
        assert_eq!(
            stats.summary(0, 3),
            [
                "rank 1 of 4 in dp summary: all_reduce by a.xml with LL: 2 calls, 24 bytes",
                "rank 1 of 4 in dp summary: all_reduce by ring with Simple: 1 calls, 1000 bytes",
                "rank 1 of 4 in dp summary: sends and receives: 1 calls, 5 bytes",
                "rank 1 of 4 in dp summary: 3 calls ran on the general kernel",
            ]
        );
    }
}
