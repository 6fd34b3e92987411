//! A schedule on the links of `--topology`: in words, as a table and as a drawing.

mod layout;
mod loaded;
mod svg;

pub use loaded::LoadedGraph;
use loaded::TITLES;

use crate::output::html::{self, escape};

pub const STYLE: &str = include_str!("style.css");
/// The most links in the table of the page.
const LISTED_LINKS: usize = 256;

impl LoadedGraph {
    /// Its part of the page.
    pub fn section(&self) -> String {
        let cells = |tag: &str, row: &[String]| {
            let cell = |text: &String| format!("<{tag}>{}</{tag}>", escape(text));
            format!("<tr>{}</tr>\n", String::from_iter(row.iter().map(cell)))
        };
        let listed = self.by_load().into_iter().take(LISTED_LINKS);
        let rows = String::from_iter(listed.map(|index| cells("td", &self.row(index))));
        format!(
            "<section id=\"graph\"><h2>Links of {}</h2>\n{}\n{}\n\
             <details><summary>{}</summary><table>\n{}{rows}</table></details></section>\n",
            escape(&self.topology),
            svg::figure(self),
            html::facts("rows", &self.facts()),
            self.table_title(LISTED_LINKS),
            cells("th", &TITLES.map(String::from)),
        )
    }
}
