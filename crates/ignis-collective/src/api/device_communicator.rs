use std::time::Duration;
use std::{fmt, ptr};

use ignis_memory::cuda::{Device, Stream};
use ignis_reduce::Op;

use super::device_buffer::sealed::{Owner, Sides};
use super::device_buffer::{DeviceBuffers, DeviceInput, DeviceOutput};
use crate::gpu::{DeviceDriver, DevicePath, DeviceWork};
use crate::model::call::{Call, Counts, Message, Route};
use crate::model::signature::Collective;
use crate::{AbortHandle, Communicator, Error, LinkKind, Result};

/// One rank's end of a group of ranks, for buffers on one GPU. See [`Communicator::for_device`].
///
/// Its calls mean what [`Communicator`]'s do, but return once they are queued on the stream given, and run
/// in the order made even on different streams. They cannot be captured into a graph.
///
/// A call that returned `Ok` may fail later. The [`error`](Self::error) is then set before the stream moves
/// on, and the output is undefined, so check it, or [`synchronize`](Self::synchronize), before trusting one.
///
/// Dropping it aborts calls in flight. [`close`](Self::close) waits for them.
pub struct DeviceCommunicator {
    // Fields drop in this order.
    driver: DeviceDriver,
    host: Communicator,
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
        self.for_device_with(device, |host| DeviceDriver::new(host, Some(device), None))
    }

    #[doc(hidden)]
    pub fn for_device_with(
        &mut self,
        device: Device,
        connect: impl FnOnce(&Self) -> Result<DeviceDriver>,
    ) -> Result<DeviceCommunicator> {
        let host = self.split(0, 0)?.expect("this rank gave a color");
        Ok(DeviceCommunicator { driver: connect(&host)?, host, device })
    }
}

macro_rules! collectives {
    ($($collective:ident: $name:ident($($argument:ident: $type:ty),*) { $($field:ident: $value:expr),* })*) => {
        impl DeviceCommunicator {$(
            #[doc = concat!("Queues [`Communicator::", stringify!($name), "`] on `stream`.")]
            pub fn $name<B: DeviceBuffers>(&mut self, buffers: B, $($argument: $type,)* stream: &Stream) -> Result<()> {
                let call = Call { $($field: $value,)* ..describe(Collective::$collective, &buffers) };
                self.queue(DeviceWork::Collective(call), buffers.owners(), stream)
            }
        )*}
    };
}

fn describe<B: Sides>(collective: Collective, buffers: &B) -> Call {
    Call::new(collective, B::DATA_TYPE, buffers.regions())
}

fn uneven(counts: &[usize], receive_counts: &[usize]) -> Option<Box<Counts>> {
    Some(Box::new(Counts { counts: counts.to_vec(), receive_counts: receive_counts.to_vec() }))
}

collectives! {
    AllReduce: all_reduce(op: Op) { op: op }
    Reduce: reduce(op: Op, root: usize) { op: op, root: root }
    Broadcast: broadcast(root: usize) { root: root }
    AllGather: all_gather() {}
    AllGather: all_gather_uneven(counts: &[usize]) { uneven: uneven(counts, &[]) }
    ReduceScatter: reduce_scatter(op: Op) { op: op }
    ReduceScatter: reduce_scatter_uneven(counts: &[usize], op: Op) { uneven: uneven(counts, &[]), op: op }
    Gather: gather(root: usize) { root: root }
    Gather: gather_uneven(counts: &[usize], root: usize) { uneven: uneven(counts, &[]), root: root }
    Scatter: scatter(root: usize) { root: root }
    Scatter: scatter_uneven(counts: &[usize], root: usize) { uneven: uneven(counts, &[]), root: root }
    AllToAll: all_to_all() {}
    AllToAll: all_to_all_uneven(send_counts: &[usize], receive_counts: &[usize]) { uneven: uneven(send_counts, receive_counts) }
}

impl DeviceCommunicator {
    /// Holds up `stream` until every rank's stream has reached its barrier.
    pub fn barrier(&mut self, stream: &Stream) -> Result<()> {
        self.queue(DeviceWork::Collective(Call::barrier()), Vec::new(), stream)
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

    fn queue(&self, work: DeviceWork, mut owners: Vec<&dyn Owner>, stream: &Stream) -> Result<()> {
        // Each is locked once, and in one order on all threads.
        owners.sort_unstable_by_key(|&owner| ptr::from_ref(owner).addr());
        owners.dedup_by_key(|owner| ptr::from_ref(*owner).addr());
        let is_collective = !matches!(work, DeviceWork::Messages(_));
        let mut work = Some(work);
        // SAFETY: an owner keeps its memory until this use has run, and a raw slice's maker has promised to.
        let outcome = using_all(&owners, stream, &mut || unsafe {
            self.driver.queue(work.take().expect("it is queued once"), stream)
        });
        if work.is_some() && is_collective {
            self.driver.refuse();
        }
        outcome
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.host.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.host.size()
    }

    /// The GPU that its buffers and streams must be on.
    pub fn device(&self) -> Device {
        self.device
    }

    /// How GPU data gets to and from a rank. `None` for this rank, and for one that does not exist.
    pub fn path(&self, peer: usize) -> Option<DevicePath> {
        self.driver.path(peer)
    }

    /// What carries [staged](DevicePath::Staging) data to and from a rank.
    pub fn link_kind(&self, peer: usize) -> Option<LinkKind> {
        self.host.link_kind(peer)
    }

    /// The ranks that use this rank's GPU, itself included. They take turns on it.
    pub fn ranks_on_device(&self) -> &[usize] {
        self.driver.ranks_on_device()
    }

    /// Sets how long the calls made from now on may wait for a peer, or for their own stream.
    pub fn set_timeout(&self, timeout: impl Into<Option<Duration>>) {
        self.host.set_timeout(timeout);
    }

    /// The error that failed this communicator, if one has.
    pub fn error(&self) -> Option<Error> {
        self.driver.fault()
    }

    /// A handle with which any thread can end this communicator's calls, and so release their streams.
    pub fn abort_handle(&self) -> AbortHandle {
        self.host.abort_handle()
    }

    /// Blocks until every call so far has run, or the communicator has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.driver.synchronize()
    }

    /// Waits for calls in flight, and ends the communicator.
    pub fn close(self) -> Result<()> {
        self.synchronize()?;
        drop(self.driver);
        self.host.close()
    }

    /// The same calls on untyped memory, from any thread.
    #[doc(hidden)]
    pub fn raw(&self) -> &DeviceDriver {
        &self.driver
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
        write!(
            formatter,
            "DeviceCommunicator(rank {} of {}, GPU {})",
            self.rank(),
            self.size(),
            self.device.ordinal()
        )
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
        self.communicator.queue(DeviceWork::Messages(self.messages), self.owners, stream)
    }

    fn add<B: DeviceInput>(mut self, buffer: &'a B, route: Route) -> Self {
        self.messages.push(Message {
            route,
            tag: 0,
            data_type: B::DATA_TYPE,
            region: buffer.region(),
            timeout: None,
        });
        self.owners.extend(buffer.owner());
        self
    }
}

impl fmt::Debug for DeviceGroup<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("DeviceGroup").field(&self.messages).finish()
    }
}
