//! The list of providers and adapters.

use std::io::Write;

use ignis::rdma::{AdapterInfo, Provider};
use serde_json::{Map, Value, json};

use crate::{Result, Stdout, info};

/// Describes each of a provider's adapters with `show`, or says why the provider has none.
pub fn describe(provider: Provider, show: fn(&AdapterInfo) -> Value) -> Value {
    match provider.adapters() {
        Ok(adapters) => {
            let adapters: Map<_, _> = adapters.iter().map(|it| (it.name.clone(), show(it))).collect();
            json!({ "available": true, "adapters": adapters })
        }
        Err(reason) => json!({ "available": false, "reason": reason.to_string() }),
    }
}

fn in_full(adapter: &AdapterInfo) -> Value {
    let limits = &adapter.capabilities;
    json!({
        "addresses": adapter.addresses,
        "hardware": adapter.is_hardware,
        "id": format!("{:#018x}", adapter.id),
        "vendor_id": limits.vendor_id,
        "device_id": limits.device_id,
        "max_registration_bytes": limits.max_registration_bytes,
        "max_transfer_bytes": limits.max_transfer_bytes,
        "max_sge": limits.max_sge,
        "max_read_sge": limits.max_read_sge,
        "max_send_depth": limits.max_send_depth,
        "max_receive_depth": limits.max_receive_depth,
        "max_shared_receive_depth": limits.max_shared_receive_depth,
        "max_completion_depth": limits.max_completion_depth,
        "max_inline_bytes": limits.max_inline_bytes,
        "max_inbound_reads": limits.max_inbound_reads,
        "max_outbound_reads": limits.max_outbound_reads,
        "max_connect_data": limits.max_connect_data,
        "max_reply_data": limits.max_reply_data,
        "write_with_immediate": limits.write_with_immediate,
        "atomics": limits.atomics,
    })
}

/// Lists every provider, or the one named, which then must be there.
pub fn print(only: Option<Provider>, as_json: bool) -> Result<()> {
    if let Some(provider) = only {
        provider.adapters().map_err(|reason| format!("{provider} is not available: {reason}"))?;
    }
    let providers = Provider::ALL.iter().filter(|&&provider| only.is_none_or(|only| only == provider));
    let mut providers = providers.map(|&provider| (provider.name(), describe(provider, in_full)));
    if as_json {
        return Ok(writeln!(Stdout, "{:#}", Value::from_iter(providers))?);
    }
    Ok(providers.try_for_each(|(name, value)| info::print(0, name, &value))?)
}
