//! JSON objects whose fields are read one by one, so that each fault has its line and its subject.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::formats::xml::{Tally, excerpt, suggestion};
use crate::ir::{Finding, Refusal};

/// A file's text, and the remarks on it.
pub struct Document<'a> {
    text: &'a str,
    line_breaks: Vec<u32>,
    pub remarks: RefCell<Tally>,
}

impl<'a> Document<'a> {
    pub fn new(text: &'a str) -> Self {
        let line_breaks = memchr::memchr_iter(b'\n', text.as_bytes());
        Self {
            text,
            line_breaks: line_breaks.map(|offset| offset as u32).collect(),
            remarks: RefCell::default(),
        }
    }

    pub fn root(&self) -> Result<Object<'_>, Refusal> {
        let raw = serde_json::from_str(self.text).map_err(|error| {
            let text = match error.is_eof() {
                true => "the file is cut off".into(),
                false => format!("this is not valid JSON: {error}"),
            };
            Refusal::malformed(error.line() as u32, text)
        })?;
        let (subject, key) = (String::new(), "the file".into());
        let document = self;
        #[rustfmt::skip]
        let root = Field { document, raw, subject, key };
        root.object()
    }

    fn line_of(&self, raw: &RawValue) -> u32 {
        let offset = raw.get().as_ptr().addr() - self.text.as_ptr().addr();
        1 + (self.line_breaks).partition_point(|&at| (at as usize) < offset) as u32
    }
}

/// A value that is not yet parsed.
pub struct Field<'a> {
    document: &'a Document<'a>,
    raw: &'a RawValue,
    /// What it belongs to, such as `GPU 1 block 0: `.
    subject: String,
    key: String,
}

impl<'a> Field<'a> {
    pub fn invalid(&self, complaint: impl AsRef<str>) -> Refusal {
        let found = match self.scalar() {
            Some(Value::String(text)) => excerpt(&text),
            Some(other) => other.to_string(),
            None if self.raw.get().starts_with('[') => "a list".into(),
            None if self.raw.get().starts_with('{') => "an object".into(),
            None => excerpt(self.raw.get()),
        };
        let (subject, key, complaint) = (&self.subject, &self.key, complaint.as_ref());
        let text = format!("{subject}{key} is {found}, but {complaint}");
        Refusal::malformed(self.document.line_of(self.raw), text)
    }

    fn scalar(&self) -> Option<Value> {
        let text = Some(self.raw.get()).filter(|text| !text.starts_with(['[', '{']))?;
        serde_json::from_str(text).ok()
    }

    /// A whole number. Python and `jq` write some as floats, and round 2⁶⁴ - 1 up.
    pub fn number(&self, least: u64, most: u64) -> Result<u64, Refusal> {
        let value = self.scalar().unwrap_or_default();
        let float = value.as_f64().filter(|it| *it >= 0.0 && it.fract() == 0.0);
        let number = value.as_u64().or(float.map(|it| it as u64));
        (number.filter(|number| (least..=most).contains(number)))
            .ok_or_else(|| self.invalid(format!("must be a whole number from {least} to {most}")))
    }

    pub fn within(&self, least: u32, most: u32) -> Result<u32, Refusal> {
        Ok(self.number(least.into(), most.into())? as u32)
    }

    /// The item of `list` that this is the index of. `what` names the items and their owner.
    pub fn index_in<'l, T>(&self, list: &'l [T], what: &str) -> Result<&'l T, Refusal> {
        let item = list.get(self.within(0, u32::MAX)? as usize);
        item.ok_or_else(|| self.invalid(format!("{what} number {}", list.len())))
    }

    pub fn flag(&self) -> Result<bool, Refusal> {
        let flag = self.scalar().and_then(|value| value.as_bool());
        flag.ok_or_else(|| self.invalid("must be true or false"))
    }

    pub fn text(&self) -> Result<String, Refusal> {
        serde_json::from_str(self.raw.get()).map_err(|_| self.invalid("must be a string"))
    }

    pub fn one_of<T: Copy>(&self, all: &[T], name: fn(T) -> &'static str) -> Result<T, Refusal> {
        let text = self.text()?;
        let found = all.iter().copied().find(|&it| name(it) == text);
        found.ok_or_else(|| {
            let names = Vec::from_iter(all.iter().copied().map(name));
            self.invalid(format!("must be one of {}", names.join(", ")))
        })
    }

    pub fn list(&self) -> Result<impl ExactSizeIterator<Item = Self> + use<'a>, Refusal> {
        let items: Vec<&RawValue> =
            serde_json::from_str(self.raw.get()).map_err(|_| self.invalid("must be a list"))?;
        let (document, subject, key) = (self.document, self.subject.clone(), self.key.clone());
        Ok(items.into_iter().enumerate().map(move |(index, raw)| Self {
            document,
            raw,
            subject: subject.clone(),
            key: format!("{key}[{index}]"),
        }))
    }

    pub fn object(&self) -> Result<Object<'a>, Refusal> {
        let fields = serde_json::from_str(self.raw.get());
        Ok(Object {
            document: self.document,
            fields: fields.map_err(|_| self.invalid("must be an object"))?,
            asked: Vec::new(),
            subject: self.subject.clone(),
            path: format!("{}.", self.key),
            line: self.document.line_of(self.raw),
        })
    }
}

pub struct Object<'a> {
    document: &'a Document<'a>,
    fields: BTreeMap<String, &'a RawValue>,
    asked: Vec<&'static str>,
    subject: String,
    path: String,
    pub line: u32,
}

impl<'a> Object<'a> {
    /// From now on, messages start with `subject` and name fields from here.
    pub fn call(&mut self, subject: String) {
        (self.subject, self.path) = (subject, String::new());
    }

    pub fn has(&self, key: &str) -> bool {
        self.fields.contains_key(key)
    }

    pub fn optional(&mut self, key: &'static str) -> Option<Field<'a>> {
        self.asked.push(key);
        Some(Field {
            document: self.document,
            raw: self.fields.get(key)?,
            subject: self.subject.clone(),
            key: format!("{}{key}", self.path),
        })
    }

    pub fn get(&mut self, key: &'static str) -> Result<Field<'a>, Refusal> {
        (self.optional(key)).ok_or_else(|| self.error(format!("{}{key} is missing", self.path)))
    }

    /// The items of a list that may be left out.
    pub fn items(&mut self, key: &'static str) -> Result<Vec<Field<'a>>, Refusal> {
        (self.optional(key)).map_or(Ok(Vec::new()), |field| Ok(field.list()?.collect()))
    }

    pub fn error(&self, text: impl AsRef<str>) -> Refusal {
        Refusal::malformed(self.line, format!("{}{}", self.subject, text.as_ref()))
    }

    pub fn remark(&self, text: impl Into<String>) {
        (self.document.remarks.borrow_mut()).add(Finding::new(self.line, text));
    }

    /// Remarks on each field that was not asked for, unless it is known to be `unused`.
    pub fn finish(self, unused: &[&str]) {
        for (key, raw) in &self.fields {
            if !self.asked.contains(&key.as_str()) && !unused.contains(&key.as_str()) {
                let hint = suggestion(key, self.asked.iter().copied());
                let text = format!("the field {} is ignored{hint}", excerpt(key));
                let finding = Finding::new(self.document.line_of(raw), text);
                self.document.remarks.borrow_mut().add(finding);
            }
        }
    }
}
