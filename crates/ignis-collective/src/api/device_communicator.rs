use std::time::Duration;
use std::{fmt, ptr};

use ignis_memory::cuda::{Device, Stream};

use super::device_buffer::sealed::Owner;
use super::device_buffer::{DeviceInput, DeviceOutput};
use crate::dynamic::{self, Call, DeviceTuning, Message, Route, Work};
use crate::gpu::{DeviceExecutor, DevicePath, Waiting};
use crate::{AbortHandle, Communicator, Error, LinkKind, Result};

/// One rank's end of a group of ranks, for buffers on one GPU. See [`Communicator::for_device`].
///
/// Its calls mean what [`Communicator`]'s do, but return once they are queued on the stream given, and run
/// in the order made even on different streams. Calls on [raw memory](super::device_buffer::DeviceSlice::from_raw)
/// can be captured into a graph.
///
/// A call that returned `Ok` may fail later. The [`error`](Self::error) is then set before the stream moves
/// on, and the output is undefined, so check it, or [`synchronize`](Self::synchronize), before trusting one.
/// [`Builder::cuda_on_failure`](crate::Builder::cuda_on_failure) makes such a failure harder to miss.
///
/// Dropping it aborts calls in flight. [`close`](Self::close) waits for them.
pub struct DeviceCommunicator {
    /// This has a GPU side, and makes no call on host memory.
    ranks: Communicator,
    device: Device,
}

impl Communicator {
    /// Makes a communicator of the same ranks for buffers on `device`, and maps the peers' GPU memory.
    ///
    /// Every rank calls it, and it blocks until they have; so thread ranks call it from a thread each.
    /// It counts as one collective, and may wait for work that is queued on the GPU.
    ///
    /// ```
    /// use ignis::cuda::{self, Device, DeviceBuffer, Stream};
    ///
    /// let mut host = ignis::Communicator::from_env()?;
    /// if cuda::available() {
    ///     let device = Device::new(host.rank() % Device::all()?.len())?;
    ///     let (mut comm, stream) = (host.for_device(device)?, Stream::new(device)?);
    ///     let mut gradients = DeviceBuffer::from_slice(&stream, &[1.0f32; 1000])?;
    ///     comm.all_reduce(&mut gradients, ignis::Op::Avg, &stream)?;
    ///     comm.synchronize()?;
    /// }
    /// # Ok::<(), ignis::Error>(())
    /// ```
    pub fn for_device(&mut self, device: Device) -> Result<DeviceCommunicator> {
        self.for_device_tuned(device, DeviceTuning::default())
    }

    #[doc(hidden)]
    pub fn for_device_tuned(&mut self, device: Device, tuning: DeviceTuning) -> Result<DeviceCommunicator> {
        Ok(DeviceCommunicator { ranks: Self::new(self.inner.for_device(device, tuning, None)?), device })
    }
}

impl DeviceCommunicator {
    /// Holds up `stream` until every rank's stream has reached its barrier.
    pub fn barrier(&mut self, stream: &Stream) -> Result<()> {
        self.queue(Work::Collective(Call::barrier()), Vec::new(), stream)
    }

    /// Queues a send, which holds up `stream` until the peer receives it. There are no tags: a pair's
    /// messages meet in order. Ranks that send to each other use a [`group`](Self::group).
    pub fn send(&mut self, buffer: &impl DeviceInput, to: usize, stream: &Stream) -> Result<()> {
        self.group().send(buffer, to).queue(stream)
    }

    /// Queues the receive of a message of exactly the buffer's length and type.
    pub fn receive(&mut self, buffer: &mut impl DeviceOutput, from: usize, stream: &Stream) -> Result<()> {
        self.group().receive(buffer, from).queue(stream)
    }

    /// Collects sends and receives that run together, so that their order cannot deadlock.
    pub fn group(&mut self) -> DeviceGroup<'_> {
        DeviceGroup { communicator: self, messages: Vec::new(), owners: Vec::new() }
    }

    pub(super) fn queue(&self, work: Work, mut owners: Vec<&dyn Owner>, stream: &Stream) -> Result<()> {
        // A buffer that serves several messages records one use.
        owners.sort_unstable_by_key(|&owner| ptr::from_ref(owner).addr());
        owners.dedup_by_key(|owner| ptr::from_ref(*owner).addr());
        let mut work = Some(work);
        // SAFETY: an owner keeps its memory until the stream has passed this use. `DeviceSlice::from_raw`
        // requires the same of memory that has no owner.
        let outcome = using_all(&owners, stream, &mut || unsafe {
            self.dynamic().queue_on_stream(work.take().expect("it is queued once"), stream)
        });
        if let Some(work) = work {
            self.dynamic().discard(&work);
        }
        outcome
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.ranks.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.ranks.size()
    }

    /// The GPU that its buffers and streams must be on.
    pub fn device(&self) -> Device {
        self.device
    }

    /// How GPU data gets to and from a rank. `None` for this rank, and for one that does not exist.
    pub fn path(&self, peer: usize) -> Option<DevicePath> {
        self.raw().topology.path_to(peer)
    }

    /// What waits for late ranks in this communicator's collectives.
    pub fn waiting(&self) -> Waiting {
        self.raw().waiting().0
    }

    /// Why a faster way of [`waiting`](Self::waiting), or the GPUs' own memory, is not used.
    pub fn waiting_reason(&self) -> Option<&str> {
        self.raw().waiting().1
    }

    /// What carries [staged](DevicePath::Staging) data to and from a rank.
    pub fn link_kind(&self, peer: usize) -> Option<LinkKind> {
        self.ranks.link_kind(peer)
    }

    /// The ranks that use this rank's GPU, itself included. They take turns on it.
    pub fn ranks_on_device(&self) -> &[usize] {
        &self.raw().topology.ranks_on_device
    }

    /// Sets how long the calls made from now on may wait for a peer, or for their own stream.
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.ranks.set_timeout(timeout);
    }

    /// The error that failed this communicator, if one has.
    pub fn error(&self) -> Option<Error> {
        self.ranks.error()
    }

    /// A handle with which any thread can end this communicator's calls, and so release their streams.
    pub fn abort_handle(&self) -> AbortHandle {
        self.ranks.abort_handle()
    }

    /// Blocks until every call so far has run, or the communicator has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.dynamic().synchronize(None)
    }

    /// Waits for calls in flight, and ends the communicator.
    pub fn close(self) -> Result<()> {
        self.synchronize()?;
        self.ranks.close()
    }

    #[doc(hidden)]
    pub fn dynamic(&self) -> &dynamic::Communicator {
        &self.ranks.inner
    }

    #[doc(hidden)]
    pub fn raw(&self) -> &DeviceExecutor {
        self.dynamic().gpu().expect("`for_device` has attached the GPU side")
    }
}

fn using_all(owners: &[&dyn Owner], stream: &Stream, queue: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    match owners.split_first() {
        Some((first, rest)) => first.using(stream, &mut || using_all(rest, stream, queue)),
        None => queue(),
    }
}

impl fmt::Debug for DeviceCommunicator {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (rank, size, gpu) = (self.rank(), self.size(), self.device.ordinal());
        write!(formatter, "DeviceCommunicator(rank {rank} of {size}, GPU {gpu})")
    }
}

/// Sends and receives that have not been queued. See [`DeviceCommunicator::group`].
#[must_use = "nothing is sent until `queue`"]
pub struct DeviceGroup<'a> {
    communicator: &'a DeviceCommunicator,
    messages: Vec<Message>,
    owners: Vec<&'a dyn Owner>,
}

impl<'a> DeviceGroup<'a> {
    /// Adds a [`send`](DeviceCommunicator::send). One to this rank needs its receive in the same group.
    pub fn send(self, buffer: &'a impl DeviceInput, to: usize) -> Self {
        self.add(buffer, Route::To(to))
    }

    /// Adds a [`receive`](DeviceCommunicator::receive).
    pub fn receive(self, buffer: &'a mut impl DeviceOutput, from: usize) -> Self {
        self.add(buffer, Route::From(from.into()))
    }

    /// Queues them all on `stream`. One bad argument refuses the whole group.
    pub fn queue(self, stream: &Stream) -> Result<()> {
        self.communicator.queue(Work::Messages(self.messages.into()), self.owners, stream)
    }

    fn add<B: DeviceInput>(mut self, buffer: &'a B, route: Route) -> Self {
        let region = buffer.region();
        self.messages.push(Message::new(route, 0, B::DATA_TYPE, region));
        self.owners.extend(buffer.owner());
        self
    }
}

impl fmt::Debug for DeviceGroup<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("DeviceGroup").field(&self.messages).finish()
    }
}
