//! The driver's entry points.
#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;

use libloading::Library;

use crate::DriverError;
use crate::sys::*;

/// One function as we declare it, for the comparison with `cuda.h`.
#[derive(Debug)]
pub struct EntryPoint {
    /// The function's name in the header.
    pub name: &'static str,
    /// The symbol that the header maps that name to.
    pub symbol: &'static str,
    /// The Rust type and size of each parameter.
    pub parameters: &'static [(&'static str, usize)],
}

macro_rules! entry_points {
    ($($name:ident $($suffix:literal)? ($($argument:ident: $type:ty),*);)*) => {
        /// The loaded driver. Each method calls the function of that name.
        #[derive(Debug)]
        pub struct Driver {
            $($name: Option<unsafe extern "system" fn($($type),*) -> CUresult>,)*
        }

        impl Driver {
            /// # Safety
            /// `library` is a CUDA driver.
            pub(crate) unsafe fn resolve(library: &'static Library) -> Self {
                Self {
                    // SAFETY: a test compares each signature with cuda.h, and the library stays loaded.
                    $($name: unsafe { library.get(concat!(stringify!($name) $(, $suffix)?).as_bytes()) }
                        .ok()
                        .map(|symbol| *symbol),)*
                }
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`.\n\n# Safety\nAs `cuda.h` says of it.")]
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<(), DriverError> {
                    let function = self.$name.ok_or_else(|| missing(stringify!($name)))?;
                    // SAFETY: the symbol has this signature, and the caller passes arguments that `cuda.h`
                    // allows.
                    self.check(stringify!($name), unsafe { function($($argument),*) })
                }
            )*
        }

        /// Every function that Ignis may call.
        pub const ENTRY_POINTS: &[EntryPoint] = &[$(EntryPoint {
            name: stringify!($name),
            symbol: concat!(stringify!($name) $(, $suffix)?),
            parameters: &[$((stringify!($type), size_of::<$type>())),*],
        }),*];
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuGetErrorName(code: CUresult, text: *mut *const c_char);
    cuGetErrorString(code: CUresult, text: *mut *const c_char);

    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDeviceGetName(name: *mut c_char, length: c_int, device: CUdevice);
    cuDeviceGetUuid "_v2"(uuid: *mut CUuuid, device: CUdevice);
    cuDeviceTotalMem "_v2"(bytes: *mut usize, device: CUdevice);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: CUdevice);
    cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    cuDevicePrimaryCtxGetState(device: CUdevice, flags: *mut c_uint, active: *mut c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);

    cuCtxPushCurrent "_v2"(context: CUcontext);
    cuCtxPopCurrent "_v2"(context: *mut CUcontext);
    cuCtxGetCurrent(context: *mut CUcontext);
    cuCtxGetDevice(device: *mut CUdevice);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);

    cuMemAlloc "_v2"(address: *mut CUdeviceptr, bytes: usize);
    cuMemFree "_v2"(address: CUdeviceptr);
    cuMemGetAddressRange "_v2"(base: *mut CUdeviceptr, bytes: *mut usize, address: CUdeviceptr);
    cuPointerGetAttributes(count: c_uint, attributes: *mut c_uint, values: *mut *mut c_void, address: CUdeviceptr);
    cuPointerGetAttribute(value: *mut c_void, attribute: c_uint, address: CUdeviceptr);
    cuMemHostAlloc(pointer: *mut *mut c_void, bytes: usize, flags: c_uint);
    cuMemFreeHost(pointer: *mut c_void);
    cuMemHostRegister "_v2"(pointer: *mut c_void, bytes: usize, flags: c_uint);
    cuMemHostUnregister(pointer: *mut c_void);
    cuMemHostGetDevicePointer "_v2"(address: *mut CUdeviceptr, pointer: *mut c_void, flags: c_uint);
    cuMemcpyHtoDAsync "_v2"(to: CUdeviceptr, from: *const c_void, bytes: usize, stream: CUstream);
    cuMemcpyDtoHAsync "_v2"(to: *mut c_void, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemcpyDtoDAsync "_v2"(to: CUdeviceptr, from: CUdeviceptr, bytes: usize, stream: CUstream);
    cuMemsetD8Async(to: CUdeviceptr, value: u8, bytes: usize, stream: CUstream);

    cuMemGetAllocationGranularity(bytes: *mut usize, properties: *const CUmemAllocationProp, option: c_uint);
    cuMemCreate(handle: *mut CUmemGenericAllocationHandle, bytes: usize, properties: *const CUmemAllocationProp, flags: u64);
    cuMemRelease(handle: CUmemGenericAllocationHandle);
    cuMemAddressReserve(address: *mut CUdeviceptr, bytes: usize, alignment: usize, wanted: CUdeviceptr, flags: u64);
    cuMemAddressFree(address: CUdeviceptr, bytes: usize);
    cuMemMap(address: CUdeviceptr, bytes: usize, offset: usize, handle: CUmemGenericAllocationHandle, flags: u64);
    cuMemUnmap(address: CUdeviceptr, bytes: usize);
    cuMemSetAccess(address: CUdeviceptr, bytes: usize, access: *const CUmemAccessDesc, count: usize);
    cuMemExportToShareableHandle(shareable: *mut c_void, handle: CUmemGenericAllocationHandle, kind: c_uint, flags: u64);
    cuMemImportFromShareableHandle(handle: *mut CUmemGenericAllocationHandle, shareable: *mut c_void, kind: c_uint);
    cuMemGetHandleForAddressRange(handle: *mut c_void, address: CUdeviceptr, bytes: usize, kind: c_uint, flags: u64);
    cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint);

    cuIpcGetMemHandle(handle: *mut CUipcMemHandle, address: CUdeviceptr);
    cuIpcOpenMemHandle "_v2"(address: *mut CUdeviceptr, handle: CUipcMemHandle, flags: c_uint);
    cuIpcCloseMemHandle(address: CUdeviceptr);
    cuIpcGetEventHandle(handle: *mut CUipcEventHandle, event: CUevent);
    cuIpcOpenEventHandle(event: *mut CUevent, handle: CUipcEventHandle);

    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy "_v2"(stream: CUstream);
    cuStreamQuery(stream: CUstream);
    cuStreamSynchronize(stream: CUstream);
    cuStreamGetCtx(stream: CUstream, context: *mut CUcontext);
    cuStreamIsCapturing(stream: CUstream, status: *mut c_uint);
    cuStreamBeginCapture "_v2"(stream: CUstream, mode: c_uint);
    cuStreamEndCapture(stream: CUstream, graph: *mut *mut c_void);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_uint);
    cuStreamGetCaptureInfo "_v2"(
        stream: CUstream,
        status: *mut c_uint,
        id: *mut u64,
        graph: *mut CUgraph,
        dependencies: *mut *const c_void,
        count: *mut usize
    );
    cuStreamGetId(stream: CUstream, id: *mut u64);
    cuStreamBatchMemOp "_v2"(stream: CUstream, count: c_uint, operations: *mut CUstreamBatchMemOpParams, flags: c_uint);
    cuLaunchHostFunc(stream: CUstream, function: CUhostFn, argument: *mut c_void);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuStreamWaitValue32 "_v2"(stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);
    cuStreamWriteValue32 "_v2"(stream: CUstream, address: CUdeviceptr, value: u32, flags: c_uint);

    cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    cuGraphExecDestroy(executable: CUgraphExec);
    cuGraphDestroy(graph: CUgraph);
    cuUserObjectCreate(object: *mut CUuserObject, argument: *mut c_void, destroy: CUhostFn, references: c_uint, flags: c_uint);
    cuUserObjectRelease(object: CUuserObject, count: c_uint);
    cuGraphRetainUserObject(graph: CUgraph, object: CUuserObject, count: c_uint, flags: c_uint);

    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy "_v2"(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventQuery(event: CUevent);
    cuEventSynchronize(event: CUevent);

    cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint,
        shared_bytes: c_uint,
        stream: CUstream,
        parameters: *mut *mut c_void,
        extra: *mut *mut c_void
    );
}

impl Driver {
    fn check(&self, call: &'static str, code: CUresult) -> Result<(), DriverError> {
        if code == CUDA_SUCCESS {
            return Ok(());
        }
        let ask = |function: Option<unsafe extern "system" fn(CUresult, *mut *const c_char) -> CUresult>| {
            let mut text = ptr::null();
            // SAFETY: both functions store a static C string, or null for a code that they do not know.
            unsafe {
                function?(code, &mut text);
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
            }
        };
        Err(DriverError {
            call,
            code,
            name: ask(self.cuGetErrorName).unwrap_or_else(|| "an unknown code".into()),
            description: ask(self.cuGetErrorString).unwrap_or_else(|| "no description".into()),
        })
    }
}

fn missing(call: &'static str) -> DriverError {
    DriverError {
        call,
        code: CUDA_ERROR_NOT_FOUND,
        name: "CUDA_ERROR_NOT_FOUND".into(),
        description: "the driver has no such function; update the NVIDIA driver".into(),
    }
}
