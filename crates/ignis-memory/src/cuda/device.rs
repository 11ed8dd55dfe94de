use std::ffi::{CStr, c_void};
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::{Mutex, OnceLock};
use std::{fmt, ptr};

use ignis_cuda::sys::*;
use ignis_cuda::{Driver, Kernel, PTX};
use ignis_os::descriptors::reserve_standard;
use ignis_os::fork::{ForkSafe, Generation};

use super::driver;
use crate::{Error, Result};

/// A GPU. Its primary context is made on first use, and lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Device(&'static State);

struct State {
    driver: &'static Driver,
    generation: Generation,
    ordinal: usize,
    raw: CUdevice,
    context: OnceLock<usize>,
    kernels: OnceLock<[usize; Kernel::NAMES.len()]>,
}

/// What a [`Device`] is and can do.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// The GPU's identifier, which is the same in every process whatever `CUDA_VISIBLE_DEVICES` says.
    pub uuid: [u8; 16],
    /// The size of the GPU's memory.
    pub memory_bytes: usize,
    /// The major and minor version of the GPU's architecture.
    pub compute_capability: (u32, u32),
    /// How many streaming multiprocessors the GPU has.
    pub multiprocessors: u32,
    /// Whether the GPU has the virtual memory management (VMM) calls.
    pub vmm: bool,
    /// Whether VMM memory can be exported as this system's kind of handle: a descriptor or a Win32 handle.
    pub shareable_handles: bool,
    /// Whether the GPU has legacy IPC handles.
    pub legacy_ipc: bool,
    /// Whether VMM memory can be made RDMA-capable.
    pub rdma_capable: bool,
    /// Whether the GPU's memory can be exported as a dma-buf.
    pub dma_buf: bool,
}

fn states() -> Result<&'static [State]> {
    static STATES: ForkSafe<OnceLock<Vec<State>>> = ForkSafe::new(OnceLock::new());
    if let Some(states) = STATES.get() {
        return if states[0].generation.is_inherited() { Err(Error::Forked) } else { Ok(states) };
    }
    let (driver, generation, mut count) = (driver()?, Generation::current(), 0);
    // SAFETY: the call writes only `count`. Loading the driver found that to be at least 1.
    unsafe { driver.cuDeviceGetCount(&mut count)? };
    let state = |ordinal| {
        let (mut raw, context, kernels) = (0, OnceLock::new(), OnceLock::new());
        // SAFETY: the call writes only `raw`.
        unsafe { driver.cuDeviceGet(&mut raw, ordinal)? };
        Ok(State { driver, generation, ordinal: ordinal as usize, raw, context, kernels })
    };
    let states = (0..count).map(state).collect::<Result<_>>()?;
    Ok(STATES.get_or_init(|| states))
}

impl Device {
    /// The GPU with this ordinal, counted as CUDA counts them.
    pub fn new(ordinal: usize) -> Result<Self> {
        let states = states()?;
        states.get(ordinal).map(Self).ok_or(Error::NoSuchDevice { ordinal, count: states.len() })
    }

    /// Every GPU that this process sees: at least one.
    pub fn all() -> Result<Vec<Self>> {
        Ok(states()?.iter().map(Self).collect())
    }

    /// The GPU of the calling thread's context, as `cudaSetDevice` sets it, if it has one.
    pub fn current() -> Result<Option<Self>> {
        let (states, mut context, mut raw) = (states()?, ptr::null_mut(), 0);
        // SAFETY: each call writes only the local that it is given.
        unsafe {
            states[0].driver.cuCtxGetCurrent(&mut context)?;
            if context.is_null() {
                return Ok(None);
            }
            states[0].driver.cuCtxGetDevice(&mut raw)?;
        }
        Ok(states.iter().find(|state| state.raw == raw).map(Self))
    }

    /// Any GPU, preferring one that has a context already, since a new context takes time and GPU memory.
    pub(crate) fn any() -> Result<Self> {
        let states = states()?;
        let in_use = states.iter().find(|state| state.context.get().is_some());
        Ok(Self::current()?.unwrap_or(Self(in_use.unwrap_or(&states[0]))))
    }

    /// The GPU's number in this process.
    pub fn ordinal(self) -> usize {
        self.0.ordinal
    }

    /// What the GPU is and can do. Asking makes no context.
    pub fn info(self) -> Result<DeviceInfo> {
        let State { driver, raw, .. } = *self.0;
        let (mut name, mut uuid, mut memory_bytes) = ([0u8; 256], CUuuid::default(), 0);
        // SAFETY: each call writes only the local that it is given, and the name stays within its length.
        unsafe {
            driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, raw)?;
            driver.cuDeviceGetUuid(&mut uuid, raw)?;
            driver.cuDeviceTotalMem(&mut memory_bytes, raw)?;
        }
        let has = |attribute| self.attribute(attribute) != 0;
        let vmm = has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
        Ok(DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            uuid: uuid.bytes,
            memory_bytes,
            compute_capability: (
                self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ),
            multiprocessors: self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
            vmm,
            shareable_handles: vmm && has(super::vmm::HANDLE_SUPPORTED),
            legacy_ipc: has(CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED),
            rdma_capable: vmm && has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
            dma_buf: has(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED),
        })
    }

    /// Whether anything in the process has made the GPU's primary context, or the driver does not say.
    pub(super) fn has_primary_context(self) -> bool {
        let (mut flags, mut is_active) = (0, 0);
        // SAFETY: the call writes only the two locals.
        let asked =
            unsafe { self.0.driver.cuDevicePrimaryCtxGetState(self.0.raw, &mut flags, &mut is_active) };
        asked.is_err() || is_active != 0
    }

    /// An attribute, or 0 if the driver does not know it.
    pub(crate) fn attribute(self, attribute: u32) -> u32 {
        let mut value = 0;
        // SAFETY: the call writes only `value`.
        let known = unsafe { self.0.driver.cuDeviceGetAttribute(&mut value, attribute, self.0.raw) };
        known.map_or(0, |()| value as u32)
    }

    /// Whether the GPU's kernels can read and write `peer`'s memory. A GPU reaches its own.
    pub fn can_access(self, peer: Self) -> Result<bool> {
        let mut can = 1;
        if self != peer {
            // SAFETY: the call writes only `can`.
            unsafe { self.0.driver.cuDeviceCanAccessPeer(&mut can, self.0.raw, peer.0.raw)? };
        }
        Ok(can != 0)
    }

    /// Whether the GPU's kernels may read this address, or write it, wherever the memory lies.
    #[doc(hidden)]
    pub fn reaches(self, address: u64, write: bool) -> bool {
        let needed = if write { CU_MEM_ACCESS_FLAGS_PROT_READWRITE } else { CU_MEM_ACCESS_FLAGS_PROT_READ };
        let (mut rights, attribute) = (0u64, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS);
        // SAFETY: the attribute is no wider than its zeroed, little-endian slot.
        let ask = |driver: Entered| unsafe {
            driver.cuPointerGetAttribute((&raw mut rights).cast(), attribute, address)
        };
        matches!(self.enter().map(ask), Ok(Ok(()))) && rights as u32 & needed == needed
    }

    /// The GPU's primary context.
    #[doc(hidden)]
    pub fn context(self) -> Result<CUcontext> {
        if self.0.generation.is_inherited() {
            return Err(Error::Forked);
        }
        if let Some(&context) = self.0.context.get() {
            return Ok(context as CUcontext);
        }
        reserve_standard();
        super::usage::note_use();
        let mut context = ptr::null_mut();
        // SAFETY: the call writes only `context`. Threads that race here get the same context.
        unsafe { self.0.driver.cuDevicePrimaryCtxRetain(&mut context, self.0.raw)? };
        Ok(*self.0.context.get_or_init(|| context as usize) as CUcontext)
    }

    /// Makes the GPU's context current until the result is dropped.
    #[doc(hidden)]
    pub fn enter(self) -> Result<Entered> {
        // SAFETY: the context is never released.
        unsafe { self.0.driver.cuCtxPushCurrent(self.context()?)? };
        Ok(Entered { driver: self.0.driver, this_thread: PhantomData })
    }

    /// Blocks until everything that this process has queued on the GPU has run.
    #[doc(hidden)]
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the call takes no arguments, and the context is current.
        unsafe { self.enter()?.cuCtxSynchronize()? };
        Ok(())
    }

    /// As `enter`, for a call that makes something, for which the driver may open descriptors.
    pub(crate) fn enter_to_create(self) -> Result<Entered> {
        reserve_standard();
        self.enter()
    }

    /// The step kernel.
    #[doc(hidden)]
    pub fn kernel(self) -> Result<CUfunction> {
        self.function(Kernel::Step)
    }

    /// One of the kernels. The first call loads them all, which may wait for all work on the device.
    pub(super) fn function(self, kernel: Kernel) -> Result<CUfunction> {
        if let Some(kernels) = self.0.kernels.get() {
            return Ok(kernels[kernel as usize] as CUfunction);
        }
        static LOADING: ForkSafe<Mutex<()>> = ForkSafe::new(Mutex::new(()));
        let _alone = LOADING.lock();
        if self.0.kernels.get().is_none() {
            let (driver, mut module) = (self.enter_to_create()?, ptr::null_mut());
            let mut kernels = Kernel::NAMES.map(|_| ptr::null_mut());
            // SAFETY: every string ends in a zero, and each call writes one handle.
            unsafe {
                driver.cuModuleLoadData(&mut module, PTX.as_ptr().cast())?;
                for (kernel, name) in kernels.iter_mut().zip(Kernel::NAMES) {
                    driver.cuModuleGetFunction(kernel, module, name.as_ptr())?;
                }
            }
            self.0.kernels.get_or_init(|| kernels.map(|kernel| kernel as usize));
        }
        self.function(kernel)
    }

    /// Whether the system resets the GPU if a kernel runs for long, as Windows and X servers do.
    #[doc(hidden)]
    pub fn has_watchdog(self) -> bool {
        self.attribute(CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT) != 0
    }

    /// The address at which the GPU's kernels reach this byte of pinned host memory.
    #[doc(hidden)]
    pub fn address_of_pinned(self, pointer: *const u8) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the driver only looks the pointer up, and writes only `address`.
        unsafe { self.enter()?.cuMemHostGetDevicePointer(&mut address, pointer as _, 0)? };
        Ok(address)
    }

    pub(crate) fn unsupported(self, what: &'static str) -> Error {
        Error::Unsupported { device: self.ordinal(), what }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.ordinal() == other.ordinal()
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Device({})", self.ordinal())
    }
}

/// The driver, with a device's context current.
pub struct Entered {
    driver: &'static Driver,
    this_thread: PhantomData<*const ()>,
}

impl Deref for Entered {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: the call pops the context that `enter` pushed on this thread.
        let _ = unsafe { self.driver.cuCtxPopCurrent(&mut ptr::null_mut()) };
    }
}

/// Where an address lies in memory that the driver knows.
#[derive(Debug, Clone, Copy)]
pub struct Located {
    /// The GPU that holds the address.
    pub device: Device,
    /// Whether the address is in managed memory, which every GPU reaches.
    pub managed: bool,
    /// Whether the address is in pinned host memory.
    pub pinned: bool,
}

/// Tells device addresses from host addresses, pinned or not. Without a driver all are the host's.
pub fn locate(address: u64) -> Option<Located> {
    describe(address).filter(|found| !found.pinned)
}

/// As [`locate`], but it finds pinned host memory too.
pub fn describe(address: u64) -> Option<Located> {
    let driver = ignis_cuda::driver().ok()?;
    let mut attributes = [
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ];
    let (states, mut values) = (states().ok()?, [0u64; 3]);
    let mut outputs = values.each_mut().map(|value| ptr::from_mut(value).cast::<c_void>());
    // SAFETY: no attribute is wider than its zeroed, little-endian slot.
    unsafe { driver.cuPointerGetAttributes(3, attributes.as_mut_ptr(), outputs.as_mut_ptr(), address).ok()? };
    let [kind, managed, ordinal] = values;
    let device = Device(states.get(ordinal as usize)?);
    let (managed, pinned) = (managed != 0, managed == 0 && kind == CU_MEMORYTYPE_HOST.into());
    (kind == CU_MEMORYTYPE_DEVICE.into() || managed || pinned).then_some(Located { device, managed, pinned })
}
