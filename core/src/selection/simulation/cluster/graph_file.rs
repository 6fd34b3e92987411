//! Version 2 of the topology file, which lists links.

use std::collections::HashMap;
use std::fmt::Write;

use serde::Deserialize;
use toml::{Table, Value};

use crate::selection::simulation::fabric::{Cable, CableKind, Draft, Fabric};

const MOST_LATENCY: f64 = 1e6;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GraphFile {
    gpus: u32,
    #[serde(default)]
    switches: u32,
    links: Vec<Value>,
    nodes: Option<Vec<Vec<u32>>>,
    #[serde(default)]
    names: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LongForm {
    ends: Vec<u32>,
    rate: f64,
    #[serde(default)]
    kind: CableKind,
    latency: Option<f64>,
}

pub(super) fn read(table: Table) -> Result<Draft, String> {
    let file: GraphFile = table.try_into().map_err(in_words)?;
    if !file.names.is_empty() && file.names.len() != file.switches as usize {
        let (names, switches) = (file.names.len(), file.switches);
        return Err(format!("it has {switches} switches, but {names} names"));
    }
    let numbered = |(index, value)| cable(value).map_err(|fault| format!("link {index}: {fault}"));
    let cables = file.links.into_iter().enumerate().map(numbered);
    let draft = Draft {
        gpus: file.gpus,
        switches: file.switches,
        names: Vec::from_iter(file.names.iter().map(oxccl_algorithms::printable)),
        cables: cables.collect::<Result<_, _>>()?,
        nodes: file.nodes,
        assumptions: Vec::new(),
    };
    // A fault is one of the file, however few of its GPUs get ranks.
    draft.clone().finish()?;
    check_orders(&draft.cables).map(|()| draft)
}

/// `[0, 1]` beside `[1, 0]` may mean two links, or the two directions of one.
fn check_orders(cables: &[Cable]) -> Result<(), String> {
    let mut seen = HashMap::new();
    for (index, cable) in cables.iter().enumerate() {
        let [a, b] = cable.ends;
        if let Some(first) = seen.get(&[b, a]) {
            return Err(format!(
                "links {first} and {index} join vertices {b} and {a} in both orders. A link has \
                 both directions, so list it once, or write parallel links in one order"
            ));
        }
        seen.entry([a, b]).or_insert(index);
    }
    Ok(())
}

fn cable(value: Value) -> Result<Cable, String> {
    const FORMS: &str = "a link is [vertex, vertex, GB/s], or a table with `ends` and `rate`";
    let mut table = match value {
        Value::Table(table) => table,
        Value::Array(items) => {
            let [a, b, rate] = items.try_into().map_err(|_| FORMS)?;
            let keys = [("ends", Value::Array(vec![a, b])), ("rate", rate)];
            Table::from_iter(keys.map(|(key, value)| (key.into(), value)))
        }
        _ => return Err(FORMS.into()),
    };
    if let Some(Value::String(kind)) = table.get_mut("kind") {
        kind.make_ascii_lowercase();
    }
    let link: LongForm = table.try_into().map_err(in_words)?;
    if (link.latency).is_some_and(|latency| !(0.0..=MOST_LATENCY).contains(&latency)) {
        return Err(format!("latency is microseconds, from 0 to {MOST_LATENCY}"));
    }
    Ok(Cable {
        ends: (link.ends.try_into()).map_err(|_| "`ends` must be two vertices")?,
        rate: link.rate,
        kind: link.kind,
        latency: link.latency,
    })
}

/// A fault in a table's keys or types, on one line.
pub(super) fn in_words(error: toml::de::Error) -> String {
    Vec::from_iter(error.to_string().lines()).join(" ")
}

impl Fabric {
    /// The text of a topology file, with the assumptions as comments.
    pub fn to_toml(&self) -> String {
        let (graph, mut text) = (self.graph(), String::new());
        let mut line = |line: String| writeln!(text, "{line}").expect("a string takes any text");
        (self.assumptions().iter()).for_each(|what| line(format!("# Assumed: {what}")));
        line(format!("version = 2\ngpus = {}", graph.gpus()));
        line(format!("switches = {}", graph.switches()));
        let names = (graph.gpus()..graph.vertices() as u32).map(|switch| self.name(switch));
        let quoted =
            |name: String| format!("\"{}\"", name.replace('\\', "\\\\").replace('"', "\\\""));
        line(format!(
            "names = [{}]",
            Vec::from_iter(names.map(quoted)).join(", ")
        ));
        line(format!("nodes = {:?}\nlinks = [", self.nodes()));
        for cable in self.cables() {
            let Cable { ends, rate, .. } = cable;
            let (kind, latency) = (cable.kind.name(), cable.latency);
            let latency = latency.map_or(String::new(), |it| format!(", latency = {it}"));
            line(format!(
                "    {{ ends = {ends:?}, rate = {rate}, kind = \"{kind}\"{latency} }},"
            ));
        }
        line("]".into());
        text
    }
}
