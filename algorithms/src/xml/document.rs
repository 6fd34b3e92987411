//! A streaming walk over a document's elements, with their lines.

use quick_xml::events::{BytesStart, Event};
use quick_xml::{Error, Reader};

use super::{CONFIG_ROOT, ReadError, SCHEDULE_ROOT, excerpt};
use crate::limits;

/// A start tag.
pub struct Element<'a> {
    pub tag: BytesStart<'a>,
    pub line: u32,
    /// 1 for the root.
    depth: usize,
}

impl Element<'_> {
    pub fn name(&self) -> &str {
        self.tag.name().into_inner()
    }

    pub fn error(&self, text: impl Into<String>) -> ReadError {
        ReadError::new(self.line, text)
    }
}

pub struct Document<'a> {
    text: &'a str,
    reader: Reader<&'a [u8]>,
    /// How many elements are open.
    depth: usize,
    /// The line of the byte at `counted`.
    line: u32,
    counted: usize,
}

impl<'a> Document<'a> {
    /// Reads up to the root element, which must be called `name`.
    pub fn open(text: &'a str, name: &str) -> Result<(Self, Element<'a>), ReadError> {
        // The parser skips a byte-order mark too, but leaves it out of its positions.
        let text = text.trim_start_matches('\u{feff}');
        let mut reader = Reader::from_str(text);
        reader.config_mut().allow_dangling_amp = true;
        let mut document = Self {
            text,
            reader,
            depth: 0,
            line: 1,
            counted: 0,
        };
        let root = document.next_at_top(|stray| {
            format!("this is not XML: it has text before the first element: {stray}")
        })?;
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
    pub fn child(&mut self, parent: &Element) -> Result<Option<Element<'a>>, ReadError> {
        while self.depth >= parent.depth {
            let (start, event) = self.next_event()?;
            if matches!(event, Event::Eof) {
                let (name, line) = (parent.name(), parent.line);
                let text = format!("the file is cut off: <{name}> of line {line} is never closed");
                return Err(ReadError::new(self.line_at(start), text));
            }
            let element = self.enter(start, event)?;
            if let Some(child) = element.filter(|found| found.depth == parent.depth + 1) {
                return Ok(Some(child));
            }
        }
        Ok(None)
    }

    /// Checks that nothing follows the root element.
    pub fn close(mut self) -> Result<(), ReadError> {
        let next = self.next_at_top(|stray| {
            format!("text follows the XML, perhaps an error that its generator printed: {stray}")
        })?;
        next.map_or(Ok(()), |element| {
            Err(element.error(format!(
                "a second top-level element, {}, follows the first; a file holds only one",
                excerpt(element.name())
            )))
        })
    }

    /// The next element outside all others, where only comments and the like may precede it.
    fn next_at_top(
        &mut self,
        describe_stray: fn(String) -> String,
    ) -> Result<Option<Element<'a>>, ReadError> {
        loop {
            let (start, event) = self.next_event()?;
            match event {
                Event::Eof => return Ok(None),
                Event::Start(_) | Event::Empty(_) => return self.enter(start, event),
                Event::Comment(_) | Event::Decl(_) | Event::PI(_) | Event::DocType(_) => {}
                Event::Text(text) if text.trim().is_empty() => {}
                _ => {
                    let rest = self.text.get(start..).unwrap_or_default().trim_start();
                    let line = self.line_at(self.text.len() - rest.len());
                    let stray = excerpt(rest.lines().next().unwrap_or_default());
                    return Err(ReadError::new(line, describe_stray(stray)));
                }
            }
        }
    }

    /// The next event and the byte where it starts.
    fn next_event(&mut self) -> Result<(usize, Event<'a>), ReadError> {
        let start = self.reader.buffer_position() as usize;
        match self.reader.read_event() {
            Ok(event) => Ok((start, event)),
            Err(error) => {
                let at_end = self.reader.buffer_position() as usize >= self.text.len();
                let text = match error {
                    Error::Syntax(_) if at_end => {
                        "the file is cut off here, or this tag lacks a closing quote or `>`".into()
                    }
                    _ => format!("this is not valid XML: {}", excerpt(&error.to_string())),
                };
                let line = self.line_at(self.reader.error_position() as usize);
                Err(ReadError::new(line, text))
            }
        }
    }

    /// Tracks the depth, and gives the element that `event` starts, if any.
    fn enter(&mut self, start: usize, event: Event<'a>) -> Result<Option<Element<'a>>, ReadError> {
        let depth = self.depth + 1;
        let tag = match event {
            Event::Empty(tag) => tag,
            Event::Start(tag) => {
                self.depth = depth;
                tag
            }
            Event::End(_) => {
                self.depth -= 1;
                return Ok(None);
            }
            _ => return Ok(None),
        };
        let line = self.line_at(start);
        if depth > limits::NESTING {
            let text = format!("elements are nested more than {} deep", limits::NESTING);
            return Err(ReadError::new(line, text));
        }
        Ok(Some(Element { tag, line, depth }))
    }

    fn line_at(&mut self, position: usize) -> u32 {
        if let Some(passed) = self.text.as_bytes().get(self.counted..position) {
            let breaks = passed.iter().filter(|&&byte| byte == b'\n').count();
            self.line = self.line.saturating_add(breaks as u32);
            self.counted = position;
        }
        self.line
    }
}
