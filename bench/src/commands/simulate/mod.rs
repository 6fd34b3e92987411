//! `oxccl simulate`: a schedule's predicted times on a topology, beside the built-ins'.

mod topology;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use oxccl::Settings;
use oxccl::algorithms::printable;
use oxccl::tools::{Forecast, Prediction, Simulation};

use crate::cli::{Status, parse};
use crate::harness::schedule;

/// A schedule fits poorly if its busiest wire has this much more to do than a built-in's.
const POOR_LOAD: f64 = 1.5;

#[derive(Args)]
pub struct Simulate {
    /// An MSCCL XML file
    file: PathBuf,
    /// nvswitch, pcie, dgx-spark, one-gpu, or a TOML file
    #[arg(long, value_name = "NAME", default_value = "nvswitch")]
    topology: PathBuf,
    /// Ranks on each node, numbered node by node [default: the topology's]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    ranks_per_node: Option<u32>,
    /// Lengths of the larger buffer
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse::size)]
    #[arg(default_value = "1K,8K,64K,512K,4M,32M,256M,1G")]
    sizes: Vec<usize>,
}

impl Simulate {
    pub fn run(&self) -> Result<Status> {
        let mut cluster = topology::load(&self.topology)?;
        if let Some(ranks) = self.ranks_per_node {
            cluster = cluster.with_ranks_per_node(ranks);
        }
        let (settings, schedule) = (Settings::from_env()?, Arc::new(schedule::load(&self.file)?));
        let (collective, ranks) = (schedule.schedule().collective, schedule.schedule().ranks());
        let mut simulation = Simulation::new(schedule, &cluster, &settings)?;
        let forecasts = self.sizes.iter().map(|&bytes| simulation.forecast(bytes));
        let forecasts = forecasts.collect::<Result<Vec<_>, _>>()?;

        let (file, topology) = (
            printable(self.file.display()),
            printable(self.topology.display()),
        );
        say!(
            "# {file}: {collective}, ranks {ranks}, nodes {}, topology {topology}",
            simulation.nodes()
        )?;
        for (name, value) in settings.variables() {
            say!("# {name}={value}")?;
        }
        say!("# Times are predictions, in microseconds.")?;
        print_table(&forecasts)?;
        if let Some(largest) = forecasts.iter().max_by_key(|forecast| forecast.bytes) {
            say!(
                "# Bottleneck at {} bytes: {}",
                largest.bytes,
                bottleneck(&largest.schedule)
            )?;
            if let Some(warning) = poor_fit(largest) {
                say!("# Poor fit for large calls: {warning}")?;
            }
        }
        Ok(Status::Success)
    }
}

fn print_table(forecasts: &[Forecast]) -> Result<()> {
    let time = |time: Option<f64>| time.map_or("N/A".into(), |time| format!("{time:.1}"));
    let built_ins = forecasts.iter().map(|forecast| &forecast.built_ins);
    let all = built_ins
        .max_by_key(|built_ins| built_ins.len())
        .into_iter()
        .flatten();
    let names: Vec<_> = all.map(|each| &each.choice.algorithm).collect();
    let titles: String = names.iter().map(|name| format!("  {name:>12}")).collect();
    say!(
        "#{:>11}  {:>12}  {:>8}  {:>6}  {:>12}  {:>12}{titles}",
        "size",
        "time",
        "protocol",
        "blocks",
        "bound",
        "default"
    )?;
    for forecast in forecasts {
        let (schedule, built_ins) = (&forecast.schedule, &forecast.built_ins);
        let cell = |&name: &&String| {
            let own = built_ins.iter().find(|each| each.choice.algorithm == *name);
            format!("  {:>12}", time(own.map(|own| own.microseconds)))
        };
        say!(
            "{:>12}  {:>12.1}  {:>8}  {:>6}  {:>12}  {:>12}{}",
            forecast.bytes,
            schedule.microseconds,
            schedule.choice.protocol.name(),
            schedule.choice.blocks,
            time(forecast.lower_bound),
            time(forecast.default.as_ref().map(|it| it.microseconds)),
            names.iter().map(cell).collect::<String>()
        )?;
    }
    Ok(())
}

fn bottleneck(prediction: &Prediction) -> String {
    let Some((wire, busy)) = &prediction.busiest else {
        return "memory and the kernels, since no transfer crosses a link".into();
    };
    match 100.0 * busy / prediction.microseconds {
        percent @ 50.0.. => format!("{wire}, busy for {percent:.0}% of the call"),
        percent => format!(
            "latency and the kernels. The busiest link, {wire}, is busy for {percent:.0}% of the call"
        ),
    }
}

fn poor_fit(forecast: &Forecast) -> Option<String> {
    let (wire, busy) = forecast.schedule.busiest.as_ref()?;
    let loads = (forecast.built_ins.iter())
        .filter_map(|each| Some((&each.choice.algorithm, busy / each.busiest.as_ref()?.1)));
    let (name, load) = loads.max_by(|a, b| a.1.total_cmp(&b.1))?;
    (load >= POOR_LOAD)
        .then(|| format!("{wire} is busy {load:.1} times as long as any link is with {name}"))
}
