//! Memory that a plan works in, beside the caller's.

#![forbid(unsafe_code)]

use std::sync::Arc;

use ignis_os::shared::SharedRegion;

/// Scratch memory only grows, and the plans bound how far.
pub enum Scratch {
    /// It is made of words so that it is aligned for any element.
    Private(Vec<u64>),
    /// Peers read what is sent from here in place, so one copy serves them all.
    Shared(Arc<SharedRegion>),
}

impl Default for Scratch {
    fn default() -> Self {
        Self::Private(Vec::new())
    }
}

impl Scratch {
    /// The start of at least `bytes`. What was there is lost if it has to grow.
    pub fn reserve(&mut self, bytes: usize, shared: bool) -> *mut u8 {
        let held = match self {
            Self::Private(words) => words.len() * 8,
            Self::Shared(region) => region.mapping().size(),
        };
        if held < bytes {
            let bytes = bytes.next_power_of_two().max(64 << 10);
            let region = shared.then(|| SharedRegion::new(bytes).ok()).flatten();
            *self = region.map_or_else(|| Self::Private(vec![0; bytes / 8]), Self::Shared);
        }
        match self {
            Self::Private(words) => words.as_mut_ptr().cast(),
            Self::Shared(region) => region.mapping().start(),
        }
    }
}
