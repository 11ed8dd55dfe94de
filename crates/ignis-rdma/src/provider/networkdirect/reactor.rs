//! Overlapped calls, and the thread that collects their ends from a completion port.
//!
//! A provider may write to an `OVERLAPPED` until it has completed the call, cancelled or not. So the
//! reactor owns each one, with a reference to its object, and leaks those that never complete.

use std::cell::{RefCell, UnsafeCell};
use std::collections::HashMap;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use ignis_nd_sys::{HANDLE, IND2Adapter, IND2Overlapped, OVERLAPPED, Status};
use ignis_os::thread::{self, JoinHandle};
use ignis_os::win32::own;
use windows_sys::Win32::System::IO::{
    CreateIoCompletionPort, GetQueuedCompletionStatus, PostQueuedCompletionStatus,
};
use windows_sys::Win32::System::Threading::INFINITE;

use super::status::check;
use crate::provider::alarms::{Alarm, Alarms};
use crate::request_table::Liveness;
use crate::waiters::Waiters;
use crate::{Error, ErrorKind, Result, lock, run_unlocked};

/// How long a call that needs no peer may take. Locking many gigabytes takes seconds.
pub const CALL_TIMEOUT: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 60_000 });
/// How long a cancelled call may take to end.
pub const CANCEL_TIMEOUT: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 5_000 });

// The reactor whose thread this is, if any.
thread_local!(static SERVED: RefCell<Weak<Shared>> = const { RefCell::new(Weak::new()) });

pub struct Reactor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    /// The pending calls, by the address of their `OVERLAPPED`.
    calls: Mutex<HashMap<usize, Entry>>,
    alarms: Arc<Alarms>,
    port: OwnedHandle,
    file: OwnedHandle,
    adapter: IND2Adapter,
    stopped: AtomicBool,
}

struct Entry {
    call: Call,
    object: IND2Overlapped,
    then: Box<dyn FnOnce() + Send>,
}

/// An overlapped call. Dropping it changes nothing.
#[derive(Clone)]
pub struct Call(Arc<Progress>);

#[derive(Default)]
struct Progress {
    overlapped: UnsafeCell<OVERLAPPED>,
    status: OnceLock<Status>,
    waiters: Waiters,
}

// SAFETY: only the provider and Windows touch `overlapped`.
unsafe impl Send for Progress {}
// SAFETY: `status` and `waiters` are `Sync`, and no Rust code reads or writes `overlapped`.
unsafe impl Sync for Progress {}

impl Reactor {
    pub fn new(adapter: IND2Adapter) -> Result<Self> {
        let mut file = null_mut();
        // SAFETY: the pointer is to a live local, and both new handles are ours to close.
        let (file, port) = unsafe {
            check("CreateOverlappedFile", adapter.CreateOverlappedFile(&mut file))?;
            let owned = own(file).map_err(Error::os)?;
            (owned, own(CreateIoCompletionPort(file, null_mut(), 0, 1)).map_err(Error::os)?)
        };
        let (calls, alarms) = Default::default();
        let shared = Arc::new(Shared { calls, alarms, port, file, adapter, stopped: false.into() });
        let served = shared.clone();
        let thread = thread::spawn("ignis-nd", move || served.run());
        Ok(Self { shared, thread: Some(thread.map_err(Error::os)?) })
    }

    pub fn adapter(&self) -> &IND2Adapter {
        &self.shared.adapter
    }

    /// The overlapped file that the adapter's objects are created with.
    pub fn file(&self) -> HANDLE {
        self.shared.file.as_raw_handle()
    }

    /// Has `begin` make a call on `object`. If the call ends later, and only then, `then` runs on the
    /// reactor's thread.
    pub fn start(
        &self,
        object: &IND2Overlapped,
        begin: impl FnOnce(*mut OVERLAPPED) -> Status,
        then: impl FnOnce() + Send + 'static,
    ) -> Call {
        let overlapped =
            UnsafeCell::new(OVERLAPPED { Internal: Status::PENDING.0 as usize, ..Default::default() });
        let call = Call(Arc::new(Progress { overlapped, ..Progress::default() }));
        let overlapped = call.0.overlapped.get();
        let entry = Entry { call: call.clone(), object: object.clone(), then: Box::new(then) };
        lock(&self.shared.calls).insert(overlapped.addr(), entry);
        let status = begin(overlapped);
        if status != Status::PENDING {
            let _entry = lock(&self.shared.calls).remove(&overlapped.addr());
            let _ = call.0.status.set(status);
        }
        call
    }

    pub fn alarm(&self, at: Instant, liveness: &Arc<Liveness>) -> Alarm {
        let alarm = self.shared.alarms.set(at, liveness);
        // SAFETY: the port is open. The pointer is no call's, so the thread only wakes and never follows it.
        unsafe { PostQueuedCompletionStatus(self.shared.port.as_raw_handle(), 0, 0, std::ptr::dangling()) };
        alarm
    }

    /// Makes a call that needs no peer, and waits for its end.
    pub fn finish(
        &self,
        name: &str,
        object: &IND2Overlapped,
        begin: impl FnOnce(*mut OVERLAPPED) -> Status,
    ) -> Result<()> {
        let call = self.start(object, begin, || ());
        let status =
            call.wait(CALL_TIMEOUT).or_else(|| call.cancel(object).filter(|&it| it != Status::CANCELED));
        check(name, status.ok_or_else(|| never_completed(name))?)
    }
}

pub fn never_completed(name: &str) -> Error {
    let message = format!(
        "the NetworkDirect provider never completed {name}; restart the adapter or update its driver"
    );
    Error::new(ErrorKind::TimedOut, message)
}

impl Shared {
    fn run(self: Arc<Self>) {
        SERVED.set(Arc::downgrade(&self));
        loop {
            // A waker that an alarm runs may stop the reactor.
            let left = self.alarms.ring();
            if self.stopped.load(SeqCst) {
                return;
            }
            let milliseconds =
                |left: Duration| left.as_micros().div_ceil(1000).min((INFINITE - 1).into()) as u32;
            self.collect(left.map_or(INFINITE, milliseconds));
        }
    }

    /// Handles the port's next packet, waiting up to `milliseconds` for it.
    fn collect(&self, milliseconds: u32) {
        let (port, mut overlapped) = (self.port.as_raw_handle(), null_mut());
        // SAFETY: the port is open, and the pointers are to live values.
        let succeeded =
            unsafe { GetQueuedCompletionStatus(port, &mut 0, &mut 0, &mut overlapped, milliseconds) };
        if overlapped.is_null() && (succeeded != 0 || milliseconds == INFINITE) {
            self.stopped.store(true, SeqCst);
        }
        // A call that ended at once with a warning may send a packet all the same.
        let pending =
            lock(&self.calls).get(&overlapped.addr()).map(|it| (it.object.clone(), it.call.clone()));
        let Some((object, _call)) = pending else { return };
        // SAFETY: `_call` keeps the `OVERLAPPED` alive, and it is that of a call on this object.
        let status = unsafe { object.GetOverlappedResult(overlapped, 0) };
        drop(object);
        // A call that has several stages is still pending after each but the last.
        let entry =
            if status == Status::PENDING { None } else { lock(&self.calls).remove(&overlapped.addr()) };
        if let Some(Entry { call, object, then }) = entry {
            // The object is released first, so that whoever sees the call's end holds the last reference.
            drop(object);
            let _ = call.0.status.set(status);
            call.0.waiters.wake_all();
            then();
        }
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        // SAFETY: the port is open. A packet without an `OVERLAPPED` stops the thread.
        let stopping =
            unsafe { PostQueuedCompletionStatus(self.shared.port.as_raw_handle(), 0, 0, null()) } != 0;
        // A callback may drop the last reference on the reactor's thread, which cannot join itself.
        if let Some(thread) = self.thread.take().filter(|it| stopping && !it.is_current()) {
            let _ = thread.join();
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let calls = std::mem::take(&mut *lock(&self.calls));
        if !calls.is_empty() {
            let count = calls.len();
            std::mem::forget((calls, self.adapter.clone()));
            run_unlocked(move || tracing::warn!("leaking {count} calls that the provider never completed"));
        }
    }
}

impl Call {
    pub fn status(&self) -> Option<Status> {
        self.0.status.get().copied()
    }

    pub fn wait(&self, timeout: Duration) -> Option<Status> {
        let Some(shared) = SERVED.try_with(|served| served.borrow().upgrade()).ok().flatten() else {
            return self.0.waiters.wait_for(Some(timeout), || self.status());
        };
        // A waker is dropping an object on the reactor's own thread, so no other thread reads the port.
        let start = Instant::now();
        while self.status().is_none() && start.elapsed() < timeout {
            shared.collect(1);
        }
        self.status()
    }

    /// Cancels all of `object`'s calls unless this one has ended, and waits a while for its end.
    pub fn cancel(&self, object: &IND2Overlapped) -> Option<Status> {
        self.status().or_else(|| {
            // SAFETY: the object is live, and the call takes no arguments.
            unsafe { object.CancelOverlappedRequests() };
            self.wait(CANCEL_TIMEOUT)
        })
    }
}
