//! `ignis.cuda`: GPU memory that other processes can map.

#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use ignis::DataType;
use ignis::cuda::{self, Allocation, Device, DeviceBuffer, MemoryHandle, Offer, Stream};
use ignis::memory::Error;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::arguments::argument;
use crate::error::{Raise, in_use, invalid};
use crate::memory::part;
use crate::view::View;
use crate::waiting::duration;
use crate::{dlpack, fields, lock, natural};

pub fn device(ordinal: &Bound<'_, PyAny>) -> PyResult<Device> {
    Device::new(natural("device", ordinal)?).map_err(Raise::raise)
}

#[pyfunction]
pub fn cuda_load_error() -> Option<String> {
    cuda::load_error()
}

#[pyfunction]
pub fn cuda_devices(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let describe = |device: Device| {
        let info = device.info().map_err(Raise::raise)?;
        fields!(py, info: name, memory_bytes, compute_capability, vmm, shareable_handles, legacy_ipc, rdma_capable)
    };
    Device::all().map_err(Raise::raise)?.into_iter().map(describe).collect()
}

/// The fields of the `CUmemLocation` of a GPU.
#[pyfunction]
pub fn device_location(
    py: Python<'_>,
    #[pyo3(from_py_with = argument)] device: i32,
) -> PyResult<Bound<'_, PyDict>> {
    let location = cuda::device_location(device);
    fields!(py, location: r#type, id)
}

/// The fields of the `CUmemAccessDesc` that lets a GPU read and write.
#[pyfunction]
pub fn device_rw_access(
    py: Python<'_>,
    #[pyo3(from_py_with = argument)] device: i32,
) -> PyResult<Bound<'_, PyDict>> {
    let access = cuda::device_rw_access(device);
    let all = fields!(py, access: flags)?;
    all.set_item("location", device_location(py, access.location.id)?).map(|()| all)
}

/// The fields of the `CUmemAllocationProp` of shareable memory on a GPU.
#[pyfunction]
#[pyo3(signature = (device, rdma_capable=false))]
pub fn pinned_device_prop(
    py: Python<'_>,
    #[pyo3(from_py_with = argument)] device: i32,
    rdma_capable: bool,
) -> PyResult<Bound<'_, PyDict>> {
    let properties = cuda::pinned_device_prop(device, rdma_capable).map_err(Raise::raise)?;
    let (all, flags) = (fields!(py, properties: r#type, requestedHandleTypes)?, properties.allocFlags);
    if !properties.win32HandleMetaData.is_null() {
        all.set_item("win32HandleMetaData", properties.win32HandleMetaData as usize)?;
    }
    all.set_item("allocFlags", fields!(py, flags: gpuDirectRDMACapable)?)?;
    all.set_item("location", device_location(py, properties.location.id)?).map(|()| all)
}

struct Inner {
    offer: Option<Offer>,
    buffer: DeviceBuffer,
    stream: Stream,
}

/// `size` zeroed bytes of GPU memory that other processes can map. DLPack sees a vector of `dtype`.
#[pyclass(frozen, module = "ignis.cuda")]
pub struct DeviceMemory {
    inner: Mutex<Option<Arc<Mutex<Inner>>>>,
    data_type: DataType,
    address: u64,
    /// The size in bytes.
    #[pyo3(get)]
    size: usize,
    /// The number of the memory's GPU.
    #[pyo3(get)]
    device: usize,
}

impl DeviceMemory {
    fn make(
        py: Python<'_>,
        device: usize,
        dtype: &str,
        make: impl FnOnce(&Stream) -> Result<DeviceBuffer, Error> + Send,
    ) -> PyResult<Self> {
        let data_type =
            DataType::ALL.into_iter().find(|it| it.to_string().eq_ignore_ascii_case(dtype.trim()));
        let data_type = data_type.ok_or_else(|| {
            invalid(format!("the dtype is {dtype:?}; use one such as u8, i64, bf16 or f32"))
        })?;
        let hold = || {
            let stream = Stream::new(Device::new(device)?)?;
            let buffer = make(&stream)?;
            buffer.synchronize().map(|()| Inner { offer: None, buffer, stream })
        };
        let inner = py.detach(hold).map_err(Error::raise)?;
        let (address, size) = (inner.buffer.device_ptr(), inner.buffer.len());
        if !size.is_multiple_of(data_type.size()) {
            return Err(invalid(format!("{size} bytes are not a whole number of {data_type} elements")));
        }
        Ok(Self { inner: Mutex::new(Some(Arc::new(Mutex::new(inner)))), data_type, address, size, device })
    }

    fn inner(&self) -> PyResult<Arc<Mutex<Inner>>> {
        let inner = lock(&self.inner).clone();
        inner.ok_or_else(|| Error::Freed.raise())
    }

    /// Describes the buffer, which stays where it is and cannot be freed while the second result lives.
    pub fn lend<T: Send>(
        &self,
        py: Python<'_>,
        describe: impl FnOnce(&DeviceBuffer) -> T + Send,
    ) -> PyResult<(T, Box<dyn Any + Send + Sync>)> {
        let owner = self.inner()?;
        Ok((py.detach(|| describe(&lock(&owner).buffer)), Box::new(owner)))
    }

    fn with<T: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut Inner) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let inner = self.inner()?;
        py.detach(|| act(&mut inner.lock().unwrap_or_else(PoisonError::into_inner))).map_err(Raise::raise)
    }
}

#[pymethods]
impl DeviceMemory {
    #[new]
    #[pyo3(signature = (size, device=None, *, dtype="u8", rdma_capable=false))]
    fn new(
        py: Python<'_>,
        size: &Bound<'_, PyAny>,
        device: Option<Bound<'_, PyAny>>,
        #[pyo3(from_py_with = argument)] dtype: &str,
        rdma_capable: bool,
    ) -> PyResult<Self> {
        let (size, device) = (natural("size", size)?, device.map_or(Ok(0), |it| natural("device", &it))?);
        let allocation = if rdma_capable { Allocation::RdmaCapable } else { Allocation::Shareable };
        Self::make(py, device, dtype, |stream| DeviceBuffer::allocate(stream, size, allocation))
    }

    /// Maps the memory that another process of this user and host has exported.
    #[staticmethod]
    #[pyo3(signature = (ticket, device=None, *, dtype="u8", timeout=30.0))]
    fn from_ticket(
        py: Python<'_>,
        #[pyo3(from_py_with = argument)] ticket: &str,
        device: Option<Bound<'_, PyAny>>,
        #[pyo3(from_py_with = argument)] dtype: &str,
        #[pyo3(from_py_with = argument)] timeout: f64,
    ) -> PyResult<Self> {
        let device = device.map_or(Ok(0), |it| natural("device", &it))?;
        let timeout = duration(timeout)?.min(std::time::Duration::from_secs(u32::MAX.into()));
        Self::make(py, device, dtype, |stream| MemoryHandle::fetch(ticket, timeout)?.import(stream.device()))
    }

    /// A secret ticket for `from_ticket`, good until this is freed. Mappings outlive that.
    fn export(&self, py: Python<'_>) -> PyResult<String> {
        self.with(py, |inner| {
            let offer = inner.offer.take().map_or_else(|| inner.buffer.export()?.offer(), Ok)?;
            Ok(inner.offer.insert(offer).ticket().to_owned())
        })
    }

    /// The `CUdeviceptr` of the first byte.
    #[getter]
    fn device_ptr(&self) -> PyResult<u64> {
        self.inner().map(|_| self.address)
    }

    /// Whether `free` has been called.
    #[getter]
    fn freed(&self) -> bool {
        lock(&self.inner).is_none()
    }

    /// Copies out `count` bytes from `offset`, or all that follow it. It waits for no other stream.
    #[pyo3(signature = (count=None, offset=None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        count: Option<Bound<'py, PyAny>>,
        offset: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let range = part(self.size, count.map(|count| natural("count", &count)).transpose()?, offset)?;
        PyBytes::new_with(py, range.len(), |bytes| {
            self.with(py, |inner| inner.buffer.read(&inner.stream, bytes, range.start))
        })
    }

    /// Copies any contiguous host buffer in at `offset`.
    #[pyo3(signature = (data, offset=None))]
    fn write(
        &self,
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        offset: Option<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let data = View::of_buffer(data)?;
        let range = part(self.size, Some(data.bytes), offset)?;
        self.with(py, |inner| inner.buffer.write(&inner.stream, data.as_slice(), range.start))
    }

    /// Frees the memory, unless it is viewed or in a call. Calling it again does nothing.
    fn free(&self, py: Python<'_>) -> PyResult<()> {
        let mut inner = lock(&self.inner);
        let (taken, is_kept) = (inner.take_if(|inner| Arc::strong_count(inner) == 1), inner.is_some());
        drop(inner);
        py.detach(|| drop(taken));
        if is_kept {
            Err(in_use("the memory is still viewed or in a call; release those first"))
        } else {
            Ok(())
        }
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.free(py)
    }

    fn __dlpack_device__(&self) -> (i32, usize) {
        (dlpack::CUDA, self.device)
    }

    /// This object's copies have ended when they return, so the consumer's stream need not wait.
    #[pyo3(signature = (*, stream=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = argument)] stream: Option<i64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let _ = stream;
        dlpack::export(py, Box::new(self.inner()?), self.device, self.address, self.size, self.data_type)
    }
}
