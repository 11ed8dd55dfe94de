//! Warns of unoptimised kernels at run time, because cargo hides the warnings of a dependency's build script.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ignis_os::descriptors::StandardError;

const WARNING: &str = "\
ignis: warning: this build has unoptimised reduction kernels, which are about a hundred times slower. \
Build with --release, or add this to the Cargo.toml at the root of your workspace:
    [profile.dev.package.ignis-reduce]
    opt-level = 3
    debug-assertions = false
    overflow-checks = false";

/// Only rank 0 warns, so that a job prints the warning once.
pub fn warn_once(rank: usize) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !ignis_reduce::IS_OPTIMISED && rank == 0 && !HAS_WARNED.swap(true, Relaxed) {
        StandardError::print_line(WARNING);
    }
}
