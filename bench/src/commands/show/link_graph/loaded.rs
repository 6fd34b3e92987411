//! Each link's load in a call, and the text for the terminal.

use anyhow::Result;
use oxccl::algorithms::{Rank, Verified};
use oxccl::tools::{CableLoad, Cluster, Fabric, LinkUse};

use crate::output::link_use;
use crate::output::units::{bytes, counted};

/// The most links in the table of the terminal.
const PRINTED_LINKS: usize = 8;
pub(super) const TITLES: [&str; 7] = ["from", "to", "kind", "GB/s", "there", "back", "busy"];

pub struct LoadedGraph {
    pub(super) topology: String,
    pub(super) fabric: Fabric,
    pub used: LinkUse,
    call_bytes: f64,
}

impl LoadedGraph {
    pub fn new(cluster: &Cluster, verified: &Verified, call_bytes: u64) -> Result<Self> {
        let (schedule, root) = (verified.schedule(), verified.root().unwrap_or(Rank(0)));
        let fabric = cluster.fabric(schedule.ranks() as u32)?;
        Ok(Self {
            topology: cluster.name().into(),
            used: fabric.link_use(schedule, root),
            fabric,
            call_bytes: call_bytes as f64,
        })
    }

    /// Each direction's time over that of the busiest link.
    pub(super) fn busy(&self, link: &CableLoad) -> [f64; 2] {
        let algbw = self.used.algbw.unwrap_or(0.0);
        link.loads.map(|load| load / link.cable.rate * algbw)
    }

    pub(super) fn busier(&self, link: &CableLoad) -> f64 {
        self.busy(link).into_iter().fold(0.0, f64::max)
    }

    /// The links' indices, the busiest first. Those that are within a percent keep their order.
    pub(super) fn by_load(&self) -> Vec<usize> {
        let mut indices = Vec::from_iter(0..self.used.links.len());
        indices.sort_by_key(|&it| -(100.0 * self.busier(&self.used.links[it])).round() as i64);
        indices
    }

    /// The cells under [`TITLES`].
    pub(super) fn row(&self, index: usize) -> [String; 7] {
        let link = &self.used.links[index];
        let [from, to] = (link.cable.ends).map(|end| self.used.vertices[end as usize].clone());
        let [there, back] = link
            .loads
            .map(|load| bytes((load * self.call_bytes).round()));
        let (kind, rate) = (link.cable.kind.name().into(), link.cable.rate.to_string());
        let busy = format!("{:.0}%", 100.0 * self.busier(link));
        [from, to, kind, rate, there, back, busy]
    }

    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = link_use::facts(&self.used);
        let assumed = self.fabric.assumptions().iter();
        facts.extend(assumed.map(|what| ("Assumed", what.clone())));
        facts
    }

    pub(super) fn table_title(&self, shown: usize) -> String {
        let (all, size) = (self.used.links.len(), bytes(self.call_bytes));
        match all <= shown {
            true => format!("{} in a call of {size}", counted(all, "link")),
            false => format!("The {shown} busiest of {all} links in a call of {size}"),
        }
    }

    pub fn print(&self) -> Result<()> {
        say!("\nOn the topology {}", self.topology)?;
        for (label, value) in self.facts() {
            say!("  {label:<19}{value}")?;
        }
        let mut rows = vec![TITLES.map(String::from)];
        rows.extend(
            self.by_load()
                .iter()
                .take(PRINTED_LINKS)
                .map(|&it| self.row(it)),
        );
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
        say!("\n{}", self.table_title(PRINTED_LINKS))?;
        for row in &rows {
            let cell = |(column, text)| format!("  {text:>0$}", width(column).unwrap_or(0));
            say!("{}", String::from_iter(row.iter().enumerate().map(cell)))?;
        }
        Ok(())
    }
}
