//! Starts threads, or says which limit prevents it.
//!
//! On Linux and macOS these are plain POSIX threads. Those of the standard library abort the process if they cannot map a
//! signal stack, and begin by taking a lock that another thread may have held at a fork.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, io, thread};

/// Takes a thread's result. Dropping it lets the thread run on.
pub struct JoinHandle<T> {
    native: Arc<Native>,
    result: Arc<Mutex<Option<thread::Result<T>>>>,
}

/// Holds the thread until it has been joined.
struct Native(Mutex<Option<sys::Thread>>, sys::Id);

impl Native {
    fn join(&self) {
        // This comes before the thread is taken, so that its scope still waits for it.
        assert!(self.1 != sys::current() || lock(&self.0).is_none(), "a thread cannot join itself");
        // The lock is held throughout, so that a second caller waits too.
        let mut thread = lock(&self.0);
        if let Some(thread) = thread.take() {
            thread.join();
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> JoinHandle<T> {
    /// Waits for the thread to end, and gives its result or its panic. The thread itself must not call this.
    pub fn join(self) -> thread::Result<T> {
        self.native.join();
        lock(&self.result).take().unwrap_or_else(|| Err(Box::new("the thread was ended from outside")))
    }

    /// Whether the thread's work has returned or panicked.
    pub fn is_finished(&self) -> bool {
        lock(&self.result).is_some()
    }

    /// Whether the caller is the thread.
    pub fn is_current(&self) -> bool {
        self.native.1 == sys::current()
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}

/// Runs `work` on a new thread. [`limits::explain`](crate::limits::explain) knows the error.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // SAFETY: the work and its result borrow nothing.
    unsafe { spawn_unchecked(name, work) }
}

/// # Safety
/// The thread is joined before `'a` ends.
unsafe fn spawn_unchecked<'a, T: Send + 'a>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'a,
) -> io::Result<JoinHandle<T>> {
    let result = Arc::new(Mutex::new(None));
    let shared = Arc::clone(&result);
    let main: Box<dyn FnOnce() + Send + 'a> = Box::new(move || {
        let outcome = catch_unwind(AssertUnwindSafe(work));
        *lock(&shared) = Some(outcome);
    });
    // SAFETY: only the lifetime changes, and the thread ends within it.
    let main =
        unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + 'a>, Box<dyn FnOnce() + Send>>(main) };
    let (thread, id) = sys::Thread::start(name, main)?;
    Ok(JoinHandle { native: Arc::new(Native(Mutex::new(Some(thread)), id)), result })
}

/// Starts threads that may borrow whatever outlives the call of [`scope`].
pub struct Scope<'env> {
    threads: Mutex<Vec<Arc<Native>>>,
    invariant: PhantomData<&'env mut &'env ()>,
}

/// Runs `body`, and then waits for every thread that it started. Only [`JoinHandle::join`] reports their panics.
pub fn scope<'env, R>(body: impl FnOnce(&Scope<'env>) -> R) -> R {
    body(&Scope { threads: Mutex::default(), invariant: PhantomData })
}

impl<'env> Scope<'env> {
    /// As [`spawn`].
    pub fn spawn<T: Send + 'env>(
        &self,
        name: &str,
        work: impl FnOnce() -> T + Send + 'env,
    ) -> io::Result<JoinHandle<T>> {
        // SAFETY: `scope` owns `self` and drops it within `'env`, even in a panic. That joins the thread.
        let handle = unsafe { spawn_unchecked(name, work) }?;
        lock(&self.threads).push(Arc::clone(&handle.native));
        Ok(handle)
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        for thread in lock(&self.threads).iter() {
            thread.join();
        }
    }
}
