//! What `build.rs` found out about the cargo profile.

/// Whether the kernels were compiled with enough optimisation to be vectorised.
pub const IS_OPTIMISED: bool = !cfg!(unoptimised);
