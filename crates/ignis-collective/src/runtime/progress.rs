//! The thread that advances calls that nobody is waiting for.
//!
//! A process has one, which all its communicators share. Ranks that are threads of one process have one each, up
//! to the number of processors. It gives each *active* communicator one pass in turn. One whose calls are all
//! blocked is *parked* until its links or its deadline wake the thread, so it takes no time from the others.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ignis_os::fork::{ForkSafe, Generation};
use ignis_os::job::bind_to_processor;
use ignis_os::process::{allowed_processors, current_processor};

use super::deferral::{Finding, LOOK_EVERY, Request};
use super::engine::{Advice, YieldPolicy};
use super::{Executor, State};
use crate::base::lock;
use crate::base::settings::LONGEST_WAIT;
use crate::transport::{Sleeper, WaitSet};

const NO_PROCESSOR: usize = usize::MAX;
/// A caller that runs an engine hands it back when it stops. This covers a race with that.
const RETRY_LOCKED: Duration = Duration::from_millis(100);
/// While some communicators are active, the thread looks this often whether parked ones can move.
const CHECK_EVERY: Duration = Duration::from_micros(100);
/// A wake-up does not say which parked communicator it is for, so all are tried. The thread waits this long for
/// each eight of them before it does so again, which keeps that to a small part of its time.
const PAUSE_PER_EIGHT: Duration = Duration::from_micros(200);

type Threads = BTreeMap<usize, (Generation, Weak<ProgressThread>)>;
static THREADS: ForkSafe<Mutex<Threads>> = ForkSafe::new(Mutex::new(BTreeMap::new()));

/// The thread ends when this is dropped.
pub struct ProgressThread(Arc<Shared>);

struct Shared {
    inbox: Mutex<Inbox>,
    has_news: AtomicBool,
    sleeper: Arc<Sleeper>,
    /// Whether the thread binds itself to `caller_processor`, from which calls were last started.
    follows_caller: bool,
    caller_processor: AtomicUsize,
}

#[derive(Default)]
struct Inbox {
    added: Vec<Arc<Executor>>,
    watched: Vec<Weak<Executor>>,
    /// The keys of parked communicators to try again.
    resumed: Vec<usize>,
    is_asleep: bool,
    has_ended: bool,
}

fn key(executor: &Executor) -> usize {
    std::ptr::from_ref(executor).addr()
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = lock(&self.inbox);
        change(&mut inbox);
        self.has_news.store(true, SeqCst);
        if std::mem::take(&mut inbox.is_asleep) {
            drop(inbox);
            self.sleeper.doorbell.ring();
        }
    }
}

/// Resumes one parked communicator.
struct Resume(Arc<Shared>, usize);

impl Wake for Resume {
    fn wake(self: Arc<Self>) {
        self.0.change(|inbox| inbox.resumed.push(self.1));
    }
}

impl ProgressThread {
    /// The thread for a rank that has `lower_ranks` other threads of this process before it. It is started if need be.
    pub fn for_rank(lower_ranks: usize, state: &State) -> io::Result<Arc<Self>> {
        let (processors, places) = (allowed_processors().len().max(1), &state.topology.places);
        let mut threads = lock(&THREADS);
        let running = threads.get(&(lower_ranks % processors)).filter(|(made, _)| !made.is_inherited());
        if let Some(thread) = running.and_then(|(_, thread)| thread.upgrade()) {
            return Ok(thread);
        }
        // With exactly one processor for each rank, the system tends to put two ranks' busy threads on the same
        // one while another idles. So there this thread stays with the one that starts the calls.
        let follows_caller =
            places.iter().filter(|place| place.host == places[state.rank].host).count() == processors;
        let (inbox, has_news, caller_processor) = (Mutex::default(), false.into(), NO_PROCESSOR.into());
        let shared =
            Arc::new(Shared { inbox, has_news, sleeper: Sleeper::new()?, follows_caller, caller_processor });
        let worker = Worker::new(Arc::clone(&shared), places[state.rank].is_throttled);
        ignis_os::thread::spawn("ignis-progress", move || worker.run())?;
        let thread = Arc::new(Self(shared));
        threads.insert(lower_ranks % processors, (Generation::current(), Arc::downgrade(&thread)));
        Ok(thread)
    }

    /// Has the thread advance a communicator until it has no call in flight, or watch it.
    pub(super) fn add(&self, executor: &Arc<Executor>, request: Request) {
        self.0.caller_processor.store(current_processor().unwrap_or(NO_PROCESSOR), Relaxed);
        self.0.change(|inbox| match request {
            Request::Advance => inbox.added.push(Arc::clone(executor)),
            Request::Watch => inbox.watched.push(Arc::downgrade(executor)),
        });
    }

    pub fn resume(&self, executor: &Executor) {
        self.0.change(|inbox| inbox.resumed.push(key(executor)));
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        self.0.change(|inbox| inbox.has_ended = true);
    }
}

struct Worker {
    shared: Arc<Shared>,
    active: BTreeMap<usize, Arc<Executor>>,
    parked: BTreeMap<usize, (Arc<Executor>, WaitSet, Instant)>,
    watched: Vec<Weak<Executor>>,
    next_look: Instant,
    /// When the thread may next try the parked communicators, and whether a wake-up is waiting for that.
    next_check: Instant,
    was_woken: bool,
    yield_policy: YieldPolicy,
    may_yield: bool,
    /// Whether a CPU quota makes sleeping better than yielding.
    is_throttled: bool,
    bound_to: usize,
}

impl Worker {
    fn new(shared: Arc<Shared>, is_throttled: bool) -> Self {
        let (active, parked, yield_policy, next_check) =
            (BTreeMap::new(), BTreeMap::new(), YieldPolicy::new(is_throttled), Instant::now());
        Self {
            shared,
            active,
            parked,
            watched: Vec::new(),
            next_look: next_check,
            next_check,
            was_woken: false,
            yield_policy,
            may_yield: !is_throttled,
            is_throttled,
            bound_to: NO_PROCESSOR,
        }
    }

    fn run(mut self) {
        while !(self.shared.has_news.load(Relaxed) && self.take_inbox()) {
            if !self.watched.is_empty() && Instant::now() >= self.next_look {
                self.look();
            }
            let mut should_yield = true;
            let mut active = std::mem::take(&mut self.active);
            active.retain(|_, executor| self.take_turn(executor, &mut should_yield));
            self.active = active;
            if self.active.is_empty() {
                self.sleep();
                self.may_yield = !self.is_throttled;
                continue;
            }
            if !self.parked.is_empty() && Instant::now() >= self.next_check {
                self.check_parked(Duration::ZERO);
                self.next_check = self.next_check.max(Instant::now() + CHECK_EVERY);
            }
            if should_yield {
                self.may_yield = self.yield_policy.give_way();
            }
        }
    }

    /// Returns whether the thread should end.
    fn take_inbox(&mut self) -> bool {
        self.shared.has_news.store(false, SeqCst);
        let Inbox { added, watched, resumed, has_ended, .. } = std::mem::take(&mut *lock(&self.shared.inbox));
        let resumed: Vec<_> =
            resumed.iter().filter_map(|key| self.parked.remove(key)).map(|parked| parked.0).collect();
        added.into_iter().chain(resumed).for_each(|executor| self.activate(executor));
        if self.watched.is_empty() {
            self.next_look = Instant::now() + LOOK_EVERY;
        }
        self.watched.extend(watched);
        let wanted = self.shared.caller_processor.load(Relaxed);
        if self.shared.follows_caller
            && ![self.bound_to, NO_PROCESSOR].contains(&wanted)
            && bind_to_processor(wanted).is_ok()
        {
            self.bound_to = wanted;
        }
        has_ended
    }

    fn activate(&mut self, executor: Arc<Executor>) {
        executor.is_in_background.store(true, SeqCst);
        self.parked.remove(&key(&executor));
        self.active.insert(key(&executor), executor);
    }

    fn look(&mut self) {
        for executor in std::mem::take(&mut self.watched).iter().filter_map(Weak::upgrade) {
            match executor.deferral.look(|| !executor.is_idle(), || executor.is_unattended()) {
                Finding::Nothing => self.watched.push(Arc::downgrade(&executor)),
                Finding::LeftAlone => self.activate(executor),
                Finding::Quiet => {}
            }
        }
        self.next_look = Instant::now() + LOOK_EVERY;
    }

    /// Gives a communicator one pass. Returns whether it stays active.
    fn take_turn(&mut self, executor: &Arc<Executor>, should_yield: &mut bool) -> bool {
        if executor.state.outstanding() == 0 {
            executor.is_in_background.store(false, SeqCst);
            return false;
        }
        let wait = match executor.try_engine() {
            None => Some(WaitSet::new(RETRY_LOCKED)),
            Some(mut engine) => {
                engine.is_progress_thread = true;
                match engine.step() {
                    Advice::Yield if self.may_yield => return true,
                    Advice::Yield | Advice::Sleep => {
                        let waker = Waker::from(Arc::new(Resume(Arc::clone(&self.shared), key(executor))));
                        engine.park(&self.shared.sleeper, &waker)
                    }
                    Advice::Continue | Advice::Reviewed => None,
                }
            }
        };
        let Some(wait) = wait else {
            *should_yield = false;
            return true;
        };
        let deadline = Instant::now() + wait.limit.min(LONGEST_WAIT);
        self.parked.insert(key(executor), (Arc::clone(executor), wait, deadline));
        false
    }

    fn sleep(&mut self) {
        let mut inbox = lock(&self.shared.inbox);
        if self.shared.has_news.load(SeqCst) {
            return;
        }
        inbox.is_asleep = true;
        drop(inbox);
        match self.next_check.checked_duration_since(Instant::now()).filter(|_| self.parked.len() >= 8) {
            Some(pause) => self.was_woken |= self.shared.sleeper.sleep(&WaitSet::new(pause)),
            None if self.watched.is_empty() => self.check_parked(Duration::MAX),
            None => self.check_parked(self.next_look.saturating_duration_since(Instant::now())),
        }
        lock(&self.shared.inbox).is_asleep = false;
    }

    /// Sleeps for up to `longest`, and makes active those parked communicators that may be able to move.
    fn check_parked(&mut self, longest: Duration) {
        let (now, mut all) =
            (Instant::now(), WaitSet::new(if self.was_woken { Duration::ZERO } else { longest }));
        for (_, wait, deadline) in self.parked.values() {
            all.sockets.extend(wait.sockets.iter().cloned());
            all.at_most(deadline.saturating_duration_since(now));
        }
        let (was_woken, now) =
            (self.shared.sleeper.sleep(&all) | std::mem::take(&mut self.was_woken), Instant::now());
        self.next_check = now + PAUSE_PER_EIGHT * (self.parked.len() / 8) as u32;
        self.parked.retain(|&key, (executor, _, deadline)| {
            let stays = !was_woken && now < *deadline;
            if !stays {
                self.active.insert(key, Arc::clone(executor));
            }
            stays
        });
    }
}
