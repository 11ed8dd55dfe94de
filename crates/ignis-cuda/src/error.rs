#![forbid(unsafe_code)]

use crate::sys::CUresult;

/// Why CUDA cannot be used in this process.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(pub(crate) String);

/// A call that the CUDA driver refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed with {name} ({code}): {description}")]
#[non_exhaustive]
pub struct DriverError {
    /// The driver function.
    pub call: &'static str,
    /// The `CUresult` that the function returned.
    pub code: CUresult,
    /// The code's name, such as `CUDA_ERROR_OUT_OF_MEMORY`.
    pub name: String,
    /// What the code means, in the driver's words.
    pub description: String,
}
