//! Memory that a plan works in, beside the caller's.

use std::io;
use std::sync::Arc;

use ignis_os::limits;
use ignis_os::registrable::Registrable;
use ignis_os::shared::SharedRegion;

use crate::Error;
use crate::runtime::State;
use crate::transport::LEAST_MAPPED;

/// Scratch memory only grows, and the plans bound how far.
pub enum Scratch {
    /// It is made of words so that it is aligned for any element. It is deregistered before they are freed.
    Private { _registrable: Option<Registrable>, words: Vec<u64> },
    /// Peers read what is sent from here in place, so one copy serves them all.
    Shared(Arc<SharedRegion>),
}

impl Default for Scratch {
    fn default() -> Self {
        Self::Private { _registrable: None, words: Vec::new() }
    }
}

impl Scratch {
    /// The start of at least `bytes`. What was there is lost if it has to grow.
    pub fn reserve(&mut self, bytes: usize, shared: bool) -> io::Result<*mut u8> {
        let held = match self {
            Self::Private { words, .. } => words.len() * 8,
            Self::Shared(region) => region.mapping().size(),
        };
        if held < bytes {
            // Shared memory takes a descriptor, which a communicator that makes only small calls does without.
            let is_small = bytes <= LEAST_MAPPED / 2;
            let bytes = if is_small { LEAST_MAPPED / 2 } else { bytes.next_power_of_two().max(64 << 10) };
            let shared = shared && !is_small;
            *self = Self::default();
            *self = match shared.then(|| SharedRegion::new(bytes).ok()).flatten() {
                Some(region) => Self::Shared(region),
                None => {
                    let mut words = Vec::new();
                    limits::reserve(&mut words, bytes / 8)?;
                    words.resize(bytes / 8, 0);
                    // SAFETY: the words are never resized, and outlive the listing.
                    let _registrable = Some(unsafe { Registrable::new(words.as_mut_ptr().cast(), bytes) });
                    Self::Private { _registrable, words }
                }
            };
        }
        Ok(match self {
            Self::Private { words, .. } => words.as_mut_ptr().cast(),
            Self::Shared(region) => region.mapping().start(),
        })
    }
}

/// The error for a rank that was refused `bytes` of memory.
#[cold]
pub fn lack_of_memory(bytes: usize, purpose: &str, error: io::Error, state: &State) -> Error {
    Error::system(format_args!("allocate {bytes} bytes for {purpose}"), error).on_rank(state.rank)
}

/// Whether a rank that goes through `bytes` of memory, as its neighbours do too, had better write past the cache.
pub fn outgrows_cache(bytes: usize, state: &State) -> bool {
    /// A virtual machine is told of a whole cache, of which other machines use most.
    const LARGEST_SHARE: usize = 16 << 20;
    bytes >= (ignis_os::cpu::caches().shared / state.topology.largest_domain).min(LARGEST_SHARE)
}
