//! Element types, operators and protocols.

mod element;
mod operator;
mod protocol;

pub use element::{DataType, ReduceOp, Scalar};
pub use operator::Operator;
pub(crate) use operator::{Arithmetic, scalar_word};
pub use protocol::Protocol;
