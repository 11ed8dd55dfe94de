//! An interpreter for the PTX that our kernel compiles to. It refuses any instruction that it does not know.
//!
//! Threads run one after another, first up to the kernel's one barrier and then on from it. So it checks
//! arithmetic, bounds and alignment, but finds no races.

mod parse;
mod run;

/// An index into the register file, where constants live too.
type Register = usize;

/// Registers with fixed places. Parameters follow them.
const THREAD: Register = 0;
const BLOCK: Register = 1;
const BLOCKS: Register = 2;
const FIRST_PARAMETER: Register = 3;

#[derive(Default)]
pub struct Program {
    pub name: String,
    pub parameters: usize,
    pub most_threads: u32,
    shared_bytes: usize,
    registers: Vec<u64>,
    code: Vec<Instruction>,
    /// The registers that may be written before the barrier.
    live_at_barrier: Vec<Register>,
}

#[derive(Clone, Copy)]
struct Instruction {
    opcode: Opcode,
    kind: Kind,
    /// The operands in the order written, with vectors flattened. An address's base counts as one.
    operands: [Register; 5],
}

/// A PTX type, by its width in bits.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Unsigned(u32),
    Signed(u32),
    Float(u32),
}

#[derive(Clone, Copy, PartialEq)]
enum Opcode {
    Move,
    /// Joins two halves, or splits into two.
    Pack,
    Unpack,
    Convert(Kind),
    Binary(Binary),
    MultiplyWide,
    Compare(Comparison),
    Select,
    ExtractBits,
    Permute,
    Load(Access),
    Store(Access),
    /// Goes to this instruction if the operand is not zero.
    Branch(usize),
    Barrier,
    Return,
}

#[derive(Clone, Copy, PartialEq)]
struct Access {
    shared: bool,
    lanes: usize,
    offset: i64,
}

/// The operators, under their PTX mnemonics.
#[derive(Clone, Copy, PartialEq, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Min,
    Max,
    And,
    Or,
    Xor,
    Shl,
    Shr,
}

/// The outcomes for which a comparison holds. None holds if either side is NaN.
#[derive(Clone, Copy, PartialEq)]
struct Comparison {
    less: bool,
    equal: bool,
    greater: bool,
}

impl Kind {
    fn bits(self) -> u32 {
        let (Self::Unsigned(bits) | Self::Signed(bits) | Self::Float(bits)) = self;
        bits
    }

    /// Cuts a value to this type, and extends it to a whole register.
    #[inline]
    fn fit(self, value: u64) -> u64 {
        let spare = 64 - self.bits();
        match self {
            Self::Signed(_) => ((value << spare) as i64 >> spare) as u64,
            _ => value << spare >> spare,
        }
    }
}
