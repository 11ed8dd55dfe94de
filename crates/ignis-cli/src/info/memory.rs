//! The kinds of host memory.

use ignis::memory::{PinnedMemory, SharedMemory};
use serde_json::{Value, json};

use super::{Facts, availability};

pub fn facts() -> Facts {
    vec![
        ("shared", availability(SharedMemory::<u8>::new(1))),
        ("pinned", pinned()),
        ("lock_limit_bytes", json!(ignis_os::locked::limit())),
    ]
}

fn pinned() -> Value {
    match PinnedMemory::new(1) {
        Ok(memory) => json!({ "available": true, "by": format!("{:?}", memory.pinning()).to_lowercase() }),
        failed => availability(failed),
    }
}
