//! New communicators from old: split, shrink and grow.

use crate::base::Interrupted;
use crate::runtime::Survivors;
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
        self.split_interruptibly(color.into(), key, None)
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
        self.shrink_interruptibly(&options, None)
    }

    /// Makes a communicator of `size` ranks: these, with the same numbers, and newcomers that
    /// [`join`](Self::join) with the same id and the numbers that follow.
    ///
    /// Every rank calls it, and at least one gives the id. It counts as one collective, and this
    /// communicator stays usable.
    pub fn grow(&mut self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        self.grow_interruptibly(id, size, None)
    }

    #[doc(hidden)]
    pub fn split_interruptibly(
        &self,
        color: Option<u64>,
        key: i64,
        interrupted: Interrupted<'_>,
    ) -> Result<Option<Self>> {
        Ok(self.host.split(color, key, interrupted)?.map(Self::new))
    }

    #[doc(hidden)]
    pub fn shrink_interruptibly(
        &self,
        options: &ShrinkOptions,
        interrupted: Interrupted<'_>,
    ) -> Result<Shrunk> {
        let Survivors { communicator, new_ranks, completed_calls } =
            self.host.shrink(options, interrupted)?;
        Ok(Shrunk { communicator: Self::new(communicator), new_ranks, completed_calls })
    }

    #[doc(hidden)]
    pub fn grow_interruptibly(
        &self,
        id: Option<&UniqueId>,
        size: usize,
        interrupted: Interrupted<'_>,
    ) -> Result<Self> {
        self.host.grow(id, size, interrupted).map(Self::new)
    }
}
