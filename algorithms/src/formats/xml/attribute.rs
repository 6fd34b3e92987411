//! Typed values of an element's attributes.

use std::borrow::Cow;

use quick_xml::XmlVersion;
use quick_xml::events::attributes::Attribute as Found;

use super::document::StartTag;
use super::log::Log;
use super::{ReadError, excerpt, is_same_word, suggestion};
use crate::ir::Protocol;

/// One attribute that an element may have. Its value is only examined when asked for.
pub struct Attribute<'e> {
    element: &'e StartTag,
    name: &'static str,
    found: Option<Found<'e>>,
}

/// Picks the attributes called `names` out of `element` in one pass, and remarks on all others.
pub fn attributes<'e, const N: usize>(
    element: &'e StartTag,
    names: [&'static str; N],
    log: &mut Log,
) -> Result<[Attribute<'e>; N], ReadError> {
    let mut picked = names.map(|name| Attribute {
        element,
        name,
        found: None,
    });
    // Files mostly keep one order, so the search starts behind the last hit.
    let mut next = 0;
    for found in element.tag.attributes().with_checks(false) {
        let found = found.map_err(|error| {
            let name = element.name();
            element.error(format!("<{name}> has a broken attribute: {error}"))
        })?;
        let key = found.key.0;
        let exact = (next..N).chain(0..next).find(|&at| names[at] == key);
        match exact.or_else(|| names.iter().position(|name| is_same_word(name, key))) {
            Some(index) => {
                picked[index].fill(found, log);
                next = index + 1;
            }
            None if is_of_xml_itself(key) => {}
            None => {
                let (name, hint) = (excerpt(key), suggestion(key, names));
                let parent = element.name();
                let text = format!("the attribute {name} of <{parent}> is ignored{hint}");
                log.remark(element.line, text);
            }
        }
    }
    Ok(picked)
}

fn is_of_xml_itself(key: &str) -> bool {
    matches!(key.split(':').next(), Some("xml" | "xmlns" | "xsi"))
}

impl<'e> Attribute<'e> {
    /// Of two spellings, the format's own counts, as it does upstream.
    fn fill(&mut self, found: Found<'e>, log: &mut Log) {
        let Some(mut kept) = self.found.take() else {
            self.found = Some(found);
            return;
        };
        let mut other = found;
        if other.key.0 == self.name {
            std::mem::swap(&mut kept, &mut other);
        }
        let (is_repeated, differs) = (kept.key == other.key, kept.value != other.value);
        let (key, element) = (kept.key.0, self.element);
        self.found = Some(kept);
        if is_repeated {
            log.refuse(self.invalid("is given twice"));
        } else if differs {
            let (name, parent) = (excerpt(other.key.0), element.name());
            let text = format!("the attribute {name} of <{parent}> is ignored, since it has {key}");
            log.remark(element.line, text);
        }
    }

    pub fn is_present(&self) -> bool {
        self.found.is_some()
    }

    /// Reads the attribute with `read` if the element has it.
    pub fn optional<T>(
        &self,
        read: impl FnOnce(&Self) -> Result<T, ReadError>,
    ) -> Result<Option<T>, ReadError> {
        self.is_present().then(|| read(self)).transpose()
    }

    /// An error that shows the attribute and goes on with `complaint`.
    pub fn invalid(&self, complaint: &str) -> ReadError {
        let value = excerpt(self.found.as_ref().map_or("", |found| &found.value));
        let (element, name) = (self.element.name(), self.name);
        self.element
            .error(format!("{name}={value} of <{element}> {complaint}"))
    }

    pub fn text(&self) -> Result<Cow<'e, str>, ReadError> {
        let found = self.found.as_ref().ok_or_else(|| {
            let (element, name) = (self.element.name(), self.name);
            self.element
                .error(format!("<{element}> lacks the attribute `{name}`"))
        })?;
        // Producers that print XML by hand leave a bare `&` in names and paths, as upstream allows.
        let unescaped = found.normalized_value(XmlVersion::Implicit1_0);
        Ok(unescaped.unwrap_or_else(|_| found.value.clone()))
    }

    /// An integer as C writes them, which is how upstream reads them.
    pub fn integer(&self) -> Result<i128, ReadError> {
        // Nearly all are short and decimal, and a large file has millions.
        match self.found.as_ref().map(|found| found.value.as_bytes()) {
            Some(b"-1") => return Ok(-1),
            Some(b"0") => return Ok(0),
            Some(digits @ [b'1'..=b'9', ..])
                if digits.len() < 10 && digits.iter().all(u8::is_ascii_digit) =>
            {
                let append = |number: u32, digit: &u8| 10 * number + u32::from(digit - b'0');
                return Ok(digits.iter().fold(0, append).into());
            }
            _ => {}
        }
        let text = self.text()?;
        let text = text.trim();
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (digits, radix) = match unsigned.as_bytes() {
            [b'0', b'x' | b'X', ..] => (&unsigned[2..], 16),
            [b'0', b'0'..=b'9', ..] => (unsigned, 8),
            _ => (unsigned, 10),
        };
        if digits.is_empty() || !digits.chars().all(|digit| digit.is_digit(radix)) {
            return Err(self.invalid(match radix {
                8 => "is not a whole number; a leading 0 means octal",
                _ => "is not a whole number",
            }));
        }
        let size = i128::from_str_radix(digits, radix).map_err(|_| self.invalid("is too large"))?;
        Ok(if text.starts_with('-') { -size } else { size })
    }

    pub fn unsigned<T: TryFrom<i128>>(&self) -> Result<T, ReadError> {
        self.narrow(self.integer()?)
    }

    /// Refuses an absurd number at once, however much of the file is still to come.
    pub fn at_most(&self, limit: u32) -> Result<u32, ReadError> {
        match self.integer()? {
            number if number > limit.into() => {
                Err(self.invalid(&format!("is above the limit of {limit}")))
            }
            number => self.narrow(number),
        }
    }

    /// A number, where -1 stands for none.
    pub fn unsigned_or_none<T: TryFrom<i128>>(&self) -> Result<Option<T>, ReadError> {
        match self.integer()? {
            -1 => Ok(None),
            number => self.narrow(number).map(Some),
        }
    }

    fn narrow<T: TryFrom<i128>>(&self, number: i128) -> Result<T, ReadError> {
        T::try_from(number).map_err(|_| match number {
            ..0 => self.invalid("is negative"),
            _ => self.invalid("is too large"),
        })
    }

    /// The one of `choices` that the value names, whatever its letter case, underscores and hyphens.
    pub fn one_of<T: Copy>(
        &self,
        choices: &[T],
        name: impl Fn(T) -> &'static str,
    ) -> Result<T, ReadError> {
        let exact = self.found.as_ref().map(|found| &*found.value);
        if let Some(&choice) = choices.iter().find(|&&choice| Some(name(choice)) == exact) {
            return Ok(choice);
        }
        let text = self.text()?;
        let mut all = choices.iter().copied();
        all.find(|&choice| is_same_word(name(choice), text.trim()))
            .ok_or_else(|| {
                let names: Vec<_> = choices.iter().copied().map(name).collect();
                self.invalid(&format!("is not one of {}", names.join(", ")))
            })
    }

    pub fn protocol(&self) -> Result<Protocol, ReadError> {
        self.one_of(&Protocol::ALL, Protocol::name)
    }
}
