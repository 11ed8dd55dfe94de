//! Ignis behind NCCL's C interface: `libignis_nccl.so` and `ignis_nccl.dll`.
//!
//! `include/nccl.h` declares it and `exports` lists it. This crate decodes NCCL's arguments, and leaves the
//! calls to `ignis::dynamic`.

mod abi;
mod calls;
mod comm;
mod creation;
mod device_api;
mod environment;
mod exports;
mod group;
mod handle;
mod lifecycle;
mod memory;
mod operators;
mod status;
#[cfg(test)]
mod tests;
