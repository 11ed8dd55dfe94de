//! Devices and their contexts. Each device has only its primary context, which is never destroyed.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use ignis_cuda::sys::*;

use crate::machine::{MACHINE, MEMORY_BYTES, MOST_DEVICES, NAME};
use crate::{Out, Outcome, require, valid};

const FIRST_CONTEXT: u64 = 0x100;

static INITIALISED: AtomicBool = AtomicBool::new(false);
/// A bit for each device whose context has been made.
static RETAINED: AtomicU32 = AtomicU32::new(0);
/// For each device, a bit per peer whose memory it has enabled.
static PEERS: [AtomicU32; MOST_DEVICES] = [const { AtomicU32::new(0) }; MOST_DEVICES];
/// For each device, the error with which a fault has ruined its context.
static FAULTS: [AtomicU32; MOST_DEVICES] = [const { AtomicU32::new(0) }; MOST_DEVICES];

thread_local!(static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

/// The device of the calling thread's context.
pub fn current() -> Outcome<usize> {
    let device = STACK.with_borrow(|stack| stack.last().copied()).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
    healthy(device).map(|()| device)
}

pub fn healthy(device: usize) -> Outcome {
    let fault = FAULTS[device].load(SeqCst);
    require(fault == CUDA_SUCCESS, fault)
}

pub fn ruin(device: usize, fault: CUresult) {
    FAULTS[device].store(fault, SeqCst);
}

pub fn has_enabled(device: usize, peer: usize) -> bool {
    PEERS[device].load(SeqCst) >> peer & 1 == 1
}

pub fn index(device: CUdevice) -> Outcome<usize> {
    crate::graph::refuse_in_callback()?;
    require(INITIALISED.load(SeqCst), CUDA_ERROR_NOT_INITIALIZED)?;
    usize::try_from(device).ok().filter(|&index| index < MACHINE.devices).ok_or(CUDA_ERROR_INVALID_DEVICE)
}

pub fn context_of(device: usize) -> u64 {
    FIRST_CONTEXT + device as u64
}

fn device_of(context: u64) -> Outcome<usize> {
    index(context.wrapping_sub(FIRST_CONTEXT) as CUdevice).map_err(|_| CUDA_ERROR_INVALID_CONTEXT)
}

fn error_name(code: CUresult) -> &'static CStr {
    match code {
        CUDA_ERROR_INVALID_VALUE => c"CUDA_ERROR_INVALID_VALUE",
        CUDA_ERROR_OUT_OF_MEMORY => c"CUDA_ERROR_OUT_OF_MEMORY",
        CUDA_ERROR_INVALID_CONTEXT => c"CUDA_ERROR_INVALID_CONTEXT",
        CUDA_ERROR_INVALID_HANDLE => c"CUDA_ERROR_INVALID_HANDLE",
        CUDA_ERROR_ILLEGAL_ADDRESS => c"CUDA_ERROR_ILLEGAL_ADDRESS",
        CUDA_ERROR_NOT_SUPPORTED => c"CUDA_ERROR_NOT_SUPPORTED",
        _ => c"a CUDA error",
    }
}

exports! {
    fn cuInit(flags: u32) {
        valid(flags == 0)?;
        require(MACHINE.init_result == CUDA_SUCCESS, MACHINE.init_result)?;
        require(MACHINE.devices > 0, CUDA_ERROR_NO_DEVICE)?;
        INITIALISED.store(true, SeqCst);
        Ok(())
    }

    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(MACHINE.version)
    }

    fn cuGetErrorName(code: CUresult, text: Out<*const c_char>) {
        text.set(error_name(code).as_ptr())
    }

    fn cuGetErrorString(_code: CUresult, text: Out<*const c_char>) {
        text.set(c"refused by the stand-in driver".as_ptr())
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        index(0)?;
        count.set(MACHINE.devices as i32)
    }

    fn cuDeviceGet(device: Out<CUdevice>, ordinal: i32) {
        device.set(index(ordinal)? as CUdevice)
    }

    fn cuDeviceGetName(name: *mut u8, length: i32, device: CUdevice) {
        index(device)?;
        valid(length as usize > NAME.len())?;
        NAME.bytes().chain([0]).enumerate().try_for_each(|(at, byte)| Out(name.wrapping_add(at)).set(byte))
    }

    fn cuDeviceGetUuid_v2(uuid: Out<CUuuid>, device: CUdevice) {
        uuid.set(CUuuid { bytes: [0xa0 + index(device)? as u8; 16] })
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: CUdevice) {
        index(device)?;
        bytes.set(MEMORY_BYTES)
    }

    fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: CUdevice) {
        index(device)?;
        let vmm = MACHINE.vmm;
        value.set(match attribute {
            CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT => MACHINE.multiprocessors as i32,
            CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT => MACHINE.watchdog.into(),
            CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING => 1,
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR => 6,
            CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED => vmm.into(),
            CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED => (vmm && cfg!(unix)).into(),
            CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_WIN32_HANDLE_SUPPORTED => (vmm && cfg!(windows)).into(),
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED => (vmm && MACHINE.rdma).into(),
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS => MACHINE.rdma.into(),
            CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED => (MACHINE.rdma && cfg!(unix)).into(),
            CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED => MACHINE.ipc.into(),
            1..=147 => 0,
            _ => return Err(CUDA_ERROR_INVALID_VALUE),
        })
    }

    fn cuDeviceCanAccessPeer(can: Out<i32>, device: CUdevice, peer: CUdevice) {
        can.set((device != peer && MACHINE.reaches(index(device)?, index(peer)?)).into())
    }

    fn cuDevicePrimaryCtxGetState(device: CUdevice, flags: Out<u32>, active: Out<i32>) {
        flags.set(0).and(active.set((RETAINED.load(SeqCst) >> index(device)? & 1) as i32))
    }

    fn cuDevicePrimaryCtxRetain(context: Out<u64>, device: CUdevice) {
        RETAINED.fetch_or(1 << index(device)?, SeqCst);
        context.set(context_of(index(device)?))
    }

    fn cuDevicePrimaryCtxRelease_v2(device: CUdevice) {
        index(device).map(drop)
    }

    fn cuCtxPushCurrent_v2(context: u64) {
        let device = device_of(context)?;
        STACK.with_borrow_mut(|stack| stack.push(device));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<u64>) {
        let device = STACK.with_borrow_mut(Vec::pop).ok_or(CUDA_ERROR_INVALID_CONTEXT)?;
        if context.0.is_null() { Ok(()) } else { context.set(context_of(device)) }
    }

    fn cuCtxSetCurrent(context: u64) {
        let device = (context != 0).then(|| device_of(context)).transpose()?;
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend(device);
        });
        Ok(())
    }

    fn cuCtxGetCurrent(context: Out<u64>) {
        index(0)?;
        context.set(STACK.with_borrow(|stack| stack.last().copied()).map_or(0, context_of))
    }

    fn cuCtxGetDevice(device: Out<CUdevice>) {
        device.set(current()? as CUdevice)
    }

    fn cuCtxEnablePeerAccess(peer: u64, flags: u32) {
        let (device, peer) = (current()?, device_of(peer)?);
        valid(flags == 0)?;
        require(device != peer && MACHINE.reaches(device, peer), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)?;
        let before = PEERS[device].fetch_or(1 << peer, SeqCst);
        require(before >> peer & 1 == 0, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    }
}
