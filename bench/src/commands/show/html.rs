//! The page of `show --html`.

use oxccl::algorithms::Finding;

use super::drawing;
use super::link_graph::{self, LoadedGraph};
use super::subject::Subject;
use crate::output::html::{self, escape};

const SCRIPT: &str = concat!(
    "\"use strict\";\n",
    include_str!("assets/model.js"),
    include_str!("assets/board.js"),
    include_str!("assets/timeline.js"),
    include_str!("assets/grids.js"),
    include_str!("assets/main.js"),
);

pub fn page(subject: &Subject) -> String {
    let path = subject.checked.path.display().to_string();
    let name = subject.schedule.as_ref().map(|schedule| &schedule.name);
    let title = name.filter(|name| !name.is_empty()).unwrap_or(&path);
    let (verdict, findings) = subject.checked.verdict();
    let class = subject.checked.outcome.as_ref().map_or("bad", |_| "good");
    let mut body = format!(
        "<header><h1>{}</h1><span id=\"verdict\" class=\"{class}\">{verdict}</span>\
         <span class=\"muted\">{}</span></header>\n",
        escape(title),
        escape(&path)
    );
    if !findings.is_empty() {
        let item = |finding: &Finding| {
            let text = finding.without_path().to_string();
            format!("<li>{}</li>\n", escape(&text))
        };
        let items = String::from_iter(findings.iter().map(item));
        body +=
            &format!("<section id=\"findings\" class=\"{class}\"><ul>\n{items}</ul></section>\n");
    }
    if !subject.facts.is_empty() {
        let facts = html::facts("tiles", &subject.facts);
        body += &format!("<section id=\"facts\">{facts}</section>\n");
    }
    body.extend(subject.graph.as_ref().map(LoadedGraph::section));
    let data = (subject.schedule.as_ref()).map(|schedule| drawing::data(schedule, subject));
    match &data {
        Some(Some(_)) => body += include_str!("assets/boards.html"),
        Some(None) => {
            let items = drawing::ITEMS;
            body += &format!(
                "<section>It is too large to draw: it has more than {items} blocks, \
                 steps and chunks.</section>\n"
            );
        }
        None => {}
    }
    if let Some(numerics) = &subject.checked.numerics {
        let text = numerics.to_string();
        let items = text.lines().map(|it| format!("<li>{}</li>\n", escape(it)));
        let items = String::from_iter(items);
        body +=
            &format!("<section id=\"numerics\"><h2>Numerics</h2><ul>\n{items}</ul></section>\n");
    }
    if !subject.passes.is_empty() {
        let passes = html::facts("rows", &subject.passes);
        body += &format!("<section id=\"passes\"><h2>Compiler passes</h2>{passes}</section>\n");
    }
    // The data holds numbers and our own words, and no text from the file.
    if let Some(data) = data.flatten() {
        body += &format!("<script>const data = {data};</script>\n<script>\n{SCRIPT}</script>");
    }
    let style = [include_str!("assets/show.css"), link_graph::STYLE].concat();
    html::document(title, &style, &body)
}
