//! Random elements and their serial reduction, written without the library's kernels.

use fastrand::Rng;
use ignis::{DataType, Op, bf16, f16};

/// `count` elements. If `exact`, no sum or product of them is rounded, so any order gives the same bits.
pub fn random(rng: &mut Rng, data_type: DataType, count: usize, exact: bool) -> Vec<u8> {
    let mut bytes = vec![0; count * data_type.size()];
    if !data_type.is_float() {
        rng.fill(&mut bytes);
        return bytes;
    }
    for element in bytes.chunks_exact_mut(data_type.size()) {
        let magnitude = if exact { f64::from(1 << rng.u8(..3)) / 2.0 } else { 0.25 + 2.0 * rng.f64() };
        write_float(data_type, if rng.bool() { magnitude } else { -magnitude }, element);
    }
    bytes
}

/// Reduces operands of equal length, element by element and from the first to the last.
pub fn reduce(data_type: DataType, op: Op, operands: &[Vec<u8>]) -> Vec<u8> {
    let (size, mut result) = (data_type.size(), vec![0; operands[0].len()]);
    for (index, into) in result.chunks_exact_mut(size).enumerate() {
        let elements = operands.iter().map(|operand| &operand[index * size..][..size]);
        if data_type.is_float() {
            let values = elements.map(|element| read_float(data_type, element));
            write_float(data_type, reduce_floats(data_type, op, values), into);
        } else {
            let values = elements.map(|element| wrap(data_type, read_bits(element).into()));
            into.copy_from_slice(&reduce_integers(data_type, op, values).to_le_bytes()[..size]);
        }
    }
    result
}

/// The element that leaves any other as it is.
pub fn identity(data_type: DataType, op: Op) -> Vec<u8> {
    let mut bytes = vec![0; data_type.size()];
    let value = match op {
        Op::Product => 1.0,
        Op::And => -1.0,
        Op::Min => f64::INFINITY,
        Op::Max => f64::NEG_INFINITY,
        _ => 0.0,
    };
    if data_type.is_float() {
        write_float(data_type, value, &mut bytes);
        return bytes;
    }
    let half = 1 << (8 * bytes.len() - 1);
    let [lowest, highest] = if wrap(data_type, -1) < 0 { [-half, half - 1] } else { [0, 2 * half - 1] };
    let integer = if value.is_finite() { value as i128 } else { (value as i128).clamp(lowest, highest) };
    integer.to_le_bytes()[..bytes.len()].to_vec()
}

fn reduce_floats(data_type: DataType, op: Op, values: impl ExactSizeIterator<Item = f64>) -> f64 {
    // An f64 is wide enough that rounding its result again gives what f32 arithmetic would.
    let round = |value: f64| if data_type == DataType::F64 { value } else { f64::from(value as f32) };
    let ranks = values.len() as f64;
    let total = values.reduce(|total, value| match op {
        Op::Sum | Op::Avg => round(total + value),
        Op::Product => round(total * value),
        Op::Min => total.min(value),
        Op::Max => total.max(value),
        _ => panic!("{op} is not for {data_type}"),
    });
    round(total.unwrap() / if op == Op::Avg { ranks } else { 1.0 })
}

fn reduce_integers(data_type: DataType, op: Op, values: impl ExactSizeIterator<Item = i128>) -> i128 {
    let ranks = values.len() as i128;
    let total = values.reduce(|total, value| match op {
        Op::Sum | Op::Avg => wrap(data_type, total + value),
        Op::Product => wrap(data_type, total.wrapping_mul(value)),
        Op::Min => total.min(value),
        Op::Max => total.max(value),
        Op::And => total & value,
        Op::Or => total | value,
        Op::Xor => total ^ value,
        _ => panic!("the model lacks {op}"),
    });
    total.unwrap() / if op == Op::Avg { ranks } else { 1 }
}

/// The value that an integer type gives to the low bits of `value`.
fn wrap(data_type: DataType, value: i128) -> i128 {
    let unused = 128 - 8 * data_type.size();
    if matches!(data_type, DataType::I8 | DataType::I16 | DataType::I32 | DataType::I64) {
        value << unused >> unused
    } else {
        ((value as u128) << unused >> unused) as i128
    }
}

fn read_bits(element: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..element.len()].copy_from_slice(element);
    u64::from_le_bytes(word)
}

fn read_float(data_type: DataType, element: &[u8]) -> f64 {
    let bits = read_bits(element);
    match data_type {
        DataType::F16 => f16::from_bits(bits as u16).to_f64(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f64(),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

fn write_float(data_type: DataType, value: f64, into: &mut [u8]) {
    match data_type {
        DataType::F16 => into.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
        DataType::Bf16 => into.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
        DataType::F32 => into.copy_from_slice(&(value as f32).to_le_bytes()),
        _ => into.copy_from_slice(&value.to_le_bytes()),
    }
}
