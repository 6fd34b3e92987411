//! What ranks must agree on about a collective, packed for the call log and unpacked for errors.

use oxccl_kernels::Rows;
use oxccl_transports::CallDescriptor;

use crate::{AllToAllV, Call, Collective, DataType, ReduceOp};

const OPERATORS: [&str; 6] = ["sum", "prod", "max", "min", "avg", "premultiplied sum"];
/// What stands for an all-to-all-v in the place of a collective.
const ALL_TO_ALL_V: u32 = 15;
const _: () = assert!(Collective::ALL.len() <= ALL_TO_ALL_V as usize);

/// The descriptor of an all-to-all-v. Only its rows must be alike.
pub(crate) fn of_all_to_all_v(call: &AllToAllV) -> CallDescriptor {
    CallDescriptor {
        size: call.row_elements as u64,
        kind: ALL_TO_ALL_V << 12 | (call.data_type as u32) << 4,
    }
}

/// The descriptor of a checked call. It omits a premultiplied sum's scalar, which may differ.
pub(crate) fn of(call: &Call) -> CallDescriptor {
    let operator = match call.op {
        ReduceOp::Prod => 1,
        ReduceOp::Max => 2,
        ReduceOp::Min => 3,
        ReduceOp::Avg => 4,
        ReduceOp::PreMulSum(_) | ReduceOp::PreMulSumAt(_) => 5,
        _ => 0,
    };
    let (collective, data_type) = (call.collective as u32, call.data_type as u32);
    CallDescriptor {
        size: call.count as u64,
        kind: (call.root as u32) << 16 | collective << 12 | data_type << 4 | operator,
    }
}

/// Adds the length of an all-reduce's normalised `rows`, in the bits of the root and those above the type.
pub(crate) fn with_rows(mut descriptor: CallDescriptor, rows: Option<Rows>) -> CallDescriptor {
    let length = rows.map_or(0, Rows::length) as u32;
    descriptor.kind |= length << 16 | length >> 16 << 8;
    descriptor
}

/// Text such as `reduce(1000 x float, sum, root 2)`. Another process may have sent any bits.
pub(crate) fn describe(CallDescriptor { size, kind }: CallDescriptor) -> String {
    let describe = || {
        let field = |shift: u32, bits: u32| (kind >> shift) as usize % (1 << bits);
        if field(12, 4) == ALL_TO_ALL_V as usize {
            let data_type = DataType::ALL.get(field(4, 8))?;
            return Some(format!("all_to_all_v(rows of {size} x {data_type})"));
        }
        let collective = Collective::ALL.get(field(12, 4))?;
        let mut text = format!("{collective}({size} x {}", DataType::ALL.get(field(4, 4))?);
        if collective.has_operator() {
            text += &format!(", {}", OPERATORS.get(field(0, 4))?);
        }
        if collective.has_root() {
            text += &format!(", root {}", field(16, 16));
        } else if let length @ 1.. = field(8, 4) << 16 | field(16, 16) {
            text += &format!(", normalising rows of {length}");
        }
        Some(text + ")")
    };
    describe().unwrap_or_else(|| "an unknown call".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descriptors_name_every_collective_and_type() {
        for (collective, data_type) in Collective::ALL.into_iter().cycle().zip(DataType::ALL) {
            let mut call = Call::without_buffers(collective, 7, data_type);
            (call.op, call.root) = (ReduceOp::Min, 511);
            let text = describe(of(&call));
            assert!(text.starts_with(&format!("{collective}(7 x {data_type}")));
            assert_eq!(text.contains(", min"), collective.has_operator());
            assert_eq!(text.contains(", root 511"), collective.has_root());
        }
    }
}
