//! `oxccl synth`: the schedule with the best bandwidth on a topology, as MSCCL XML.

use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;
use oxccl::Collective;
use oxccl::algorithms::{Progress, Rank, SynthesisError, synthesize, xml};
use oxccl::tools::Cluster;

use crate::cli::{Status, parse};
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
    /// A preset, a TOML file or NCCL's XML, as for simulate
    #[arg(long, value_name = "NAME")]
    topology: PathBuf,
    /// How many ranks take part [default: the topology's GPUs]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks: Option<u32>,
    /// Ranks on each node, numbered node by node [default: the topology's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,
    /// The most chunks for each GPU. Fewer make a shorter schedule, which loads the links less evenly [default: as
    /// many as come within 1% of the optimum]
    #[arg(long, value_name = "N")]
    max_chunks: Option<NonZeroU32>,
}

impl Synth {
    pub fn run(&self) -> Result<Status> {
        let mut cluster = Cluster::load(&self.topology)?;
        if let Some(ranks) = self.ranks_per_node {
            cluster = cluster.with_ranks_per_node(ranks);
        }
        let ranks = self
            .ranks
            .map_or_else(|| cluster.own_ranks(), Ok)
            .map_err(|error| anyhow::anyhow!("{error} with --ranks"))?;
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
        if made.chunks > 1 && self.max_chunks.is_none() {
            let graph = fabric.graph();
            let short = synthesize(graph, self.collective, NonZeroU32::new(1), reporter()?)?;
            let routing = graph.route_directly(short.schedule.schedule().traffic());
            warn!(
                "With --max-chunks 1: {} GB/s without spreading, and {}. Compare both with `oxccl simulate`",
                link_use::rate(routing.algbw().unwrap_or(0.0)),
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
