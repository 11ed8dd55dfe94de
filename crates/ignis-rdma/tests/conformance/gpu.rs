//! GPU memory, from the stand-in CUDA driver. No adapter can really reach that, so each must refuse it.

use ignis_cuda_stand_in::harness::isolated;
use ignis_memory::cuda::{Allocation, Device, DeviceBuffer, Stream};
use ignis_rdma::{Access, Provider};

use crate::support::open;

pub fn gpu_memory_out_of_reach_is_refused_with_a_reason_and_comes_back(provider: Provider) {
    isolated("", || {
        let (adapter, stream) = (open(provider), Stream::new(Device::new(0).unwrap()).unwrap());
        let step = match provider {
            Provider::Verbs => "ibv_reg_dmabuf_mr",
            Provider::NetworkDirect => "Register",
            _ => "through the CPU",
        };
        for (allocation, reason) in [(Allocation::RdmaCapable, step), (Allocation::Shareable, "RdmaCapable")]
        {
            let buffer = DeviceBuffer::<u32>::allocate(&stream, 2, allocation).unwrap();
            let refused = adapter.register_device_memory(buffer, Access::REMOTE_WRITE).unwrap_err();
            assert!(refused.error.to_string().contains(reason), "{}", refused.error);
            assert_eq!(refused.value.to_vec(&stream).unwrap(), [0, 0]);
        }
    });
}
