//! Streams. Each is a thread that runs its work in order, after a delay that exposes missing waits.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use ignis_cuda::sys::*;

use crate::audit::{Table, violation};
use crate::machine::MOST_DEVICES;
use crate::space::View;
use crate::{Out, Outcome, device, lock, require, valid};

/// Queueing blocks once this much work is waiting, as it does on a real driver.
const QUEUE_DEPTH: usize = 1024;
const START_DELAY: Duration = Duration::from_micros(200);

pub static STREAMS: Table<Arc<Stream>> = Table::new("stream");
/// The progress of every stream, including destroyed ones, whose work goes on.
static ALL_PROGRESS: Mutex<Vec<Arc<Progress>>> = Mutex::new(Vec::new());

/// Windows' display driver model holds work back until a query, a wait or a full batch sends it on.
const BATCH: u64 = if cfg!(windows) { 256 } else { 1 };
/// How much work this process has queued, and how much of it has been submitted to the streams.
static BATCHES: Mutex<(u64, u64)> = Mutex::new((0, 0));
static FLUSHED: Condvar = Condvar::new();

/// How many streams are being captured.
static CAPTURES: AtomicU32 = AtomicU32::new(0);
thread_local!(static CAPTURE_MODE: Cell<u32> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) });

type Work = Box<dyn FnOnce(&mut View) -> Outcome + Send>;

pub struct Stream {
    queue: SyncSender<Work>,
    progress: Arc<Progress>,
    capturing: AtomicBool,
}

#[derive(Default)]
struct Progress {
    device: usize,
    queued: AtomicU64,
    finished: AtomicU64,
}

impl Progress {
    fn wait(&self) {
        let queued = self.queued.load(SeqCst);
        flush();
        wait_until(|| self.finished.load(SeqCst) >= queued);
    }
}

/// Refuses a call that would invalidate any thread's capture, unless this thread's mode is relaxed.
pub fn refuse_during_capture(call: &str) -> Outcome {
    if CAPTURES.load(SeqCst) == 0 || CAPTURE_MODE.get() == CU_STREAM_CAPTURE_MODE_RELAXED {
        return Ok(());
    }
    Err(violation(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, format!("{call} was called during a capture")))
}

pub fn flush() {
    let mut batches = lock(&BATCHES);
    batches.1 = batches.0;
    FLUSHED.notify_all();
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let begun = Instant::now();
    while !condition() {
        thread::sleep((begun.elapsed() / 8).clamp(Duration::from_micros(20), Duration::from_millis(2)));
    }
}

/// Waits for all work on a device, as the calls that free memory or load code may.
pub fn drain(device: usize) {
    let all = lock(&ALL_PROGRESS).clone();
    for progress in all.iter().filter(|progress| progress.device == device) {
        progress.wait();
    }
}

impl Stream {
    fn start(device: usize) -> Arc<Self> {
        let (queue, work) = sync_channel::<Work>(QUEUE_DEPTH);
        let progress = Arc::new(Progress { device, ..Progress::default() });
        lock(&ALL_PROGRESS).push(progress.clone());
        let stream = Arc::new(Self { queue, progress: progress.clone(), capturing: false.into() });
        thread::spawn(move || {
            while let Ok(first) = work.recv() {
                thread::sleep(START_DELAY);
                for work in [first].into_iter().chain(work.try_iter()) {
                    if let Err(fault) = device::healthy(device).and_then(|()| work(&mut View::new(device))) {
                        device::ruin(device, fault);
                    }
                    progress.finished.fetch_add(1, SeqCst);
                }
            }
        });
        stream
    }

    /// The stream with this handle, in any context.
    fn anywhere(handle: u64) -> Outcome<Arc<Self>> {
        static DEFAULT: [OnceLock<Arc<Stream>>; MOST_DEVICES] = [const { OnceLock::new() }; MOST_DEVICES];
        match handle {
            0..=2 => device::current().map(|it| DEFAULT[it].get_or_init(|| Self::start(it)).clone()),
            _ => STREAMS.get(handle),
        }
    }

    /// The stream with this handle, which must belong to the current context.
    pub fn find(handle: u64) -> Outcome<Arc<Self>> {
        let stream = Self::anywhere(handle)?;
        require(stream.device() == device::current()?, CUDA_ERROR_INVALID_HANDLE)?;
        Ok(stream)
    }

    pub fn device(&self) -> usize {
        self.progress.device
    }

    pub fn push(&self, work: impl FnOnce(&mut View) -> Outcome + Send + 'static) -> Outcome {
        if self.capturing.load(SeqCst) {
            let what = "work was captured into a graph, which the stand-in cannot replay".into();
            return Err(violation(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, what));
        }
        let mut batches = lock(&BATCHES);
        batches.0 += 1;
        let (number, is_full) = (batches.0, batches.0 - batches.1 >= BATCH);
        drop(batches);
        if is_full {
            flush();
        }
        let work = move |view: &mut View| {
            drop(FLUSHED.wait_while(lock(&BATCHES), |batches| batches.1 < number));
            work(view)
        };
        self.progress.queued.fetch_add(1, SeqCst);
        self.queue.send(Box::new(work)).map_err(|_| CUDA_ERROR_INVALID_HANDLE)
    }

    pub fn synchronize(&self) -> Outcome {
        require(!self.capturing.load(SeqCst), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)?;
        self.progress.wait();
        device::healthy(self.device())
    }
}

fn word(view: &mut View, address: u64, write: bool) -> Outcome<&AtomicU32> {
    // SAFETY: `reach` checked the word, the view keeps it alive, and callers checked its alignment.
    Ok(unsafe { AtomicU32::from_ptr(view.reach(address, 4, write)?.cast()) })
}

exports! {
    fn cuStreamCreate(stream: Out<u64>, flags: u32) {
        valid(flags <= CU_STREAM_NON_BLOCKING)?;
        stream.set(STREAMS.add(Stream::start(device::current()?)))
    }

    fn cuStreamDestroy_v2(stream: u64) {
        STREAMS.remove(stream).map(drop)
    }

    fn cuStreamQuery(stream: u64) {
        flush();
        let Progress { device, queued, finished } = &*Stream::find(stream)?.progress.clone();
        require(finished.load(SeqCst) >= queued.load(SeqCst), CUDA_ERROR_NOT_READY)?;
        device::healthy(*device)
    }

    fn cuStreamSynchronize(stream: u64) {
        Stream::find(stream)?.synchronize()
    }

    fn cuCtxSynchronize() {
        drain(device::current()?);
        device::current().map(drop)
    }

    fn cuStreamGetCtx(stream: u64, context: Out<u64>) {
        context.set(device::context_of(Stream::anywhere(stream)?.device()))
    }

    fn cuStreamIsCapturing(stream: u64, status: Out<u32>) {
        status.set(Stream::anywhere(stream)?.capturing.load(SeqCst).into())
    }

    fn cuStreamBeginCapture_v2(stream: u64, mode: u32) {
        valid(mode == CU_STREAM_CAPTURE_MODE_GLOBAL && !Stream::find(stream)?.capturing.swap(true, SeqCst))?;
        CAPTURES.fetch_add(1, SeqCst);
        Ok(())
    }

    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        // SAFETY: `cuda.h` requires `mode` to be null or writable.
        let mode = unsafe { mode.as_mut() }.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    }

    fn cuStreamEndCapture(stream: u64, graph: Out<u64>) {
        valid(Stream::find(stream)?.capturing.swap(false, SeqCst))?;
        CAPTURES.fetch_sub(1, SeqCst);
        graph.set(1)
    }

    fn cuGraphDestroy(graph: u64) {
        valid(graph == 1)
    }

    fn cuStreamWaitValue32_v2(stream: u64, address: u64, value: u32, flags: u32) {
        valid(flags == CU_STREAM_WAIT_VALUE_GEQ && address.is_multiple_of(4))?;
        Stream::find(stream)?.push(move |view| {
            let word = word(view, address, false)?;
            wait_until(|| word.load(SeqCst).wrapping_sub(value) as i32 >= 0);
            Ok(())
        })
    }

    fn cuStreamWriteValue32_v2(stream: u64, address: u64, value: u32, flags: u32) {
        valid(flags == CU_STREAM_WRITE_VALUE_DEFAULT && address.is_multiple_of(4))?;
        Stream::find(stream)?.push(move |view| word(view, address, true).map(|word| word.store(value, SeqCst)))
    }
}
