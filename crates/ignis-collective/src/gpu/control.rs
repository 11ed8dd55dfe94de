//! The pinned memory through which a stream and the proxy thread signal each other.
//!
//! A call is queued whole, as numbered stages that wait on two counters in pinned memory:
//!
//! ```text
//! begin       write done = begin
//! each step   wait for go >= n;  run the kernel on ring[n];  write done = n
//! end         wait for go >= end
//! ```
//!
//! The proxy fills `ring[n]` and raises `go`. A step that it never fills does nothing, so raising `go` to
//! `end` releases the stream at any point. The waits are the driver's own: no kernel spins.

use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use ignis_cuda::step::{self, Step as KernelStep};
use ignis_cuda::sys::{CU_STREAM_WAIT_VALUE_GEQ, CU_STREAM_WRITE_VALUE_DEFAULT};
use ignis_memory::Result;
use ignis_memory::cuda::{Device, HostBlock, Stream};

use super::cache::MemoryCache;

/// How many kernel steps the proxy may be ahead of the GPU.
pub(super) const RING: u64 = 64;

pub(super) static CACHE: MemoryCache<HostBlock> = MemoryCache::new();

#[repr(C)]
struct Header {
    go: Counter,
    done: Counter,
    ring: [Entry; RING as usize],
}

#[repr(C, align(128))]
struct Counter(AtomicU32);

#[repr(C)]
struct Entry {
    step: KernelStep,
    /// Where a step finds a factor that was given by value.
    factor: [u8; 8],
}

/// A place in pinned memory, as the host and the GPU each address it.
#[derive(Clone, Copy, Debug)]
pub(super) struct PinnedAddress {
    pub host: usize,
    pub device: u64,
}

impl PinnedAddress {
    pub fn at(self, offset: usize) -> Self {
        Self { host: self.host + offset, device: self.device + offset as u64 }
    }
}

/// Pinned memory that holds a `Header`, followed by the staging area.
pub(super) struct ControlBlock {
    pub device: Device,
    /// Only `drop` takes this.
    block: Option<HostBlock>,
    bytes: usize,
    start: PinnedAddress,
    kernel: usize,
    multiprocessors: u32,
}

impl ControlBlock {
    /// Loading the kernel for the first time may wait for the GPU.
    pub fn new(device: Device, staging_bytes: usize) -> Result<Self> {
        let (bytes, kernel) = (size_of::<Header>() + staging_bytes, device.kernel()? as usize);
        let block = CACHE.take(device, bytes).map_or_else(|| HostBlock::new(device, bytes), Ok)?;
        // SAFETY: the block starts with room for a header, and nothing else is using it.
        unsafe { block.start().write_bytes(0, size_of::<Header>()) };
        let start = PinnedAddress { host: block.start() as usize, device: block.device_address()? };
        let multiprocessors = device.info()?.multiprocessors;
        Ok(Self { device, block: Some(block), bytes, start, kernel, multiprocessors })
    }

    pub fn staging(&self) -> PinnedAddress {
        self.start.at(size_of::<Header>())
    }

    fn entry(&self, number: u64) -> PinnedAddress {
        self.start.at(offset_of!(Header, ring) + (number % RING) as usize * size_of::<Entry>())
    }

    fn counter(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: the counters are aligned, live as long as the block, and are only accessed whole.
        unsafe { AtomicU32::from_ptr(self.start.at(offset).host as *mut u32) }
    }

    /// Whether the stream has passed this stage. Counters wrap, as the driver's comparison does.
    pub fn has_passed(&self, number: u64) -> bool {
        self.counter(offset_of!(Header, done)).load(Acquire).wrapping_sub(number as u32) as i32 >= 0
    }

    /// Lets the stream run up to and including this stage.
    pub fn release(&self, number: u64) {
        self.counter(offset_of!(Header, go)).store(number as u32, Release);
    }

    /// Says what stage `number` does, and releases it. `make` is given the device address of `factor`.
    ///
    /// # Safety
    /// Only the proxy calls this, once the stream has passed the last step that used this entry. The
    /// memory that the step names stays valid until the stream has passed `number`.
    pub unsafe fn fill(&self, number: u64, factor: [u8; 8], make: impl FnOnce(u64) -> KernelStep) {
        let entry = self.entry(number);
        let mut step = make(entry.at(offset_of!(Entry, factor)).device);
        step.number = number;
        // SAFETY: the entry lies in the block, only the proxy writes it, and the GPU has finished reading it.
        unsafe { (entry.host as *mut Entry).write(Entry { step, factor }) };
        self.release(number);
    }

    /// Queues a write that tells the proxy that the stream has reached this stage.
    pub fn queue_mark(&self, stream: &Stream, number: u64) -> Result<()> {
        let (done, flags) = (self.start.at(offset_of!(Header, done)).device, CU_STREAM_WRITE_VALUE_DEFAULT);
        // SAFETY: `done` lies in the block, which `Enqueuer::stop` keeps until the stream has passed it.
        unsafe { self.device.enter()?.cuStreamWriteValue32(stream.as_raw(), done, number as u32, flags)? };
        Ok(())
    }

    /// Queues a wait for this stage's release.
    pub fn queue_wait(&self, stream: &Stream, number: u64) -> Result<()> {
        let (go, flags) = (self.start.at(offset_of!(Header, go)).device, CU_STREAM_WAIT_VALUE_GEQ);
        // SAFETY: `go` lies in the block, which `Enqueuer::stop` keeps until the stream has passed it.
        unsafe { self.device.enter()?.cuStreamWaitValue32(stream.as_raw(), go, number as u32, flags)? };
        Ok(())
    }

    /// Queues one kernel step, with enough threads for `bytes` bytes.
    pub fn queue_step(&self, stream: &Stream, mut number: u64, bytes: usize) -> Result<()> {
        let driver = self.device.enter()?;
        self.queue_wait(stream, number)?;
        let (mut entry, blocks) = (self.entry(number).device, step::blocks(bytes, self.multiprocessors));
        let mut arguments = [(&raw mut entry).cast(), (&raw mut number).cast()];
        let (kernel, arguments, extra) = (self.kernel as _, arguments.as_mut_ptr(), ptr::null_mut());
        let (threads, raw) = (step::THREADS, stream.as_raw());
        // SAFETY: these are the kernel's two arguments, and the kernel touches only what `fill` tells it to.
        unsafe { driver.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, raw, arguments, extra)? };
        self.queue_mark(stream, number)
    }
}

impl Drop for ControlBlock {
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            CACHE.keep(self.device, self.bytes, block);
        }
    }
}
