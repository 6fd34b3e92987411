//! Element types, operators and protocols.

mod element;
mod norm;
mod operator;
mod protocol;

pub(crate) use element::word_of;
pub use element::{DataType, ReduceOp, Scalar};
pub use norm::{Fp8, RmsNorm, Scaling};
pub use operator::Operator;
pub(crate) use operator::{Arithmetic, scalar_word};
pub use protocol::Protocol;
