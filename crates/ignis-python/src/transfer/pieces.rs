//! Reads a transfer's pieces from an array or a sequence.

use std::fmt::Debug;

use ignis::transfer::{MOST_PIECES, Piece};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::arguments::refused;
use crate::error::invalid;
use crate::view::{Exported, through_arrays};

const COLUMNS: [&str; 3] = ["local offset", "remote offset", "length"];
const ROWS: &str = "give rows of (local offset, remote offset, length)";
/// An array with more rows is read without the GIL.
const MOST_ROWS_WITH_GIL: usize = 4096;

pub fn read(pieces: &Bound<'_, PyAny>) -> PyResult<Vec<Piece>> {
    of_any(pieces).map_err(|error| refused(pieces.py(), "the pieces", error))
}

fn of_any(pieces: &Bound<'_, PyAny>) -> PyResult<Vec<Piece>> {
    if let Some(array) = exported(pieces) {
        return of_array(pieces.py(), &array);
    } else if pieces.is_instance_of::<PyList>() || pieces.is_instance_of::<PyTuple>() {
        return of_rows(pieces);
    }
    check_count(pieces.len().unwrap_or(0))?;
    let plain = through_arrays("as_rows", pieces)?;
    exported(&plain).map_or_else(|| of_rows(&plain), |array| of_array(pieces.py(), &array))
}

/// An array of Python objects is read as a sequence, and so is one whose type has no format.
fn exported(pieces: &Bound<'_, PyAny>) -> Option<Box<Exported>> {
    Exported::is_offered(pieces).then(|| Exported::of(pieces).ok())?.filter(|array| array.format() != c"O")
}

fn check_count(count: usize) -> PyResult<()> {
    match count {
        ..=MOST_PIECES => Ok(()),
        _ => Err(invalid(format!("a transfer has at most {MOST_PIECES} pieces, not {count}; split it"))),
    }
}

fn bad_number(row: usize, column: usize, value: impl Debug) -> PyErr {
    let name = COLUMNS[column];
    invalid(format!(
        "the {name} of piece {row} is {value:?}; give a whole number of bytes, from 0 to 2**64 - 1"
    ))
}

fn of_rows(rows: &Bound<'_, PyAny>) -> PyResult<Vec<Piece>> {
    let count = rows.len().unwrap_or(0);
    check_count(count)?;
    let mut pieces = Vec::with_capacity(count);
    let all = rows.try_iter().map_err(|_| invalid(format!("the pieces are {rows:?}; {ROWS}")))?;
    for (index, row) in all.enumerate() {
        if index == MOST_PIECES {
            return Err(invalid(format!("a transfer has at most {MOST_PIECES} pieces; split it")));
        }
        let row = row?;
        let misshapen = || invalid(format!("piece {index} is {row:?}; {ROWS}"));
        if row.len().ok() != Some(COLUMNS.len()) {
            return Err(misshapen());
        }
        let number = |column: usize| {
            let value = row.get_item(column).map_err(|_| misshapen())?;
            value.extract().map_err(|_| bad_number(index, column, &value))
        };
        pieces.push(Piece::new(number(0)?, number(1)?, number(2)?));
    }
    Ok(pieces)
}

/// The memory of an array with three columns.
struct Table {
    address: usize,
    rows: usize,
    strides: [isize; 2],
    is_swapped: bool,
}

/// A negative number, with its row and column.
type Negative = (usize, usize, i128);

fn of_array(py: Python<'_>, array: &Exported) -> PyResult<Vec<Piece>> {
    let fields = array.fields();
    let [shape, strides] = [fields.shape, fields.strides].map(|it| {
        // SAFETY: a filled buffer's shape and strides are null, or have an entry for each dimension.
        if it.is_null() { &[][..] } else { unsafe { std::slice::from_raw_parts(it, fields.ndim as _) } }
    });
    let rows = match *shape {
        [0] | [0, 3] => return Ok(Vec::new()),
        [rows, 3] => rows as usize,
        _ => return Err(invalid(format!("the pieces have the shape {shape:?}; {ROWS}"))),
    };
    check_count(rows)?;
    let (is_big_endian, letters) = match array.format().to_bytes() {
        [b'>' | b'!', letters @ ..] => (true, letters),
        [b'<', letters @ ..] => (false, letters),
        [b'@' | b'=' | b'^', letters @ ..] | letters => (cfg!(target_endian = "big"), letters),
    };
    let table = Table {
        address: fields.buf as usize,
        rows,
        // ctypes gives no strides.
        strides: strides.try_into().unwrap_or([3 * fields.itemsize, fields.itemsize]),
        is_swapped: is_big_endian != cfg!(target_endian = "big"),
    };
    let convert = match (letters, fields.itemsize) {
        (b"b", 1) => Table::convert::<i8>,
        (b"B", 1) => Table::convert::<u8>,
        (b"h", 2) => Table::convert::<i16>,
        (b"H", 2) => Table::convert::<u16>,
        (b"i" | b"l", 4) => Table::convert::<i32>,
        (b"I" | b"L", 4) => Table::convert::<u32>,
        (b"l" | b"q" | b"n", 8) => Table::convert::<i64>,
        (b"L" | b"Q" | b"N", 8) => Table::convert::<u64>,
        _ => {
            let format = array.format().to_string_lossy();
            let element = crate::format::element(&format, fields.itemsize as usize)?;
            return Err(invalid(format!("the pieces are an array of {element}; give one of integers")));
        }
    };
    // SAFETY: the table describes `array`, which outlives this, and the type was chosen by its elements' size.
    let run = || unsafe { convert(&table) };
    let pieces = if rows > MOST_ROWS_WITH_GIL { py.detach(run) } else { run() };
    pieces.map_err(|(row, column, value)| bad_number(row, column, value))
}

trait Integer: Copy + Into<i128> {
    fn swapped(self) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Integer for $type {
            fn swapped(self) -> Self {
                self.swap_bytes()
            }
        }
    )*};
}
integers!(i8, u8, i16, u16, i32, u32, i64, u64);

impl Table {
    /// # Safety
    /// Each row and column has a readable `T` at its offset from the address.
    unsafe fn convert<T: Integer>(&self) -> Result<Vec<Piece>, Negative> {
        let mut pieces = Vec::with_capacity(self.rows);
        for row in 0..self.rows {
            let number = |column: usize| {
                let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
                // SAFETY: the caller vouches for the place, and any bits are an integer.
                let value =
                    unsafe { (self.address.wrapping_add_signed(offset) as *const T).read_unaligned() };
                let value = if self.is_swapped { value.swapped() } else { value }.into();
                usize::try_from(value).map_err(|_| (row, column, value))
            };
            pieces.push(Piece::new(number(0)?, number(1)?, number(2)?));
        }
        Ok(pieces)
    }
}
