//! Registered memory, and the two ways to name a part of it.
//!
//! A region that no peer can reach lends out [`Buffer`]s: each is the only holder of its bytes, so
//! it can be a slice. A region that peers can reach gives [`Span`]s, which are never slices.

mod buffer;
mod foreign;
mod gpu;
mod leases;
mod region;
mod remote;
mod source;

use std::ops::{BitOr, Bound, Range, RangeBounds};

pub use buffer::{Buffer, Buffers, Span};
pub use foreign::ForeignRegion;
pub use gpu::DeviceRegion;
pub use region::MemoryRegion;
pub use remote::RemoteRegion;
pub(crate) use source::sealed::Backing;
pub use source::{Memory, RawMemory, UnforkedMemory};

use crate::{Error, Result};

/// What peers may do with a region. Combine rights with `|`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// Peers may do nothing. Every region can be posted locally, as a source or a destination.
    pub const LOCAL: Self = Self(0);
    /// A peer that has the token may read.
    pub const REMOTE_READ: Self = Self(1);
    /// A peer that has the token may write.
    pub const REMOTE_WRITE: Self = Self(2);
    /// A peer that has the token may use atomics. Needs [`atomics`](crate::Capabilities::atomics).
    pub const REMOTE_ATOMIC: Self = Self(4);

    /// Tells a provider that the adapter only reads the memory.
    pub(crate) const NO_LOCAL_WRITE: Self = Self(8);
    /// Lets a card reorder its accesses to the memory, if it can. A completion still orders all that came before it.
    #[doc(hidden)]
    pub const RELAXED_ORDERING: Self = Self(16);

    /// Whether all of `other` is allowed.
    pub fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The byte offsets that `range` means in something of `size` bytes.
fn resolve(range: impl RangeBounds<usize>, size: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&start) => start as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => size as u128,
    };
    if start <= end && end <= size as u128 {
        return Ok(start as usize..end as usize);
    }
    Err(Error::invalid(format!("bytes {start}..{end} are not a part of a region of {size} bytes")))
}
