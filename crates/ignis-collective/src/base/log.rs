//! Logging. A `tracing` subscriber is the user's code, so it may panic, block or call Ignis. Use [`log!`]
//! where this thread holds none of our locks, and [`log_later!`] where it may.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

thread_local! {
    static DEFERRED: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}
/// How many lines all threads have deferred. Reading this is cheaper than reading a thread-local.
static DEFERRED_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Logs a line now: `log!(INFO, "rank {rank} joined")`.
macro_rules! log {
    ($level:ident, $($line:tt)*) => {
        $crate::base::run_user_code(|| tracing::event!(target: "ignis", tracing::Level::$level, $($line)*))
    };
}

/// Keeps a line until this thread calls [`flush`].
macro_rules! log_later {
    ($level:ident, $($line:tt)*) => {
        if tracing::Level::$level <= tracing::level_filters::LevelFilter::current() {
            let line = format!($($line)*);
            $crate::base::log::defer(Box::new(move || tracing::event!(target: "ignis", tracing::Level::$level, "{line}")));
        }
    };
}

pub(crate) use {log, log_later};

pub fn defer(emit: Box<dyn FnOnce()>) {
    if DEFERRED.try_with(|lines| lines.borrow_mut().push(emit)).is_ok() {
        DEFERRED_COUNT.fetch_add(1, Relaxed);
    }
}

pub fn has_deferred() -> bool {
    DEFERRED.try_with(|lines| !lines.borrow().is_empty()).unwrap_or(false)
}

/// Logs this thread's deferred lines. The thread must hold none of our locks.
#[inline]
pub fn flush() {
    #[cold]
    fn emit() {
        let lines = DEFERRED.try_with(RefCell::take).unwrap_or_default();
        DEFERRED_COUNT.fetch_sub(lines.len(), Relaxed);
        lines.into_iter().for_each(super::run_user_code);
    }
    if DEFERRED_COUNT.load(Relaxed) > 0 {
        emit();
    }
}

/// Logs to standard error from now on, unless the program has a `tracing` subscriber of its own.
pub fn start(filter: &str) -> Result<(), String> {
    use tracing_subscriber::prelude::*;
    let filter: tracing_subscriber::filter::Targets = filter
        .replace(' ', "")
        .parse()
        .map_err(|error| format!("{error}; use a filter such as debug or ignis=info"))?;
    let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(output).with(filter));
    Ok(())
}
