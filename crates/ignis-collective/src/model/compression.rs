//! Lossy compression, which a caller asks for call by call.

#![forbid(unsafe_code)]

use std::fmt;
use std::str::FromStr;

use ignis_reduce::{DataType, Op};

use crate::{Error, ErrorKind};

/// How an all-reduce shrinks the data that it sends between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// One byte for each element, and one scale for each block of 256.
    ///
    /// Take each rank's largest finite magnitude in a block, and add those up. A sum in that block is off by at most
    /// 1/125 of that, beside ordinary rounding. Infinities and NaN are carried exactly.
    Int8,
}

impl Compression {
    /// Whether it applies to a type and an operator.
    pub const fn supports(self, data_type: DataType, op: Op) -> bool {
        matches!(data_type, DataType::F16 | DataType::Bf16 | DataType::F32) && matches!(op, Op::Sum | Op::Avg)
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad("int8")
    }
}

impl FromStr for Compression {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let unknown =
            || Error::new(ErrorKind::InvalidArgument, format!("the compression is {text:?}; use int8"));
        text.trim().eq_ignore_ascii_case("int8").then_some(Self::Int8).ok_or_else(unknown)
    }
}
