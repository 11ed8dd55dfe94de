//! The result of reducing no operands, which is what rank 0 gets from an exclusive scan.

#![forbid(unsafe_code)]

use half::{bf16, f16};

use crate::{DataType, Op, Pair};

/// The bytes of one element. Min and max start from the infinities, or from the type's limits where it has none.
pub fn identity(data_type: DataType, pair: Option<Pair>, op: Op) -> Vec<u8> {
    let bits = if data_type.is_float() { of_float(data_type, op) } else { of_integer(data_type, op) };
    let mut bytes = bits.to_le_bytes()[..data_type.size()].to_vec();
    match pair {
        None => {}
        Some(Pair::Complex) => bytes.resize(2 * data_type.size(), 0),
        // The highest location loses every tie.
        Some(Pair::Located) => bytes = [bits, u64::MAX].map(u64::to_le_bytes).concat(),
    }
    bytes
}

fn of_integer(data_type: DataType, op: Op) -> u64 {
    let ones = u64::MAX >> (64 - 8 * data_type.size());
    let is_signed = matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64);
    let greatest = ones >> u32::from(is_signed);
    match op {
        Op::Sum | Op::Avg | Op::Or | Op::Xor => 0,
        Op::Product => 1,
        Op::And => ones,
        Op::Min => greatest,
        Op::Max => ones ^ greatest,
    }
}

fn of_float(data_type: DataType, op: Op) -> u64 {
    let value = match op {
        Op::Product => 1.0,
        Op::Min => f32::INFINITY,
        Op::Max => f32::NEG_INFINITY,
        _ => 0.0,
    };
    match data_type {
        DataType::F16 => f16::from_f32(value).to_bits().into(),
        DataType::Bf16 => bf16::from_f32(value).to_bits().into(),
        DataType::F32 => value.to_bits().into(),
        DataType::F64 => f64::from(value).to_bits(),
        _ => data_type.round_to_float8(value).expect("the other floats have 8 bits").into(),
    }
}
