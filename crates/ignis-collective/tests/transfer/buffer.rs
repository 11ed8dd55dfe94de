//! A region of any kind of memory, behind one type.

use std::any::Any;
use std::ops::{DerefMut, Range};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ignis::Result;
use ignis::cuda::{Allocation, Device, DeviceBuffer, Pinned, Stream};
use ignis::memory::{PinnedMemory, PinnedPool, RegisteredMemory, SharedMemory};
use ignis::transfer::{
    Access, Agent, Claim, HostMemoryMut, Memory, Piece, RawMemory, Region, RemoteRegion, Taken, Transfer,
    View,
};
use ignis_cuda_stand_in::harness::eventually;

use crate::setup::Direction;

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Heap,
    Shared,
    Pinned,
    Pooled,
    Registered,
    /// Host memory that the region does not own.
    Raw,
    /// Host memory that the GPU's driver has pinned.
    DriverPinned,
    Gpu,
    ShareableGpu,
}

impl Kind {
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu | Self::ShareableGpu)
    }
}

/// Reaches bytes behind their region's back, to see what transfers do to them.
struct Raw {
    address: u64,
    stream: Option<Stream>,
}

impl Raw {
    fn get(&self, range: Range<usize>) -> Vec<u8> {
        let (mut bytes, from) = (vec![0; range.len()], self.address + range.start as u64);
        // SAFETY: the callers' ranges lie in memory that they keep, and the copy has ended before this returns.
        unsafe {
            let Some(stream) = &self.stream else {
                bytes.as_mut_ptr().copy_from(from as *const u8, bytes.len());
                return bytes;
            };
            let driver = stream.device().enter().unwrap();
            driver.cuMemcpyDtoHAsync(bytes.as_mut_ptr().cast(), from, bytes.len(), stream.as_raw()).unwrap();
            stream.synchronize().unwrap();
        }
        bytes
    }

    fn set(&self, offset: usize, bytes: &[u8]) {
        let to = self.address + offset as u64;
        // SAFETY: as in `get`.
        unsafe {
            let Some(stream) = &self.stream else {
                return (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len());
            };
            let driver = stream.device().enter().unwrap();
            driver.cuMemcpyHtoDAsync(to, bytes.as_ptr().cast(), bytes.len(), stream.as_raw()).unwrap();
            stream.synchronize().unwrap();
        }
    }
}

enum Guard<'a> {
    Viewed(View<'a, u8>),
    Taken(Taken<'a, u8>),
    /// What the bindings hold, for memory that Rust has no slices of.
    Claimed(#[allow(dead_code, reason = "dropping it ends the claim")] Claim),
}

/// Bytes that are viewed or taken back.
pub struct Held<'a> {
    guard: Guard<'a>,
    raw: &'a Raw,
    range: Range<usize>,
}

impl Held<'_> {
    pub fn get(&self) -> Vec<u8> {
        match &self.guard {
            Guard::Viewed(bytes) => bytes.to_vec(),
            Guard::Taken(bytes) => bytes.to_vec(),
            Guard::Claimed(_) => self.raw.get(self.range.clone()),
        }
    }

    pub fn set(&mut self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.range.len());
        match &mut self.guard {
            Guard::Taken(taken) => taken.copy_from_slice(bytes),
            _ => self.raw.set(self.range.start, bytes),
        }
    }
}

trait AnyRegion: Send + Sync {
    fn id(&self) -> u64;
    fn ticket(&self) -> Vec<u8>;
    fn start(&self, agent: &Agent, direction: Direction, operands: Operands<'_>) -> Result<Transfer>;
    fn hold(&self, range: Range<usize>, is_exclusive: bool) -> Result<Guard<'_>>;
    fn revoke(self: Box<Self>) -> Result<Box<dyn Any>>;
}

type Operands<'a> = (&'a RemoteRegion, Option<&'a [Piece]>, Option<&'a [u8]>);
type Hold<M> = fn(&Region<M>, Range<usize>, bool) -> Result<Guard<'_>>;

impl<M: Memory> AnyRegion for (Region<M>, Hold<M>) {
    fn id(&self) -> u64 {
        self.0.id()
    }

    fn ticket(&self) -> Vec<u8> {
        self.0.ticket()
    }

    fn start(
        &self,
        agent: &Agent,
        direction: Direction,
        (remote, pieces, note): Operands<'_>,
    ) -> Result<Transfer> {
        match direction {
            Direction::Read => agent.read(&self.0, remote, pieces, note),
            Direction::Write => agent.write(&self.0, remote, pieces, note),
        }
    }

    fn hold(&self, range: Range<usize>, is_exclusive: bool) -> Result<Guard<'_>> {
        self.1(&self.0, range, is_exclusive)
    }

    fn revoke(self: Box<Self>) -> Result<Box<dyn Any>> {
        Ok(Box::new(self.0.revoke()?))
    }
}

fn slice<M: HostMemoryMut<Element = u8>>(
    region: &Region<M>,
    range: Range<usize>,
    takes: bool,
) -> Result<Guard<'_>> {
    if takes { region.take_back(range).map(Guard::Taken) } else { region.view(range).map(Guard::Viewed) }
}

fn claim<M>(region: &Region<M>, range: Range<usize>, takes: bool) -> Result<Guard<'_>> {
    region.claim(range, 1, takes).map(|(claim, _)| Guard::Claimed(claim))
}

pub struct Buffer {
    region: Box<dyn AnyRegion>,
    agent: Agent,
    raw: Raw,
    size: usize,
    /// What `Kind::Raw` points to.
    _lent: Vec<u8>,
}

impl Buffer {
    pub fn new(agent: &Agent, kind: Kind, bytes: &[u8], access: Access) -> Result<Self> {
        /// Buffers take turns on the GPUs, so that copies cross between them.
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let (size, into) = (bytes.len(), (agent, access, bytes));
        match kind {
            Kind::Heap => Self::on_host(into, vec![0; size]),
            Kind::Shared => Self::on_host(into, SharedMemory::new(size)?),
            Kind::Pinned => Self::on_host(into, PinnedMemory::new(size)?),
            Kind::Pooled => Self::on_host(into, PinnedPool::new(0).take(size)?),
            Kind::Registered => Self::on_host(into, RegisteredMemory::new(vec![0; size])),
            Kind::DriverPinned => Self::on_host(into, Pinned::new(vec![0; size]).unwrap()),
            Kind::Raw => {
                let mut lent = vec![0; size];
                let raw = Raw { address: lent.as_mut_ptr() as u64, stream: None };
                // SAFETY: the buffer keeps the vector until after its region, and makes no reference to the bytes.
                let memory = unsafe { RawMemory::new(lent.as_mut_ptr(), size) };
                Ok(Self { _lent: lent, ..Self::of(into, memory, raw, claim)? })
            }
            Kind::Gpu | Kind::ShareableGpu => {
                let all = Device::all()?;
                let stream = Stream::new(all[COUNT.fetch_add(1, Relaxed) % all.len().min(3)])?;
                let allocation = if kind == Kind::Gpu { Allocation::Plain } else { Allocation::Shareable };
                let memory = DeviceBuffer::<u8>::allocate(&stream, size, allocation)?;
                let raw = Raw { address: memory.device_ptr(), stream: Some(stream) };
                Self::of(into, memory, raw, claim)
            }
        }
    }

    fn on_host<M>(into: (&Agent, Access, &[u8]), mut memory: M) -> Result<Self>
    where
        M: HostMemoryMut<Element = u8> + DerefMut<Target = [u8]>,
    {
        let raw = Raw { address: memory.as_mut_ptr() as u64, stream: None };
        Self::of(into, memory, raw, slice)
    }

    fn of<M: Memory>(
        (agent, access, bytes): (&Agent, Access, &[u8]),
        memory: M,
        raw: Raw,
        hold: Hold<M>,
    ) -> Result<Self> {
        raw.set(0, bytes);
        let region = Box::new((agent.register(memory, access)?, hold));
        Ok(Self { region, agent: agent.clone(), raw, size: bytes.len(), _lent: Vec::new() })
    }

    pub fn id(&self) -> u64 {
        self.region.id()
    }

    pub fn ticket(&self) -> Vec<u8> {
        self.region.ticket()
    }

    pub fn start(
        &self,
        direction: Direction,
        remote: &RemoteRegion,
        pieces: Option<&[Piece]>,
        note: Option<&[u8]>,
    ) -> Result<Transfer> {
        self.region.start(&self.agent, direction, (remote, pieces, note))
    }

    pub fn view(&self, range: Range<usize>) -> Result<Held<'_>> {
        Ok(Held { guard: self.region.hold(range.clone(), false)?, raw: &self.raw, range })
    }

    pub fn take_back(&self, range: Range<usize>) -> Result<Held<'_>> {
        Ok(Held { guard: self.region.hold(range.clone(), true)?, raw: &self.raw, range })
    }

    #[track_caller]
    pub fn bytes(&self) -> Vec<u8> {
        self.view(0..self.size).unwrap().get()
    }

    /// Changes its first bytes.
    #[track_caller]
    pub fn set(&self, bytes: &[u8]) {
        self.take_back(0..bytes.len()).unwrap().set(bytes);
    }

    /// Some bytes as they are now, with no claim that would stop or finish a transfer.
    pub fn peek(&self, range: Range<usize>) -> Vec<u8> {
        assert!(range.end <= self.size);
        self.raw.get(range)
    }

    /// Changes its first bytes, with no claim.
    pub fn poke(&self, bytes: &[u8]) {
        assert!(bytes.len() <= self.size);
        self.raw.set(0, bytes);
    }

    /// Calls `start`, and returns once something has landed in the first bytes.
    pub fn until_changed<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        let (before, started) = (self.peek(0..8), start()?);
        eventually("a transfer's first bytes", || self.peek(0..8) != before);
        Ok(started)
    }

    /// Revokes the region, and fills its memory with `bytes`. The result says whether that still holds them.
    pub fn revoke(self, bytes: Vec<u8>) -> Result<impl Fn() -> bool> {
        let Self { region, raw, size, _lent: lent, .. } = self;
        assert_eq!(bytes.len(), size);
        let memory = (region.revoke()?, lent);
        raw.set(0, &bytes);
        Ok(move || {
            let _kept = &memory;
            raw.get(0..size) == bytes
        })
    }
}
