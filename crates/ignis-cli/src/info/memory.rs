//! The kinds of host memory.

use ignis::memory::{PinnedMemory, SharedMemory};
use serde_json::json;

use super::{Facts, availability};

pub fn facts() -> Facts {
    vec![
        ("shared", availability(SharedMemory::<u8>::new(1))),
        ("pinned", availability(PinnedMemory::new(1))),
        ("lock_limit_bytes", json!(ignis_os::locked::limit())),
    ]
}
