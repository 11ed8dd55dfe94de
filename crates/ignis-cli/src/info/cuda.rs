//! The CUDA driver and its GPUs.

use ignis::cuda::{self, Allocation, Device, DeviceBuffer, Stream};
use ignis::memory::Result;
use ignis::rdma::{Access, Adapter, AdapterInfo, Provider};
use serde_json::{Value, json};

use super::{Facts, availability};

pub fn facts() -> Facts {
    let (version, devices) = match cuda::driver_version().and_then(|version| Ok((version, Device::all()?))) {
        Ok(found) => found,
        Err(error) => {
            let reason = cuda::load_error().unwrap_or(error.to_string());
            return vec![("driver", availability(Err::<(), _>(reason)))];
        }
    };
    let gpus = devices
        .iter()
        .map(|&device| describe(device, &devices).unwrap_or_else(|error| availability(Err::<(), _>(error))));
    vec![
        ("driver", json!({ "available": true, "cuda_version": format!("{}.{}", version.0, version.1) })),
        ("between_hosts", json!("staged through pinned memory")),
        ("gpus", gpus.collect()),
    ]
}

fn describe(device: Device, all: &[Device]) -> Result<Value> {
    let info = device.info()?;
    let peers = all.iter().filter(|&&peer| peer != device && device.can_access(peer).unwrap_or(false));
    let handle = if cfg!(windows) { "win32" } else { "descriptor" };
    Ok(json!({
        "name": info.name,
        "memory_bytes": info.memory_bytes,
        "compute_capability": format!("{}.{}", info.compute_capability.0, info.compute_capability.1),
        "vmm": info.vmm,
        "vmm_handle": info.shareable_handles.then_some(handle),
        "legacy_ipc": info.legacy_ipc,
        "rdma_capable": info.rdma_capable,
        "dma_buf": info.dma_buf,
        "rdma_registration": registrations(device),
        "peer_access": peers.map(|peer| peer.ordinal()).collect::<Vec<_>>(),
    }))
}

/// Whether each adapter takes the GPU's memory, found by trying. The software provider's are all alike.
fn registrations(device: Device) -> Value {
    let adapters = Provider::ALL.iter().flat_map(|provider| {
        let most = if *provider == Provider::Soft { 1 } else { usize::MAX };
        provider.adapters().unwrap_or_default().into_iter().filter(|it| !it.addresses.is_empty()).take(most)
    });
    adapters.map(|it| (format!("{} {}", it.provider, it.name), availability(register(device, &it)))).collect()
}

fn register(device: Device, adapter: &AdapterInfo) -> crate::Result<()> {
    let adapter = Adapter::builder().provider(adapter.provider).address(adapter.addresses[0]).open()?;
    let buffer = DeviceBuffer::<u8>::allocate(&Stream::new(device)?, 4096, Allocation::RdmaCapable)?;
    adapter.register_device_memory(buffer, Access::LOCAL).map_err(|refused| refused.error)?;
    Ok(())
}
