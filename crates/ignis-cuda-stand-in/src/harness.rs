//! Runs a test in processes of its own that have the stand-in as their driver.
//!
//! With `IGNIS_TEST_GPU=1` the same tests use the real driver. Those that need a made-up machine, or the
//! stand-in's records, belong in a module named `stand_in`, which `scripts/gpu-check` skips.

use std::env::{self, consts};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use ignis_cuda::DRIVER_VARIABLE;
use ignis_cuda::sys::*;

use crate::probe::Probe;

const ROLE: &str = "IGNIS_TEST_ROLE";
const TEST: &str = "IGNIS_TEST_NAME";
const DEADLINE: Duration = Duration::from_secs(300);

/// Whether the tests were asked to use a real GPU.
pub fn on_gpu() -> bool {
    env::var_os("IGNIS_TEST_GPU").is_some_and(|value| value == "1")
}

/// The stand-in library, which cargo builds beside the test.
pub fn library() -> PathBuf {
    let name = format!("{}ignis_cuda_stand_in{}", consts::DLL_PREFIX, consts::DLL_SUFFIX);
    let path = env::current_exe().expect("the test has a path").with_file_name(name);
    assert!(path.exists(), "{} is missing", path.display());
    path
}

/// Gives `command` a driver that pretends to be `machine`: words such as `devices=2 no-vmm`.
pub fn set_driver<'a>(command: &'a mut Command, machine: &str) -> &'a mut Command {
    if on_gpu() {
        assert!(machine.is_empty(), "a test that makes up a machine belongs in a module named stand_in");
        return command;
    }
    command.env(DRIVER_VARIABLE, library()).env(crate::machine::VARIABLE, machine)
}

/// The role that [`again`] gave this process; none in the test runner itself.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A command that runs the current test alone, in a new process with this role.
pub fn again(role: &str) -> Command {
    let test = env::var(TEST).unwrap_or_else(|_| thread::current().name().expect("a test's thread").into());
    let mut command = Command::new(env::current_exe().expect("the test has a path"));
    command.args([&test, "--exact", "--include-ignored", "--nocapture"]).env(TEST, &test).env(ROLE, role);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    command
}

/// A child process that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    /// Starts the command.
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().expect("the process starts"))
    }

    /// Waits for the process to end, for a few minutes at most.
    pub fn wait(&mut self) -> ExitStatus {
        let mut status = None;
        eventually("the end of a test's process", || {
            status = self.0.try_wait().expect("the process is ours");
            status.is_some()
        });
        status.expect("it has ended")
    }

    /// Fails the test unless the process ends well.
    pub fn succeeds(mut self) {
        let status = self.wait();
        assert!(status.success(), "a process of the test ended with {status}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Polls until `condition` holds, and fails the test if that takes minutes.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let begun = Instant::now();
    while !condition() {
        assert!(begun.elapsed() < DEADLINE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

/// Runs `test` in a process of its own on `machine`, and fails if it breaks a rule or leaks.
pub fn isolated(machine: &str, test: impl FnOnce()) {
    if role().is_none() {
        return Process::start(set_driver(&mut again("main"), machine)).succeeds();
    }
    audited(test);
}

/// Runs `test` here, and fails if it breaks a rule or leaks. A process whose parent died ends by itself.
pub fn audited(test: impl FnOnce()) {
    thread::spawn(|| {
        thread::sleep(DEADLINE);
        std::process::exit(124);
    });
    test();
    if !on_gpu() {
        let Audit { violations, live } = audit();
        assert!(violations.is_empty(), "the driver's rules were broken: {violations:?}");
        assert!(live.is_empty(), "leaked: {live:?}");
    }
}

/// The stand-in's records.
#[derive(Debug, Default)]
pub struct Audit {
    /// What was done that `cuda.h` forbids or leaves undefined.
    pub violations: Vec<String>,
    /// The kind of each object that has not been released.
    pub live: Vec<String>,
}

/// Reads the records of the stand-in that this process has loaded.
pub fn audit() -> Audit {
    type Report = extern "C" fn(*mut Audit, bool, *const u8, usize);
    extern "C" fn report(audit: *mut Audit, is_violation: bool, text: *const u8, len: usize) {
        // SAFETY: the stand-in passes our pointer back, with a string of `len` bytes.
        let (audit, text) = unsafe { (&mut *audit, std::slice::from_raw_parts(text, len)) };
        let list = if is_violation { &mut audit.violations } else { &mut audit.live };
        list.push(String::from_utf8_lossy(text).into_owned());
    }
    let mut audit = Audit::default();
    // SAFETY: the library is built from this crate, which defines the function with this type.
    unsafe {
        let library = libloading::Library::new(library()).expect("the stand-in loads");
        library.get::<extern "C" fn(Report, *mut Audit)>(b"ignis_stand_in_audit").unwrap()(
            report, &mut audit,
        );
    }
    for _ in 0..GATES.load(SeqCst) {
        let gate = audit.live.iter().position(|kind| kind == "host registration");
        audit.live.remove(gate.expect("a gate stays registered"));
    }
    audit
}

fn probe(question: Probe, device: usize) -> u64 {
    // SAFETY: the library is built from this crate, which defines the function with this type.
    unsafe {
        let library = libloading::Library::new(library()).expect("the stand-in loads");
        library.get::<extern "C" fn(Probe, usize) -> u64>(b"ignis_stand_in_probe").unwrap()(question, device)
    }
}

/// How many operations `work` puts on streams from this thread.
pub fn operations_of(work: impl FnOnce()) -> u64 {
    let before = probe(Probe::Operations, 0);
    work();
    probe(Probe::Operations, 0) - before
}

/// How many times `work` asks the driver about a pointer from this thread.
pub fn pointer_queries_of(work: impl FnOnce()) -> u64 {
    let before = probe(Probe::PointerQueries, 0);
    work();
    probe(Probe::PointerQueries, 0) - before
}

/// How many of this process's kernels are running on a device.
pub fn running_kernels(device: usize) -> u64 {
    probe(Probe::RunningKernels, device)
}

/// How much of a device's memory this process holds.
pub fn bytes_on(device: usize) -> u64 {
    probe(Probe::Bytes, device)
}

/// Keeps this process's kernels from starting on a device during `work`, as if other work had filled it.
pub fn with_kernels_held<T>(device: usize, work: impl FnOnce() -> T) -> T {
    probe(Probe::HoldKernels, device);
    let result = work();
    probe(Probe::ReleaseKernels, device);
    result
}

/// A captured graph, ready to be replayed. It works on a real driver too.
pub struct Graph(CUgraphExec);

impl Graph {
    /// Captures what `work` queues. Other threads may go on as they like, since they may be other ranks.
    ///
    /// # Safety
    /// `stream` is a live stream of the current context, and is not a default one.
    pub unsafe fn capture(stream: CUstream, work: impl FnOnce()) -> Self {
        let (driver, mut graph, mut executable) =
            (ignis_cuda::driver().unwrap(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is live, and the graph is destroyed once.
        unsafe {
            driver.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
            work();
            driver.cuStreamEndCapture(stream, &mut graph).unwrap();
            driver.cuGraphInstantiateWithFlags(&mut executable, graph, 0).unwrap();
            driver.cuGraphDestroy(graph).unwrap();
        }
        Self(executable)
    }

    /// Queues a replay.
    ///
    /// # Safety
    /// `stream` is as for `capture`, and the memory that the graph uses lives until the replay has ended.
    pub unsafe fn launch(&self, stream: CUstream) {
        // SAFETY: the graph, the stream and the memory are live.
        unsafe { ignis_cuda::driver().unwrap().cuGraphLaunch(self.0, stream).unwrap() };
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and is not used again.
        let _ = unsafe { ignis_cuda::driver().unwrap().cuGraphExecDestroy(self.0) };
    }
}

/// Holds up a stream until it is opened or dropped. It works on a real driver too.
pub struct Gate(&'static AtomicU32);

impl Gate {
    /// Makes everything that is queued on `stream` from now on wait.
    ///
    /// # Safety
    /// `stream` is a live stream that is not a default one.
    pub unsafe fn close(stream: CUstream) -> Self {
        /// The flag gets a whole page, which stays pinned because unpinning would wait for the device.
        #[repr(align(4096))]
        struct Page(AtomicU32);
        let word = &Box::leak(Box::new(Page(AtomicU32::new(0)))).0;
        let driver = ignis_cuda::driver().expect("a driver");
        let (mut context, mut address) = (ptr::null_mut(), 0);
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the stream is live, and the word is never freed.
        unsafe {
            driver.cuStreamGetCtx(stream, &mut context).unwrap();
            driver.cuCtxPushCurrent(context).unwrap();
            driver.cuMemHostRegister(word.as_ptr().cast(), size_of::<Page>(), flags).unwrap();
            driver.cuMemHostGetDevicePointer(&mut address, word.as_ptr().cast(), 0).unwrap();
            driver.cuStreamWaitValue32(stream, address, 1, 0).unwrap();
            driver.cuCtxPopCurrent(&mut context).unwrap();
        }
        GATES.fetch_add(1, SeqCst);
        Self(word)
    }

    /// Lets the stream go on.
    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.store(1, SeqCst);
    }
}

/// How many host registrations belong to gates.
static GATES: AtomicU32 = AtomicU32::new(0);
