//! Tells Python of what has ended, from threads that do not have the GIL.

use std::io::Write;
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use pyo3::prelude::*;

use crate::lock;

/// The tokens that have been woken.
#[derive(Default)]
pub struct Queue {
    tokens: Mutex<Vec<u64>>,
    /// Gets a byte when the queue stops being empty. It may be any kind of stream socket.
    socket: Option<TcpStream>,
}

impl Queue {
    fn put(&self, token: u64) {
        let mut tokens = lock(&self.tokens);
        tokens.push(token);
        let is_first = tokens.len() == 1;
        drop(tokens);
        if let Some(mut socket) = self.socket.as_ref().filter(|_| is_first) {
            // A socket that is full will be read anyway, and one that is closed has no loop left to wake.
            let _ = socket.write(&[0]);
        }
    }

    pub fn take(&self) -> Vec<u64> {
        std::mem::take(&mut lock(&self.tokens))
    }
}

/// Those who wait for one thing. The library sees them as one waker, however many come and go.
#[derive(Default)]
pub struct Watchers(Mutex<Vec<(Arc<Queue>, u64)>>);

impl Watchers {
    /// Runs `poll` with a context whose waker puts `token` in `queue`.
    pub fn watch<T>(
        self: &Arc<Self>,
        (queue, token): (&Arc<Queue>, u64),
        poll: impl FnOnce(&mut Context<'_>) -> T,
    ) -> T {
        let mut watchers = lock(&self.0);
        // A queue that only this list keeps was an event loop's, and that has gone.
        watchers.retain(|(other, _)| Arc::strong_count(other) > 1 && !Arc::ptr_eq(other, queue));
        watchers.push((Arc::clone(queue), token));
        drop(watchers);
        poll(&mut Context::from_waker(&Waker::from(Arc::clone(self))))
    }
}

impl Wake for Watchers {
    fn wake(self: Arc<Self>) {
        let watchers = std::mem::take(&mut *lock(&self.0));
        watchers.iter().for_each(|(queue, token)| queue.put(*token));
    }
}

/// The queue of one event loop, which reads the other end of `socket`.
#[pyclass(frozen, module = "ignis._native")]
pub struct Wakeups(pub Arc<Queue>);

#[pymethods]
impl Wakeups {
    /// Takes over a non-blocking socket.
    #[new]
    fn new(socket: u32) -> Self {
        // SAFETY: the package has detached the socket from its Python object, so nothing else owns it.
        #[cfg(unix)]
        let socket = unsafe { std::os::fd::FromRawFd::from_raw_fd(socket as _) };
        // SAFETY: as above.
        #[cfg(windows)]
        let socket = unsafe { std::os::windows::io::FromRawSocket::from_raw_socket(socket.into()) };
        Self(Arc::new(Queue { tokens: Mutex::default(), socket: Some(socket) }))
    }

    /// The tokens that have been woken since the last call.
    fn take(&self) -> Vec<u64> {
        self.0.take()
    }
}

/// A function of `ignis._awaiting`. That imports asyncio, so it is loaded only when something is awaited.
pub fn awaiting<'py>(py: Python<'py>, function: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("ignis._awaiting")?.getattr(function)
}
