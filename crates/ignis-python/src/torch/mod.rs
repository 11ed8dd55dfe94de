//! The steps of the PyTorch backend that would take longer in Python than a small collective does.
//!
//! PyTorch's objects are read through their Python attributes, so nothing depends on one release's binary layout.

mod attribute;
mod direct;
mod tensors;

pub use direct::{CallReader, DirectCalls};
pub use tensors::TensorReader;

type Any<'py> = pyo3::Bound<'py, pyo3::PyAny>;
