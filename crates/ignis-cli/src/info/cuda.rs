//! The CUDA driver and its GPUs.

use ignis::cuda::{self, Device};
use ignis::memory::Result;
use serde_json::{Value, json};

use super::{Facts, availability};

pub fn facts() -> Facts {
    let (version, devices) = match cuda::driver_version().and_then(|version| Ok((version, Device::all()?))) {
        Ok(found) => found,
        Err(error) => {
            return vec![(
                "driver",
                availability(Err::<(), _>(cuda::load_error().unwrap_or(error.to_string()))),
            )];
        }
    };
    let gpus = devices
        .iter()
        .map(|&device| describe(device, &devices).unwrap_or_else(|error| availability(Err::<(), _>(error))));
    vec![
        ("driver", json!({ "available": true, "cuda_version": format!("{}.{}", version.0, version.1) })),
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
        "peer_access": peers.map(|peer| peer.ordinal()).collect::<Vec<_>>(),
    }))
}
