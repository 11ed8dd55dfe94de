//! A call's buffers in each kind of memory, with guard bytes around them.

use std::ops::{DerefMut, Range};

use ignis::memory::{Error, PinnedMemory, SharedMemory};
use ignis::raw::Region;

use crate::model::Contents;
use crate::program::Memory;

const LINE: usize = 64;
const GUARD: [u8; LINE] = [0xC3; LINE];
const MOST_SPARE: usize = 8;

type Allocation = Box<dyn DerefMut<Target = [u8]> + Send>;

pub struct Buffer {
    memory: Memory,
    allocation: Allocation,
    range: Range<usize>,
    /// What it must hold once its call has ended.
    pub expected: Vec<u8>,
}

impl Buffer {
    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.allocation[self.range.clone()]
    }

    pub fn region(&mut self) -> Region {
        Region::new(self.bytes().as_mut_ptr(), self.range.len())
    }

    fn guards(&self) -> [Range<usize>; 2] {
        [self.range.start - LINE..self.range.start, self.range.end..self.range.end + LINE]
    }

    pub fn check(&self) -> Result<(), String> {
        if self.guards().into_iter().any(|guard| self.allocation[guard] != GUARD) {
            return Err("bytes beside it were overwritten".into());
        }
        let (found, expected) = (&self.allocation[self.range.clone()], &self.expected[..]);
        if found == expected {
            return Ok(());
        }
        let wrong: Vec<usize> = (0..found.len()).filter(|&at| found[at] != expected[at]).collect();
        Err(format!(
            "{} of its {} bytes are wrong, from {:?} to {:?}",
            wrong.len(),
            found.len(),
            wrong.first(),
            wrong.last()
        ))
    }
}

/// One rank's memory. Using it again lets a peer find a shared buffer that it has already mapped.
pub struct Pool {
    spare: Vec<(Memory, Allocation)>,
    can_share: bool,
}

impl Pool {
    pub fn new(can_share: bool) -> Self {
        Self { spare: Vec::new(), can_share }
    }

    /// A buffer that starts `offset` bytes into a cache line.
    pub fn take(&mut self, memory: Memory, offset: usize, contents: Contents) -> Buffer {
        let needed = contents.before.len() + offset + 3 * LINE;
        let spare =
            self.spare.iter().position(|(kind, allocation)| *kind == memory && allocation.len() >= needed);
        let allocation = match spare {
            Some(index) => self.spare.remove(index).1,
            None => self.allocate(memory, needed),
        };
        let start = allocation.as_ptr().addr().wrapping_neg() % LINE + LINE + offset;
        let range = start..start + contents.before.len();
        let mut buffer = Buffer { memory, allocation, range, expected: contents.after };
        buffer.bytes().copy_from_slice(&contents.before);
        for guard in buffer.guards() {
            buffer.allocation[guard].copy_from_slice(&GUARD);
        }
        buffer
    }

    fn allocate(&self, memory: Memory, bytes: usize) -> Allocation {
        match memory {
            Memory::Shared if self.can_share => Box::new(SharedMemory::<u8>::new(bytes).unwrap()),
            Memory::Pinned => match PinnedMemory::locked(bytes) {
                // How much a process may lock is the machine's choice.
                Err(Error::LockedMemoryLimit { .. }) => self.allocate(Memory::Heap, bytes),
                pinned => Box::new(pinned.unwrap()),
            },
            _ => Box::new(vec![0; bytes]),
        }
    }

    /// Overwrites a buffer whose call has ended, so that a peer that still reads it gets a wrong result.
    pub fn give_back(&mut self, mut buffer: Buffer, reuse: bool) {
        let zeros = vec![0; buffer.range.len()];
        buffer.bytes().copy_from_slice(&zeros);
        if reuse {
            self.spare.push((buffer.memory, buffer.allocation));
        }
        if self.spare.len() > MOST_SPARE {
            self.spare.remove(0);
        }
    }
}
