//! A second thread for long copies within a host, since one processor cannot keep the memory busy.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use ignis_os::process::allowed_processors;

use crate::base::{lock, log, run_user_code};

type Work = &'static (dyn Fn() + Sync);

#[derive(Default)]
pub struct Copier {
    shared: Arc<Shared>,
    /// Whether the thread runs. It is started when it is first needed.
    has_thread: OnceLock<bool>,
    /// Held by the one caller that has the thread.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Shared {
    /// The work that is on offer, and whether the thread is to end.
    offer: Mutex<(Option<Work>, bool)>,
    changed: Condvar,
    is_working: AtomicBool,
}

/// Dropping this takes an offer back, or else waits until the thread has finished with it.
struct Offered<'a>(&'a Shared);

impl Drop for Offered<'_> {
    fn drop(&mut self) {
        lock(&self.0.offer).0 = None;
        while self.0.is_working.load(Acquire) {
            std::thread::yield_now();
        }
    }
}

impl Shared {
    fn run(&self) {
        loop {
            let waited = self.changed.wait_while(lock(&self.offer), |(work, ends)| work.is_none() && !*ends);
            let mut offer = waited.unwrap_or_else(PoisonError::into_inner);
            let Some(work) = offer.0.take() else { return };
            self.is_working.store(true, Relaxed);
            drop(offer);
            run_user_code(work);
            self.is_working.store(false, Release);
            log::flush();
        }
    }
}

impl Copier {
    /// Calls `work` on this thread, and also on the copier's if that gets to it in time.
    pub fn share(&self, work: &(dyn Fn() + Sync)) {
        let start = || {
            let shared = Arc::clone(&self.shared);
            allowed_processors().len() > 1
                && ignis_os::thread::spawn("ignis-copier", move || shared.run()).is_ok()
        };
        let Some(_turn) = self.has_thread.get_or_init(start).then(|| self.turn.try_lock().ok()).flatten()
        else {
            return work();
        };
        let _offered = Offered(&self.shared);
        // SAFETY: only the lifetime changes, and `_offered` ends the thread's use of the work before it does.
        lock(&self.shared.offer).0 = Some(unsafe { std::mem::transmute::<&(dyn Fn() + Sync), Work>(work) });
        self.shared.changed.notify_one();
        work();
    }

    pub fn stop(&self) {
        lock(&self.shared.offer).1 = true;
        self.shared.changed.notify_one();
    }
}
