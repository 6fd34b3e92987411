//! `oxccl simulate`: schedules' predicted times on a topology, and their shares of its optimum.

mod text;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use oxccl::algorithms::{Algorithm, Rank, Request, Verified, printable, verify};
use oxccl::tools::{Cluster, Simulation, SimulationReport};
use oxccl::{Collective, Settings};
use serde::Serialize;

use crate::cli::{Status, TopologyFlags, parse};
use crate::harness::schedule::{Given, Source};

#[derive(Args)]
#[command(mut_arg("topology", |it| it.required(false).default_value("nvswitch")))]
#[command(mut_arg("ranks", |it| it.help("The ranks of the built-ins [default: the first file's, or the topology's GPUs]")))]
pub struct Simulate {
    /// Schedule files, `-` for standard input, or built-ins' names, such as ring
    #[arg(required = true, value_name = "SCHEDULE")]
    schedules: Vec<PathBuf>,
    #[command(flatten)]
    topology: TopologyFlags,
    /// The collective of the built-ins [default: the first file's, or all_reduce]
    #[arg(long, value_name = "NAME", value_parser = |text: &str| parse::named(text, &Collective::ALL))]
    collective: Option<Collective>,
    /// Lengths of the larger buffer
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse::size)]
    #[arg(default_value = "1K,8K,64K,512K,4M,32M,256M,1G")]
    sizes: Vec<usize>,
    /// Print JSON, which also has each link's load
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    version: u32,
    variables: BTreeMap<String, String>,
    schedules: &'a [SimulationReport],
}

impl Simulate {
    pub fn run(&self) -> Result<Status> {
        let cluster = self.topology.cluster()?;
        let (mut settings, all) = (Settings::from_env()?, Given::all(&self.schedules)?);
        settings.add_inputs(self.schedules.clone());
        let first_file = all.iter().find_map(Given::file).map(Arc::as_ref);
        let report = |given: &Given| {
            let name = printable(given.word.display());
            let schedule = match &given.source {
                Source::File(verified) => {
                    self.check_file(given, verified).map(|()| verified.clone())
                }
                Source::BuiltIn(algorithm) => {
                    self.built_in(given, *algorithm, first_file, &cluster)
                }
            };
            Ok(Simulation::new(schedule?, &cluster, &settings)?.report(&name, &self.sizes)?)
        };
        let reports = all.iter().map(report).collect::<Result<Vec<_>>>()?;
        if self.json {
            let json = Json {
                version: 1,
                variables: settings.variables().iter().cloned().collect(),
                schedules: &reports,
            };
            say!("{}", serde_json::to_string(&json)?)?;
        } else {
            text::print(&reports, &settings)?;
        }
        Ok(Status::Success)
    }

    /// A file brings its own collective and ranks, so flags that say otherwise are a mistake.
    fn check_file(&self, given: &Given, verified: &Verified) -> Result<()> {
        let (own, file) = (verified.schedule().ranks(), printable(given.word.display()));
        if let Some(ranks) = self.topology.ranks {
            ensure!(
                own == ranks as usize,
                "{file} is for {own} ranks, not {ranks}"
            );
        }
        (self.collective).map_or(Ok(()), |collective| given.ensure_serves(collective))
    }

    fn built_in(
        &self,
        given: &Given,
        algorithm: Algorithm,
        first_file: Option<&Verified>,
        cluster: &Cluster,
    ) -> Result<Arc<Verified>> {
        let file = first_file.map(Verified::schedule);
        let collective = self.collective.or(file.map(|it| it.collective));
        let collective = collective.unwrap_or(Collective::AllReduce);
        given.ensure_serves(collective)?;
        let ranks = match self.topology.ranks.or(file.map(|it| it.ranks() as u32)) {
            Some(ranks) => ranks,
            None => self.topology.ranks_on(cluster)?,
        };
        let root = first_file.and_then(Verified::root).unwrap_or(Rank(0));
        let request = Request::new(collective, ranks).with_root(root);
        let schedule = algorithm.generate_on(&request, &cluster.nodes(ranks)?)?;
        Ok(Arc::new(verify(schedule)?))
    }
}
