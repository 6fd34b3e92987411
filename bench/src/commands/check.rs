//! The commands that read and write schedule files: `check`, `gen` and `emit`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use oxccl::algorithms::{self, Algorithm, Nodes, Rank, Refusal, Request, Verified, printable, xml};
use oxccl::{Collective, DataType, Protocol};

use crate::Status;
use crate::cli::parse;
use crate::harness::job::Operator;
use crate::launch::team;

/// A plan's tables grow with the square of the ranks.
pub const PLANNED_RANKS: usize = 1024;

/// Reads and verifies a schedule that a command cannot do without.
pub fn load(path: &Path) -> Result<Verified> {
    let verified = algorithms::load(path).map_err(|refusal| anyhow!(refused(path, &refusal)))?;
    for remark in verified.remarks().iter().filter(|_| team::is_leader()) {
        warn!("warning: {remark}");
    }
    Ok(verified)
}

/// The line with the verdict, and the explanation.
pub fn refused(path: &Path, refusal: &Refusal) -> String {
    let explanation = indented(&refusal.to_string());
    format!(
        "{}: {}\n{explanation}",
        printable(path.display()),
        refusal.verdict()
    )
}

pub fn print_verdict(path: &Path, outcome: &Result<Verified, Refusal>) -> Result<Status> {
    match outcome {
        Ok(verified) => {
            say!("{}: ok", printable(path.display()))?;
            for note in verified.notes() {
                say!("{}", indented(&note.to_string()))?;
            }
            Ok(Status::Success)
        }
        Err(refusal) => {
            say!("{}", refused(path, refusal))?;
            Ok(Status::Failure)
        }
    }
}

fn indented(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(|line| format!("  {line}")).collect();
    lines.join("\n")
}

#[derive(Args)]
pub struct Check {
    /// Each gets a verdict: ok, malformed, deadlock, race, wrong-result or unreadable
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

impl Check {
    pub fn run(&self) -> Result<Status> {
        let mut status = Status::Success;
        for path in &self.files {
            if print_verdict(path, &algorithms::load(path))? != Status::Success {
                status = Status::Failure;
            }
        }
        Ok(status)
    }
}

#[derive(Args)]
pub struct Generate {
    /// ring, tree, allpairs, oneshot or hierarchical
    #[arg(value_parser = parse::algorithm)]
    algorithm: Algorithm,
    /// all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather or scatter
    #[arg(value_parser = parse::collective)]
    collective: Collective,
    /// How many ranks take part
    #[arg(long, value_name = "N")]
    ranks: u32,
    /// Ranks on each node, numbered node by node. The last node may have fewer [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,
    /// The root of a broadcast, reduce, gather or scatter [default: 0]
    #[arg(long, value_name = "RANK")]
    root: Option<u32>,
    /// Copies of the pattern, each carrying its own part of the data
    #[arg(long, value_name = "N", default_value_t = 1)]
    channels: u32,
}

impl Generate {
    pub fn run(&self) -> Result<Status> {
        let collective = self.collective;
        ensure!(
            self.root.is_none() || collective.has_root(),
            "--root: {collective} has no root"
        );
        let request = Request::new(collective, self.ranks)
            .with_root(Rank(self.root.unwrap_or(0)))
            .with_channels(self.channels);
        let schedule = match self.ranks_per_node {
            Some(each) => {
                (self.algorithm).generate_on(&request, &Nodes::consecutive(self.ranks, each)?)?
            }
            None => self.algorithm.generate(&request)?,
        };
        say!("{}", xml::write(&schedule).trim_end())?;
        Ok(Status::Success)
    }
}

#[derive(Args)]
pub struct Emit {
    /// An MSCCL XML file
    file: PathBuf,
    /// LL, LL128, Simple or Direct [default: the file's]
    #[arg(long, value_parser = parse::protocol, conflicts_with = "literal")]
    protocol: Option<Protocol>,
    /// The element type, as in `bench`
    #[arg(short, long, default_value = "float", value_parser = parse::data_type)]
    datatype: DataType,
    /// The operator, as in `bench`
    #[arg(short, long, default_value = "sum", value_parser = parse::operator)]
    op: Operator,
    /// Keep the file's protocol, stage every transfer and fuse nothing
    #[arg(long)]
    literal: bool,
}

impl Emit {
    pub fn run(&self) -> Result<Status> {
        let schedule = load(&self.file)?;
        let ranks = schedule.schedule().ranks();
        ensure!(
            ranks <= PLANNED_RANKS,
            "emit compiles at most {PLANNED_RANKS} ranks, not {ranks}"
        );
        let variant = oxccl::tools::Variant {
            protocol: self.protocol,
            data_type: self.datatype,
            op: self.op.for_rank(self.datatype, 0),
            literal: self.literal,
            ..Default::default()
        };
        let source = oxccl::tools::emit(&schedule, variant);
        say!("{}", source.trim_end())?;
        Ok(Status::Success)
    }
}
