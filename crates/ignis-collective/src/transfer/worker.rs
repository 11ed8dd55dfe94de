//! The one thread that moves an agent's sessions while no caller does.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use crate::base::lock;
use crate::transport::{Sleeper, WaitSet};

/// How often the worker looks at a session that callers have been using. They then need not wake it for each transfer.
const TICK: Duration = Duration::from_millis(1);
/// With more sessions than this to look at, those that have been quiet are told to rest.
const MOST_WATCHED: usize = 16;

/// What a pass over a session has found.
#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    Moved,
    /// It waits for its link or its adapter.
    Blocked,
    /// Callers are moving it, or soon may be.
    Attended,
    /// Nothing can happen until it is woken.
    Idle,
}

pub trait Task: Send + Sync {
    /// Makes one pass. A session that `may_rest` stops watching a quiet link.
    fn turn(&self, may_rest: bool) -> Progress;

    /// Arranges that `sleeper` or the session's waker is woken once it can move.
    fn arm(&self, sleeper: &Sleeper, wait: &mut WaitSet);

    fn disarm(&self);
}

pub struct Worker {
    inbox: Mutex<Inbox>,
    has_news: AtomicBool,
    sleeper: Arc<Sleeper>,
}

#[derive(Default)]
struct Inbox {
    woken: Vec<Weak<dyn Task>>,
    is_asleep: bool,
    has_ended: bool,
}

struct TaskWaker(Arc<Worker>, Weak<dyn Task>);

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.change(|inbox| inbox.woken.push(self.1.clone()));
    }
}

impl Worker {
    pub fn start() -> io::Result<Arc<Self>> {
        let worker =
            Arc::new(Self { inbox: Mutex::default(), has_news: false.into(), sleeper: Sleeper::new()? });
        let shared = Arc::clone(&worker);
        ignis_os::thread::spawn("ignis-transfer", move || shared.run())?;
        Ok(worker)
    }

    pub fn waker(self: &Arc<Self>, task: Weak<dyn Task>) -> Waker {
        Arc::new(TaskWaker(Arc::clone(self), task)).into()
    }

    /// Has the thread end. It may be the caller.
    pub fn stop(&self) {
        self.change(|inbox| (inbox.has_ended, inbox.woken) = (true, Vec::new()));
    }

    fn change(&self, change: impl FnOnce(&mut Inbox)) {
        let mut inbox = lock(&self.inbox);
        if !inbox.has_ended {
            change(&mut inbox);
        }
        self.has_news.store(true, SeqCst);
        if std::mem::take(&mut inbox.is_asleep) {
            drop(inbox);
            self.sleeper.doorbell.ring();
        }
    }

    fn run(&self) {
        let (mut watched, mut backoff) = (BTreeMap::<usize, Arc<dyn Task>>::new(), Backoff::default());
        let (mut armed, mut wait) = (Vec::<Arc<dyn Task>>::new(), None::<WaitSet>);
        loop {
            if self.has_news.load(Relaxed) && self.has_news.swap(false, SeqCst) {
                let mut inbox = lock(&self.inbox);
                if inbox.has_ended {
                    return;
                }
                let woken = std::mem::take(&mut inbox.woken);
                drop(inbox);
                // What has been armed may no longer be all that there is to wait for.
                wait = None;
                armed.drain(..).for_each(|task| task.disarm());
                watched.extend(woken.iter().filter_map(|task| Some((task.as_ptr().addr(), task.upgrade()?))));
            }
            let may_rest = watched.len() > MOST_WATCHED;
            let (mut has_moved, mut is_attended, mut blocked) = (false, false, 0);
            watched.retain(|_, task| {
                let progress = task.turn(may_rest);
                has_moved |= progress == Progress::Moved;
                is_attended |= progress == Progress::Attended;
                blocked += usize::from(progress == Progress::Blocked);
                progress != Progress::Idle
            });
            match wait.take() {
                _ if has_moved => {
                    backoff.reset();
                    backoff.spread_out();
                }
                Some(mut wait) => {
                    if is_attended {
                        wait.at_most(TICK);
                    }
                    self.sleep(&wait);
                }
                None if blocked > 0 && backoff.pause(Instant::now()) => {}
                // One more pass follows, for what has happened just before the arming.
                None => {
                    let wait = wait.insert(WaitSet::new(Duration::MAX));
                    armed.extend(watched.values().cloned().inspect(|task| task.arm(&self.sleeper, wait)));
                    fence(SeqCst);
                    continue;
                }
            }
            armed.drain(..).for_each(|task| task.disarm());
        }
    }

    fn sleep(&self, wait: &WaitSet) {
        let mut inbox = lock(&self.inbox);
        if !self.has_news.load(SeqCst) {
            inbox.is_asleep = true;
            drop(inbox);
            self.sleeper.sleep(wait);
            lock(&self.inbox).is_asleep = false;
        }
    }
}
