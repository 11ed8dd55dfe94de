//! The buffers under test.

#![forbid(unsafe_code)]

use std::ops::DerefMut;

use ignis::memory::SharedMemory;

use crate::Result;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Ordinary memory.
    Heap,
    /// Memory from Ignis, which peers read where it lies.
    Shared,
}

pub type Memory = Box<dyn DerefMut<Target = [u8]>>;

pub fn allocate(kind: Kind, bytes: usize) -> Result<Memory> {
    if kind == Kind::Shared {
        return Ok(Box::new(SharedMemory::<u8>::new(bytes)?));
    }
    Ok(Box::new(on_heap(bytes)?))
}

pub fn on_heap(bytes: usize) -> Result<Vec<u8>> {
    // `vec!` leaves its pages untouched, but aborts if there is no room. So this asks first.
    let room = Vec::<u8>::new().try_reserve_exact(bytes);
    room.map_err(|_| format!("cannot allocate {bytes} bytes; lower --max-bytes"))?;
    Ok(vec![0; bytes])
}
