//! Collectives on GPU buffers: on the stand-in driver, or on a real GPU under `scripts/gpu-check`.

mod collectives;
mod faults;
mod job;
mod streams;
