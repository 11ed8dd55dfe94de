//! Device calls on untyped addresses, for the safe API and the fronts.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use ignis_memory::cuda::{self, Device, Event, Stream};
use ignis_reduce::DataType;

use super::DevicePath;
use super::fabric::Fabric;
use super::lane::Lane;
use super::plan::{Factor, Plan, Transfer};
use super::proxy::{Proxy, back_off};
use super::queue::{Queue, Stages, sweep_retired};
use crate::base::Interrupted;
use crate::model::call::{Call, Message, Region, Route, invalid};
use crate::runtime::{Executor, HostCommunicator};
use crate::{Error, ErrorKind, Result, lock};

/// What a device call does. Its regions hold device addresses.
#[derive(Clone, Debug)]
pub enum DeviceWork {
    /// A collective.
    Collective(Call),
    /// A reduction whose [`Call::factor`] is instead read from this device address, when the stream gets there.
    ScaledByDevice(Call, u64),
    /// Sends and receives that advance together. Tags are not used: those of a pair meet in order.
    Messages(Vec<Message>),
    /// A collective that its front has refused. It only uses up its number.
    Refused,
}

/// Lets a small test on one host take the paths of a large job.
#[derive(Clone, Copy, Debug)]
pub struct DeviceTuning {
    /// A multiple of 256, to which all of a rank's buffers are scaled.
    pub chunk: usize,
    /// Reduce floating-point values within domains first, as between hosts.
    pub as_several_hosts: bool,
}

impl Default for DeviceTuning {
    fn default() -> Self {
        Self { chunk: 2 << 20, as_several_hosts: false }
    }
}

/// One of the calls for [`DeviceDriver::queue_together`].
pub struct DeviceCall<'a> {
    /// Its rank.
    pub driver: &'a DeviceDriver,
    /// What it does.
    pub work: DeviceWork,
    /// At least one. It runs after the earlier work of all, and before the later work of all.
    pub streams: Vec<&'a Stream>,
}

/// Runs device calls through a communicator.
///
/// They reach the communicator later, from another thread, so [`drain`](Self::drain) must come before any
/// other call on it; or give this a communicator of its own, from a split. Drop this before that one.
pub struct DeviceDriver {
    driver: Arc<Executor>,
    fabric: Arc<Fabric>,
    leaders: Option<HostCommunicator>,
    outstanding: Arc<AtomicUsize>,
    /// Made with the first call if no GPU was given.
    queue: Mutex<Option<Queue>>,
    /// The queue's, for threads that must not wait for its lock.
    last_call: OnceLock<Arc<Event>>,
}

impl DeviceDriver {
    /// Every rank calls this together, and it blocks until they have. It may wait for work on the GPU.
    ///
    /// With no `device` it makes no CUDA call; the first stream then chooses one, and this rank stages.
    pub fn new(
        communicator: &HostCommunicator,
        device: Option<Device>,
        interrupted: Interrupted<'_>,
    ) -> Result<Self> {
        Self::tuned(communicator, device, DeviceTuning::default(), interrupted)
    }

    /// As `new`, with the same tuning on every rank.
    pub fn tuned(
        communicator: &HostCommunicator,
        device: Option<Device>,
        tuning: DeviceTuning,
        interrupted: Interrupted<'_>,
    ) -> Result<Self> {
        let driver = Arc::clone(communicator.executor());
        driver.state.check_process()?;
        sweep_retired();
        let connect = || {
            let fabric = Arc::new(Fabric::connect(communicator, device, tuning, interrupted)?);
            let mut this = Self {
                driver: Arc::clone(&driver),
                fabric,
                leaders: None,
                outstanding: Arc::default(),
                queue: Mutex::new(None),
                last_call: OnceLock::new(),
            };
            if this.fabric.has_leaders() {
                this.leaders = communicator.split(this.fabric.is_leader().then_some(0), 0, interrupted)?;
            }
            this.queue = Mutex::new(device.map(|device| this.start_queue(device)).transpose()?);
            Ok(this)
        };
        connect().map_err(|error: Error| driver.state.fail(error.on_rank(driver.state.rank)))
    }

    fn start_queue(&self, device: Device) -> Result<Queue> {
        let queue = Queue::start(Proxy {
            driver: Arc::clone(&self.driver),
            leaders: self.leaders.as_ref().map(|leaders| Arc::clone(leaders.executor())),
            fabric: Arc::clone(&self.fabric),
            lane: Arc::new(Lane::new(device, 2 * self.fabric.sizes.staging_slot())?),
            outstanding: Arc::clone(&self.outstanding),
        })?;
        self.last_call.get_or_init(|| Arc::clone(&queue.last_call));
        Ok(queue)
    }

    /// Its GPU, once it has one.
    pub fn device(&self) -> Option<Device> {
        lock(&self.queue).as_ref().map(|queue| queue.lane.device())
    }

    /// How this rank's GPU gets a rank's data. `None` for this rank, and for one that does not exist.
    pub fn path(&self, peer: usize) -> Option<DevicePath> {
        (peer < self.fabric.size && peer != self.fabric.rank).then(|| self.fabric.path_to(peer))
    }

    /// The ranks on this rank's GPU, itself included.
    pub fn ranks_on_device(&self) -> &[usize] {
        &self.fabric.sharers
    }

    /// Queues a call on `stream`, and returns without waiting for it. If it fails later, the communicator's
    /// fault is set before the stream moves on.
    ///
    /// # Safety
    /// The call's memory stays allocated until the stream has passed the call.
    pub unsafe fn queue(&self, work: DeviceWork, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { Self::queue_together(vec![DeviceCall { driver: self, work, streams: vec![stream] }]) }
    }

    /// Queues calls of several ranks from one thread. A stream holds only so much, so they are queued
    /// side by side. One that is refused does not stop the others; the first error is returned.
    ///
    /// # Safety
    /// As for [`queue`](Self::queue), for each.
    pub unsafe fn queue_together(calls: Vec<DeviceCall<'_>>) -> Result<()> {
        calls.iter().try_for_each(|call| call.driver.driver.state.check_process())?;
        // Locked in one order, so that two threads cannot each hold what the other needs.
        let mut drivers: Vec<&Self> = calls.iter().map(|call| call.driver).collect();
        drivers.sort_unstable_by_key(|&driver| ptr::from_ref(driver));
        drivers.dedup_by_key(|driver| ptr::from_ref(*driver));
        let mut queues: Vec<_> = drivers.iter().map(|driver| lock(&driver.queue)).collect();

        let (mut outcome, mut waiting) = (Ok(()), Vec::new());
        for call in calls {
            let owner =
                drivers.iter().position(|&driver| ptr::eq(driver, call.driver)).expect("it was listed");
            match call.driver.submit(&mut queues[owner], call.work, call.streams) {
                Ok(stages) => waiting.push((owner, stages)),
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        let mut finished = vec![0; drivers.len()];
        while let Some(index) = furthest_behind(&waiting, &finished) {
            let (owner, stages) = &mut waiting[index];
            let (queue, state) =
                (queues[*owner].as_ref().expect("a call was submitted"), &drivers[*owner].driver.state);
            if let Err(error) = queue.advance(stages) {
                outcome = outcome.and(Err(state.fail(error.on_rank(state.rank))));
                stages.give_up(queue);
            }
            if stages.are_queued() {
                finished[*owner] += 1;
                waiting.remove(index);
            }
        }
        outcome
    }

    fn submit<'a>(
        &self,
        queue: &mut Option<Queue>,
        work: DeviceWork,
        streams: Vec<&'a Stream>,
    ) -> Result<Stages<'a>> {
        if let Some(error) = self.driver.fault() {
            return Err(error);
        }
        let is_collective = !matches!(work, DeviceWork::Messages(_));
        let planned = self.plan(queue, work, &streams);
        let (plan, timeout) = planned.inspect_err(|_| _ = is_collective.then(|| self.refuse_in(queue)))?;
        self.outstanding.fetch_add(1, SeqCst);
        Ok(queue.as_mut().expect("planning made it").submit(plan, timeout.or(self.driver.timeout()), streams))
    }

    fn plan(
        &self,
        queue: &mut Option<Queue>,
        work: DeviceWork,
        streams: &[&Stream],
    ) -> Result<(Plan, Option<Duration>)> {
        let (rank, size) = (self.fabric.rank, self.fabric.size);
        streams.iter().try_for_each(|stream| stream.refuse_capture())?;
        let queue = match queue {
            Some(queue) => queue,
            None => queue.insert(self.start_queue(streams[0].device())?),
        };
        let device = queue.lane.device();
        if let Some(other) = streams.iter().map(|stream| stream.device()).find(|&other| other != device) {
            let (ours, theirs) = (device.ordinal(), other.ordinal());
            return Err(invalid(format!(
                "rank {rank} works on GPU {ours}, but the stream is on GPU {theirs}"
            )));
        }
        let (call, factor) = match work {
            DeviceWork::Collective(call) => (call, None),
            DeviceWork::ScaledByDevice(call, factor) => (call, Some(factor)),
            DeviceWork::Refused => return Err(invalid("the call was refused")),
            DeviceWork::Messages(messages) => {
                let transfers =
                    messages.iter().map(|message| transfer(message, size, device)).collect::<Result<_>>()?;
                let timeout = messages.iter().filter_map(|message| message.timeout).max();
                return Ok((queue.planner(&self.fabric).group(transfers)?, timeout));
            }
        };
        let call = call.check(rank, size)?;
        let data_type = call.request.data_type;
        check_memory("input", call.input, false, data_type, device)?;
        check_memory("output", call.output, true, data_type, device)?;
        if let Some(factor) = factor {
            check_memory(
                "factor",
                Region::new(factor as *const u8, data_type.size()),
                false,
                data_type,
                device,
            )?;
        }
        let factor = factor
            .filter(|_| call.request.collective.reduces())
            .map(Factor::OnDevice)
            .or(call.factor.map(Factor::Value));
        Ok((queue.planner(&self.fabric).collective(&call, factor), call.timeout))
    }

    /// Uses up a collective's number, for a call that was refused before it got here.
    pub fn refuse(&self) {
        if self.driver.state.check_process().is_ok() {
            self.refuse_in(&lock(&self.queue));
        }
    }

    fn refuse_in(&self, queue: &Option<Queue>) {
        let Some(queue) = queue else { return self.driver.refuse() };
        self.outstanding.fetch_add(1, SeqCst);
        queue.refuse();
    }

    /// The communicator's error. It asks the driver, as the proxy cannot, whether work on the GPU has
    /// failed: no stream of that GPU would ever move again.
    pub fn fault(&self) -> Option<Error> {
        let state = &self.driver.state;
        self.driver.fault().or_else(|| {
            let error =
                self.last_call.get().filter(|_| state.check_process().is_ok())?.is_complete().err()?;
            let message = format!("work on the GPU of rank {} has failed: {error}", state.rank);
            Some(state.fail(Error::about(ErrorKind::System, [state.rank], message)))
        })
    }

    /// Whether the communicator has been given all of every device call so far.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.outstanding.load(SeqCst) == 0
    }

    /// Blocks until it [`is_idle`](Self::is_idle), which needs the streams to reach those calls.
    #[inline]
    pub fn drain(&self) {
        /// Short waits leave the driver's locks alone.
        const SUSPICIOUS: Duration = Duration::from_millis(10);
        if !self.is_idle() && self.driver.state.check_process().is_ok() {
            let begun = Instant::now();
            while !self.is_idle() {
                if begun.elapsed() >= SUSPICIOUS {
                    self.fault();
                }
                back_off(begun.elapsed());
            }
        }
    }

    /// Blocks until the streams have passed every call so far, or the communicator has failed.
    pub fn synchronize(&self) -> Result<()> {
        self.drain();
        self.driver.fault().map_or(Ok(()), Err)?;
        let waited = self.last_call.get().map_or(Ok(()), |event| event.synchronize());
        self.fault().map_or_else(|| Ok(waited?), Err)
    }
}

/// Aborts calls in flight. It waits for no peer and no stream.
impl Drop for DeviceDriver {
    fn drop(&mut self) {
        let state = &self.driver.state;
        if state.check_process().is_err() {
            return mem::forget((
                mem::take(&mut self.queue),
                self.last_call.take(),
                Arc::clone(&self.fabric),
            ));
        }
        if !self.is_idle() {
            let message = format!("rank {} dropped its communicator during a call on the GPU", state.rank);
            state.fail(Error::about(ErrorKind::Aborted, [state.rank], message));
        }
        if self.driver.fault().is_some() {
            self.fabric.abandon();
        }
        if let Some(queue) = lock(&self.queue).take() {
            queue.stop(Arc::clone(&self.fabric));
        }
    }
}

/// Of the calls that follow no other on their rank or stream, the one whose rank has got least far.
fn furthest_behind(waiting: &[(usize, Stages<'_>)], finished: &[usize]) -> Option<usize> {
    let is_free = |&index: &usize| {
        let (owner, stages) = &waiting[index];
        !waiting[..index]
            .iter()
            .any(|(earlier, theirs)| earlier == owner || theirs.share_a_stream_with(stages))
    };
    (0..waiting.len())
        .filter(is_free)
        .min_by_key(|&index| (finished[waiting[index].0], waiting[index].1.progress()))
}

fn transfer(message: &Message, size: usize, device: Device) -> Result<Transfer> {
    let Message { route, data_type, region, .. } = *message;
    message.check(size)?;
    let sends = matches!(route, Route::To(_));
    check_memory("buffer", region, !sends, data_type, device)?;
    let peer = message.peer().ok_or_else(|| invalid("a receive into GPU memory must name its source"))?;
    Ok(Transfer {
        peer,
        sends,
        data_type,
        address: region.start as u64,
        bytes: region.bytes,
        overwrites_send: false,
    })
}

/// A kernel that touched a bad address would ruin the context for the whole process.
fn check_memory(name: &str, region: Region, write: bool, data_type: DataType, device: Device) -> Result<()> {
    let Region { start, bytes } = region;
    if bytes == 0 {
        return Ok(());
    }
    let fault = match cuda::locate(start as u64) {
        None => "is not in GPU memory; a call takes host buffers or GPU buffers, not both".into(),
        Some(found) if found.device != device && !found.managed && !device.reaches(start as u64, write) => {
            format!("is on GPU {}, but this rank works on GPU {}", found.device.ordinal(), device.ordinal())
        }
        _ if cuda::locate((start as u64).saturating_add(bytes as u64 - 1)).is_none() => {
            format!("ends before the {bytes} bytes that the call needs")
        }
        _ if !start.addr().is_multiple_of(data_type.size()) => {
            format!("is not aligned for {data_type}, as a GPU needs")
        }
        _ => return Ok(()),
    };
    Err(invalid(format!("the {name} at {start:p} {fault}")))
}
