//! This test has its own process, because it lowers the process's limit.
#![cfg(target_os = "linux")]

use ignis_memory::{Error, PinnedMemory};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

#[test]
fn a_low_limit_is_explained() {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    setrlimit(Resource::Memlock, Rlimit { current: Some(65536), maximum: Some(65536) }).unwrap();

    let error = PinnedMemory::locked(16 << 20).unwrap_err();
    assert!(matches!(error, Error::LockedMemoryLimit { .. }));
    for part in ["16777216", "65536", "ulimit -l"] {
        assert!(error.to_string().contains(part), "{error}");
    }
    // Freed memory no longer counts.
    for _ in 0..8 {
        PinnedMemory::locked(32768).unwrap();
    }
}
