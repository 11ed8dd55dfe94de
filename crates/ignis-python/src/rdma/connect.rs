//! Connecting two queue pairs.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ignis::rdma;
use pyo3::prelude::*;

use super::queues::{QueuePair, wait_interruptibly};
use super::{parse_address, parse_port};
use crate::arguments::argument;
use crate::error::{Raise, misuse};
use crate::lock;
use crate::waiting::{cancellably, duration};

fn pair(address: SocketAddr) -> (String, u16) {
    (address.ip().to_string(), address.port())
}

/// Connects queue pairs to listeners.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct Connector(pub rdma::Adapter);

#[pymethods]
impl Connector {
    /// Connects to `(address, port)`, and returns the private data that the peer accepted with.
    #[pyo3(signature = (queue_pair, peer, private_data=b"".as_slice(), timeout=30.0))]
    fn connect(
        &self,
        py: Python<'_>,
        queue_pair: &QueuePair,
        #[pyo3(from_py_with = argument)] peer: (String, i64),
        private_data: &[u8],
        #[pyo3(from_py_with = argument)] timeout: f64,
    ) -> PyResult<Vec<u8>> {
        let (peer, timeout) =
            (SocketAddr::new(parse_address(&peer.0)?, parse_port(peer.1)?), duration(timeout)?);
        let timeout = Some(timeout).filter(|timeout| timeout.as_secs() < u32::MAX.into());
        let connect =
            || self.0.create_connector()?.timeout(timeout).connect(&queue_pair.0, peer, private_data);
        cancellably(py, connect, || queue_pair.0.disconnect())?.map_err(Raise::raise)
    }
}

/// Takes requests to connect.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct Listener {
    listener: Mutex<Option<Arc<rdma::Listener>>>,
    /// The listener's `(address, port)`.
    #[pyo3(get)]
    address: (String, u16),
}

impl Listener {
    pub fn new(listener: rdma::Listener) -> Self {
        Self { address: pair(listener.local_addr()), listener: Mutex::new(Some(Arc::new(listener))) }
    }
}

#[pymethods]
impl Listener {
    /// Waits for a peer to connect.
    #[pyo3(signature = (timeout=600.0))]
    fn next_request(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = argument)] timeout: f64,
    ) -> PyResult<ConnectionRequest> {
        let wait = |slice| {
            let listener = lock(&self.listener).clone();
            listener.map(|listener| listener.next_request(slice)).transpose()
        };
        let request = wait_interruptibly(py, timeout, "request to connect", wait)?
            .ok_or_else(|| misuse("the listener is closed"))?;
        let (peer, private_data) = (pair(request.peer_addr()), request.private_data().to_vec());
        Ok(ConnectionRequest { request: Mutex::new(Some(request)), peer, private_data })
    }

    /// Stops listening. Calling it again does nothing.
    fn close(&self) {
        lock(&self.listener).take();
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}

/// A peer that waits to be accepted or rejected.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct ConnectionRequest {
    request: Mutex<Option<rdma::ConnectionRequest>>,
    /// The peer's `(address, port)`.
    #[pyo3(get)]
    peer: (String, u16),
    /// The private data that the peer connected with.
    #[pyo3(get)]
    private_data: Vec<u8>,
}

impl ConnectionRequest {
    fn take(&self) -> PyResult<rdma::ConnectionRequest> {
        let request = lock(&self.request).take();
        request.ok_or_else(|| misuse("the request has been answered"))
    }
}

#[pymethods]
impl ConnectionRequest {
    #[pyo3(signature = (queue_pair, private_data=b"".as_slice()))]
    fn accept(&self, py: Python<'_>, queue_pair: &QueuePair, private_data: &[u8]) -> PyResult<()> {
        let request = self.take()?;
        cancellably(py, || request.accept(&queue_pair.0, private_data), || queue_pair.0.disconnect())?
            .map_err(Raise::raise)
    }

    #[pyo3(signature = (private_data=b"".as_slice()))]
    fn reject(&self, py: Python<'_>, private_data: &[u8]) -> PyResult<()> {
        let request = self.take()?;
        py.detach(|| request.reject(private_data)).map_err(Raise::raise)
    }
}
