//! The list of schedules that `MSCCL_CONFIG` names.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use quick_xml::escape::escape;

use super::attribute::{Attribute, attributes};
use super::document::{self, Document, StartTag};
use super::log::Log;
use super::{CONFIG_ROOT, ReadError, source};
use crate::ir::{Finding, Protocol, SizeRange};

/// What a config file holds.
#[derive(Clone, Debug)]
pub struct Config {
    /// In order of precedence.
    pub entries: Vec<ConfigEntry>,
    /// What has no effect.
    pub remarks: Vec<Finding>,
}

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

impl ConfigEntry {
    /// The schedule file, for an entry of the config file at `config`.
    pub fn file(&self, config: &Path) -> PathBuf {
        let folder = config.parent().filter(|_| self.is_beside);
        folder.unwrap_or("".as_ref()).join(&self.path)
    }
}

/// An entry, with its place in the file if the entry says all that its element does.
type Placed = (ConfigEntry, Option<Range<usize>>);

/// Reads a config file.
pub fn read_config(text: &str) -> Result<Config, ReadError> {
    read_bytes(&mut text.as_bytes())
}

/// [`read_config`] on a file or a pipe. The remarks carry `path`.
pub fn read_config_file(path: &Path) -> Result<Config, ReadError> {
    let mut config = read_bytes(&mut source::open(path)?)?;
    Finding::place_in(&mut config.remarks, path);
    Ok(config)
}

fn read_bytes(bytes: &mut dyn Read) -> Result<Config, ReadError> {
    let (placed, remarks) = document::read(bytes, CONFIG_ROOT, read_entries)?;
    let entries = placed.into_iter().map(|(entry, _)| entry).collect();
    Ok(Config { entries, remarks })
}

fn read_entries(document: &mut Document, root: &StartTag) -> Result<Vec<Placed>, ReadError> {
    attributes(root, [], &mut document.log)?;
    let mut entries = Vec::new();
    while let Some(child) = document.child(root)? {
        if !child.is("load") {
            document.ignore(&child, root, &["load"]);
            continue;
        }
        let remarks = document.log.remarks.total;
        let entry = read_entry(&child, &mut document.log)?;
        let is_plain = child.is_closed && document.log.remarks.total == remarks;
        entries.push((entry, is_plain.then(|| child.bytes())));
        document.ignore_children(&child)?;
    }
    Ok(entries)
}

fn read_entry(load: &StartTag, log: &mut Log) -> Result<ConfigEntry, ReadError> {
    let names = [
        "path", "proto", "minbytes", "maxbytes", "beside", "blocks", "direct",
    ];
    let [path, proto, min, max, beside, blocks, direct] = attributes(load, names, log)?;
    let path = log.keep(path.text()).unwrap_or_default();
    let min = log.keep(min.optional(Attribute::unsigned)).flatten();
    let end = log.keep(max.optional(Attribute::unsigned_or_none::<u64>));
    let [is_beside, is_direct] =
        [beside, direct].map(|flag| log.keep(flag.optional(|it| it.at_most(1))) == Some(Some(1)));
    let count = blocks.optional(|blocks| match blocks.unsigned()? {
        0 => Err(blocks.invalid("is not at least 1")),
        count => Ok(count),
    });
    let entry = ConfigEntry {
        path: path.into_owned().into(),
        is_beside,
        sizes: SizeRange {
            min: min.unwrap_or(0),
            max: (end.flatten().flatten()).and_then(|end| end.checked_sub(1)),
        },
        protocol: log.keep(proto.optional(Attribute::protocol)).flatten(),
        blocks: log.keep(count).flatten(),
        is_direct,
    };
    if is_direct && !blocks.is_present() {
        log.remark(load.line, "direct is ignored without blocks");
    }
    if !entry.sizes.contains(entry.sizes.min) {
        let text = "no size lies between minbytes and maxbytes, which is exclusive";
        log.remark(load.line, text);
    }
    Ok(entry)
}

/// Writes what [`read_config`] reads.
pub fn write_config(entries: &[ConfigEntry]) -> String {
    let lines = entries.iter().map(|entry| format!("  {}\n", tag(entry)));
    let lines = String::from_iter(lines);
    format!("<{CONFIG_ROOT}>\n{lines}</{CONFIG_ROOT}>\n")
}

fn tag(entry: &ConfigEntry) -> String {
    let flag = |is_set: bool| is_set.then(|| "1".to_owned());
    let end = entry.sizes.max.and_then(|max| max.checked_add(1));
    let mut text = String::from("<load");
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
    text + "/>"
}

/// The config file `text` with `entries` in place of those that `is_replaced`, or else at the top.
///
/// All other bytes stay. So does an element that holds more than its entry, such as an unknown
/// attribute.
pub fn edit_config(
    text: &str,
    entries: &[ConfigEntry],
    mut is_replaced: impl FnMut(&ConfigEntry) -> bool,
) -> Result<String, ReadError> {
    let read_root = |document: &mut Document, root: &StartTag| {
        let end_tag = root.is_closed.then(|| format!("</{}>", root.name()));
        Ok((root.bytes().end, end_tag, read_entries(document, root)?))
    };
    let ((top, end_tag, old), _) = document::read(&mut text.as_bytes(), CONFIG_ROOT, read_root)?;
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    let lines = (entries.iter()).map(|entry| format!("{newline}  {}", tag(entry)));
    let lines = String::from_iter(lines);
    if let Some(end_tag) = end_tag {
        let (start, rest) = (&text[..top - "/>".len()], &text[top..]);
        return Ok(format!("{start}>{lines}{newline}{end_tag}{rest}"));
    }
    let cuts = (old.into_iter()).filter_map(|(entry, at)| at.filter(|_| is_replaced(&entry)));
    // A tag goes with the blanks before it, unless something follows on its line.
    let cuts = cuts.map(|at| match text[at.end..].starts_with(newline) {
        true => text[..at.start].trim_end().len()..at.end,
        false => at,
    });
    let cuts: Vec<_> = cuts.collect();
    let mut done = cuts.first().map_or(top, |first| first.start);
    let mut edited = text[..done].to_owned() + &lines;
    for cut in cuts {
        edited += &text[done..cut.start];
        done = cut.end;
    }
    Ok(edited + &text[done..])
}
