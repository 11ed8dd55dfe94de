//! What Ignis's own command and tests need beyond the public API and `dynamic`. It changes without notice.

use crate::algorithm;
use crate::model::request::{Blocks, Request};
use crate::model::topology::Topology;
use crate::{DataType, Op};

pub use ignis_memory::cuda::{DeviceMemory, locate};
pub use ignis_rdma::nd;
pub use ignis_reduce::InstructionSet;

pub use crate::bootstrap::Launch;
pub use crate::dynamic::{Call, Collective, Counts, Message, Region, Regions, Route};
pub use crate::endpoint::park_endpoint_thread;
pub use crate::gpu::{DeviceCall, DeviceExecutor, free_device_caches};
pub use crate::net::interfaces;
pub use crate::runtime::{CallHandle as Started, say_goodbye};
pub use crate::status::{CallStatus, CommunicatorStatus, Findings, RankStatus, inquire, write_trace};
pub use crate::transport::{CardReport, CardTraffic, rdma_traffic};

/// The algorithms for `count` f32 elements a block, each with its modelled time in microseconds.
pub fn modelled_times(
    collective: Collective,
    count: usize,
    hosts: usize,
    ranks_per_host: usize,
) -> Vec<(String, f64)> {
    let (data_type, blocks) = (DataType::F32, Blocks::Even(count));
    let request = Request {
        collective,
        data_type,
        pair: None,
        op: Op::Sum,
        root: 0,
        blocks,
        compression: None,
        in_place: false,
    };
    let topology = Topology::uniform(hosts, ranks_per_host);
    let links = crate::transport::capabilities(&topology, std::iter::empty());
    algorithm::candidates(&request, &topology, links).map(|(plan, time)| (plan.name().into(), time)).collect()
}
