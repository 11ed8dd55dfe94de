//! The one untyped API, which the Rust, C, Python and command bindings all use. It changes without notice.
//!
//! A binding turns its own arguments into a [`Call`] or [`Message`]s, and its own buffers into [`Region`]s.
//! Every rule that does not depend on the language is kept here.

mod communicator;
mod creation;
mod debug_build;
mod group;
mod pending;
mod published_id;

pub use communicator::{Communicator, wait_or_cancel};
pub use creation::{Options, Shrunk};
pub use group::{GroupCall, refuse_group, run_group};
pub use pending::{Pending, is_capturing, wait_any};

pub use crate::base::settings::variable;
pub use crate::base::{Interrupted, MOST_RANKS, lock};
pub use crate::gpu::{DeviceChoice, DeviceTuning, Work};
pub use crate::model::call::{Call, Counts, Region, Regions};
pub use crate::model::element::{ElementType, Family};
pub use crate::model::message::{Fit, Message, Route};
pub use crate::model::signature::Collective;
pub use crate::runtime::Payload;

impl Collective {
    /// How many blocks the input and the output hold among `size` ranks, on a rank that uses both.
    #[inline]
    pub fn blocks(self, size: usize) -> [usize; 2] {
        match self {
            Self::AllReduce | Self::Reduce | Self::Broadcast | Self::Scan | Self::ExclusiveScan => [1, 1],
            Self::AllGather | Self::Gather => [1, size],
            Self::ReduceScatter | Self::Scatter => [size, 1],
            Self::AllToAll => [size, size],
            Self::Barrier => [0, 0],
        }
    }

    /// Whether a rank's output is written, or its one buffer if the call is in place.
    pub fn writes(self, is_root: bool, in_place: bool) -> bool {
        match self {
            Self::AllReduce | Self::AllGather | Self::ReduceScatter | Self::AllToAll => true,
            Self::Scan | Self::ExclusiveScan => true,
            Self::Reduce | Self::Gather => is_root,
            Self::Broadcast | Self::Scatter => !(is_root && in_place),
            Self::Barrier => false,
        }
    }
}
pub use ignis_memory::cuda::is_unused as is_cuda_unused;
