//! Reads element types from the `struct` syntax of the buffer protocol.

#![forbid(unsafe_code)]

use std::ffi::c_long;

use ignis::DataType;
use ignis::dynamic::{ElementType, Family};
use pyo3::PyResult;

use crate::element::{BOOL, COMPLEX, FLOAT, SIGNED, UNSIGNED, of_code};
use crate::error::invalid;

/// The type of a buffer that has this format, and elements of `size` bytes.
pub fn element(format: &str, size: usize) -> PyResult<ElementType> {
    if format.contains('O') && without_names(format).any(|letter| letter == 'O') {
        return Err(invalid("the buffer holds Python objects, which mean nothing to another rank"));
    }
    let is_big_endian = format.starts_with(['>', '!']) && size > 1;
    let letters = format.trim_start_matches(['@', '^', '=', '<', '>', '!']);
    let family = |family| ElementType::of_family(family, size);
    let number = |code, swapped| if is_big_endian { family(swapped) } else { of_code(code, size) };
    Ok(match (letters, size) {
        ("b", 1) => DataType::I8.into(),
        // ctypes also writes "B" for unions, whatever their size.
        ("B" | "c", 1) => DataType::U8.into(),
        ("?", 1) => of_code(BOOL, size),
        ("h" | "i" | "l" | "q" | "n", _) => number(SIGNED, Family::BigEndianSigned),
        ("H" | "I" | "L" | "Q" | "N", _) => number(UNSIGNED, Family::BigEndianUnsigned),
        ("e" | "f" | "d" | "g", _) => number(FLOAT, Family::BigEndianFloat),
        ("Zf" | "Zd" | "Zg" | "F" | "D" | "G", _) => number(COMPLEX, Family::BigEndianComplex),
        _ => match letters.trim_start_matches(|letter: char| letter.is_ascii_digit()) {
            "s" => family(Family::ByteString),
            "x" => family(Family::Void),
            "w" | "u" if size.is_multiple_of(4) && is_big_endian => family(Family::BigEndianText),
            "w" | "u" if size.is_multiple_of(4) => family(Family::Text),
            _ => ElementType::of_layout(layout(format).as_bytes(), size),
        },
    })
}

/// Field names stand between colons.
fn without_names(format: &str) -> impl Iterator<Item = char> {
    format.split(':').step_by(2).flat_map(str::chars)
}

/// Spells a structure's fields in one way. NumPy and ctypes differ in how they write byte order, padding and
/// `long`, and NumPy's spelling also depends on the array's alignment.
fn layout(format: &str) -> String {
    let (mut layout, mut repeat, mut mode) = (String::new(), String::new(), '@');
    for letter in without_names(format) {
        let has_long_longs = matches!(mode, '@' | '^') && size_of::<c_long>() == 8;
        let letter = match letter {
            '@' | '^' | '=' | '<' | '>' | '!' => {
                mode = letter;
                continue;
            }
            '0'..='9' | ',' | '(' | ')' => {
                repeat.push(letter);
                continue;
            }
            'x' | ' ' => {
                repeat.clear();
                continue;
            }
            'l' if has_long_longs => 'q',
            'L' if has_long_longs => 'Q',
            'l' => 'i',
            'L' => 'I',
            'c' => 's',
            other => other,
        };
        if matches!(mode, '>' | '!') && !"T{}bB?s".contains(letter) {
            layout.push('>');
        }
        let lengths = repeat.split([',', '(', ')']).filter_map(|length| length.parse().ok());
        layout += &format!("{}{letter}", lengths.fold(1, u64::saturating_mul));
        repeat.clear();
    }
    layout
}
