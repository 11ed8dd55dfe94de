//! Registered memory, and the parts of it that requests name.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use ignis::rdma::{self, Access, Buffers, RawMemory};
use ignis_os::fork::ForkSafe;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::arguments::argument;
use crate::error::{Raise, invalid, misuse};
use crate::memory::part;
use crate::view::View;
use crate::{lock, natural};

type Native = rdma::MemoryRegion<RawMemory>;

/// A region, and the view that must outlive it.
type Registered = (Native, View);

/// Regions that Python dropped while requests still used them.
static ABANDONED: ForkSafe<Mutex<Vec<Registered>>> = ForkSafe::new(Mutex::new(Vec::new()));

pub fn sweep_abandoned() {
    let regions = std::mem::take(&mut *lock(&ABANDONED));
    for region in regions {
        abandon(region);
    }
}

fn abandon((region, view): Registered) {
    if let Err(refused) = region.deregister() {
        lock(&ABANDONED).push((refused.value, view));
    }
}

#[derive(Default)]
pub struct Registration(Mutex<Option<Registered>>);

impl Registration {
    pub fn deregister(&self) -> PyResult<()> {
        let mut registered = lock(&self.0);
        let Some((region, view)) = registered.take() else { return Ok(()) };
        let Err(refused) = region.deregister() else {
            // Releasing the view may run Python code.
            drop(registered);
            return Ok(());
        };
        *registered = Some((refused.value, view));
        drop(registered);
        Err(refused.error.raise())
    }

    fn with<T>(&self, act: impl FnOnce(&Native) -> rdma::Result<T>) -> PyResult<T> {
        let outcome = lock(&self.0).as_ref().map(|(region, _)| act(region));
        outcome.ok_or_else(|| misuse("the region is not registered; call `register`"))?.map_err(Raise::raise)
    }

    pub fn lend(&self, range: Range<usize>) -> PyResult<Buffers> {
        self.with(|region| {
            if region.access() == Access::LOCAL {
                region.buffer(range).map(Into::into)
            } else {
                region.span(range).map(Into::into)
            }
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let registered = lock(&self.0).take();
        if let Some(registered) = registered {
            abandon(registered);
        }
    }
}

/// A buffer that an adapter can reach. While it is registered, the buffer cannot be freed or resized.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct MemoryRegion {
    pub registration: Arc<Registration>,
    adapter: rdma::Adapter,
    access: Access,
    /// What was registered.
    #[pyo3(get)]
    buffer: Py<PyAny>,
    /// The size in bytes.
    #[pyo3(get)]
    pub size: usize,
}

impl MemoryRegion {
    pub fn new(
        adapter: &rdma::Adapter,
        buffer: &Bound<'_, PyAny>,
        size: Option<usize>,
        flags: i64,
    ) -> PyResult<Self> {
        if !(0..8).contains(&flags) {
            return Err(invalid(format!("the flags are {flags}; combine members of `Access`")));
        }
        let rights =
            [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC].into_iter().enumerate();
        let access = rights
            .filter(|(bit, _)| flags >> bit & 1 == 1)
            .fold(Access::LOCAL, |all, (_, right)| all | right);
        let size = size.map_or_else(|| View::of(buffer, 0).map(|view| view.bytes), Ok)?;
        let (py, buffer) = (buffer.py(), buffer.clone().unbind());
        let region = Self { registration: Arc::default(), adapter: adapter.clone(), access, buffer, size };
        region.register(py).map(|()| region)
    }
}

#[pymethods]
impl MemoryRegion {
    /// Registers the region again after `deregister`, with a new token. Otherwise it does nothing.
    fn register(&self, py: Python<'_>) -> PyResult<()> {
        if self.registered() {
            return Ok(());
        }
        sweep_abandoned();
        let buffer = self.buffer.bind(py);
        let view = View::of(buffer, 0)?.for_writing(buffer)?;
        if view.on_gpu {
            return Err(invalid("the buffer is on a GPU; only host memory can be registered from Python"));
        }
        part(view.bytes, Some(self.size), None)?;
        // SAFETY: the view keeps the bytes until they are deregistered, and nothing here makes a reference to them.
        let memory = unsafe { RawMemory::new(view.address as *mut u8, self.size) };
        let region =
            py.detach(|| self.adapter.register_memory(memory, self.access)).map_err(|it| it.error.raise())?;
        let raced = lock(&self.registration.0).replace((region, view));
        if let Some(raced) = raced {
            abandon(raced);
        }
        Ok(())
    }

    /// Withdraws the region's token, unless a request still uses it. Calling it again does nothing.
    fn deregister(&self) -> PyResult<()> {
        self.registration.deregister()
    }

    /// Whether the region is registered.
    #[getter]
    fn registered(&self) -> bool {
        lock(&self.registration.0).is_some()
    }

    /// The `ibv_mr` or `IND2MemoryRegion`. It is 0 for `soft`.
    #[getter]
    fn handle(&self) -> PyResult<usize> {
        self.registration.with(|region| Ok(region.raw_handle() as usize))
    }

    /// The token that local requests carry.
    #[getter]
    fn token(&self) -> PyResult<u32> {
        self.registration.with(|region| Ok(region.local_token()))
    }

    /// What a peer needs to reach the region. It must be registered, with a remote right.
    fn remote_access_info(&self) -> PyResult<RemoteRegion> {
        if self.access == Access::LOCAL && self.registered() {
            let flags = "flags=Access.REMOTE_READ, flags=Access.REMOTE_WRITE or both";
            return Err(invalid(format!(
                "peers cannot reach a LOCAL region; pass {flags} to `register_memory`"
            )));
        }
        self.registration.with(Native::remote).map(RemoteRegion)
    }

    /// Names `count` bytes from `offset`, or all that follow it, for a request.
    #[pyo3(signature = (count=None, offset=None))]
    fn slice(&self, count: Option<Bound<'_, PyAny>>, offset: Option<Bound<'_, PyAny>>) -> PyResult<Slice> {
        let range = part(self.size, count.map(|count| natural("count", &count)).transpose()?, offset)?;
        Ok(Slice { registration: Arc::clone(&self.registration), range })
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.deregister()
    }
}

/// A part of a `MemoryRegion`.
#[pyclass(frozen, module = "ignis.rdma")]
pub struct Slice {
    pub registration: Arc<Registration>,
    pub range: Range<usize>,
}

/// A peer's memory: its address, token and size. It can be pickled, or sent as `bytes(remote)`.
#[pyclass(frozen, eq, module = "ignis.rdma")]
#[derive(PartialEq)]
pub struct RemoteRegion(pub rdma::RemoteRegion);

#[pymethods]
impl RemoteRegion {
    #[new]
    fn new(
        #[pyo3(from_py_with = argument)] address: u64,
        #[pyo3(from_py_with = argument)] token: u32,
        #[pyo3(from_py_with = argument)] size: u64,
    ) -> Self {
        Self(rdma::RemoteRegion::new(address, token, size))
    }

    #[staticmethod]
    fn from_bytes(data: &Bound<'_, PyAny>) -> PyResult<Self> {
        rdma::RemoteRegion::from_bytes(View::of_buffer(data)?.as_slice()).map(Self).map_err(Raise::raise)
    }

    #[getter]
    fn address(&self) -> u64 {
        self.0.address()
    }

    #[getter]
    fn token(&self) -> u32 {
        self.0.token()
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.size()
    }

    /// Names `count` bytes from `offset`, or all that follow it.
    #[pyo3(signature = (count=None, offset=None))]
    fn slice(&self, count: Option<Bound<'_, PyAny>>, offset: Option<Bound<'_, PyAny>>) -> PyResult<Self> {
        let range =
            part(self.0.size() as usize, count.map(|count| natural("count", &count)).transpose()?, offset)?;
        self.0.slice(range).map(Self).map_err(Raise::raise)
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.0.to_bytes().to_vec()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (u64, u32, u64)) {
        (py.get_type::<Self>(), (self.address(), self.token(), self.size()))
    }
}
