//! This test has its own process, because it lowers the process's limit.
#![cfg(target_os = "linux")]

use ignis_rdma::{Access, Adapter, ErrorKind, Provider};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

#[test]
#[ignore = "needs a verbs adapter"]
fn a_low_limit_is_explained() {
    let adapter = Adapter::builder().provider(Provider::Verbs).open().unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    setrlimit(Resource::Memlock, Rlimit { current: Some(65536), maximum: Some(65536) }).unwrap();

    let refused = adapter.register_memory(vec![0u8; 16 << 20], Access::LOCAL).unwrap_err();
    assert_eq!((refused.kind(), refused.value.len()), (ErrorKind::LockedMemoryLimit, 16 << 20));
    for part in ["16777216", "65536", "ulimit -l"] {
        assert!(refused.to_string().contains(part), "{refused}");
    }
    adapter.register_memory(vec![0u8; 4096], Access::LOCAL).unwrap();
}
