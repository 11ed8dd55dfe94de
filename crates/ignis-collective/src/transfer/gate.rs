//! Words that peers on this host can read, which tell them whether what they have just copied from here was good.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex};

use ignis_os::Handle;
use ignis_os::fork::Generation;
use ignis_os::segment::{self, Mapping};

use super::{MOST_PEERS, MOST_REGIONS};
use crate::base::lock;

/// A region has one, and so has each session in which this agent is the initiator.
const SLOTS: usize = MOST_REGIONS + 2 * MOST_PEERS;
const WORD: usize = size_of::<u64>();
/// The value of a gate whose memory is no longer there.
pub const CLOSED: u64 = 0;

/// An agent's gates, in this process or in a peer.
pub struct GateView(Mapping);

impl GateView {
    pub fn open(handle: &Handle) -> io::Result<Self> {
        Mapping::read_only(handle, SLOTS * WORD).map(Self)
    }

    fn word(&self, slot: u32) -> &AtomicU64 {
        // SAFETY: the mapping holds `SLOTS` aligned words, and is only ever used as atomics. A read-only view is only
        // loaded from, with relaxed ordering.
        unsafe { AtomicU64::from_ptr(self.0.start().cast::<u64>().add(slot as usize % SLOTS)) }
    }

    /// A gate is changed before its memory is, so any change that has been copied so far shows here.
    pub fn read(&self, slot: u32) -> u64 {
        fence(Acquire);
        let value = self.word(slot).load(Relaxed);
        fence(Acquire);
        value
    }
}

pub struct Gates {
    pub handle: Handle,
    pub generation: Generation,
    view: GateView,
    /// The slots that have been given back, and how many have ever been used.
    free: Mutex<(Vec<u32>, u32)>,
    epoch: AtomicU64,
}

impl Gates {
    pub fn new() -> io::Result<Arc<Self>> {
        let (handle, mapping) = segment::create_sparse(SLOTS * WORD)?;
        Ok(Arc::new(Self {
            handle,
            generation: Generation::current(),
            view: GateView(mapping),
            free: Mutex::default(),
            epoch: AtomicU64::new(1),
        }))
    }

    /// A closed gate.
    pub fn take(self: &Arc<Self>) -> io::Result<Gate> {
        let (free, used) = &mut *lock(&self.free);
        if free.is_empty() && (*used as usize) < SLOTS {
            let start = *used as usize * WORD;
            self.view.0.commit(start..start + WORD)?;
            free.push(std::mem::replace(used, *used + 1));
        }
        Ok(Gate { slot: free.pop().ok_or(io::ErrorKind::OutOfMemory)?, gates: Arc::clone(self) })
    }

    /// A number above every value that any of these gates has had, so a slot that is used again fools nobody.
    pub fn next_epoch(&self) -> u64 {
        self.epoch.fetch_add(1, Relaxed)
    }
}

pub struct Gate {
    pub gates: Arc<Gates>,
    pub slot: u32,
}

impl Gate {
    pub fn set(&self, value: u64) {
        self.gates.view.word(self.slot).store(value, SeqCst);
        fence(SeqCst);
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        // A forked child shares the words with its parent.
        if !self.gates.generation.is_inherited() {
            self.set(CLOSED);
            lock(&self.gates.free).0.push(self.slot);
        }
    }
}
