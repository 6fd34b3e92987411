//! What served the rows of `bench`. It is printed below them, since scripts count a row's fields.

use anyhow::Result;
use oxccl::Choice;

use crate::harness::Case;
use crate::output::columns::{comment, protocol_and_blocks};

/// What served the rows since the last [`Self::print`].
#[derive(Default)]
pub struct WhatRan {
    /// The first and the last size of each stretch of rows that ran in one way.
    stretches: Vec<(usize, usize, String)>,
}

impl WhatRan {
    pub fn note(&mut self, case: &Case, choices: &[Choice]) {
        let (bytes, how) = (case.bytes(), protocol_and_blocks(choices));
        let way = format!("{}, {how}", choices[0].algorithm);
        match self.stretches.last_mut() {
            Some((_, last, known)) if *known == way && *last <= bytes => *last = bytes,
            _ => self.stretches.push((bytes, bytes, way)),
        }
    }

    pub fn print(&mut self) -> Result<()> {
        self.stretches.drain(..).try_for_each(|(first, last, way)| {
            comment(match first == last {
                true => format!("Ran at {first} bytes: {way}"),
                false => format!("Ran from {first} to {last} bytes: {way}"),
            })
        })
    }
}
