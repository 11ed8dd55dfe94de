//! Captures streams into graphs, and replays them. Each captured stream is a *lane*, which replays on a thread
//! of its own, so work that lacks a dependency really does overlap.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use ignis_cuda::sys::*;

use crate::audit::{Table, violation};
use crate::space::View;
use crate::stream::{Stream, Work, wait_until};
use crate::{Out, Outcome, device, lock, require, valid};

static GRAPHS: Table<Arc<Graph>> = Table::new("graph");
static EXECUTABLES: Table<Arc<Graph>> = Table::new("executable graph");
/// Only objects that no graph has taken yet.
static USER_OBJECTS: Table<Arc<Callback>> = Table::new("user object");
static GLOBAL_CAPTURES: AtomicU32 = AtomicU32::new(0);

thread_local! {
    static CAPTURE_MODE: Cell<u32> = const { Cell::new(CU_STREAM_CAPTURE_MODE_GLOBAL) };
    static OWN_CAPTURES: Cell<u32> = const { Cell::new(0) };
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// How much of each lane's work comes before something.
type Clock = Vec<usize>;

#[derive(Default)]
struct Graph {
    lanes: Mutex<Vec<Recording>>,
    /// Each is destroyed once the graph, its executables and their replays have all gone.
    objects: Mutex<Vec<Arc<Callback>>>,
    /// The replays of one executable never overlap.
    replaying: Mutex<()>,
}

#[derive(Default)]
struct Recording {
    work: Vec<(Clock, Work)>,
    clock: Clock,
}

struct Capture {
    handle: u64,
    mode: u32,
    graph: Arc<Graph>,
    streams: Mutex<Vec<Arc<Stream>>>,
    has_ended: AtomicBool,
}

/// A stream's part in a capture.
pub struct Lane(Arc<Capture>, usize);

/// Where a captured event was recorded.
#[derive(Clone)]
pub struct Point(Arc<Capture>, Clock);

/// A user object's destructor, with its argument.
struct Callback(CUhostFn, usize);

impl Drop for Callback {
    fn drop(&mut self) {
        call_back(self.0, self.1);
    }
}

fn call_back(function: CUhostFn, argument: usize) {
    IS_IN_CALLBACK.set(true);
    // SAFETY: the driver's caller gave the function and its argument together.
    unsafe { function(argument as _) };
    IS_IN_CALLBACK.set(false);
}

pub fn refuse_in_callback() -> Outcome {
    match IS_IN_CALLBACK.get() {
        true => Err(violation(CUDA_ERROR_NOT_PERMITTED, "a callback called the driver".into())),
        false => Ok(()),
    }
}

/// Refuses a call that would invalidate a capture, unless this thread's mode is relaxed.
pub fn refuse_during_capture(call: &str) -> Outcome {
    if GLOBAL_CAPTURES.load(SeqCst) + OWN_CAPTURES.get() == 0
        || CAPTURE_MODE.get() == CU_STREAM_CAPTURE_MODE_RELAXED
    {
        return Ok(());
    }
    Err(violation(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, format!("{call} was called during a capture")))
}

pub fn live() -> Vec<&'static str> {
    [GRAPHS.live(), EXECUTABLES.live(), USER_OBJECTS.live()].concat()
}

impl Lane {
    fn join(capture: &Arc<Capture>, stream: &Arc<Stream>) -> Self {
        let mut lanes = lock(&capture.graph.lanes);
        let index = lanes.len();
        lanes.push(Recording { work: Vec::new(), clock: vec![0; index + 1] });
        lock(&capture.streams).push(stream.clone());
        Self(capture.clone(), index)
    }

    pub fn add(&self, work: Work) {
        let lane = &mut lock(&self.0.graph.lanes)[self.1];
        lane.work.push((lane.clock.clone(), work));
        lane.clock[self.1] += 1;
    }

    pub fn point(&self) -> Point {
        Point(self.0.clone(), lock(&self.0.graph.lanes)[self.1].clock.clone())
    }
}

/// Makes `stream` wait for an event, where either is captured. The stream joins the event's capture.
pub fn wait_for(stream: &Arc<Stream>, point: Option<Point>) -> Outcome {
    let refusal =
        || violation(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a wait crossed the edge of a capture".into());
    let Point(capture, clock) = point.filter(|point| !point.0.has_ended.load(SeqCst)).ok_or_else(refusal)?;
    let mut lane = lock(&stream.lane);
    let Lane(own, index) = lane.get_or_insert_with(|| Lane::join(&capture, stream));
    if own.handle != capture.handle {
        return Err(refusal());
    }
    let own = &mut lock(&capture.graph.lanes)[*index].clock;
    own.resize(own.len().max(clock.len()), 0);
    own.iter_mut().zip(clock).for_each(|(own, theirs)| *own = theirs.max(*own));
    Ok(())
}

impl Graph {
    fn replay(&self, device: usize) -> Outcome {
        let (_alone, lanes) = (lock(&self.replaying), lock(&self.lanes));
        let done: Vec<_> = lanes.iter().map(|_| AtomicUsize::new(0)).collect();
        let run = |index: usize| {
            for (after, work) in &lanes[index].work {
                wait_until(|| after.iter().zip(&done).all(|(&needed, done)| done.load(SeqCst) >= needed));
                if let Err(fault) = device::healthy(device).and_then(|()| work(&mut View::new(device))) {
                    device::ruin(device, fault);
                }
                done[index].fetch_add(1, SeqCst);
            }
        };
        thread::scope(|scope| {
            (1..lanes.len()).for_each(|index| drop(scope.spawn(move || run(index))));
            run(0);
        });
        device::healthy(device)
    }
}

/// Counts a capture in, or out with `change` at -1.
fn count_capture(mode: u32, change: i32) {
    match mode {
        CU_STREAM_CAPTURE_MODE_GLOBAL => _ = GLOBAL_CAPTURES.fetch_add(change as u32, SeqCst),
        CU_STREAM_CAPTURE_MODE_THREAD_LOCAL => {
            OWN_CAPTURES.set(OWN_CAPTURES.get().wrapping_add_signed(change))
        }
        _ => {}
    }
}

exports! {
    fn cuStreamIsCapturing(stream: u64, status: Out<u32>) {
        status.set(lock(&Stream::anywhere(stream)?.lane).is_some().into())
    }

    fn cuStreamGetCaptureInfo_v2(stream: u64, status: Out<u32>, id: Out<u64>, graph: Out<u64>, nodes: u64, count: u64) {
        valid(nodes == 0 && count == 0)?;
        let handle = lock(&Stream::anywhere(stream)?.lane).as_ref().map(|lane| lane.0.handle);
        status.set(handle.is_some().into())?;
        handle.map_or(Ok(()), |handle| id.set(handle).and(graph.set(handle)))
    }

    fn cuStreamBeginCapture_v2(stream: u64, mode: u32) {
        valid(stream > 2 && mode <= CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let (stream, graph) = (Stream::find(stream)?, Arc::<Graph>::default());
        let mut lane = lock(&stream.lane);
        valid(lane.is_none())?;
        let (handle, streams, has_ended) = (GRAPHS.add(graph.clone()), Mutex::default(), false.into());
        *lane = Some(Lane::join(&Arc::new(Capture { handle, mode, graph, streams, has_ended }), &stream));
        count_capture(mode, 1);
        Ok(())
    }

    fn cuStreamEndCapture(stream: u64, graph: Out<u64>) {
        let stream = Stream::find(stream)?;
        let origin = lock(&stream.lane).as_ref().filter(|lane| lane.1 == 0).map(Lane::point);
        let Point(capture, clock) = origin.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        capture.has_ended.store(true, SeqCst);
        count_capture(capture.mode, -1);
        for stream in std::mem::take(&mut *lock(&capture.streams)) {
            lock(&stream.lane).take();
        }
        // A captured event outlives its capture, and must not keep the graph's objects alive.
        let (lanes, objects) = (std::mem::take(&mut *lock(&capture.graph.lanes)), std::mem::take(&mut *lock(&capture.graph.objects)));
        GRAPHS.remove(capture.handle)?;
        if lanes.iter().enumerate().any(|(index, lane)| clock.get(index).unwrap_or(&0) < &lane.work.len()) {
            return Err(violation(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "a captured stream was not joined".into()));
        }
        graph.set(GRAPHS.add(Arc::new(Graph { lanes: lanes.into(), objects: objects.into(), ..Graph::default() })))
    }

    fn cuThreadExchangeStreamCaptureMode(mode: *mut u32) {
        // SAFETY: `cuda.h` requires `mode` to be null or writable.
        let mode = unsafe { mode.as_mut() }.ok_or(CUDA_ERROR_INVALID_VALUE)?;
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    }

    fn cuGraphInstantiateWithFlags(executable: Out<u64>, graph: u64, _flags: u64) {
        refuse_during_capture("cuGraphInstantiateWithFlags")?;
        executable.set(EXECUTABLES.add(GRAPHS.get(graph)?))
    }

    fn cuGraphLaunch(executable: u64, stream: u64) {
        let graph = EXECUTABLES.get(executable)?;
        Stream::find(stream)?.push(move |view| graph.replay(view.device()))
    }

    fn cuGraphExecDestroy(executable: u64) {
        EXECUTABLES.remove(executable).map(drop)
    }

    fn cuGraphDestroy(graph: u64) {
        GRAPHS.remove(graph).map(drop)
    }

    fn cuLaunchHostFunc(stream: u64, function: CUhostFn, argument: usize) {
        Stream::find(stream)?.push(move |_| {
            call_back(function, argument);
            Ok(())
        })
    }

    fn cuUserObjectCreate(object: Out<u64>, argument: usize, destroy: CUhostFn, references: u32, flags: u32) {
        require(references == 1, CUDA_ERROR_NOT_SUPPORTED).and(valid(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC))?;
        object.set(USER_OBJECTS.add(Arc::new(Callback(destroy, argument))))
    }

    fn cuUserObjectRelease(object: u64, count: u32) {
        valid(count == 1)?;
        USER_OBJECTS.remove(object).map(drop)
    }

    fn cuGraphRetainUserObject(graph: u64, object: u64, count: u32, flags: u32) {
        require(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE, CUDA_ERROR_NOT_SUPPORTED)?;
        lock(&GRAPHS.get(graph)?.objects).push(USER_OBJECTS.remove(object)?);
        Ok(())
    }
}
