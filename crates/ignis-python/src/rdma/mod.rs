//! `ignis.rdma`: an adapter and its children.

mod connect;
pub mod networkdirect;
mod queues;
mod region;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use ignis::rdma::{self, AdapterInfo, Provider, QueuePairOptions};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

pub use self::connect::{ConnectionRequest, Connector, Listener};
pub use self::queues::{Completion, CompletionQueue, QueuePair, SharedReceiveQueue};
use self::region::Registration;
pub use self::region::{MemoryRegion, RemoteRegion, Slice};
use crate::arguments::argument;
use crate::error::{Raise, invalid};
use crate::{fields, lock, natural};

fn parse_address(text: &str) -> PyResult<IpAddr> {
    let parsed = text.trim().trim_matches(['[', ']']).parse();
    parsed.map_err(|_| invalid(format!("{text:?} is not an IP address; host names are not looked up")))
}

fn parse_port(port: i64) -> PyResult<u16> {
    port.try_into().map_err(|_| invalid(format!("the port is {port}; give one from 0 to 65535")))
}

fn pair_options(
    send_depth: Option<Bound<'_, PyAny>>,
    recv_depth: Option<Bound<'_, PyAny>>,
    sge_count: Option<Bound<'_, PyAny>>,
) -> PyResult<QueuePairOptions> {
    let mut options = QueuePairOptions::default();
    if let Some(depth) = send_depth {
        options = options.send_depth(natural("send_depth", &depth)?);
    }
    if let Some(depth) = recv_depth {
        options = options.recv_depth(natural("recv_depth", &depth)?);
    }
    if let Some(count) = sge_count {
        options = options.sge_count(natural("sge_count", &count)?);
    }
    Ok(options)
}

fn describe<'py>(py: Python<'py>, info: &AdapterInfo) -> PyResult<Bound<'py, PyDict>> {
    let limits = &info.capabilities;
    let all = fields!(py, limits: vendor_id, device_id, max_registration_bytes, max_transfer_bytes, max_sge,
        max_read_sge, max_send_depth, max_receive_depth, max_shared_receive_depth, max_completion_depth, max_inline_bytes,
        max_inbound_reads, max_outbound_reads, max_connect_data, max_reply_data, write_with_immediate, atomics)?;
    all.update(fields!(py, info: id, is_hardware)?.as_mapping())?;
    all.set_item("name", &info.name)?;
    all.set_item("provider", info.provider.name())?;
    all.set_item("addresses", info.addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>()).map(|()| all)
}

#[pyfunction]
pub fn rdma_adapters<'py>(
    py: Python<'py>,
    #[pyo3(from_py_with = argument)] provider: &str,
) -> PyResult<Vec<Bound<'py, PyDict>>> {
    let found = py.detach(|| provider.parse::<Provider>()?.adapters()).map_err(rdma::Error::raise)?;
    found.iter().map(|info| describe(py, info)).collect()
}

struct Children<T>(Mutex<Vec<Weak<T>>>);

impl<T> Children<T> {
    fn add(&self, child: &Arc<T>) {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|child| child.strong_count() > 0);
        }
        all.push(Arc::downgrade(child));
    }

    fn living(&self) -> Vec<Arc<T>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

/// The best adapter for a local address. What is not given comes from `IGNIS_RDMA_ADDR` and `IGNIS_RDMA_PROVIDER`.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct Adapter {
    adapter: rdma::Adapter,
    regions: Children<Registration>,
    queues: Children<rdma::CompletionQueue>,
    described: PyOnceLock<Py<PyDict>>,
}

impl From<rdma::Adapter> for Adapter {
    fn from(adapter: rdma::Adapter) -> Self {
        let (regions, queues) = (Children(Mutex::default()), Children(Mutex::default()));
        Self { adapter, regions, queues, described: PyOnceLock::new() }
    }
}

#[pymethods]
impl Adapter {
    #[new]
    #[pyo3(signature = (address=None, *, provider=None, device=None, nd_provider=None))]
    fn new(
        py: Python<'_>,
        #[pyo3(from_py_with = argument)] address: Option<&str>,
        #[pyo3(from_py_with = argument)] provider: Option<&str>,
        #[pyo3(from_py_with = argument)] device: Option<&str>,
        #[pyo3(from_py_with = argument)] nd_provider: Option<PathBuf>,
    ) -> PyResult<Self> {
        let mut builder = rdma::Adapter::builder();
        if let Some(address) = address {
            builder = builder.address(parse_address(address)?);
        }
        if let Some(provider) = provider {
            builder = builder.provider(provider.parse().map_err(rdma::Error::raise)?);
        }
        if let Some(device) = device {
            builder = builder.device(device);
        }
        if let Some(dll) = nd_provider {
            builder = builder.nd_provider(dll);
        }
        py.detach(|| builder.open()).map(Self::from).map_err(Raise::raise)
    }

    /// The provider's number for the adapter.
    #[getter]
    fn adapter_id(&self) -> u64 {
        self.adapter.id()
    }

    /// The `ibv_context` or `IND2Adapter`. It is 0 for `soft`, and once closed.
    #[getter]
    fn handle(&self) -> usize {
        self.adapter.raw_handle() as usize
    }

    /// The local address that the adapter was opened on.
    #[getter]
    fn address(&self) -> String {
        self.adapter.address().to_string()
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self) -> bool {
        self.adapter.is_closed()
    }

    /// The adapter's name, provider, addresses and limits. They are read once.
    fn query(&self, py: Python<'_>) -> PyResult<Py<PyDict>> {
        let described =
            self.described.get_or_try_init(py, || describe(py, self.adapter.info()).map(Bound::unbind))?;
        Ok(described.clone_ref(py))
    }

    /// What `query` gives.
    #[getter]
    fn info(&self, py: Python<'_>) -> PyResult<Py<PyDict>> {
        self.query(py)
    }

    /// Makes a queue for `depth` completions, 256 by default.
    #[pyo3(signature = (depth=None))]
    fn create_completion_queue(&self, depth: Option<Bound<'_, PyAny>>) -> PyResult<CompletionQueue> {
        let depth =
            depth.map_or(Ok(rdma::CompletionQueue::DEFAULT_DEPTH), |depth| natural("depth", &depth))?;
        let queue = Arc::new(self.adapter.create_completion_queue(depth).map_err(Raise::raise)?);
        self.queues.add(&queue);
        Ok(CompletionQueue(queue))
    }

    /// Makes an unconnected queue pair. The depths are 64 by default, and `sge_count` is 1.
    #[pyo3(signature = (send_cq, recv_cq, send_depth=None, recv_depth=None, sge_count=None))]
    fn create_queue_pair(
        &self,
        send_cq: &CompletionQueue,
        recv_cq: &CompletionQueue,
        send_depth: Option<Bound<'_, PyAny>>,
        recv_depth: Option<Bound<'_, PyAny>>,
        sge_count: Option<Bound<'_, PyAny>>,
    ) -> PyResult<QueuePair> {
        let options = pair_options(send_depth, recv_depth, sge_count)?;
        let pair = self.adapter.create_queue_pair(&send_cq.0, &recv_cq.0, options).map_err(Raise::raise)?;
        Ok(QueuePair(pair, [Arc::clone(&send_cq.0), Arc::clone(&recv_cq.0)]))
    }

    /// Makes a queue of `depth` receives for many queue pairs, which complete in `cq`. `sge_count` is 1 by default.
    #[pyo3(signature = (cq, depth, sge_count=None))]
    fn create_shared_receive_queue(
        &self,
        cq: &CompletionQueue,
        depth: Bound<'_, PyAny>,
        sge_count: Option<Bound<'_, PyAny>>,
    ) -> PyResult<SharedReceiveQueue> {
        let sge_count = sge_count.map_or(Ok(1), |count| natural("sge_count", &count))?;
        let queue = self.adapter.create_shared_receive_queue(&cq.0, natural("depth", &depth)?, sge_count);
        Ok(SharedReceiveQueue(queue.map_err(Raise::raise)?, Arc::clone(&cq.0)))
    }

    /// Registers the first `size` bytes of a writable host buffer, or all of it. `flags` is an `Access`.
    #[pyo3(signature = (buffer, size=None, flags=0))]
    fn register_memory(
        &self,
        buffer: &Bound<'_, PyAny>,
        size: Option<Bound<'_, PyAny>>,
        #[pyo3(from_py_with = argument)] flags: i64,
    ) -> PyResult<MemoryRegion> {
        let size = size.map(|size| natural("size", &size)).transpose()?;
        let region = MemoryRegion::new(&self.adapter, buffer, size, flags)?;
        self.regions.add(&region.registration);
        Ok(region)
    }

    /// Makes a connector, which connects queue pairs to listeners.
    fn create_connector(&self) -> PyResult<Connector> {
        self.adapter.create_connector().map(|_| Connector(self.adapter.clone())).map_err(Raise::raise)
    }

    /// Listens on the adapter's address. Port 0 takes a free one.
    #[pyo3(signature = (port=0))]
    fn listen(&self, #[pyo3(from_py_with = argument)] port: i64) -> PyResult<Listener> {
        self.adapter.listen(parse_port(port)?).map(Listener::new).map_err(Raise::raise)
    }

    /// Closes the adapter's queue pairs, its other queues, its regions and then itself. Calling it again
    /// does nothing.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.adapter.close()).map_err(Raise::raise)?;
        // Completions that were never taken still hold their memory.
        for queue in self.queues.living() {
            while let Ok(Some(_)) = queue.poll() {}
        }
        region::sweep_abandoned();
        self.regions.living().iter().try_for_each(|region| region.deregister())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.close(py)
    }

    fn __repr__(&self) -> String {
        format!("<Adapter {}>", self.adapter)
    }
}
