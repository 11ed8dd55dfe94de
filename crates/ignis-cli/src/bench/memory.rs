//! The buffers under test.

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

pub enum Memory {
    Heap(Vec<u8>),
    Shared(SharedMemory),
}

impl Memory {
    pub fn new(kind: Kind, bytes: usize) -> Result<Self> {
        if kind == Kind::Shared {
            return Ok(Self::Shared(SharedMemory::new(bytes)?));
        }
        // `vec!` leaves its pages untouched, but aborts if there is no room. So this asks first.
        let room = Vec::<u8>::new().try_reserve_exact(bytes);
        room.map_err(|_| format!("cannot allocate {bytes} bytes; lower --max-bytes"))?;
        Ok(Self::Heap(vec![0; bytes]))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(heap) => heap,
            Self::Shared(shared) => shared,
        }
    }
}
