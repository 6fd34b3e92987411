//! `compare --html`: charts and tables of one run, with what it ran on.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;

use super::ratios::Ratios;
use super::setup;
use crate::cli::Status;
use crate::harness::{Case, Measurement};
use crate::output::chart::{self, Mark, Scale};
use crate::output::columns::fitted;
use crate::output::files::Output;
use crate::output::html::{self, escape};
use crate::output::units;

struct Point {
    case: Case,
    cell: Measurement,
    ran: String,
}

/// A library's or a schedule's points, by size.
#[derive(Default)]
struct Line {
    label: String,
    points: BTreeMap<usize, Point>,
}

impl Line {
    fn against(&self, first: &Self) -> String {
        let mut ratios = Ratios::default();
        for (own, other) in self.points.values().zip(first.points.values()) {
            ratios.add(own.cell.time() / other.cell.time());
        }
        let (mean, label) = (ratios.mean(), &first.label);
        format!("takes {mean:.2} times as long as {label} (geometric mean)")
    }
}

#[derive(Default)]
pub struct Page {
    /// A panel for each type, operator, root and placement, with its title.
    panels: Vec<(String, Vec<Line>)>,
}

impl Page {
    /// Adds a point to the line at `index`. A later cycle replaces an earlier one's.
    pub fn add(&mut self, case: &Case, index: usize, label: &str, cell: &Measurement, ran: String) {
        if case.bytes() == 0 {
            return;
        }
        let mut title = case.data_type.to_string();
        if case.operation.has_operator() {
            title += &format!(", {}", case.operator);
        }
        if case.operation.has_root() {
            title += &format!(", root {}", case.root);
        }
        title += &format!(", {}", case.placement);
        let known = self.panels.iter().position(|panel| panel.0 == title);
        let place = known.unwrap_or(self.panels.len());
        self.panels
            .extend(known.is_none().then(|| (title, Vec::new())));
        let lines = &mut self.panels[place].1;
        lines.resize_with(lines.len().max(index + 1), Line::default);
        let (case, cell) = (*case, cell.clone());
        lines[index].label = label.into();
        lines[index]
            .points
            .insert(case.bytes(), Point { case, cell, ran });
    }

    /// Writes what was measured, even if the run has failed. `report` is the JSON one so far.
    pub fn write(&self, file: &Output, report: &Value, outcome: Result<Status>) -> Result<Status> {
        let title = setup::title(report);
        let [heading, notices] = [&title, &setup::notices(report)].map(|words| escape(words));
        let mut body =
            format!("<header><h1>{heading}</h1><p class=\"muted\">{notices}</p></header>\n");
        let failure = match &outcome {
            Ok(Status::Success) => None,
            Ok(_) => Some("Some results were wrong".into()),
            Err(error) => Some(format!("The run has failed: {error:#}")),
        };
        body.extend(failure.map(|words| format!("<p class=\"wrong\">{}</p>\n", escape(&words))));
        body.extend(self.panels.iter().map(|(title, lines)| panel(title, lines)));
        let facts = html::facts("rows", &setup::facts(report));
        body += &format!("<section><h2>Hardware and settings</h2>{facts}</section>\n");
        let written = file.write(&html::document(&title, include_str!("page.css"), &body));
        outcome.and_then(|status| written.map(|()| status))
    }
}

fn panel(title: &str, lines: &[Line]) -> String {
    let chart = |title, scale, value_of: fn(&Case, f64) -> f64| {
        let marks = |line: &Line| {
            let mark = |(&bytes, Point { case, cell, ran }): (&usize, &Point)| {
                let [value, a, b] =
                    [cell.time(), cell.fastest(), cell.slowest()].map(|time| value_of(case, time));
                Mark {
                    bytes,
                    value,
                    spread: [a.min(b), a.max(b)],
                    tip: format!(
                        "{}, {}: {value:.2}\n{ran}",
                        line.label,
                        units::bytes(bytes as f64)
                    ),
                }
            };
            line.points.iter().map(mark).collect()
        };
        chart::draw(title, scale, &lines.iter().map(marks).collect::<Vec<_>>())
    };
    let keys = lines.iter().enumerate().map(|(index, line)| {
        let mean = (index > 0).then(|| line.against(&lines[0]));
        format!(
            "<span><b class=\"{}\">{}</b> {}</span>",
            chart::colour(index),
            escape(&line.label),
            escape(&mean.unwrap_or_default()),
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
            |case, time| case.bandwidths(case.bytes(), time).1
        ),
        table(lines),
    )
}

fn table(lines: &[Line]) -> String {
    let mut html = String::from("<div class=\"figures\"><table>\n<thead><tr><td></td>");
    for (index, Line { label, .. }) in lines.iter().enumerate() {
        let (colour, label) = (chart::colour(index), escape(label));
        html += &format!("<th colspan=\"5\" class=\"{colour}\">{label}</th>");
    }
    let titles =
        "<th>µs</th><th>× fastest</th><th>spread</th><th>GB/s</th><th class=\"ran\">what ran</th>";
    html += &format!(
        "</tr>\n<tr><th>size</th>{}</tr></thead>\n<tbody>\n",
        titles.repeat(lines.len())
    );
    for bytes in lines.iter().take(1).flat_map(|line| line.points.keys()) {
        let points = || lines.iter().filter_map(|line| line.points.get(bytes));
        let least = points().map(|it| it.cell.time()).fold(f64::MAX, f64::min);
        html += &format!("<tr><th>{}</th>", units::bytes(*bytes as f64));
        for Point { case, cell, ran } in points() {
            let (class, ran) = match cell.wrong {
                Some(wrong @ 1..) => ("wrong", format!("{ran}: {wrong} wrong elements")),
                _ if cell.time() == least => ("fastest", ran.clone()),
                _ => ("", ran.clone()),
            };
            html += &format!(
                "<td class=\"{class}\">{}</td><td>{:.2}</td><td>{:.0}%</td><td>{:.2}</td><td class=\"ran\">{}</td>",
                fitted(cell.time(), 7).trim(),
                cell.time() / least,
                cell.spread(),
                cell.bandwidths(case).1,
                escape(&ran),
            );
        }
        html += "</tr>\n";
    }
    html + "</tbody></table></div>\n"
}
