//! What `--topology` names: a preset, a TOML file of version 1 or 2, or NCCL's topology XML.

mod bound;
mod equal_graph;
mod equal_nodes;
mod graph_file;
mod node_graph;
mod rates;
mod torus;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use oxccl_algorithms::printable;
use oxccl_transports::topology::{Inventory, TopologyFile};

use super::constants::MOST_TOPOLOGY_RANKS;
use super::fabric::{Draft, Fabric};
pub(super) use equal_nodes::EqualLayout;
use equal_nodes::EqualNodes;

/// The limit on a file's size. A full mesh of 256 GPUs with every key takes 3 MB.
const MOST_BYTES: u64 = 8 << 20;

const PRESETS: [(&str, &str); 5] = [
    ("nvswitch", include_str!("presets/nvswitch.toml")),
    ("pcie", include_str!("presets/pcie.toml")),
    ("dgx-spark", include_str!("presets/dgx-spark.toml")),
    ("one-gpu", include_str!("presets/one-gpu.toml")),
    ("dgx-1", include_str!("presets/dgx-1.toml")),
];

/// Why a topology cannot be read, or cannot hold some ranks.
#[derive(Clone, Debug, thiserror::Error)]
#[error("topology {name}: {reason}")]
pub struct TopologyError {
    name: String,
    reason: String,
}

/// A topology, before ranks are put on it. `docs/simulate.md` gives the formats.
#[derive(Clone, Debug)]
pub struct Cluster {
    name: String,
    /// Where it was read from.
    pub(super) file: Option<PathBuf>,
    form: Form,
    ranks_per_node: Option<u32>,
}

#[derive(Clone, Debug)]
enum Form {
    /// Version 1.
    Equal(EqualNodes),
    /// Version 2.
    Graph(Draft),
    /// One node, which is repeated as often as the ranks need.
    Node(Inventory),
    /// As square as the ranks allow.
    Torus,
}

impl Cluster {
    /// The preset of this name, or else the file at this path.
    pub fn load(name: &Path) -> Result<Self, TopologyError> {
        let word = name.to_string_lossy();
        let is_named = |preset: &&(&str, _)| word == preset.0 || word == preset.0.replace('-', "");
        let form = match (PRESETS.iter().find(is_named), torus::sides(&word)) {
            (Some((_, text)), _) => parse(text),
            _ if word == "torus" => Ok(Form::Torus),
            (_, Some(sides)) => torus::draft(&sides).map(Form::Graph),
            _ => {
                let file = Some(name.into());
                return Self::new(&word, read(name)).map(|it| Self { file, ..it });
            }
        };
        Self::new(&word, form)
    }

    /// What a file with this `text` describes. Messages call it `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self, TopologyError> {
        Self::new(name, parse(text))
    }

    /// Nodes that are all like the one in `inventory`.
    pub fn of_inventory(name: &str, inventory: Inventory) -> Result<Self, TopologyError> {
        Self::new(name, node(inventory))
    }

    fn new(name: &str, form: Result<Form, String>) -> Result<Self, TopologyError> {
        let name = printable(name);
        match form {
            Ok(form) => Ok(Self {
                name,
                file: None,
                form,
                ranks_per_node: None,
            }),
            Err(reason) => Err(TopologyError {
                name,
                reason: printable(reason),
            }),
        }
    }

    fn error(&self, reason: impl Into<String>) -> TopologyError {
        TopologyError {
            name: self.name.clone(),
            reason: reason.into(),
        }
    }

    /// The same cluster with this many ranks on each node.
    pub fn with_ranks_per_node(mut self, ranks: u32) -> Self {
        if let Form::Equal(nodes) = &mut self.form {
            nodes.set_ranks(ranks);
        }
        self.ranks_per_node = Some(ranks);
        self
    }

    /// Its name or path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The ranks that fill it: a graph's GPUs, or one node's if that has several.
    pub fn own_ranks(&self) -> Result<u32, TopologyError> {
        let ranks = match &self.form {
            Form::Equal(nodes) => nodes.ranks().filter(|&ranks| ranks > 1),
            Form::Graph(draft) => Some(draft.gpus),
            Form::Node(inventory) => self.ranks_per_node.or(Some(inventory.gpus())),
            Form::Torus => Some(torus::USUAL_GPUS),
        };
        ranks.ok_or_else(|| self.error("it fits any number of ranks, so one must be given"))
    }

    /// The links between so many ranks on it.
    pub fn fabric(&self, ranks: u32) -> Result<Fabric, TopologyError> {
        let per_node = self.ranks_per_node;
        let draft = match &self.form {
            _ if !(1..=MOST_TOPOLOGY_RANKS).contains(&ranks) || per_node == Some(0) => Err(
                format!("it and each node take 1 to {MOST_TOPOLOGY_RANKS} ranks"),
            ),
            Form::Equal(nodes) => nodes.lay_out(ranks).map(|layout| layout.draft()),
            Form::Graph(draft) => draft.clone().for_ranks(ranks, per_node),
            Form::Node(inventory) => node_graph::draft(inventory, ranks, per_node),
            Form::Torus => {
                torus::draft(&torus::squarest(ranks)).and_then(|it| it.for_ranks(ranks, per_node))
            }
        };
        (draft.and_then(Draft::finish)).map_err(|reason| self.error(reason))
    }

    /// The ranks' places, if the topology has version 1, whose times do not come from its graph.
    pub(super) fn equal_layout(&self, ranks: u32) -> Result<Option<EqualLayout>, TopologyError> {
        match &self.form {
            Form::Equal(nodes) => nodes.lay_out(ranks).map(Some).map_err(|it| self.error(it)),
            _ => Ok(None),
        }
    }
}

fn read(path: &Path) -> Result<Form, String> {
    let presets = PRESETS.map(|preset| preset.0).join(", ");
    let file = File::open(path).map_err(|error| {
        format!("it is not one of {presets}, torus, torus-4x8, nor a file: {error}")
    })?;
    let mut text = String::new();
    match file.take(MOST_BYTES + 1).read_to_string(&mut text) {
        Ok(length) if length as u64 > MOST_BYTES => {
            Err(format!("it has more than {MOST_BYTES} bytes"))
        }
        Ok(_) => parse(&text),
        Err(error) => Err(error.to_string()),
    }
}

fn node(inventory: Inventory) -> Result<Form, String> {
    match inventory.gpus() {
        0 => Err("it has no GPU: no <gpu>, nor a <pci> of class 0x03".into()),
        _ => Ok(Form::Node(inventory)),
    }
}

/// Checks the version first, since another version's keys would only get confusing errors.
fn parse(text: &str) -> Result<Form, String> {
    if (text.trim_start_matches('\u{feff}').trim_start()).starts_with('<') {
        return node(Inventory::of_file(&TopologyFile::parse(text)?)?);
    }
    let mut table: toml::Table = toml::from_str(text).map_err(|error| {
        // The crate would quote the line, which can hold a whole graph.
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        format!("line {line}: {}", error.message())
    })?;
    match table.remove("version") {
        Some(toml::Value::Integer(1)) => EqualNodes::read(table).map(Form::Equal),
        Some(toml::Value::Integer(2)) => graph_file::read(table).map(Form::Graph),
        Some(toml::Value::Integer(other)) => Err(format!(
            "it has version {other}, and this oxccl reads versions 1 and 2"
        )),
        Some(other) => Err(format!(
            "its version has the type {}, but must be a whole number: 1 or 2",
            other.type_str()
        )),
        None => Err("it must begin with `version = 1` or `version = 2`".into()),
    }
}
