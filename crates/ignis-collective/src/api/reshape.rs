//! New communicators from old: split, shrink and grow.

#![forbid(unsafe_code)]

use crate::{Communicator, Result, ShrinkOptions, UniqueId};

/// What the survivors agreed on.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shrunk {
    /// The survivors, in their old order.
    pub communicator: Communicator,
    /// For each old rank, its new rank, or `None` if it is gone.
    pub new_ranks: Vec<Option<usize>>,
    /// How many of the old communicator's collectives every survivor completed. Some may have completed more.
    pub completed_calls: u64,
}

impl Communicator {
    /// Makes a communicator of the ranks that give the same `color`, in the order of `key` and then
    /// of rank. Every rank calls it; one that gives `None` gets none. It counts as one collective.
    pub fn split(&mut self, color: impl Into<Option<u64>>, key: i64) -> Result<Option<Self>> {
        Ok(self.inner.split(color.into(), key, None)?.map(Self::new))
    }

    /// After a failure, makes a communicator of the ranks that are left. Every one of them calls it.
    ///
    /// It fails this communicator if nothing else has. It needs more than half of the ranks that are
    /// not known to have exited, so that at most one side of a partition goes on.
    pub fn shrink(&mut self) -> Result<Shrunk> {
        self.shrink_with(ShrinkOptions::default())
    }

    /// [`shrink`](Self::shrink), with options.
    pub fn shrink_with(&mut self, options: ShrinkOptions) -> Result<Shrunk> {
        let (survivors, new_ranks, completed_calls) = self.inner.shrink(&options, None)?;
        Ok(Shrunk { communicator: Self::new(survivors), new_ranks, completed_calls })
    }

    /// Makes a communicator of `size` ranks: these, with the same numbers, and newcomers that
    /// [`join`](Self::join) with the same id and the numbers that follow.
    ///
    /// Every rank calls it, and at least one gives the id. It counts as one collective, and this
    /// communicator stays usable.
    pub fn grow(&mut self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        self.inner.grow(id, size, None).map(Self::new)
    }
}
