//! Memory that may be registered with a device for as long as it lives, found again by address.
//!
//! A registration pins physical pages, so it is wrong for whatever is later allocated at the same address. Only
//! memory whose owner says when it ends can therefore keep its registrations from one call to the next.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use crate::exit::lock;
use crate::fork::ForkSafe;

/// Shorter memory is not listed, since copying it costs less than agreeing on how not to.
pub const LEAST_BYTES: usize = 64 << 10;

/// The end of each extent, by its start and its number. Extents may overlap.
type Table = BTreeMap<(usize, u64), (usize, Weak<Extent>)>;

static TABLE: ForkSafe<RwLock<Table>> = ForkSafe::new(RwLock::new(BTreeMap::new()));
/// The longest extent so far, which bounds a search.
static LONGEST: AtomicUsize = AtomicUsize::new(0);

/// What a device's user keeps with an [`Extent`].
pub trait Registration: Any + Send + Sync {
    /// Deregisters the memory, and returns only once that is done. It may be called again.
    fn close(&self);

    /// Whether it has been closed.
    fn is_closed(&self) -> bool;
}

/// Lists some memory until it is dropped, which closes the memory's registrations.
#[derive(Debug)]
pub struct Registrable {
    listed: Option<((usize, u64), Arc<Extent>)>,
}

/// Listed memory. Hold one only while some of that memory is borrowed, since the last holder closes its registrations.
pub struct Extent {
    start: usize,
    len: usize,
    registrations: ForkSafe<Mutex<Vec<Arc<dyn Registration>>>>,
}

impl Registrable {
    /// Lists `len` bytes. A device only reads them, but for those that a call has been given to write.
    ///
    /// # Safety
    /// The bytes stay allocated, with no other pages mapped in their place, until this is dropped.
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let start = start.expose_provenance();
        let Some(end) = start.checked_add(len).filter(|_| len >= LEAST_BYTES) else {
            return Self { listed: None };
        };
        let extent = Arc::new(Extent { start, len, registrations: ForkSafe::default() });
        let key = (start, NEXT.fetch_add(1, Relaxed));
        LONGEST.fetch_max(len, Relaxed);
        TABLE.write().unwrap_or_else(PoisonError::into_inner).insert(key, (end, Arc::downgrade(&extent)));
        Self { listed: Some((key, extent)) }
    }
}

impl Drop for Registrable {
    fn drop(&mut self) {
        if let Some((key, _)) = &self.listed {
            TABLE.write().unwrap_or_else(PoisonError::into_inner).remove(key);
        }
    }
}

impl Extent {
    /// An extent that holds all of a range, if one does.
    pub fn containing(start: *const u8, len: usize) -> Option<Arc<Self>> {
        let (start, end) = (start.addr(), start.addr().checked_add(len)?);
        let earliest = end.saturating_sub(LONGEST.load(Relaxed));
        if earliest > start {
            return None;
        }
        let table = TABLE.read().unwrap_or_else(PoisonError::into_inner);
        let mut candidates = table.range((earliest, 0)..=(start, u64::MAX)).rev();
        candidates.find(|(_, (until, _))| *until >= end)?.1.1.upgrade()
    }

    /// The first byte, and the length.
    pub fn bounds(&self) -> (*mut u8, usize) {
        (std::ptr::with_exposed_provenance_mut(self.start), self.len)
    }

    /// The open registration that `is_wanted`, or else the one that `register` makes.
    pub fn registration<R: Registration>(
        &self,
        is_wanted: impl Fn(&R) -> bool,
        register: impl FnOnce() -> Arc<R>,
    ) -> Arc<R> {
        let mut all = lock(&self.registrations);
        all.retain(|it| !it.is_closed());
        let as_any = |it: &Arc<dyn Registration>| Arc::clone(it) as Arc<dyn Any + Send + Sync>;
        let found = all.iter().filter_map(|it| as_any(it).downcast().ok()).find(|it| is_wanted(it));
        found.unwrap_or_else(|| {
            let made = register();
            all.push(Arc::clone(&made) as _);
            made
        })
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        let registrations = std::mem::take(&mut *lock(&self.registrations));
        registrations.iter().for_each(|registration| registration.close());
    }
}

impl std::fmt::Debug for Extent {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.bounds().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    impl Registration for AtomicBool {
        fn close(&self) {
            self.store(true, Relaxed);
        }

        fn is_closed(&self) -> bool {
            self.load(Relaxed)
        }
    }

    #[test]
    fn overlapping_extents_are_found_and_closed_separately() {
        let memory = vec![0u8; 4 * LEAST_BYTES];
        let at = |index: usize| memory[index * LEAST_BYTES..].as_ptr();
        // SAFETY: `memory` is dropped last.
        let (outer, inner) =
            unsafe { (Registrable::new(at(0), 3 * LEAST_BYTES), Registrable::new(at(1), LEAST_BYTES)) };
        let length = |index, len| Extent::containing(at(index), len).map(|it| it.bounds().1 / LEAST_BYTES);
        assert_eq!([length(1, 8), length(1, LEAST_BYTES + 1), length(3, 1)], [Some(1), Some(3), None]);

        let register =
            || Extent::containing(at(0), 8).unwrap().registration(|_| true, Arc::<AtomicBool>::default);
        let registration = register();
        drop(inner);
        assert!(Arc::ptr_eq(&registration, &register()) && length(1, 8) == Some(3));
        drop(outer);
        assert!(registration.is_closed() && length(1, 8).is_none());
    }
}
