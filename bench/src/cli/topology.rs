//! The flags that name a topology and put ranks on it.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use oxccl::tools::Cluster;

#[derive(Args)]
pub struct TopologyFlags {
    /// nvswitch, pcie, dgx-spark, one-gpu, dgx-1, torus, torus-AxB, a TOML file, or NCCL's XML
    #[arg(long, value_name = "NAME")]
    topology: PathBuf,
    /// How many ranks take part [default: the topology's GPUs]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub ranks: Option<u32>,
    /// Ranks on each node, numbered node by node [default: the topology's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,
}

impl TopologyFlags {
    pub fn cluster(&self) -> Result<Cluster> {
        let cluster = Cluster::load(&self.topology)?;
        Ok(match self.ranks_per_node {
            Some(ranks) => cluster.with_ranks_per_node(ranks),
            None => cluster,
        })
    }

    /// `--ranks`, or else those that fill `cluster`.
    pub fn ranks_on(&self, cluster: &Cluster) -> Result<u32> {
        let ranks = self.ranks.map_or_else(|| cluster.own_ranks(), Ok);
        ranks.map_err(|error| anyhow!("{error} with --ranks"))
    }
}
