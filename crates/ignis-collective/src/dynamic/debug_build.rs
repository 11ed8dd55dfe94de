//! Warns of unoptimised kernels at run time, because cargo hides the warnings of a dependency's build script.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ignis_os::descriptors::StandardError;

/// Only rank 0 warns, so that a job prints the warning once.
pub fn warn_once(rank: usize) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !ignis_reduce::IS_OPTIMISED && rank == 0 && !HAS_WARNED.swap(true, Relaxed) {
        // A release profile may ask for small code instead of fast code.
        let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
        StandardError::print_line(&format!(
            "ignis: warning: this build has unoptimised reduction kernels, which can be a hundred times slower. \
             Add this to the Cargo.toml at the root of your workspace:\n    \
             [profile.{profile}.package.ignis-reduce]\n    \
             opt-level = 3\n    \
             debug-assertions = false\n    \
             overflow-checks = false"
        ));
    }
}
