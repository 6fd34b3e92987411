//! `compare --html`: charts and tables of one run, with what it ran on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use oxccl::Choice;
use serde_json::Value;

use super::chart::{self, Mark, Scale};
use crate::job::Job;
use crate::page::{self, escape};
use crate::report::{Cell, fitted};
use crate::show::traffic;
use crate::{Status, team};

struct Point {
    job: Job,
    cell: Cell,
    ran: String,
}

/// A library or a schedule, by size.
#[derive(Default)]
struct Line {
    label: String,
    points: BTreeMap<usize, Point>,
}

pub struct Page {
    /// Nothing, if this process writes no page.
    path: Option<PathBuf>,
    /// One for each type, operator, root and placement, with its title.
    panels: Vec<(String, Vec<Line>)>,
}

/// How oxccl has run a schedule.
pub fn way(choice: &Choice) -> String {
    let plural = if choice.blocks == 1 { "" } else { "s" };
    format!("{}, {} block{plural}", choice.protocol, choice.blocks)
}

impl Page {
    /// The file is created now, so that a bad path costs no run.
    pub fn new(path: Option<&Path>) -> Result<Self> {
        let path = path.filter(|_| team::is_leader());
        if let Some(path) = path {
            page::write(
                path,
                "oxccl compare",
                "",
                "<p>The run has not finished.</p>",
            )?;
        }
        Ok(Self {
            path: path.map(Path::to_owned),
            panels: Vec::new(),
        })
    }

    /// Adds a point to the line at `index`. A later cycle replaces an earlier one's.
    pub fn add(&mut self, job: &Job, index: usize, label: &str, cell: &Cell, ran: String) {
        if job.count == 0 {
            return;
        }
        let mut title = job.data_type.to_string();
        if job.operation.has_operator() {
            title += &format!(", {}", job.operator);
        }
        if job.operation.has_root() {
            title += &format!(", root {}", job.root);
        }
        title += if job.in_place() {
            ", in place"
        } else {
            ", out of place"
        };
        let known = self.panels.iter().position(|panel| panel.0 == title);
        let place = known.unwrap_or(self.panels.len());
        self.panels
            .extend(known.is_none().then(|| (title, Vec::new())));
        let lines = &mut self.panels[place].1;
        lines.resize_with(lines.len().max(index + 1), Line::default);
        let (job, cell) = (*job, cell.clone());
        lines[index].label = label.into();
        lines[index]
            .points
            .insert(job.bytes(), Point { job, cell, ran });
    }

    /// Writes what was measured, even if the run has failed. `report` is the JSON one so far.
    pub fn finish(self, report: &Value, outcome: Result<Status>) -> Result<Status> {
        let Some(path) = &self.path else {
            return outcome;
        };
        let config = &report["config"];
        let ranks = items(&config["devices"]).count();
        let title = format!("{} on {ranks} ranks", text(&config["collective"]));
        let mut body = format!("<h1>{}</h1>\n", escape(&title));
        let failure = match &outcome {
            Ok(Status::Success) => None,
            Ok(_) => Some("Some results were wrong".into()),
            Err(error) => Some(format!("The run has failed: {error:#}")),
        };
        body.extend(failure.map(|words| format!("<p class=\"wrong\">{}</p>\n", escape(&words))));
        body += &format!(
            "<section>{}</section>\n",
            page::facts("rows", &facts(report))
        );
        body.extend(self.panels.iter().map(|(title, lines)| panel(title, lines)));
        let written = page::write(path, &title, include_str!("page.css"), &body);
        outcome.and_then(|status| written.map(|()| status))
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn joined(list: &Value, separator: &str) -> String {
    items(list).map(text).collect::<Vec<_>>().join(separator)
}

fn assignments(variables: &Value) -> String {
    let variables = variables.as_object().into_iter().flatten();
    let words = variables.map(|(name, value)| format!("{name}={}", text(value)));
    words.collect::<Vec<_>>().join(" ")
}

fn facts(report: &Value) -> Vec<(&'static str, String)> {
    let (config, nccl) = (&report["config"], &report["nccl"]);
    let mut ranks = BTreeMap::<_, usize>::new();
    for device in items(&config["devices"]) {
        let [name, host] = ["device_info", "hostname"].map(|key| text(&device[key]));
        *ranks.entry((host, name)).or_default() += 1;
    }
    let hardware =
        (ranks.iter()).map(|((host, name), ranks)| format!("{name} on {host}, ranks: {ranks}"));
    let mut software = format!("oxccl {}", text(&report["oxccl_version"]));
    if !nccl.is_null() {
        software += &format!(
            "; NCCL {} from {}",
            text(&nccl["version"]),
            text(&nccl["path"])
        );
    }
    let [rounds, calls, replays] = ["rounds", "iterations", "graph"].map(|key| &config[key]);
    let mut facts = vec![
        ("Hardware", hardware.collect::<Vec<_>>().join("; ")),
        ("Links", joined(&config["links"], ", ")),
        ("Network", joined(&config["network_devices"], ", ")),
        ("Software", software),
        ("Command", joined(&report["args"], " ")),
        ("Settings", assignments(&config["variables"])),
        ("NCCL sees", assignments(&nccl["variables"])),
        (
            "Timing",
            format!(
                "Rounds: {rounds}; iterations: {calls}; graph replays: {replays}; started {} UTC. \
             A point is the median round, and its bar spans all rounds.",
                text(&report["start_time"])
            ),
        ),
        ("Notices", joined(&config["notices"], ". ")),
    ];
    facts.retain(|(_, value)| !value.is_empty());
    facts
}

fn panel(title: &str, lines: &[Line]) -> String {
    let chart = |title, scale, value_of: fn(&Job, f64) -> f64| {
        let marks = |line: &Line| {
            let mark = |(&bytes, Point { job, cell, ran }): (&usize, &Point)| {
                let [value, a, b] =
                    [cell.time(), cell.fastest(), cell.slowest()].map(|time| value_of(job, time));
                Mark {
                    bytes,
                    value,
                    spread: [a.min(b), a.max(b)],
                    tip: format!(
                        "{}, {}: {value:.2}\n{ran}",
                        line.label,
                        traffic::bytes(bytes as f64)
                    ),
                }
            };
            line.points.iter().map(mark).collect()
        };
        chart::draw(title, scale, &lines.iter().map(marks).collect::<Vec<_>>())
    };
    let keys = lines.iter().enumerate().map(|(index, line)| {
        format!(
            "<b class=\"{}\">{}</b>",
            chart::colour(index),
            escape(&line.label)
        )
    });
    format!(
        "<section><h2>{}</h2>\n<p class=\"legend\">{}</p>\n<div class=\"charts\">\n{}{}</div>\n{}</section>\n",
        escape(title),
        String::from_iter(keys),
        chart(
            "Latency in µs: lower is better",
            Scale::Logarithmic,
            |_, time| time
        ),
        chart(
            "Bus bandwidth in GB/s: higher is better",
            Scale::Linear,
            |job, time| job.bandwidths(time).1
        ),
        table(lines),
    )
}

fn table(lines: &[Line]) -> String {
    let mut html = String::from("<div class=\"figures\"><table>\n<thead><tr><td></td>");
    for (index, Line { label, .. }) in lines.iter().enumerate() {
        let (colour, label) = (chart::colour(index), escape(label));
        html += &format!("<th colspan=\"4\" class=\"{colour}\">{label}</th>");
    }
    let titles = "<th>µs</th><th>spread</th><th>GB/s</th><th class=\"ran\">what ran</th>";
    html += &format!(
        "</tr>\n<tr><th>size</th>{}</tr></thead>\n<tbody>\n",
        titles.repeat(lines.len())
    );
    for bytes in lines.iter().take(1).flat_map(|line| line.points.keys()) {
        let points = || lines.iter().filter_map(|line| line.points.get(bytes));
        let least = points().map(|it| it.cell.time()).fold(f64::MAX, f64::min);
        html += &format!("<tr><th>{}</th>", traffic::bytes(*bytes as f64));
        for Point { job, cell, ran } in points() {
            let (class, ran) = match cell.wrong {
                Some(wrong @ 1..) => ("wrong", format!("{ran}: {wrong} wrong elements")),
                _ if cell.time() == least => ("fastest", ran.clone()),
                _ => ("", ran.clone()),
            };
            html += &format!(
                "<td class=\"{class}\">{}</td><td>{:.0}%</td><td>{:.2}</td><td class=\"ran\">{}</td>",
                fitted(cell.time(), 7).trim(),
                cell.spread(),
                cell.bandwidths(job).1,
                escape(&ran),
            );
        }
        html += "</tr>\n";
    }
    html + "</tbody></table></div>\n"
}
