//! Each RDMA provider's adapters, in brief. `ignis rdma` has their capabilities.

use ignis::rdma::{AdapterInfo, Provider};
use serde_json::{Value, json};

use super::Facts;
use crate::rdma::adapters::describe;

pub fn facts() -> Facts {
    Provider::ALL.iter().map(|&provider| (provider.name(), describe(provider, in_brief))).collect()
}

fn in_brief(adapter: &AdapterInfo) -> Value {
    json!({ "addresses": adapter.addresses, "hardware": adapter.is_hardware })
}
