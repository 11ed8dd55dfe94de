//! Each RDMA provider's adapters, in brief, and the cards that collectives use. `ignis rdma` has their capabilities.

use ignis::raw::CardReport;
use ignis::rdma::{AdapterInfo, Provider};
use serde_json::{Value, json};

use super::{Facts, availability};
use crate::rdma::adapters::describe;

pub fn facts() -> Facts {
    let providers = Provider::ALL.iter().map(|&provider| (provider.name(), describe(provider, in_brief)));
    providers.chain([("cards", cards())]).collect()
}

fn cards() -> Value {
    let (cards, lack) = match ignis::dynamic::Options::default().rdma_cards() {
        Ok(found) => found,
        failed => return availability(failed),
    };
    let mut facts = availability(lack.map_or(Ok(()), Err));
    facts["adapters"] = cards.iter().map(|card| (card.name.clone(), use_of(card))).collect();
    facts
}

fn use_of(card: &CardReport) -> Value {
    let port = card.info.as_ref().map(|info| info.port).unwrap_or_default();
    let gigabits = port.megabits.map(|megabits| f64::from(megabits) / 1000.0);
    json!({
        "used": card.passed_over.is_none(),
        "passed_over": card.passed_over,
        "gigabits": gigabits,
        "numa_node": port.numa_node,
    })
}

fn in_brief(adapter: &AdapterInfo) -> Value {
    json!({ "addresses": adapter.addresses, "hardware": adapter.is_hardware })
}
