//! Users' buffers that live in segments, found again by address so that peers can map them.

#[cfg_attr(linux, path = "linux.rs")]
#[cfg_attr(not(linux), path = "plain.rs")]
mod sys;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, Weak};

use crate::Handle;
use crate::fork::ForkSafe;
use crate::registrable::Registrable;
use crate::segment::{self, Mapping};

static BY_ADDRESS: ForkSafe<RwLock<BTreeMap<usize, Weak<SharedRegion>>>> =
    ForkSafe::new(RwLock::new(BTreeMap::new()));
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// A segment that [`SharedRegion::containing`] can find. A forked child shares it, and each drops it separately.
#[derive(Debug)]
pub struct SharedRegion {
    /// The order matters: the memory is deregistered, then unmapped, and only then can the pages be freed.
    _registrable: Registrable,
    mapping: Mapping,
    pages: Pages,
}

#[derive(Debug)]
struct Pages {
    /// Only `drop` takes this.
    handle: Option<Handle>,
    len: usize,
    owners: sys::Owners,
    was_exported: AtomicBool,
}

impl SharedRegion {
    /// Allocates `len` zeroed bytes, at least one.
    pub fn new(len: usize) -> io::Result<Arc<Self>> {
        let len = len.max(1);
        let (handle, (mapping, owners)) = segment::create_with(len, |handle| sys::map(handle, len))?;
        let pages = Pages { handle: Some(handle), len, owners, was_exported: false.into() };
        // SAFETY: the mapping outlives the listing.
        let _registrable = unsafe { Registrable::new(mapping.start(), len) };
        let region = Arc::new(Self { _registrable, mapping, pages });
        let mut regions = BY_ADDRESS.write().unwrap_or_else(PoisonError::into_inner);
        regions.insert(region.mapping.start().addr(), Arc::downgrade(&region));
        COUNT.store(regions.len(), Relaxed);
        Ok(region)
    }

    /// The region that holds all of a range, if one does.
    pub fn containing(start: *const u8, len: usize) -> Option<Arc<Self>> {
        if COUNT.load(Relaxed) == 0 {
            return None;
        }
        let regions = BY_ADDRESS.read().unwrap_or_else(PoisonError::into_inner);
        let nearest = regions.range(..=start.addr()).next_back()?.1.upgrade();
        // Dropping the last reference takes the write lock.
        drop(regions);
        nearest.filter(|region| start.addr() - region.mapping.start().addr() + len <= region.mapping.size())
    }

    /// The handle that a peer maps.
    pub fn handle(&self) -> &Handle {
        self.pages.was_exported.store(true, Relaxed);
        self.pages.handle.as_ref().expect("the region has not been dropped")
    }

    /// This process's view.
    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }
}

impl Drop for SharedRegion {
    fn drop(&mut self) {
        let mut regions = BY_ADDRESS.write().unwrap_or_else(PoisonError::into_inner);
        regions.remove(&self.mapping.start().addr());
        COUNT.store(regions.len(), Relaxed);
    }
}

impl Drop for Pages {
    /// Peers keep their views until they need the room. If there are none, the system frees the pages by itself.
    fn drop(&mut self) {
        if let Some(handle) = self.handle.take().filter(|_| *self.was_exported.get_mut()) {
            sys::release(handle, self.len, &self.owners);
        }
    }
}
