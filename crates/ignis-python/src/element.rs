//! DLPack's element types, and the operators that each type takes.

#![forbid(unsafe_code)]

use ignis::dynamic::ElementType;
use ignis::{DataType, Op, bf16, f16};
use pyo3::PyResult;

use crate::error::invalid;

const OPERATORS: [(&str, Op); Op::ALL.len()] = {
    use Op::*;
    [
        ("sum", Sum),
        ("product", Product),
        ("min", Min),
        ("max", Max),
        ("avg", Avg),
        ("and", And),
        ("or", Or),
        ("xor", Xor),
    ]
};

/// DLPack's type codes.
pub const SIGNED: u8 = 0;
pub const UNSIGNED: u8 = 1;
pub const FLOAT: u8 = 2;
const OPAQUE: u8 = 3;
const BFLOAT: u8 = 4;
pub const COMPLEX: u8 = 5;
pub const BOOL: u8 = 6;
/// The types whose codes follow `BOOL`.
const FLOAT8: [&str; 8] = [
    "float8_e3m4",
    "float8_e4m3",
    "float8_e4m3b11fnuz",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
];

/// DLPack's code for a type.
pub fn code_of(data_type: DataType) -> u8 {
    let codes = [SIGNED, UNSIGNED, FLOAT, BFLOAT];
    codes.into_iter().find(|&code| of_code(code, data_type.size()) == data_type.into()).unwrap_or(OPAQUE)
}

/// The type that has DLPack's `code`, and `size` bytes.
pub fn of_code(code: u8, size: usize) -> ElementType {
    use DataType::*;
    let pick = |types: [DataType; 4]| types.into_iter().find(|it| it.size() == size).map(Into::into);
    let named = |name| Some(ElementType::named(name, size));
    let known = match (code, size) {
        (SIGNED, _) => pick([I8, I16, I32, I64]),
        (UNSIGNED, _) => pick([U8, U16, U32, U64]),
        (FLOAT, 16) => named("longdouble"),
        (FLOAT, _) => pick([F16, F32, F64, F64]),
        (BFLOAT, 2) => Some(Bf16.into()),
        (COMPLEX, 4) => named("complex32"),
        (COMPLEX, 8) => named("complex64"),
        (COMPLEX, 16) => named("complex128"),
        (COMPLEX, 32) => named("clongdouble"),
        (BOOL, 1) => Some(ElementType::BOOL),
        (7.., 1) => FLOAT8.get(usize::from(code) - 7).copied().and_then(named),
        _ => None,
    };
    known.unwrap_or_else(|| ElementType::of_layout(&[code], size))
}

/// The operator on the carrier type that has the named effect on `element`.
pub fn op(element: ElementType, name: &str) -> PyResult<Op> {
    carrier_op(element, named_op(name)?)
}

pub fn named_op(name: &str) -> PyResult<Op> {
    let names = || OPERATORS.map(|(name, _)| name).join(", ");
    let trimmed = name.trim();
    let found = OPERATORS.iter().find(|(known, _)| trimmed.eq_ignore_ascii_case(known));
    found.map(|&(_, op)| op).ok_or_else(|| invalid(format!("the operator is {name:?}; use {}", names())))
}

/// The operator on the carrier type that has the effect of `op` on `element`.
pub fn carrier_op(element: ElementType, op: Op) -> PyResult<Op> {
    if element == element.carrier().into()
        || element.located_number().is_some()
        || element.carrier() == DataType::I64
    {
        Ok(op)
    } else if element == ElementType::BOOL {
        match op {
            Op::Xor => Ok(op),
            Op::Sum | Op::Max | Op::Or => Ok(Op::Max),
            Op::Product | Op::Min | Op::And => Ok(Op::Min),
            _ => Err(invalid(format!("booleans have no {op}"))),
        }
    } else if !element.carrier().is_float() {
        Err(invalid(format!("{element} can be moved but not reduced; convert it to native numbers")))
    } else if matches!(op, Op::Sum | Op::Product | Op::Avg) {
        Ok(op)
    } else {
        Err(invalid(format!("complex numbers take product, sum or avg, not {op}")))
    }
}

/// A pre-multiplied sum's factor, as one element of the carrier type.
pub fn factor(element: ElementType, value: f64) -> PyResult<[u8; 8]> {
    let bits = match element.carrier() {
        DataType::F16 => f16::from_f64(value).to_bits().into(),
        DataType::Bf16 => bf16::from_f64(value).to_bits().into(),
        DataType::F32 => (value as f32).to_bits().into(),
        DataType::F64 => value.to_bits(),
        other => match other.round_to_float8(value as f32) {
            Some(bits) => bits.into(),
            None => return Err(invalid("only floating-point values can be pre-multiplied")),
        },
    };
    Ok(u64::to_le_bytes(bits))
}
