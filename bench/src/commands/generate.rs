//! `oxccl gen`: a built-in algorithm as MSCCL XML.

use anyhow::{Result, ensure};
use clap::Args;
use oxccl::Collective;
use oxccl::algorithms::{Algorithm, Nodes, Rank, Request, xml};

use crate::cli::{Status, parse};

#[derive(Args)]
pub struct Generate {
    /// ring, tree, allpairs, oneshot or hierarchical
    #[arg(value_parser = |text: &str| parse::named(text, &Algorithm::ALL))]
    algorithm: Algorithm,
    /// all_reduce, all_gather, reduce_scatter, alltoall, broadcast, reduce, gather or scatter
    #[arg(value_parser = |text: &str| parse::named(text, &Collective::ALL))]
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
