//! Loom's models of the shared-memory ring. It builds the ring's own source with loom's atomics.

#![cfg(test)]

mod models;
#[allow(dead_code, reason = "the models use part of it")]
#[path = "../../src/transport/shm/ring.rs"]
mod ring;
