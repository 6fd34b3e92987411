//! A streaming walk over a document's elements, with their lines.

use std::io::Read;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Error, Reader};

use super::source::{Source, line_breaks, unreadable};
use super::{CONFIG_ROOT, ReadError, SCHEDULE_ROOT, excerpt};
use crate::limits;

/// A start tag.
pub struct Element {
    pub tag: BytesStart<'static>,
    pub line: u32,
    /// 1 for the root.
    depth: usize,
}

impl Element {
    pub fn name(&self) -> &str {
        self.tag.name().into_inner()
    }

    pub fn error(&self, text: impl Into<String>) -> ReadError {
        ReadError::new(self.line, text)
    }
}

enum Piece {
    Element(Element),
    /// The line and the start of some text outside all elements.
    Stray(u32, String),
    /// The end of the file, and its line.
    End(u32),
    Other,
}

pub struct Document<'a> {
    reader: Reader<Source<'a>>,
    piece: Vec<u8>,
    /// How many elements are open.
    depth: usize,
}

impl<'a> Document<'a> {
    /// Reads up to the root element, which must be called `name`.
    pub fn open(bytes: &'a mut dyn Read, name: &str) -> Result<(Self, Element), ReadError> {
        let mut reader = Reader::from_reader(Source::new(bytes));
        reader.config_mut().allow_dangling_amp = true;
        let mut document = Self {
            reader,
            piece: Vec::new(),
            depth: 0,
        };
        let root = document.next_at_top("this is not XML: it has text before the first element")?;
        let root = root.ok_or_else(|| ReadError::new(0, "the file is empty"))?;
        match root.name() {
            found if found == name => Ok((document, root)),
            CONFIG_ROOT => Err(root.error(
                "this is a config file, which lists schedules, and not a schedule; \
                 name it in MSCCL_CONFIG",
            )),
            SCHEDULE_ROOT => {
                Err(root
                    .error("this is a schedule and not a config file; name it in MSCCL_XML_FILES"))
            }
            found => Err(root.error(format!(
                "the first element is {}, but must be <{name}>",
                excerpt(found)
            ))),
        }
    }

    /// The next element directly inside `parent`, past whatever earlier ones contain.
    pub fn child(&mut self, parent: &Element) -> Result<Option<Element>, ReadError> {
        while self.depth >= parent.depth {
            match self.next_piece()? {
                Piece::Element(child) if child.depth == parent.depth + 1 => return Ok(Some(child)),
                Piece::End(end) => {
                    let (name, line) = (parent.name(), parent.line);
                    let text =
                        format!("the file is cut off: <{name}> of line {line} is never closed");
                    return Err(ReadError::new(end, text));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Checks that nothing follows the root element.
    pub fn close(mut self) -> Result<(), ReadError> {
        let next =
            self.next_at_top("text follows the XML, perhaps an error that its generator printed")?;
        next.map_or(Ok(()), |element| {
            Err(element.error(format!(
                "a second top-level element, {}, follows the first; a file holds only one",
                excerpt(element.name())
            )))
        })
    }

    /// The next element outside all others, where only comments and the like may precede it.
    fn next_at_top(&mut self, complaint: &str) -> Result<Option<Element>, ReadError> {
        loop {
            match self.next_piece()? {
                Piece::Element(element) => return Ok(Some(element)),
                Piece::Stray(line, text) => {
                    return Err(ReadError::new(line, format!("{complaint}: {text}")));
                }
                Piece::End(_) => return Ok(None),
                Piece::Other => {}
            }
        }
    }

    fn next_piece(&mut self) -> Result<Piece, ReadError> {
        let line = self.reader.get_mut().start_piece();
        self.piece.clear();
        let event = self.reader.read_event_into(&mut self.piece);
        let event = event.map_err(|error| explain(error, line, self.reader.get_ref().has_ended))?;
        let depth = self.depth + 1;
        let tag = match event {
            Event::Empty(tag) => tag,
            Event::Start(tag) => {
                self.depth = depth;
                tag
            }
            Event::End(_) => {
                self.depth -= 1;
                return Ok(Piece::Other);
            }
            Event::Eof => return Ok(Piece::End(line)),
            Event::Text(text) if self.depth == 0 => return Ok(stray(line, &text)),
            Event::CData(text) if self.depth == 0 => return Ok(stray(line, &text)),
            Event::GeneralRef(text) if self.depth == 0 => return Ok(stray(line, &text)),
            _ => return Ok(Piece::Other),
        };
        if depth > limits::NESTING {
            let text = format!("elements are nested more than {} deep", limits::NESTING);
            return Err(ReadError::new(line, text));
        }
        let tag = tag.into_owned();
        Ok(Piece::Element(Element { tag, line, depth }))
    }
}

fn stray(line: u32, text: &str) -> Piece {
    let words = text.trim_start();
    let blank = &text.as_bytes()[..text.len() - words.len()];
    words.lines().next().map_or(Piece::Other, |first| {
        Piece::Stray(line.saturating_add(line_breaks(blank)), excerpt(first))
    })
}

fn explain(error: Error, line: u32, is_at_end: bool) -> ReadError {
    let text = match error {
        Error::Io(error) => return unreadable(&error),
        Error::Encoding(_) => "this is not UTF-8 text; save the file as UTF-8".into(),
        Error::Syntax(_) if is_at_end => {
            "the file is cut off here, or this tag lacks a closing quote or `>`".into()
        }
        _ => format!("this is not valid XML: {}", excerpt(&error.to_string())),
    };
    ReadError::new(line, text)
}
