//! The list of schedules that `MSCCL_CONFIG` names.

use std::io::Read;
use std::path::{Path, PathBuf};

use quick_xml::escape::escape;

use super::attribute::{Attribute, attributes};
use super::document::{Document, Element};
use super::{CONFIG_ROOT, ReadError, source};
use crate::{Protocol, SizeRange};

/// One `<load>` element of a config file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConfigEntry {
    /// The schedule file, as written.
    pub path: PathBuf,
    /// Whether the path counts from the config file's folder, and not from the working directory.
    pub is_beside: bool,
    /// The sizes it serves, in place of its own.
    pub sizes: SizeRange,
    /// The protocol to use in place of its own.
    pub protocol: Option<Protocol>,
    /// The thread blocks to run it with. They also make its protocol binding.
    pub blocks: Option<u32>,
    /// Whether, with `blocks`, ranks are to touch each other's buffers in place of that protocol.
    pub is_direct: bool,
}

/// Reads a config file's entries, in order of precedence.
pub fn read_config(text: &str) -> Result<Vec<ConfigEntry>, ReadError> {
    read_entries(&mut text.as_bytes())
}

/// [`read_config`] on a file or a pipe.
pub fn read_config_file(path: &Path) -> Result<Vec<ConfigEntry>, ReadError> {
    read_entries(&mut source::open(path)?)
}

fn read_entries(bytes: &mut dyn Read) -> Result<Vec<ConfigEntry>, ReadError> {
    let (mut document, root) = Document::open(bytes, CONFIG_ROOT)?;
    let mut entries = Vec::new();
    while let Some(element) = document.child(&root)? {
        if element.name() == "load" {
            entries.push(read_entry(&element)?);
        }
    }
    document.close()?;
    Ok(entries)
}

fn read_entry(element: &Element) -> Result<ConfigEntry, ReadError> {
    // The runtime reads the bounds in lower case, while msccl-tools writes them in camel case.
    let names = [
        "path", "proto", "minbytes", "minBytes", "maxbytes", "maxBytes", "beside", "blocks",
        "direct",
    ];
    let [
        path,
        proto,
        min,
        camel_min,
        max,
        camel_max,
        beside,
        blocks,
        direct,
    ] = attributes(element, names)?;
    let min = if min.is_present() { min } else { camel_min };
    let max = if max.is_present() { max } else { camel_max };
    let end: Option<u64> = max.optional(Attribute::unsigned_or_none)?.flatten();
    let is_set = |flag: Attribute| Ok(flag.optional(|flag| flag.at_most(1))? == Some(1));
    let blocks = match blocks.optional(Attribute::unsigned)? {
        Some(0) => return Err(blocks.invalid("is not at least 1")),
        blocks => blocks,
    };
    Ok(ConfigEntry {
        is_beside: is_set(beside)?,
        is_direct: is_set(direct)?,
        blocks,
        path: path.text()?.into_owned().into(),
        sizes: SizeRange {
            min: min.optional(Attribute::unsigned)?.unwrap_or(0),
            max: end.and_then(|end| end.checked_sub(1)),
        },
        protocol: proto.optional(Attribute::protocol)?,
    })
}

/// Writes what [`read_config`] reads.
pub fn write_config(entries: &[ConfigEntry]) -> String {
    let mut text = format!("<{CONFIG_ROOT}>\n");
    for entry in entries {
        let flag = |is_set: bool| is_set.then(|| "1".to_owned());
        let end = entry.sizes.max.and_then(|max| max.checked_add(1));
        text += "  <load";
        for (name, value) in [
            ("path", Some(entry.path.display().to_string())),
            ("beside", flag(entry.is_beside)),
            ("minbytes", Some(entry.sizes.min.to_string())),
            ("maxbytes", end.map(|end| end.to_string())),
            ("proto", entry.protocol.map(|it| it.name().to_owned())),
            ("direct", flag(entry.is_direct)),
            ("blocks", entry.blocks.map(|it| it.to_string())),
        ] {
            text.extend(value.map(|value| format!(" {name}=\"{}\"", escape(value))));
        }
        text += "/>\n";
    }
    text + &format!("</{CONFIG_ROOT}>\n")
}
