//! `oxccl convert`: a schedule mended, or written for another runtime.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};
use oxccl::algorithms::tools::{self, Dialect};
use oxccl::algorithms::{Verdict, Verified, printable, xml};

use crate::cli::{Status, parse};
use crate::harness::schedule;

#[derive(Args)]
pub struct Convert {
    /// A schedule file, or - for standard input
    file: PathBuf,
    /// Write a file that this runtime loads and selects, or say why there is none
    #[arg(long, ignore_case = true)]
    dialect: Option<Runtime>,
    /// Mend partial sums built in the caller's input, and <copy> elements
    #[arg(long)]
    repair: bool,
    /// Declare only this placement
    #[arg(long)]
    placement: Option<Placement>,
    /// The most scratch that Microsoft's runtime should allocate for each rank
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = parse::size)]
    max_scratch: usize,
}

#[derive(Clone, Copy, ValueEnum)]
enum Runtime {
    /// microsoft/msccl
    Microsoft,
    /// Azure's executor, and RCCL
    Azure,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Placement {
    In,
    Out,
}

impl Convert {
    pub fn run(&self) -> Result<Status> {
        let verified = self.load()?;
        for note in verified.notes() {
            warn!("note: {note}");
        }
        let text = match self.dialect {
            None => {
                if let Some(root) = verified.root() {
                    warn!("note: it is right only for root {root}, but MSCCL will run it for any");
                }
                xml::write(verified.schedule())
            }
            Some(runtime) => self.export(&verified, runtime)?,
        };
        say!("{}", text.trim_end())?;
        Ok(Status::Success)
    }

    fn load(&self) -> Result<Verified> {
        let mut read = schedule::read(&self.file);
        if let (Ok(xml::Reading { schedule, .. }), Some(placement)) = (&mut read, self.placement) {
            schedule.in_place = placement == Placement::In;
            schedule.out_of_place = placement == Placement::Out;
        }
        let original = read.as_ref().ok().filter(|_| self.repair).cloned();
        tools::verify_file(read, &self.file).or_else(|refusal| {
            let repaired = original
                .filter(|_| refusal.verdict() == Verdict::WrongResult)
                .and_then(|read| Some((tools::repair(&read.schedule)?, read.remarks)));
            let Some((repaired, remarks)) = repaired else {
                let was_tried = self.repair && refusal.verdict() != Verdict::Unreadable;
                let hint = was_tried.then_some("\n  --repair cannot mend this");
                let refusal = schedule::refused(&self.file, &refusal);
                return Err(anyhow!("{refusal}{}", hint.unwrap_or_default()));
            };
            for remark in remarks {
                warn!("note: {remark}");
            }
            warn!("note: the repair {}", repaired.remedy);
            Ok(repaired.verified)
        })
    }

    fn export(&self, verified: &Verified, runtime: Runtime) -> Result<String> {
        let (dialect, name) = match runtime {
            Runtime::Microsoft => (Dialect::Microsoft, "Microsoft's runtime"),
            Runtime::Azure => (Dialect::Azure, "Azure's runtime"),
        };
        let file = printable(self.file.display());
        let exported = tools::export(verified, dialect, self.max_scratch as u64)
            .map_err(|reason| anyhow!("{name} cannot run {file}: {reason}"))?;
        for remark in exported.remarks {
            warn!("note: in {name}, {remark}");
        }
        Ok(exported.xml)
    }
}
