//! The list of schedules that `MSCCL_CONFIG` names.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::attribute::{Attribute, attributes};
use super::document::{Document, Element};
use super::{CONFIG_ROOT, ReadError, source};
use crate::{Protocol, SizeRange};

/// One `<load>` element of a config file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    /// The schedule file, as written.
    pub path: PathBuf,
    /// The sizes it serves, in place of its own.
    pub sizes: SizeRange,
    /// The protocol to use in place of its own.
    pub protocol: Option<Protocol>,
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
        "path", "proto", "minbytes", "minBytes", "maxbytes", "maxBytes",
    ];
    let [path, proto, min, camel_min, max, camel_max] = attributes(element, names)?;
    let min = if min.is_present() { min } else { camel_min };
    let max = if max.is_present() { max } else { camel_max };
    let end: Option<u64> = max.optional(Attribute::unsigned_or_none)?.flatten();
    Ok(ConfigEntry {
        path: path.text()?.into_owned().into(),
        sizes: SizeRange {
            min: min.optional(Attribute::unsigned)?.unwrap_or(0),
            max: end.and_then(|end| end.checked_sub(1)),
        },
        protocol: proto.optional(Attribute::protocol)?,
    })
}
