//! What Ignis's own fronts need beyond the public API. Not for other use: it changes without notice.

use crate::algorithm;
use crate::model::request::{Blocks, Request};
use crate::model::topology::Topology;
use crate::{DataType, Op};

pub use ignis_memory::cuda::{DeviceMemory, locate};
pub use ignis_rdma::nd;
pub use ignis_reduce::InstructionSet;

pub use crate::base::Interrupted;
pub use crate::bootstrap::Launch;
pub use crate::gpu::{DeviceCall, DeviceDriver, DeviceTuning, DeviceWork, free_device_spares};
pub use crate::model::call::{Call, Counts, Message, Region, Regions, Route};
pub use crate::model::signature::Collective;
pub use crate::net::interfaces;
pub use crate::runtime::say_goodbye;
pub use crate::runtime::{CallHandle as Started, Executor as Driver};
pub use crate::status::{CallStatus, CommunicatorStatus, Findings, RankStatus, inquire, write_trace};

/// The most ranks in one communicator.
pub const MOST_RANKS: usize = crate::base::MOST_RANKS;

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
    let topology = Topology::uniform(hosts, ranks_per_host);
    algorithm::candidates(&request, &topology).map(|(plan, time)| (plan.name().into(), time)).collect()
}
