//! Writes the CUDA source of a kernel's reductions: its shapes, its operator and its element type.

use std::fmt::Write;

use crate::plan::{Shape, Term};
use crate::types::Arithmetic;
use crate::{DataType, Operator};

/// The sources that a task loads together.
const SOURCES_AT_ONCE: usize = 8;

/// Sources are loaded in sets that fit the registers, and each set is reduced before the next.
pub(super) fn shape_struct(index: usize, shape: &Shape) -> String {
    let (sources, set) = (shape.sources(), SOURCES_AT_ONCE);
    let mut body = String::new();
    let mut stack: Vec<String> = Vec::new();
    let mut next = 0;
    for term in &shape.0 {
        if *term == Term::Combine {
            let operands = stack.split_off(stack.len() - 2);
            let right = if operands[1].contains('+') {
                format!("({})", operands[1])
            } else {
                operands[1].clone()
            };
            stack.push(format!("{} + {right}", operands[0]));
            continue;
        }
        if next % set == 0 {
            for (level, partial) in stack.iter_mut().enumerate() {
                let name = format!("partial{}_{level}", next / set);
                // So many sources fill the registers with one band.
                let value = partial.replace("band", "0");
                let _ = writeln!(body, "    const auto {name} = {value};");
                *partial = name;
            }
            let count = set.min(sources - next);
            let _ = writeln!(
                body,
                "    const auto in{} = strip.template terms<kSources, {count}>({next});",
                next / set
            );
        }
        stack.push(format!("in{}({}, band)", next / set, next % set));
        next += 1;
    }
    let result = match stack.pop() {
        Some(sum) => format!("strip.by_bands([&](int band) {{ return {sum}; }})"),
        None => "strip.zeros()".into(),
    };
    format!(
        "struct Shape{index} {{\n  static constexpr int kSources = {sources};\n  \
         template <class Strip> static OX_INLINE auto reduce(const Strip& strip) {{\n\
         {body}    return {result};\n  }}\n}};\n\n"
    )
}

pub(super) fn operator_type(operator: Operator) -> String {
    // Where the sign makes no difference, signed types share the unsigned types' kernels.
    let signed = matches!(
        operator.arithmetic,
        Arithmetic::Max | Arithmetic::Min | Arithmetic::DividedSum
    );
    let element = element_type(operator.data_type, signed);
    format!("{:?}<{element}>", operator.arithmetic)
}

pub(super) fn element_type(data_type: DataType, signed: bool) -> &'static str {
    match data_type {
        DataType::I8 if signed => "Integer<signed char>",
        DataType::I32 if signed => "Integer<int>",
        DataType::I64 if signed => "Integer<long long>",
        DataType::I8 | DataType::U8 => "Integer<u8>",
        DataType::I32 | DataType::U32 => "Integer<u32>",
        DataType::I64 | DataType::U64 => "Integer<u64>",
        DataType::F16 => "Float16",
        DataType::F32 => "Float32",
        DataType::F64 => "Float64",
        DataType::Bf16 => "BFloat16",
        DataType::F8E4M3 => "Float8E4M3",
        DataType::F8E5M2 => "Float8E5M2",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shape_keeps_its_order_of_reduction() {
        use Term::{Combine, Source};
        let mut terms = vec![Source, Source, Combine, Source, Source, Combine, Combine];
        terms.extend([Source, Combine].repeat(6));
        let expected = "struct Shape3 {
  static constexpr int kSources = 10;
  template <class Strip> static OX_INLINE auto reduce(const Strip& strip) {
    const auto in0 = strip.template terms<kSources, 8>(0);
    const auto partial1_0 = in0(0, 0) + in0(1, 0) + (in0(2, 0) + in0(3, 0)) + in0(4, 0) + in0(5, 0) + in0(6, 0) + in0(7, 0);
    const auto in1 = strip.template terms<kSources, 2>(8);
    return strip.by_bands([&](int band) { return partial1_0 + in1(0, band) + in1(1, band); });
  }
};

";
        assert_eq!(shape_struct(3, &Shape(terms.into())), expected);
    }
}
