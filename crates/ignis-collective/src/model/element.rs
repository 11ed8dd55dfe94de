//! The type of a buffer's elements as the user knows it, which is what ranks compare.

#![forbid(unsafe_code)]

use std::fmt;

use ignis_reduce::DataType::{F8E4M3, F8E5M2, F16, F32, F64, I64, U8, U64};
use ignis_reduce::{DataType, Kind, Op, Pair, Plain};

/// A [`DataType`], or a type of another language that is carried as several of those.
///
/// Its code has 30 bits, so that it fits in the headers of calls and messages. The low 4 are the `DataType`'s own
/// code or one of the kinds below, and the rest say which type of that kind it is. Those 4 bits have no room
/// for the 8-bit floats, which are among the named types.
#[derive(Clone, Copy, Eq)]
pub struct ElementType {
    /// The code, [`RUST_BOOL`], and in the high half the size. Separate fields would be written one by one and then
    /// copied together, which stalls the processor.
    bits: u64,
}

/// The memory may hold only 0 and 1. Other ranks see an ordinary `bool`.
const RUST_BOOL: u64 = 1 << 31;

/// The rest is an index into `NAMES`.
const NAMED: u32 = 12;
/// The rest is 3 bits of [`Family`], and the size.
const SIZED: u32 = 13;
/// The rest is 10 bits of size, and a digest of the layout.
const STRUCT: u32 = 14;
/// The rest is a digest of the size and the layout. Other ranks can count it only in bytes.
const LARGE: u32 = 15;
const REST: u32 = (1 << 26) - 1;

/// Each type's name, the type that carries it, and its size.
const NAMES: [(&str, DataType, u32); LOCATED + DataType::ALL.len()] = [
    ("bool", U8, 1),
    ("complex32", F16, 4),
    ("complex64", F32, 8),
    ("complex128", F64, 16),
    ("float8_e4m3fn", F8E4M3, 1),
    ("float8_e5m2", F8E5M2, 1),
    ("float8_e3m4", U8, 1),
    ("float8_e4m3", U8, 1),
    ("float8_e4m3b11fnuz", U8, 1),
    ("float8_e4m3fnuz", U8, 1),
    ("float8_e5m2fnuz", U8, 1),
    ("float8_e8m0fnu", U8, 1),
    ("float4_e2m1fn_x2", U8, 1),
    ("longdouble", U8, 16),
    ("clongdouble", U8, 32),
    ("qint8", U8, 1),
    ("quint8", U8, 1),
    ("qint32", U8, 4),
    ("quint4x2", U8, 1),
    ("quint2x4", U8, 1),
    ("bits8", U8, 1),
    ("bits16", U8, 2),
    ("bits1x8", U8, 1),
    ("bits2x4", U8, 1),
    ("bits4x2", U8, 1),
    ("split", U8, EXCHANGED),
    ("grow", U8, EXCHANGED),
    ("for_device", U8, EXCHANGED),
    ("pickle", U8, 1),
    ("datetime64[Y]", I64, 8),
    ("datetime64[M]", I64, 8),
    ("datetime64[W]", I64, 8),
    ("datetime64[D]", I64, 8),
    ("datetime64[h]", I64, 8),
    ("datetime64[m]", I64, 8),
    ("datetime64[s]", I64, 8),
    ("datetime64[ms]", I64, 8),
    ("datetime64[us]", I64, 8),
    ("datetime64[ns]", I64, 8),
    ("timedelta64[Y]", I64, 8),
    ("timedelta64[M]", I64, 8),
    ("timedelta64[W]", I64, 8),
    ("timedelta64[D]", I64, 8),
    ("timedelta64[h]", I64, 8),
    ("timedelta64[m]", I64, 8),
    ("timedelta64[s]", I64, 8),
    ("timedelta64[ms]", I64, 8),
    ("timedelta64[us]", I64, 8),
    ("timedelta64[ns]", I64, 8),
    ("located i8", U64, 16),
    ("located u8", U64, 16),
    ("located i16", U64, 16),
    ("located u16", U64, 16),
    ("located i32", U64, 16),
    ("located u32", U64, 16),
    ("located i64", U64, 16),
    ("located u64", U64, 16),
    ("located f16", U64, 16),
    ("located bf16", U64, 16),
    ("located f32", U64, 16),
    ("located f64", U64, 16),
];
/// Where the located types start in `NAMES`. They are in the order of `DataType::ALL`.
const LOCATED: usize = 49;

/// What each rank contributes to the all-gather within a call that makes a communicator. That all-gather's element
/// type has the call's name, so that ranks which make different calls get a mismatch that names them.
pub(crate) const EXCHANGED: u32 = 384;

/// Types that differ only in size, and travel as bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Family {
    ByteString,
    /// A string of 4-byte characters.
    Text,
    Void,
    BigEndianText,
    BigEndianSigned,
    BigEndianUnsigned,
    BigEndianFloat,
    BigEndianComplex,
}

impl ElementType {
    /// One byte that is 0 or 1.
    pub const BOOL: Self = Self::listed(0);
    /// NCCL's `ncclFloat8e4m3`.
    pub const FLOAT8_E4M3FN: Self = Self::listed(4);
    /// NCCL's `ncclFloat8e5m2`.
    pub const FLOAT8_E5M2: Self = Self::listed(5);

    const COMPLEX32: Self = Self::listed(1);
    const COMPLEX64: Self = Self::listed(2);
    const COMPLEX128: Self = Self::listed(3);

    #[inline]
    const fn new(code: u32, size: u32) -> Self {
        Self { bits: code as u64 | (size as u64) << 32 }
    }

    #[inline]
    const fn listed(index: usize) -> Self {
        Self::new(NAMED | (index as u32) << 4, NAMES[index].2)
    }

    /// The type of a Rust slice's elements.
    #[inline]
    pub fn of<T: Plain>() -> Self {
        match Kind::of::<T>() {
            Kind::Number(data_type) => data_type.into(),
            Kind::Bool => Self { bits: Self::BOOL.bits | RUST_BOOL },
            Kind::Complex(F32) => Self::COMPLEX64,
            Kind::Complex(_) => Self::COMPLEX128,
            Kind::Located(data_type) => Self::listed(LOCATED + data_type as usize),
            Kind::Other(name) => Self::of_layout(without_modules(name).as_bytes(), size_of::<T>()),
        }
    }

    /// A number with its location, which `Min` and `Max` keep. The 8-bit floats have no such type.
    ///
    /// It has 16 bytes: the number at offset 0, and the location as a `u64` at offset 8. The bytes between them are
    /// ignored in an input, and are 0 in a result.
    pub fn located(number: DataType) -> Option<Self> {
        DataType::ALL.contains(&number).then(|| Self::listed(LOCATED + number as usize))
    }

    /// The type of the number, if this is a [`located`](Self::located) type.
    pub fn located_number(self) -> Option<DataType> {
        let index = (self.code() as usize >> 4).checked_sub(LOCATED).filter(|_| self.code() & 15 == NAMED)?;
        DataType::ALL.get(index).copied()
    }

    /// Whether this is Rust's `bool`, for which a byte above 1 is undefined behaviour.
    #[inline]
    pub(crate) fn is_rust_bool(self) -> bool {
        self.bits & RUST_BOOL != 0
    }

    /// What the kernels run for `op` on this type, or else why the two do not go together.
    #[inline]
    pub(crate) fn reduction(self, op: Op) -> Result<(DataType, Option<Pair>, Op), String> {
        let carrier = self.carrier();
        if self != carrier.into() {
            self.reduction_of_composite(op)
        } else if op.supports(carrier) {
            Ok((carrier, None, op))
        } else {
            Err(format!("{op} is for integers, not {self}"))
        }
    }

    fn reduction_of_composite(self, op: Op) -> Result<(DataType, Option<Pair>, Op), String> {
        let is_complex = [Self::COMPLEX32, Self::COMPLEX64, Self::COMPLEX128].contains(&self);
        let refused = |remedy| Err(format!("{self} has no {op}; use {remedy}"));
        match (op, self.located_number()) {
            (Op::Min | Op::Max, Some(number)) => Ok((number, Some(Pair::Located), op)),
            (_, Some(_)) => refused("min or max"),
            // Python sends these as min and max too, so that ranks in both languages agree.
            (Op::And | Op::Min, _) if self == Self::BOOL => Ok((U8, None, Op::Min)),
            (Op::Or | Op::Max, _) if self == Self::BOOL => Ok((U8, None, Op::Max)),
            (Op::Xor, _) if self == Self::BOOL => Ok((U8, None, op)),
            _ if self == Self::BOOL => refused("and, or or xor, or convert it to an integer to count"),
            // NumPy's times. NaT is the least `i64`, which no sum would keep.
            (Op::Min | Op::Max, _) if self.carrier() == I64 => Ok((I64, None, op)),
            _ if self.carrier() == I64 => refused("min or max, or view it as integers"),
            (Op::Sum | Op::Avg, _) if is_complex => Ok((self.carrier(), None, op)),
            _ if self == Self::COMPLEX32 => refused("sum or avg"),
            (Op::Product, _) if is_complex => Ok((self.carrier(), Some(Pair::Complex), op)),
            _ if is_complex => refused("sum, product or avg"),
            _ => refused("your own operator, as in all_reduce_with, or convert it to numbers"),
        }
    }

    /// The type that NumPy or PyTorch calls `name`, which has no Rust type. A name that Ignis does not know
    /// is compared by its digest.
    pub fn named(name: &str, size: usize) -> Self {
        let found = NAMES.iter().position(|known| (known.0, known.2 as usize) == (name, size));
        found.map_or_else(|| Self::of_layout(name.as_bytes(), size), Self::listed)
    }

    /// The member of a family that has `size` bytes.
    pub fn of_family(family: Family, size: usize) -> Self {
        match size {
            1..0x80_0000 => Self::new(SIZED | (family as u32) << 4 | (size as u32) << 7, size as u32),
            _ => Self::of_layout(&[family as u8], size),
        }
    }

    /// A structure of `size` bytes. Equal structures must have equal `layout`s.
    pub fn of_layout(layout: &[u8], size: usize) -> Self {
        let digest = blake3::Hasher::new().update(&(size as u64).to_le_bytes()).update(layout).finalize();
        let digest = u32::from_le_bytes(digest.as_bytes().as_chunks().0[0]);
        let size = u32::try_from(size).unwrap_or(1);
        match size {
            1..1024 => Self::new(STRUCT | size << 4 | digest >> 16 << 14, size),
            _ => Self::new(LARGE | (digest & REST) << 4, size.max(1)),
        }
    }

    #[inline]
    pub(crate) fn code(self) -> u32 {
        (self.bits & (RUST_BOOL - 1)) as u32
    }

    /// Reads a code that may have come from another rank.
    #[inline]
    pub(crate) fn from_code(code: u32) -> Option<Self> {
        let rest = code >> 4;
        let size = match code & 15 {
            _ if rest > REST => return None,
            NAMED => NAMES.get(rest as usize)?.2,
            SIZED => rest >> 3,
            STRUCT => rest & 1023,
            LARGE => 1,
            _ => DataType::ALL.get(code as usize)?.size() as u32,
        };
        (size > 0).then_some(Self::new(code, size))
    }

    /// The size of one element in bytes.
    #[inline]
    pub fn size(self) -> usize {
        (self.bits >> 32) as usize
    }

    /// The `DataType` that this is, if it is one with a Rust type and so with a code of its own.
    #[inline]
    pub fn native(self) -> Option<DataType> {
        DataType::ALL.get(self.code() as usize).copied()
    }

    /// The type as which the elements are moved and reduced.
    #[inline]
    pub fn carrier(self) -> DataType {
        match self.code() & 15 {
            NAMED => NAMES[self.code() as usize >> 4].1,
            _ => self.native().unwrap_or(U8),
        }
    }

    /// Whether this stands for a call that makes a communicator.
    pub(crate) fn names_a_call(self) -> bool {
        (self.code() & 15, self.size()) == (NAMED, EXCHANGED as usize)
    }

    /// Says how much `bytes` are, as in `3 elements of complex64`.
    pub(crate) fn amount(self, bytes: usize) -> String {
        let unit = if self.code() & 15 == LARGE && self.size() == 1 { "bytes" } else { "elements" };
        format!("{} {unit} of {self}", bytes / self.size())
    }
}

/// Turns `app::Pair<app::geometry::Point>` into `Pair<Point>`, so that different programs can share a type.
fn without_modules(name: &str) -> String {
    let in_a_name = |letter: char| letter.is_alphanumeric() || "_{}".contains(letter);
    let kept = |part: &'_ str| match part.strip_suffix("::") {
        Some(module) => module.trim_end_matches(in_a_name).len(),
        None => part.len(),
    };
    name.split_inclusive("::").map(|part| &part[..kept(part)]).collect()
}

impl From<DataType> for ElementType {
    #[inline]
    fn from(data_type: DataType) -> Self {
        match data_type {
            F8E4M3 => Self::FLOAT8_E4M3FN,
            F8E5M2 => Self::FLOAT8_E5M2,
            _ => Self::new(data_type as u32, data_type.size() as u32),
        }
    }
}

impl PartialEq for ElementType {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.code() == other.code()
    }
}

impl fmt::Debug for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ElementType({self})")
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rest, size) = (self.code() >> 4, self.size() as u64);
        match self.code() & 15 {
            NAMED => formatter.write_str(NAMES[rest as usize].0),
            SIZED => {
                // In the order of `Family`, with the lengths that NumPy puts in its names.
                let (name, length) = [
                    ("string S", size),
                    ("string U", size / 4),
                    ("void V", size),
                    ("big-endian string U", size / 4),
                    ("big-endian i", size * 8),
                    ("big-endian u", size * 8),
                    ("big-endian f", size * 8),
                    ("big-endian complex", size * 8),
                ][rest as usize & 7];
                write!(formatter, "{name}{length}")
            }
            STRUCT => write!(formatter, "{size}-byte struct #{:04x}", rest >> 10),
            LARGE => write!(formatter, "large struct #{rest:07x}"),
            _ => self.carrier().fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn another_rank_tells_every_type_apart_and_names_it() {
        let mut all: Vec<ElementType> = DataType::ALL.map(Into::into).into();
        all.extend(NAMES.map(|(name, _, size)| ElementType::named(name, size as usize)));
        for size in [4, 8, 1024, 1 << 23] {
            all.extend([b"if", b"fi"].map(|layout| ElementType::of_layout(layout, size)));
            all.extend([Family::Text, Family::BigEndianComplex].map(|it| ElementType::of_family(it, size)));
        }
        all.push(ElementType::named("float8_of_the_future", 1));
        let names: HashSet<String> = all.iter().map(ToString::to_string).collect();
        assert_eq!(names.len(), all.len());
        for element in all {
            let read = ElementType::from_code(element.code()).unwrap();
            assert_eq!((read, read.to_string()), (element, element.to_string()));
            assert!(read.size() == element.size() || read.amount(7).starts_with("7 bytes"), "{element}");
            assert!(element.size().is_multiple_of(element.carrier().size()));
        }
        let constants = [ElementType::BOOL, ElementType::FLOAT8_E4M3FN, ElementType::FLOAT8_E5M2];
        assert_eq!(constants.map(|it| it.to_string()), ["bool", "float8_e4m3fn", "float8_e5m2"]);
        for data_type in DataType::FLOAT8 {
            let element = ElementType::named(&data_type.to_string(), 1);
            assert_eq!((element, element.carrier()), (data_type.into(), data_type));
        }
    }

    #[test]
    fn rust_types_match_those_of_other_languages() {
        assert_eq!(ElementType::of::<bool>(), ElementType::BOOL);
        assert_eq!(ElementType::of::<num_complex::Complex32>(), ElementType::named("complex64", 8));
        assert_eq!(ElementType::of::<num_complex::Complex64>(), ElementType::named("complex128", 16));
        assert_eq!(Some(ElementType::of::<ignis_reduce::Located<f32>>()), ElementType::located(F32));
        for number in DataType::ALL {
            let located = ElementType::located(number).unwrap();
            assert_eq!(
                (located.to_string(), located.located_number()),
                (format!("located {number}"), Some(number))
            );
        }
        assert_eq!(ElementType::located(F8E4M3), None);
        assert_eq!(
            without_modules("a::main::{{closure}}::Pair<[b_2::Point; 3], f32>"),
            "Pair<[Point; 3], f32>"
        );
    }

    #[test]
    fn a_code_that_means_nothing_is_refused() {
        for code in [1 << 4, NAMED | 1000 << 4, SIZED, STRUCT, u32::MAX] {
            assert_eq!(ElementType::from_code(code), None, "{code:x}");
        }
    }
}
