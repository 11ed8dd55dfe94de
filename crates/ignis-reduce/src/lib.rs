//! Element types, operators and vectorised reduction kernels. Internal to Ignis: not for direct use.
//!
//! The arithmetic is the same on every instruction set:
//! - operands are combined left to right;
//! - floats of 8 and 16 bits are widened to f32, and rounded once, to nearest even;
//! - an 8-bit float saturates where a wider one would overflow;
//! - min and max propagate NaN and order -0 below +0, and every NaN result is the canonical one;
//! - integers wrap, and an average divides the finished sum once, integers toward zero;
//! - the caller's flush-to-zero and rounding modes do not apply.

mod arithmetic;
mod copy;
mod float8;
mod float_mode;
mod identity;
mod instructions;
mod kernel;
mod pair;
mod plain;
mod profile;
mod quantise;
mod storage;
mod types;

pub use copy::copy;
pub use identity::identity;
pub use instructions::InstructionSet;
pub use kernel::{Fold, Kernel, Operand, Store, scale};
pub use pair::Pair;
pub use plain::{Kind, Located, Plain, zeroed};
pub use profile::IS_OPTIMISED;
pub use quantise::{BLOCK, Dequantise, Quantise, Quantiser, quantised_bytes};
pub use types::{DataType, Element, Op};
