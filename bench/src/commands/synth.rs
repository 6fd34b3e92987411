//! `oxccl synth`: the schedule with the best bandwidth on a topology, as MSCCL XML.

use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use oxccl::Collective;
use oxccl::algorithms::{Progress, Rank, SynthesisError, synthesize, xml};

use crate::cli::{Status, TopologyFlags, parse};
use crate::output::link_use;
use crate::output::progress::progress;
use crate::output::units::counted;

/// Without a terminal, progress gets a line this often.
const LINE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Synth {
    /// all_gather, reduce_scatter or all_reduce
    #[arg(value_parser = |text: &str| parse::named(text, &Collective::ALL))]
    collective: Collective,
    #[command(flatten)]
    topology: TopologyFlags,
    /// The most chunks for each GPU. Fewer make a shorter schedule, which loads the links less evenly [default: as
    /// many as come within 1% of the optimum]
    #[arg(long, value_name = "N")]
    max_chunks: Option<NonZeroU32>,
}

impl Synth {
    pub fn run(&self) -> Result<Status> {
        let cluster = self.topology.cluster()?;
        let ranks = self.topology.ranks_on(&cluster)?;
        let fabric = cluster.fabric(ranks)?;
        for what in fabric.assumptions() {
            warn!("Assumed: {what}");
        }
        let made = match synthesize(
            fabric.graph(),
            self.collective,
            self.max_chunks,
            reporter()?,
        ) {
            Err(error @ SynthesisError::Transfers(_)) => bail!("{error}, with --max-chunks"),
            outcome => outcome?,
        };
        let schedule = made.schedule.schedule();
        say!("{}", xml::write(schedule).trim_end())?;
        warn!(
            "{} on {ranks} GPUs, verified: {} for each GPU, {}",
            self.collective,
            counted(made.chunks as usize, "chunk"),
            counted(made.hops as usize, "hop")
        );
        for (label, value) in link_use::facts(&fabric.link_use(schedule, Rank(0))) {
            warn!("{label}: {value}");
        }
        if let Some(short) = made.with_one_chunk {
            warn!(
                "With --max-chunks 1: {} GB/s without spreading, and {}. Compare both with `oxccl simulate`",
                link_use::rate(short.algbw),
                counted(short.hops as usize, "hop")
            );
        }
        Ok(Status::Success)
    }
}

/// Shows progress as a bar, or as lines in a log.
fn reporter() -> Result<impl FnMut(Progress) -> ControlFlow<()>> {
    let (bar, mut last_line) = (progress("Synthesizing", 1)?, Instant::now());
    Ok(move |now| {
        let (done, all, message) = match now {
            Progress::Trying(chunks) => (
                0,
                1,
                format!("trying {} for each GPU", counted(chunks as usize, "chunk")),
            ),
            Progress::Packing { done, all } => (done, all, format!("{done} of {all} trees grown")),
            Progress::Verifying => (0, 1, "verifying".into()),
        };
        if bar.is_hidden() && last_line.elapsed() >= LINE_INTERVAL {
            warn!("Synthesizing: {message}");
            last_line = Instant::now();
        }
        bar.set_length(all as u64);
        bar.set_position(done as u64);
        bar.set_message(message);
        ControlFlow::Continue(())
    })
}
