//! `ncclComm_t`. One thread may abort a communicator while another calls it, and a stale handle is an error.

use std::ops::Deref;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ignis::Result;
use ignis::dynamic::lock;
use ignis_os::fork::Generation;

use crate::comm::Comm;
use crate::status::invalid;

const FREE: u8 = 0;
const BORROWED: u8 = 1;
const RELEASED: u8 = 2;

/// What a handle points to. It is never freed, which costs about 250 bytes for each communicator ever made.
pub struct Entry {
    comm: Weak<Comm>,
    /// This keeps the communicator alive until the state is `RELEASED`.
    owner: Mutex<Option<Arc<Comm>>>,
    state: AtomicU8,
    generation: Generation,
}

impl Entry {
    /// Makes a communicator that lives until its entry is released, and no call uses it.
    pub fn register(make: impl FnOnce(&'static Self) -> Comm) -> Arc<Comm> {
        let comm = Arc::new_cyclic(|comm| {
            let (comm, state, generation) = (Weak::clone(comm), AtomicU8::new(FREE), Generation::current());
            make(Box::leak(Box::new(Self { comm, owner: Mutex::default(), state, generation })))
        });
        *lock(&comm.entry.owner) = Some(Arc::clone(&comm));
        comm
    }

    /// This waits for a call that has borrowed the communicator, so that must have been shut down.
    pub fn release(&self) {
        while self.state.compare_exchange(FREE, RELEASED, Acquire, Acquire) == Err(BORROWED) {
            // After a fork, or during an exit on Windows, the borrowing thread is gone.
            if self.generation.is_inherited() {
                return;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        let owner = lock(&self.owner).take();
        drop(owner);
    }
}

/// Null, or an entry. Only an unsafe export can be given anything else.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(Option<&'static Entry>);

impl PartialEq for Handle {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.map(std::ptr::from_ref) == other.0.map(std::ptr::from_ref)
    }
}

impl std::fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.map(std::ptr::from_ref).fmt(formatter)
    }
}

impl Handle {
    pub const NULL: Self = Self(None);

    #[inline]
    pub fn of(comm: &Comm) -> Self {
        Self(Some(comm.entry))
    }

    #[inline]
    pub fn get(self) -> Result<Arc<Comm>> {
        let entry = self.0.ok_or_else(|| invalid("the communicator is null"))?;
        entry.comm.upgrade().ok_or_else(|| invalid("the communicator has been destroyed or aborted"))
    }

    /// The communicator, for a call that an abort would end, unless another thread has borrowed it.
    /// It takes one atomic operation where [`get`](Self::get) takes two, and a small call feels each.
    #[inline]
    pub fn borrow(self) -> Option<Borrowed> {
        let entry = self.0?;
        entry.state.compare_exchange(FREE, BORROWED, Acquire, Relaxed).ok().map(|_| Borrowed(entry))
    }
}

pub struct Borrowed(&'static Entry);

impl Deref for Borrowed {
    type Target = Comm;

    #[inline]
    fn deref(&self) -> &Comm {
        // SAFETY: the state is `BORROWED` while this exists, and `owner` is emptied only once it is `RELEASED`.
        unsafe { &*self.0.comm.as_ptr() }
    }
}

impl Drop for Borrowed {
    #[inline]
    fn drop(&mut self) {
        self.0.state.store(FREE, Release);
    }
}
