//! Reads a port's state and speed, and its card's NUMA node.

#![forbid(unsafe_code)]

use super::abi::{self, PortAttr};
use crate::PortInfo;

const AMAZON: u32 = 0x1d0f;

pub fn describe(name: &str, vendor: u32, transport: i32, port: &PortAttr) -> PortInfo {
    // The file holds -1 on a host with one node.
    let node = std::fs::read_to_string(format!("/sys/class/infiniband/{name}/device/numa_node"));
    PortInfo {
        inactive_state: match port.state {
            abi::IBV_PORT_ACTIVE | abi::IBV_PORT_ACTIVE_DEFER => None,
            abi::IBV_PORT_INIT | abi::IBV_PORT_ARMED => Some("waiting for a subnet manager"),
            _ => Some("down"),
        },
        megabits: megabits(port.active_width, port.active_speed),
        numa_node: node.ok().and_then(|text| text.trim().parse().ok()),
        is_infiniband: port.link_layer == abi::IBV_LINK_LAYER_INFINIBAND,
        lacks_connections: vendor == AMAZON
            || ![abi::IBV_TRANSPORT_IB, abi::IBV_TRANSPORT_IWARP].contains(&transport),
    }
}

/// Each of the two codes has one bit set.
fn megabits(width: u8, speed: u8) -> Option<u32> {
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const LANE_MEGABITS: [u32; 8] = [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000];
    Some(LANES.get(width.trailing_zeros() as usize)? * LANE_MEGABITS.get(speed.trailing_zeros() as usize)?)
}

#[test]
fn a_rate_is_the_lanes_times_their_speed() {
    let rates = [(2, 128), (16, 64), (1, 32), (0, 32), (2, 0)].map(|(width, speed)| megabits(width, speed));
    assert_eq!(rates, [Some(400_000), Some(100_000), Some(25_000), None, None]);
}
