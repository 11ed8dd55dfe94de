//! What an adapter's port says of itself, by which a card is chosen.
#![forbid(unsafe_code)]

/// The default is a port that works, and of which nothing more is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortInfo {
    /// Its state, unless that is active.
    pub inactive_state: Option<&'static str>,
    /// Its rate, in megabits a second.
    pub megabits: Option<u32>,
    /// The NUMA node that the card is attached to.
    pub numa_node: Option<u32>,
    /// Whether the network is InfiniBand rather than Ethernet.
    pub is_infiniband: bool,
    /// Whether the card has no reliable connections, as with Amazon's EFA.
    pub lacks_connections: bool,
}
