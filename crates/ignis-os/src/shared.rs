//! Users' buffers that live in segments, found again by address so that peers can map them.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock, Weak};

use crate::Handle;
use crate::fork::Generation;
use crate::segment::{self, Mapping};

static BY_ADDRESS: RwLock<BTreeMap<usize, Weak<SharedRegion>>> = RwLock::new(BTreeMap::new());
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// A segment that [`SharedRegion::containing`] can find.
#[derive(Debug)]
pub struct SharedRegion {
    handle: Handle,
    mapping: Mapping,
    generation: Generation,
}

impl SharedRegion {
    /// Allocates `len` zeroed bytes, at least one.
    pub fn new(len: usize) -> io::Result<Arc<Self>> {
        let (handle, mapping) = segment::create(len.max(1))?;
        let region = Arc::new(Self { handle, mapping, generation: Generation::current() });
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
        &self.handle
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
        drop(regions);
        // Peers keep their views until they need the room. A forked child shares its parent's pages.
        if !self.generation.is_inherited() {
            segment::discard(&self.handle, self.mapping.size());
        }
    }
}
