//! `PinnedMemory` as a caller sees it.

use ignis_memory::{Error, PinnedMemory};

#[test]
fn starts_zeroed_and_aligned_and_keeps_what_is_written() {
    let mut memory = PinnedMemory::new(5000).unwrap();
    assert_eq!((memory.size(), memory.len(), memory.host_ptr() as usize % 4096), (5000, 5000, 0));
    assert!(memory.iter().all(|&byte| byte == 0));
    memory.write(b"end", 4997).unwrap();
    assert_eq!(memory.read(4, 4996).unwrap(), b"\0end");
    assert_eq!(memory.read(0, 5000).unwrap(), b"");
}

#[test]
fn a_range_outside_is_refused_and_changes_nothing() {
    let mut memory = PinnedMemory::new(8).unwrap();
    for offset in [6, 9, usize::MAX] {
        assert!(matches!(memory.write(b"abc", offset), Err(Error::OutOfBounds { .. })));
        assert!(matches!(memory.read(3, offset), Err(Error::OutOfBounds { .. })));
    }
    assert_eq!(*memory, [0; 8]);
}

#[test]
fn freeing_is_repeatable_and_ends_all_access() {
    let mut memory = PinnedMemory::new(8).unwrap();
    assert!(!memory.is_freed());
    memory.free();
    memory.free();
    assert!(memory.is_freed() && memory.host_ptr().is_null() && memory.is_empty());
    assert!(matches!(memory.read(1, 0), Err(Error::Freed)));
    assert!(matches!(memory.write(b"", 0), Err(Error::Freed)));
}

#[test]
fn impossible_sizes_are_refused() {
    assert!(matches!(PinnedMemory::new(0), Err(Error::Empty)));
    assert!(matches!(PinnedMemory::new(usize::MAX), Err(Error::OutOfMemory { .. })));
}

/// Windows starts a process with room to lock about 200 KiB.
#[test]
fn more_than_the_default_working_set_can_be_locked_repeatedly() {
    for _ in 0..4 {
        PinnedMemory::new(2 << 20).unwrap().fill(1);
    }
}
