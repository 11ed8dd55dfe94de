//! What Ignis's own fronts need beyond the public API. Not for other use: it changes without notice.

use crate::layout::Layout;
use crate::plan::{self, Blocks, Request};
use crate::{DataType, Op};

pub use ignis_memory::cuda::{DeviceMemory, locate};
pub use ignis_rdma::nd;
pub use ignis_reduce::InstructionSet;

pub use crate::bootstrap::{Launch, interfaces};
pub use crate::call::{Call, Counts, Message, Region, Regions, Route};
pub use crate::device::{DeviceCall, DeviceDriver, DeviceTuning, DeviceWork, free_device_spares};
pub use crate::driver::{Driver, Interrupted, Started};
pub use crate::health::say_goodbye;
pub use crate::signature::Collective;
pub use crate::status::{CallStatus, CommunicatorStatus, Findings, RankStatus, inquire, write_trace};

/// The most ranks in one communicator.
pub const MOST_RANKS: usize = crate::MOST_RANKS;

/// The algorithms for `count` f32 elements a block, each with its modelled time in microseconds.
pub fn modelled_times(
    collective: Collective,
    count: usize,
    hosts: usize,
    ranks_per_host: usize,
) -> Vec<(String, f64)> {
    let request = Request {
        collective,
        data_type: DataType::F32,
        op: Op::Sum,
        root: 0,
        blocks: Blocks::Even(count),
        in_place: false,
    };
    let layout = Layout::uniform(hosts, ranks_per_host);
    let name = |algorithm| match algorithm {
        plan::Algorithm::Islands { across, .. } => format!("{across:?}"),
        other => format!("{other:?}"),
    };
    plan::candidates(&request, &layout)
        .map(|(plan, time)| (name(plan.algorithm).to_lowercase(), time))
        .collect()
}
