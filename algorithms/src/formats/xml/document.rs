//! A streaming walk over a document's elements, with their lines.

use std::io::Read;
use std::ops::Range;

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Error, Reader};

use super::log::Log;
use super::source::{XmlBytes, line_breaks, unreadable};
use super::{CONFIG_ROOT, ReadError, SCHEDULE_ROOT, excerpt, is_same_word, suggestion};
use crate::ir::{Finding, limits};

/// Elements that are searched for more faults after the first, so that a huge file is refused soon.
const SEARCHED_AFTER_FAULT: usize = 1 << 17;

/// A start tag.
pub struct StartTag {
    pub tag: BytesStart<'static>,
    pub line: u32,
    /// Whether it ends in `/>`.
    pub is_closed: bool,
    /// The offset of the byte behind it.
    end: usize,
    /// 1 for the root.
    depth: usize,
}

impl StartTag {
    pub fn name(&self) -> &str {
        self.tag.name().into_inner()
    }

    pub fn is(&self, name: &str) -> bool {
        is_same_word(self.name(), name)
    }

    /// Where the tag is in the file.
    pub fn bytes(&self) -> Range<usize> {
        let brackets = if self.is_closed { "</>" } else { "<>" };
        self.end.saturating_sub(self.tag.len() + brackets.len())..self.end
    }

    pub fn error(&self, text: impl Into<String>) -> ReadError {
        ReadError::malformed(self.line, text)
    }
}

enum Piece {
    Element(StartTag),
    /// The line and the start of some text that is not blank.
    Stray(u32, String),
    /// The end of the file, and its line.
    End(u32),
    Other,
}

pub struct Document<'a> {
    reader: Reader<XmlBytes<'a>>,
    piece: Vec<u8>,
    /// How many elements are open.
    depth: usize,
    /// How many elements have been read since the first fault.
    searched: usize,
    pub log: Log,
}

/// Reads a document whose root must be called `name`, and gives the remarks on it as well.
///
/// `read_root` logs the faults that it can read past, and what it then returns is dropped.
pub fn read<T>(
    bytes: &mut dyn Read,
    name: &str,
    read_root: impl FnOnce(&mut Document, &StartTag) -> Result<T, ReadError>,
) -> Result<(T, Vec<Finding>), ReadError> {
    let mut reader = Reader::from_reader(XmlBytes::new(bytes));
    reader.config_mut().allow_dangling_amp = true;
    let mut document = Document {
        reader,
        piece: Vec::new(),
        depth: 0,
        searched: 0,
        log: Log::default(),
    };
    let root = document.open(name)?;
    let outcome = read_root(&mut document, &root);
    let outcome = outcome.and_then(|value| document.close().map(|()| value));
    let mut faults = document.log.faults.into_findings();
    let mut remarks = document.log.remarks.into_findings();
    let mut error = match outcome {
        Ok(value) if faults.is_empty() => return Ok((value, remarks)),
        Ok(_) => ReadError::malformed(0, ""),
        Err(mut last) => {
            faults.append(&mut last.findings);
            last
        }
    };
    // What was ignored is often the cause, such as a misspelt name.
    faults.append(&mut remarks);
    error.findings = faults;
    Err(error)
}

impl Document<'_> {
    /// Reads up to the root element.
    fn open(&mut self, name: &str) -> Result<StartTag, ReadError> {
        let root = self.next_at_top("this is not XML: it has text before the first element")?;
        let root = root.ok_or_else(|| ReadError::malformed(0, "the file is empty"))?;
        match root.name() {
            _ if root.is(name) => Ok(root),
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
    pub fn child(&mut self, parent: &StartTag) -> Result<Option<StartTag>, ReadError> {
        while self.depth >= parent.depth {
            match self.next_piece()? {
                Piece::Element(child) if child.depth == parent.depth + 1 => return Ok(Some(child)),
                Piece::Element(deeper) => self.log.pass_over(deeper.line, &deeper.tag),
                Piece::Stray(line, text) if self.depth == parent.depth => {
                    let text = format!("the text {text} in <{}> is ignored", parent.name());
                    self.log.remark(line, text);
                }
                Piece::End(end) => {
                    let (name, line) = (parent.name(), parent.line);
                    let text =
                        format!("the file is cut off: <{name}> of line {line} is never closed");
                    return Err(ReadError::malformed(end, text));
                }
                _ => {}
            }
        }
        Ok(None)
    }

    /// Remarks that `child` has no effect. `names` are those that would have one there.
    pub fn ignore(&mut self, child: &StartTag, parent: &StartTag, names: &[&str]) {
        let hint = suggestion(child.name(), names.iter().copied());
        let (name, parent) = (excerpt(child.name()), parent.name());
        let text = format!("the element {name} in <{parent}> is ignored{hint}");
        self.log.remark(child.line, text);
        self.log.pass_over(child.line, &child.tag);
    }

    /// Reads to the end of an element that should hold no others.
    pub fn ignore_children(&mut self, parent: &StartTag) -> Result<(), ReadError> {
        while let Some(child) = self.child(parent)? {
            self.ignore(&child, parent, &[]);
        }
        Ok(())
    }

    /// Checks that nothing follows the root element.
    fn close(&mut self) -> Result<(), ReadError> {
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
    fn next_at_top(&mut self, complaint: &str) -> Result<Option<StartTag>, ReadError> {
        loop {
            match self.next_piece()? {
                Piece::Element(element) => return Ok(Some(element)),
                Piece::Stray(line, text) => {
                    return Err(ReadError::malformed(line, format!("{complaint}: {text}")));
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
        let is_closed = matches!(event, Event::Empty(_));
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
            Event::Text(text) => return Ok(stray(line, &text, &mut self.log)),
            Event::CData(text) => return Ok(stray(line, &text, &mut self.log)),
            Event::GeneralRef(text) => return Ok(stray(line, &text, &mut self.log)),
            _ => return Ok(Piece::Other),
        };
        if depth > limits::NESTING {
            let text = format!("elements are nested more than {} deep", limits::NESTING);
            return Err(ReadError::malformed(line, text));
        }
        self.searched += usize::from(self.log.faults.total > 0);
        if self.searched > SEARCHED_AFTER_FAULT {
            return Err(ReadError::malformed(
                line,
                "the rest of the file was not read",
            ));
        }
        Ok(Piece::Element(StartTag {
            tag: tag.into_owned(),
            line,
            is_closed,
            end: self.reader.get_ref().consumed as usize,
            depth,
        }))
    }
}

fn stray(line: u32, text: &str, log: &mut Log) -> Piece {
    let words = text.trim_start();
    let Some(first) = words.lines().next() else {
        return Piece::Other;
    };
    let blank = &text.as_bytes()[..text.len() - words.len()];
    let line = line.saturating_add(line_breaks(blank));
    log.pass_over(line, words);
    Piece::Stray(line, excerpt(first))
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
    ReadError::malformed(line, text)
}
