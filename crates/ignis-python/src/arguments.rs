//! Keeps the exceptions of Python and of other libraries from escaping when an argument is read.

#![forbid(unsafe_code)]

use pyo3::prelude::*;

/// Turns an exception that came of reading `what` into an `InvalidArgumentError`. `ignis._errors` has the rules.
#[cold]
pub fn refused(py: Python<'_>, what: &str, error: PyErr) -> PyErr {
    let error = error.into_value(py);
    let made = py.import("ignis._errors").and_then(|errors| errors.call_method1("refusal", (what, error)));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

/// Converts an argument as PyO3 would, for `from_py_with`. Every public parameter that is a number, a string
/// or a path needs it, or a value out of range raises a bare `OverflowError` or `ValueError`.
pub fn argument<'a, 'py, T: FromPyObject<'a, 'py>>(value: &'a Bound<'py, PyAny>) -> PyResult<T> {
    value
        .extract::<T>()
        .map_err(|error| refused(value.py(), &format!("the argument {}", shown(value)), error.into()))
}

/// A value for an error's text. Its `repr` may be long, or may fail, as a huge integer's does.
pub fn shown(value: &Bound<'_, PyAny>) -> String {
    const LONGEST: usize = 80;
    let Ok(text) = value.repr() else { return "a value that cannot be printed".into() };
    let text = text.to_string_lossy();
    match text.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into_owned(),
    }
}
