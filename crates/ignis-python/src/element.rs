//! Element types as Python names them, in terms of those that Ignis carries.

#![forbid(unsafe_code)]

use std::sync::LazyLock;

use ignis::{DataType, Op, bf16, f16};
use pyo3::PyResult;

use crate::error::invalid;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    Number(DataType),
    Bool,
    /// An element is a pair of this type.
    Complex(DataType),
    /// An element is this many bytes, which can be moved but not reduced.
    Opaque(usize),
}

/// Each operator with its name, which is made once so that no call allocates.
static OPERATORS: LazyLock<[(String, Op); 8]> = LazyLock::new(|| Op::ALL.map(|op| (op.to_string(), op)));

/// DLPack's type codes.
const SIGNED: u8 = 0;
const UNSIGNED: u8 = 1;
const FLOAT: u8 = 2;
const OPAQUE: u8 = 3;
const BFLOAT: u8 = 4;
const COMPLEX: u8 = 5;
const BOOL: u8 = 6;

/// DLPack's code for a type.
pub fn code_of(data_type: DataType) -> u8 {
    let codes = [SIGNED, UNSIGNED, FLOAT, BFLOAT];
    codes
        .into_iter()
        .find(|&code| Element::of_code(code, data_type.size()) == Element::Number(data_type))
        .unwrap_or(OPAQUE)
}

impl Element {
    pub fn of_code(code: u8, bytes: usize) -> Self {
        use DataType::*;
        let pick = |types: [DataType; 4]| types.into_iter().find(|it| it.size() == bytes).map(Self::Number);
        let known = match (code, bytes) {
            (SIGNED, _) => pick([I8, I16, I32, I64]),
            (UNSIGNED, _) => pick([U8, U16, U32, U64]),
            (FLOAT, _) => pick([F16, F32, F64, F64]),
            (BFLOAT, 2) => Some(Self::Number(Bf16)),
            (COMPLEX, _) => [F16, F32, F64].into_iter().find(|it| 2 * it.size() == bytes).map(Self::Complex),
            (BOOL, 1) => Some(Self::Bool),
            _ => None,
        };
        known.unwrap_or(Self::Opaque(bytes))
    }

    /// Reads the `struct` syntax of the buffer protocol.
    pub fn of_format(format: &str, bytes: usize) -> PyResult<Self> {
        // Field names stand between colons.
        if format.split(':').step_by(2).any(|types| types.contains('O')) {
            return Err(invalid("the buffer holds Python objects, which mean nothing to another rank"));
        }
        let code = match format.trim_start_matches(['@', '=', '<']) {
            "b" | "h" | "i" | "l" | "q" | "n" => SIGNED,
            "B" | "H" | "I" | "L" | "Q" | "N" | "c" => UNSIGNED,
            "e" | "f" | "d" => FLOAT,
            "Zf" | "Zd" | "F" | "D" => COMPLEX,
            "?" => BOOL,
            _ => OPAQUE,
        };
        Ok(Self::of_code(code, bytes))
    }

    /// The type that travels, and how many of those make one element.
    pub fn wire_type(self) -> (DataType, usize) {
        match self {
            Self::Number(data_type) => (data_type, 1),
            Self::Bool => (DataType::U8, 1),
            Self::Complex(data_type) => (data_type, 2),
            Self::Opaque(bytes) => (DataType::U8, bytes),
        }
    }

    /// The operator on the wire type that has the named effect on this type.
    pub fn op(self, name: &str) -> PyResult<Op> {
        let names = || OPERATORS.each_ref().map(|(name, _)| name.as_str()).join(", ");
        let found = OPERATORS.iter().find(|(known, _)| name.trim().eq_ignore_ascii_case(known));
        let &(_, op) = found.ok_or_else(|| invalid(format!("the operator is {name:?}; use {}", names())))?;
        match (self, op) {
            (Self::Number(_), _) | (Self::Complex(_), Op::Sum | Op::Avg) | (Self::Bool, Op::Xor) => Ok(op),
            (Self::Bool, Op::Sum | Op::Max | Op::Or) => Ok(Op::Max),
            (Self::Bool, Op::Product | Op::Min | Op::And) => Ok(Op::Min),
            (Self::Bool, _) => Err(invalid(format!("booleans have no {op}"))),
            (Self::Complex(_), _) => Err(invalid(format!("complex numbers take sum or avg, not {op}"))),
            (Self::Opaque(_), _) => {
                Err(invalid("this type can be moved but not reduced; convert it to native numbers"))
            }
        }
    }

    /// A pre-multiplied sum's factor, as one element of the wire type.
    pub fn factor(self, value: f64) -> PyResult<[u8; 8]> {
        let bits = match self.wire_type().0 {
            DataType::F16 => f16::from_f64(value).to_bits().into(),
            DataType::Bf16 => bf16::from_f64(value).to_bits().into(),
            DataType::F32 => (value as f32).to_bits().into(),
            DataType::F64 => value.to_bits(),
            _ => return Err(invalid("only floating-point values can be pre-multiplied")),
        };
        Ok(u64::to_le_bytes(bits))
    }
}
