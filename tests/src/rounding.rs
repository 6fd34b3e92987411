//! Evaluates what the interpreter has noted, and rounds where `docs/library.md` says that calls do.

use std::rc::Rc;

use oxccl::DataType;

use crate::Case;
use crate::element::{accumulator, converted};

/// The most terms that a rank adds up before it rounds.
const TERMS_AT_ONCE: usize = 32;

/// How narrow floats are reduced.
#[derive(Clone, Copy)]
pub(crate) struct Rounding {
    /// Whether every sum is rounded.
    pub(crate) at_each_step: bool,
    /// What an input is multiplied by, as float32, when it is first added.
    pub(crate) weight: f32,
}

/// One chunk of data. It names earlier terms by their numbers.
pub(crate) enum Term {
    Given(Vec<u8>),
    Received(usize),
    Sum(usize, usize),
}

#[derive(Default)]
pub(crate) struct Terms(Vec<Term>);

/// A term's elements.
#[derive(Clone, Default)]
struct Value {
    bytes: Rc<Vec<u8>>,
    is_sum: bool,
    /// How many terms it has taken in, if it is still in the accumulator's type.
    unrounded: Option<usize>,
}

impl Terms {
    /// Gives the term's number.
    pub(crate) fn add(&mut self, term: Term) -> usize {
        self.0.push(term);
        self.0.len() - 1
    }

    /// For each term, how many sums on the way to `outputs` use it, and whether it is sent or is an output.
    fn uses(&self, outputs: &[usize]) -> Vec<(usize, bool)> {
        let mut uses = vec![(0, false); self.0.len()];
        outputs.iter().for_each(|&term| uses[term].1 = true);
        for (index, term) in self.0.iter().enumerate().rev() {
            match *term {
                _ if uses[index] == (0, false) => {}
                Term::Given(_) => {}
                Term::Received(sent) => uses[sent].1 = true,
                Term::Sum(a, b) => [a, b].iter().for_each(|&term| uses[term].0 += 1),
            }
        }
        uses
    }

    /// The bytes of each term. Only those of `outputs` are sure to be in the case's type.
    pub(crate) fn evaluate(
        &self,
        case: &Case,
        rounding: Rounding,
        outputs: &[usize],
    ) -> Vec<Rc<Vec<u8>>> {
        let (data_type, wide) = (case.data_type, accumulator(case.data_type));
        let mut values: Vec<Value> = Vec::new();
        for (term, uses) in self.0.iter().zip(self.uses(outputs)) {
            values.push(match *term {
                _ if uses == (0, false) => Value::default(),
                Term::Given(ref bytes) => Value {
                    bytes: Rc::new(bytes.clone()),
                    ..Value::default()
                },
                Term::Received(sent) => values[sent].clone(),
                Term::Sum(a, b) => {
                    let mut sides = [a, b].map(|term| values[term].clone());
                    while sides[0].terms() + sides[1].terms() > TERMS_AT_ONCE {
                        let longer = usize::from(sides[1].terms() > sides[0].terms());
                        sides[longer] = sides[longer].rounded(data_type);
                    }
                    let [mut total, other] = sides
                        .each_ref()
                        .map(|side| side.widened(data_type, rounding.weight));
                    case.op.combine(wide, &mut total, &other);
                    let sum = Value {
                        bytes: Rc::new(total),
                        is_sum: true,
                        unrounded: Some(sides[0].terms() + sides[1].terms()),
                    };
                    match uses == (1, false) && !rounding.at_each_step {
                        true => sum,
                        false => sum.rounded(data_type),
                    }
                }
            });
        }
        values.into_iter().map(|value| value.bytes).collect()
    }
}

impl Value {
    fn terms(&self) -> usize {
        self.unrounded.unwrap_or(1)
    }

    fn rounded(&self, data_type: DataType) -> Self {
        Self {
            bytes: Rc::new(converted(
                &self.bytes,
                accumulator(data_type),
                data_type,
                1.0,
            )),
            is_sum: true,
            unrounded: None,
        }
    }

    fn widened(&self, data_type: DataType, weight: f32) -> Vec<u8> {
        let weight = if self.is_sum { 1.0 } else { weight };
        match self.unrounded {
            Some(_) => self.bytes.to_vec(),
            None => converted(&self.bytes, data_type, accumulator(data_type), weight),
        }
    }
}
