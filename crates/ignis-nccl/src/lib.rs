//! Ignis behind NCCL's C interface: `libignis_nccl.so` and `ignis_nccl.dll`.
//!
//! `include/nccl.h` declares it and `exports` lists it. This crate decodes NCCL's arguments, and leaves the
//! calls to `ignis::dynamic`.

mod abi;
mod calls;
mod comm;
mod creation;
mod exports;
mod group;
mod lifecycle;
mod memory;
mod operators;
mod status;
#[cfg(test)]
mod tests;

/// Locks a mutex whose data stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
