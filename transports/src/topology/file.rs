//! NCCL's topology XML, which says where devices sit when a virtual machine's sysfs does not.
//!
//! A run uses only the nesting: each `<cpu>` is a NUMA node, and a `<pci>` that holds others is a
//! switch. NVLinks are left to NVML, since `LL128` would corrupt data if a file made some up. The
//! rest is for predictions, which read it as an [`Inventory`](super::Inventory).

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use super::PciPlace;

/// Limits far above what any node needs.
const MOST_BYTES: u64 = 16 << 20;
const MOST_DEPTH: usize = 64;
const MOST_ELEMENTS: usize = 100_000;

static IN_USE: OnceLock<Arc<TopologyFile>> = OnceLock::new();

/// The places that a topology file gives to devices and switches.
#[derive(Debug, Default)]
pub struct TopologyFile {
    /// By PCI address, and by the name of a network device.
    places: HashMap<String, PciPlace>,
    pub(super) elements: Vec<Element>,
}

/// One element, with its own name and those of its attributes in lower case.
#[derive(Debug)]
pub(super) struct Element {
    pub(super) name: String,
    attributes: HashMap<String, String>,
    /// The index of the element that holds it.
    pub(super) parent: Option<usize>,
    pub(super) line: usize,
}

impl Element {
    fn new(tag: &BytesStart, parent: Option<usize>, line: usize) -> Result<Self, String> {
        let mut attributes = HashMap::new();
        for attribute in tag.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| error.to_string())?;
            let name = attribute.key.into_inner().to_lowercase();
            attributes.insert(name, attribute.value.trim().to_owned());
        }
        Ok(Self {
            name: tag.name().into_inner().to_lowercase(),
            attributes,
            parent,
            line,
        })
    }

    /// An attribute's value, which is empty if it is absent.
    pub(super) fn get(&self, name: &str) -> &str {
        self.attributes.get(name).map_or("", String::as_str)
    }
}

/// What an open element makes of those within it.
#[derive(Clone)]
enum Scope {
    Document,
    System,
    Place(PciPlace),
    Ignored,
}

impl TopologyFile {
    /// Reads a file. The inner error says what is wrong with its contents.
    pub fn read(path: &Path) -> io::Result<Result<Self, String>> {
        let mut bytes = Vec::new();
        (File::open(path)?.take(MOST_BYTES + 1)).read_to_end(&mut bytes)?;
        Ok(match bytes.len() as u64 > MOST_BYTES {
            true => Err(format!("it has more than {MOST_BYTES} bytes")),
            false => Self::parse(&String::from_utf8_lossy(&bytes)),
        })
    }

    /// As [`Self::read`], for a file's text.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut file, mut reader) = (Self::default(), Reader::from_str(text));
        let config = reader.config_mut();
        (config.expand_empty_elements, config.allow_dangling_amp) = (true, true);
        // Each open element's scope and index.
        let mut open: Vec<(Scope, usize)> = Vec::new();
        let (mut line, mut position) = (1, 0);
        let fault = loop {
            let event = reader.read_event();
            let end = (reader.buffer_position() as usize).clamp(position, text.len());
            let read = text.as_bytes()[position..end].iter();
            (line, position) = (line + read.filter(|&&byte| byte == b'\n').count(), end);
            match event {
                Ok(Event::Start(_)) if open.len() == MOST_DEPTH => {
                    break format!("elements are nested more than {MOST_DEPTH} deep");
                }
                Ok(Event::Start(_)) if file.elements.len() == MOST_ELEMENTS => {
                    break format!("it has more than {MOST_ELEMENTS} elements");
                }
                Ok(Event::Start(tag)) => {
                    let scope = open.last().map_or(&Scope::Document, |outer| &outer.0);
                    let element = Element::new(&tag, open.last().map(|outer| outer.1), line);
                    match element.and_then(|it| Ok((file.enter(&it, scope)?, it))) {
                        Ok((inner, element)) => {
                            open.push((inner, file.elements.len()));
                            file.elements.push(element);
                        }
                        Err(fault) => break fault,
                    }
                }
                Ok(Event::End(_)) => drop(open.pop()),
                Ok(Event::Text(text)) if open.is_empty() && !text.trim().is_empty() => {
                    break "it is not XML in UTF-8: it has text outside all elements".into();
                }
                Ok(Event::Eof) if open.is_empty() => return Ok(file),
                Ok(Event::Eof) => break "the file is cut off".into(),
                Ok(_) => {}
                Err(error) => break error.to_string(),
            }
        };
        Err(format!("line {line}: {fault}"))
    }

    /// Notes the device that `element` describes, if it does.
    fn enter(&mut self, element: &Element, scope: &Scope) -> Result<Scope, String> {
        let get = |name| element.get(name);
        Ok(match (scope, &*element.name) {
            (Scope::Document, "system") => Scope::System,
            (Scope::System, "cpu") => Scope::Place(PciPlace {
                numa_node: numa_node(get("numaid"))?,
                chain: Vec::new(),
            }),
            (Scope::Place(parent), "pci") => {
                let address = address(get("busid")).ok_or_else(|| {
                    format!("busid=\"{}\" is not like 0000:3b:00.0", get("busid"))
                })?;
                // sysfs would show the port that leads to it as well.
                let mut place = parent.clone();
                place.chain.extend([address.clone(), address.clone()]);
                self.places.entry(address).or_insert_with(|| place.clone());
                Scope::Place(place)
            }
            (Scope::Place(_), "nic") => scope.clone(),
            (Scope::Place(card), "net") => {
                (self.places.entry(get("name").into())).or_insert_with(|| card.clone());
                Scope::Ignored
            }
            _ => Scope::Ignored,
        })
    }

    /// Whether it places no device.
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Puts it ahead of sysfs for all communicators. A process has one node, so the first file stays.
    pub fn use_in_this_process(self: &Arc<Self>) {
        IN_USE.get_or_init(|| self.clone());
    }

    /// The file that [`Self::use_in_this_process`] has put ahead of sysfs.
    pub(super) fn in_use() -> Option<&'static Self> {
        IN_USE.get().map(Arc::as_ref)
    }

    /// The place of the device at `path`, whose last part is its address or its name. If the file has
    /// only a switch above it, the rest of the way is the `detected` one.
    pub(super) fn place(&self, path: &Path, detected: Option<&PciPlace>) -> Option<PciPlace> {
        if let Some(place) = self.places.get(path.file_name()?.to_str()?) {
            return Some(place.clone());
        }
        let chain = &detected?.chain;
        (0..chain.len()).rev().find_map(|index| {
            // Files list a card with several ports by its first function.
            let card = format!("{}.0", chain[index].split_once('.')?.0);
            let listed = (self.places.get(&chain[index])).or(self.places.get(&card));
            let mut place = listed?.clone();
            place.chain.extend_from_slice(&chain[index + 1..]);
            Some(place)
        })
    }
}

pub(super) fn numa_node(text: &str) -> Result<Option<u32>, String> {
    let number: i64 = (text.parse()).map_err(|_| format!("numaid=\"{text}\" is not a number"))?;
    Ok(number.try_into().ok())
}

/// A PCI address as sysfs spells it. `lspci` leaves out domain 0, and `nvidia-smi` pads it.
pub(super) fn address(text: &str) -> Option<String> {
    let number = |field| u32::from_str_radix(field, 16).ok();
    let fields: Option<Vec<_>> = text.split([':', '.']).map(number).collect();
    let [domain, bus, slot, function] = match fields?[..] {
        [bus, slot, function] if text.contains('.') => [0, bus, slot, function],
        [domain, bus, slot, function] => [domain, bus, slot, function],
        _ => return None,
    };
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"))
}

#[cfg(test)]
mod tests;
