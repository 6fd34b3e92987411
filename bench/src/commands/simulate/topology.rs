//! Reads a topology file, or the preset of that name.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use oxccl::algorithms::printable;
use oxccl::tools::Cluster;

const VERSION: i64 = 1;
/// The limit on a file's size, far above what the format needs.
const MOST_BYTES: u64 = 64 << 10;

const PRESETS: [(&str, &str); 4] = [
    ("nvswitch", include_str!("presets/nvswitch.toml")),
    ("pcie", include_str!("presets/pcie.toml")),
    ("dgx-spark", include_str!("presets/dgx-spark.toml")),
    ("one-gpu", include_str!("presets/one-gpu.toml")),
];

pub fn load(name: &Path) -> Result<Cluster> {
    let text = match PRESETS.iter().find(|preset| name.as_os_str() == preset.0) {
        Some(&(_, text)) => Ok(text.to_owned()),
        None => read(name),
    };
    (text.and_then(|text| parse(&text)))
        .with_context(|| format!("topology {}", printable(name.display())))
}

fn read(path: &Path) -> Result<String> {
    let presets = PRESETS.map(|preset| preset.0).join(", ");
    let file =
        File::open(path).with_context(|| format!("it is not one of {presets}, nor a file"))?;
    let mut text = String::new();
    if file.take(MOST_BYTES + 1).read_to_string(&mut text)? as u64 > MOST_BYTES {
        bail!("it has more than {MOST_BYTES} bytes");
    }
    Ok(text)
}

/// Checks the version first, since another version's keys would only get confusing errors.
fn parse(text: &str) -> Result<Cluster> {
    let in_words = |error: toml::de::Error| anyhow!("{}", error.to_string().trim_end());
    let mut tables: toml::Table = toml::from_str(text).map_err(in_words)?;
    // The only words among the values name kinds of link, which may be in any letter case.
    for (_, table) in &mut tables {
        if let Some(toml::Value::String(kind)) = table.get_mut("links") {
            kind.make_ascii_lowercase();
        }
    }
    match tables.remove("version") {
        Some(toml::Value::Integer(VERSION)) => tables.try_into().map_err(in_words),
        Some(toml::Value::Integer(other)) => {
            bail!("it has version {other}, and this oxccl reads version {VERSION}")
        }
        Some(other) => bail!(
            "its version has the type {}, but must be a whole number: `version = {VERSION}`",
            other.type_str()
        ),
        None => bail!("it must begin with `version = {VERSION}`"),
    }
}
