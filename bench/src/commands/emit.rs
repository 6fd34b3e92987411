//! `oxccl emit`: the CUDA source that a schedule compiles to.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use oxccl::{DataType, Protocol};

use crate::cli::{OpName, Status, parse};
use crate::harness::number;
use crate::harness::schedule::{self, PLANNED_RANKS};

#[derive(Args)]
pub struct Emit {
    /// A schedule file, or - for standard input
    file: PathBuf,
    /// LL, LL128, Simple or Direct [default: the file's]
    #[arg(long, value_parser = |text: &str| parse::named(text, &Protocol::ALL), conflicts_with = "literal")]
    protocol: Option<Protocol>,
    /// The element type, as in `bench`
    #[arg(short, long, default_value = "float", value_parser = |text: &str| parse::named(text, &DataType::ALL))]
    datatype: DataType,
    /// The operator, as in `bench`
    #[arg(short, long, default_value = "sum", value_parser = |text: &str| parse::named(text, &OpName::ALL))]
    op: OpName,
    /// Keep the file's protocol, stage every transfer and fuse nothing
    #[arg(long)]
    literal: bool,
    /// Fuse a residual and RMSNorm, for rows of this length, into an all-reduce
    #[arg(long, value_name = "LENGTH")]
    norm: Option<usize>,
}

impl Emit {
    pub fn run(&self) -> Result<Status> {
        let schedule = schedule::load(&self.file)?;
        let ranks = schedule.schedule().ranks();
        ensure!(
            ranks <= PLANNED_RANKS,
            "emit compiles at most {PLANNED_RANKS} ranks, not {ranks}"
        );
        if let Some(length) = self.norm {
            oxccl::tools::check_fused(&schedule, self.datatype, length)?;
        }
        let variant = oxccl::tools::Variant {
            protocol: self.protocol,
            data_type: self.datatype,
            op: number::reduce_op(self.op, self.datatype, 0),
            literal: self.literal,
            norm: self.norm,
            ..Default::default()
        };
        let source = oxccl::tools::emit(&schedule, variant);
        say!("{}", source.trim_end())?;
        Ok(Status::Success)
    }
}
