//! The results of `simulate` as tables.

use anyhow::Result;
use oxccl::Settings;
use oxccl::tools::{BusyWire, Forecast, Prediction, SimulationReport};

use crate::output::link_use;

/// A schedule fits poorly if its busiest wire has this much more to do than a built-in's.
const POOR_LOAD: f64 = 1.5;

pub fn print(reports: &[SimulationReport], settings: &Settings) -> Result<()> {
    for (index, report) in reports.iter().enumerate() {
        let SimulationReport {
            name,
            collective,
            ranks,
            nodes,
            topology,
            ..
        } = report;
        let gap = if index == 0 { "" } else { "\n" };
        say!("{gap}# {name}: {collective}, ranks {ranks}, nodes {nodes}, topology {topology}")?;
        for what in &report.assumptions {
            let is_new = |earlier: &SimulationReport| !earlier.assumptions.contains(what);
            if reports[..index].iter().all(is_new) {
                say!("# Assumed: {what}")?;
            }
        }
        if index == 0 {
            for (name, value) in settings.variables() {
                say!("# {name}={value}")?;
            }
            say!("# Times are predictions, in microseconds.")?;
        }
        if let Some(why) = &report.without_built_ins {
            say!("# The built-ins are left out to save time: {why}")?;
        }
        print_table(&report.forecasts)?;
        if let Some(largest) = largest(report) {
            let (bytes, cause) = (largest.bytes, bottleneck(&largest.schedule));
            say!("# Bottleneck at {bytes} bytes: {cause}")?;
            if let Some(warning) = poor_fit(largest) {
                say!("# Poor fit for large calls: {warning}")?;
            }
        }
        for (label, value) in link_use::facts(&report.graph) {
            say!("# {label}: {value}")?;
        }
    }
    match reports.len() {
        1 => Ok(()),
        _ => print_summary(reports),
    }
}

fn largest(report: &SimulationReport) -> Option<&Forecast> {
    report.forecasts.iter().max_by_key(|it| it.bytes)
}

/// A line for each schedule. They begin with `#`, so that all other rows have the same columns.
fn print_summary(reports: &[SimulationReport]) -> Result<()> {
    let row = |[share, algbw, time, name]: [&str; 4]| {
        say!("#{share:>11}  {algbw:>12}  {time:>14}  {name}")
    };
    say!("")?;
    let mut optima = reports.iter().flat_map(|report| &report.graph.optimum);
    let share = match optima.all(|best| best.is_reachable) {
        true => "of optimum",
        false => "of a bound",
    };
    row([share, "links, GB/s", "time, largest", "schedule"])?;
    for report in reports {
        let time = largest(report).map(|it| format!("{:.1}", it.schedule.microseconds));
        let share = report.graph.share.map(link_use::percent);
        let cells = [share, report.graph.algbw.map(link_use::rate), time];
        let [share, algbw, time] = cells.map(|cell| cell.unwrap_or("N/A".into()));
        row([&share, &algbw, &time, &report.name])?;
    }
    Ok(())
}

fn print_table(forecasts: &[Forecast]) -> Result<()> {
    let time = |time: Option<f64>| time.map_or("N/A".into(), |time| format!("{time:.1}"));
    let built_ins = forecasts.iter().map(|forecast| &forecast.built_ins);
    let all = built_ins
        .max_by_key(|built_ins| built_ins.len())
        .into_iter()
        .flatten();
    let names: Vec<_> = all.map(|each| &each.algorithm).collect();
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
            let own = built_ins.iter().find(|each| each.algorithm == *name);
            format!("  {:>12}", time(own.map(|own| own.microseconds)))
        };
        say!(
            "{:>12}  {:>12.1}  {:>8}  {:>6}  {:>12}  {:>12}{}",
            forecast.bytes,
            schedule.microseconds,
            schedule.protocol,
            schedule.blocks,
            time(forecast.lower_bound),
            time(forecast.default.as_ref().map(|it| it.microseconds)),
            names.iter().map(cell).collect::<String>()
        )?;
    }
    Ok(())
}

fn bottleneck(prediction: &Prediction) -> String {
    let Some(BusyWire {
        wire,
        microseconds: busy,
        ..
    }) = &prediction.busiest
    else {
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
    let BusyWire {
        wire,
        microseconds: busy,
        ..
    } = forecast.schedule.busiest.as_ref()?;
    let loads = (forecast.built_ins.iter())
        .filter_map(|each| Some((&each.algorithm, busy / each.busiest.as_ref()?.microseconds)));
    let (name, load) = loads.max_by(|a, b| a.1.total_cmp(&b.1))?;
    (load >= POOR_LOAD)
        .then(|| format!("{wire} is busy {load:.1} times as long as any link is with {name}"))
}
