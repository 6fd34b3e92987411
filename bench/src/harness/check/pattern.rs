//! Input data that is random in rank and position, and reduces alike in every order.

use oxccl::DataType;

use super::number;
use crate::cli::OpName;
use crate::harness::case::Case;

/// The element at `index` of input number `source`, as bits. Sources below `case.ranks` are ranks.
pub fn input(case: &Case, seed: u64, source: usize, index: usize) -> u64 {
    let shared = mix(mix(seed) ^ index as u64);
    let own = mix(shared ^ source as u64);
    let data_type = case.data_type;
    let reduces = case.operation.has_operator();
    if !reduces || !data_type.is_float() {
        // Even factors would soon make every product zero.
        let odd = u64::from(reduces && case.operator == OpName::Prod);
        return (own | odd) & number::mask(data_type);
    }
    // Where a type has room for only a few interesting operands, the ranks take turns.
    let ranks = case.ranks as u64;
    let turn = (source as u64 + (shared >> 1)) % ranks;
    let limit = exact_integers(data_type);
    let sign = if own & 1 == 0 { 1.0 } else { -1.0 };
    let up_to = |largest: u64| (1 + (own >> 1) % largest) as f64;
    let term = |total: u64, terms: u64, sign: f64| {
        let terms = terms.min(ranks).min(total);
        if turn < terms {
            sign * up_to(total / terms)
        } else {
            0.0
        }
    };
    // One rank wins outright, since a tie would hide its absence.
    let winner = (mix(!shared) % limit) as f64 - (limit / 2) as f64;
    let lag = if turn == 0 { 0.0 } else { up_to(limit / 2) };
    let value = match case.operator {
        OpName::Max => winner - lag,
        OpName::Min => winner + lag,
        OpName::Prod => match turn {
            0 => sign * up_to(limit),
            1 | 2 => sign * up_to(2),
            _ => sign,
        },
        OpName::MulSum => term(limit / 2, ranks, sign),
        // Scaled inputs and their sums may be rounded, so only a sum of two stays within the tolerance.
        OpName::Avg if tolerance(case) > 0 => term(limit, 2, 1.0),
        OpName::Avg | OpName::Sum => term(limit, ranks, sign),
    };
    number::encode(data_type, value)
}

/// By how many units in the last place an output may be off.
pub fn tolerance(case: &Case) -> u64 {
    let rounds = case.operator == OpName::Avg && !case.ranks.is_power_of_two();
    if rounds && case.operation.has_operator() && case.data_type.is_float() {
        2
    } else {
        0
    }
}

/// A float type holds every whole number up to this one.
fn exact_integers(data_type: DataType) -> u64 {
    1 << match data_type {
        DataType::F8E5M2 => 3,
        DataType::F8E4M3 => 4,
        DataType::Bf16 => 8,
        DataType::F16 => 11,
        DataType::F32 => 24,
        _ => 53,
    }
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let x = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
