//! Keeps `fork` from separating this process from the pages that a card has pinned.
//!
//! On an old kernel libibverbs must be told to withhold pinned pages from children, since the card's own
//! queues are such pages. It withholds whole pages, so a child would lose whatever lies beside a registered
//! `Vec` on the heap. That is undone here, and the region is refused after a fork instead.

#![forbid(unsafe_code)]

use std::ffi::c_int;

use crate::memory::Backing;

/// The answers of `ibv_is_fork_initialized`, other than "disabled".
const IBV_FORK_ENABLED: c_int = 1;
const IBV_FORK_UNNEEDED: c_int = 2;

/// What protects pinned pages in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// The kernel copies them, or the program has itself asked libibverbs to withhold them.
    Full,
    /// The kernel copies all but huge pages.
    OrdinaryPages,
    /// libibverbs withholds them because we asked.
    Withheld,
    /// The program had used verbs before we could ask.
    None,
}

impl Protection {
    /// `state` is what `ibv_is_fork_initialized` said, and `initialize` is `ibv_fork_init`.
    pub fn arrange(state: Option<c_int>, kernel: (u32, u32), initialize: impl FnOnce() -> bool) -> Self {
        match state {
            Some(IBV_FORK_ENABLED | IBV_FORK_UNNEEDED) => Self::Full,
            // Kernels copied pinned pages for some releases before they could report it.
            _ if kernel >= (5, 12) => Self::Full,
            _ if kernel >= (5, 9) => Self::OrdinaryPages,
            _ if initialize() => Self::Withheld,
            _ => Self::None,
        }
    }

    /// Whether a card still sees this process's memory after a fork.
    pub fn covers(self, backing: Backing) -> bool {
        match self {
            Self::Full => true,
            Self::OrdinaryPages => backing != Backing::Unknown,
            Self::Withheld => matches!(backing, Backing::Unforked | Backing::Shared | Backing::OwnPages),
            Self::None => matches!(backing, Backing::Unforked | Backing::Shared),
        }
    }
}

/// Stands in for `ibv_is_fork_initialized` before rdma-core 35, by the variables that libibverbs reads.
pub fn state_by_environment() -> Option<c_int> {
    let is_set = |name| std::env::var_os(name).is_some();
    (is_set("RDMAV_FORK_SAFE") || is_set("IBV_FORK_SAFE")).then_some(IBV_FORK_ENABLED)
}

#[test]
fn only_an_old_kernel_has_pages_withheld_and_heap_memory_is_then_not_trusted() {
    let all = [Backing::Unforked, Backing::Shared, Backing::OwnPages, Backing::Heap, Backing::Unknown];
    for (state, kernel, initialized, covered) in [
        (Some(IBV_FORK_UNNEEDED), (4, 18), None, 5),
        (Some(IBV_FORK_ENABLED), (5, 4), None, 5),
        (None, (5, 15), None, 5),
        (Some(0), (5, 10), None, 4),
        (Some(0), (5, 8), Some(true), 3),
        (None, (4, 19), Some(true), 3),
        (Some(0), (5, 4), Some(false), 2),
    ] {
        let protection = Protection::arrange(state, kernel, || initialized.expect("there is no need"));
        let expected: [bool; 5] = std::array::from_fn(|index| index < covered);
        assert_eq!(all.map(|backing| protection.covers(backing)), expected, "{state:?} on {kernel:?}");
    }
}
