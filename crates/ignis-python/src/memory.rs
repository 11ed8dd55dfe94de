//! Host memory with the buffer protocol.

use std::any::Any;
use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use ignis::memory::{self, Error};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Raise, in_use, invalid};
use crate::view::View;
use crate::{lock, natural};

/// What a view holds on to. `torch.frombuffer` keeps this though it releases the view itself.
#[pyclass(frozen, module = "ignis._native")]
struct Lease(#[expect(dead_code, reason = "kept for its `Drop`")] Arc<dyn Any + Send + Sync>);

/// # Safety
/// `view` is the buffer protocol's, and `owner` keeps the `bytes` at `address`.
unsafe fn lend(
    py: Python<'_>,
    owner: Arc<dyn Any + Send + Sync>,
    address: usize,
    bytes: usize,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let lease = Bound::new(py, Lease(owner))?;
    // SAFETY: `view` is writable, and it keeps the lease, whose `owner` keeps the bytes.
    match unsafe { ffi::PyBuffer_FillInfo(view, lease.as_ptr(), address as _, bytes as _, 0, flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(py)),
    }
}

/// `size` zeroed bytes that the other ranks of this host read where they lie, which saves collectives a copy.
///
/// Make an array on it with `numpy.frombuffer` or `torch.frombuffer`. It lives as long as they do.
#[pyclass(frozen, module = "ignis")]
pub struct SharedMemory {
    memory: Arc<memory::SharedMemory>,
    address: usize,
}

#[pymethods]
impl SharedMemory {
    #[new]
    fn new(py: Python<'_>, size: &Bound<'_, PyAny>) -> PyResult<Self> {
        let size = natural("size", size)?;
        let mut memory = py.detach(|| memory::SharedMemory::<u8>::new(size)).map_err(Raise::raise)?;
        Ok(Self { address: memory.as_mut_ptr() as usize, memory: Arc::new(memory) })
    }

    /// The size in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.memory.len()
    }

    /// # Safety
    /// `view` points to a `Py_buffer` that Python wants filled.
    unsafe fn __getbuffer__(&self, py: Python<'_>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: Python gives the view, and the range is the allocation.
        unsafe { lend(py, self.memory.clone(), self.address, self.size(), view, flags) }
    }
}

struct State {
    memory: Option<Arc<memory::PinnedMemory>>,
    /// `numpy.ndarray(buffer=...)` keeps the address and this object, but no view. So pages that have
    /// been viewed stay mapped, though freed, until this object goes.
    was_viewed: bool,
    retained: Option<Arc<memory::PinnedMemory>>,
}

/// `size` zeroed bytes that stay in RAM at one address: pinned by CUDA if there is a driver, or else by the OS.
#[pyclass(frozen, module = "ignis")]
pub struct PinnedMemory {
    state: Mutex<State>,
    /// The size that was allocated, in bytes.
    #[pyo3(get)]
    size: usize,
}

impl PinnedMemory {
    fn memory(&self) -> PyResult<Arc<memory::PinnedMemory>> {
        let memory = lock(&self.state).memory.clone();
        memory.ok_or_else(|| Error::Freed.raise())
    }

    /// A view for Ignis's own calls, which never keep the address longer than the view.
    pub fn view(&self) -> PyResult<View> {
        let memory = self.memory()?;
        let (address, element) = (memory.host_ptr() as usize, ignis::DataType::U8.into());
        let _owner = Box::new(memory);
        Ok(View { address, bytes: self.size, element, writable: true, on_gpu: false, _owner })
    }
}

#[pymethods]
impl PinnedMemory {
    #[new]
    fn new(py: Python<'_>, size: &Bound<'_, PyAny>) -> PyResult<Self> {
        let size = natural("size", size)?;
        let memory = py.detach(|| memory::PinnedMemory::new(size)).map_err(Raise::raise)?;
        let state = State { memory: Some(Arc::new(memory)), was_viewed: false, retained: None };
        Ok(Self { state: Mutex::new(state), size })
    }

    /// The address of the first byte.
    #[getter]
    fn host_ptr(&self) -> PyResult<usize> {
        Ok(self.memory()?.host_ptr() as usize)
    }

    /// `host_ptr` as a `ctypes.c_void_p`. The pages stay mapped while it lives, even after `free`.
    fn to_ptr<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let memory = this.get().memory()?;
        lock(&this.get().state).was_viewed = true;
        let pointer = this.py().import("ctypes")?.call_method1("c_void_p", (memory.host_ptr() as usize,))?;
        pointer.setattr("_memory", this).map(|()| pointer)
    }

    /// Whether `free` has been called.
    #[getter]
    fn freed(&self) -> bool {
        lock(&self.state).memory.is_none()
    }

    /// Copies out `count` bytes from `offset`, or all that follow it.
    #[pyo3(signature = (count=None, offset=None))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        count: Option<Bound<'py, PyAny>>,
        offset: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let whole = self.view()?;
        let range = part(self.size, count.map(|count| natural("count", &count)).transpose()?, offset)?;
        // SAFETY: the range lies in the memory, which `whole` keeps.
        Ok(unsafe { PyBytes::from_ptr(py, (whole.address + range.start) as *const u8, range.len()) })
    }

    /// Copies any contiguous buffer in at `offset`.
    #[pyo3(signature = (data, offset=None))]
    fn write(&self, data: &Bound<'_, PyAny>, offset: Option<Bound<'_, PyAny>>) -> PyResult<()> {
        let (whole, data) = (self.view()?, View::of_buffer(data)?);
        let range = part(self.size, Some(data.bytes), offset)?;
        // SAFETY: both views keep their memory, and the range lies in ours. They may overlap.
        unsafe {
            std::ptr::copy(data.address as *const u8, (whole.address + range.start) as *mut u8, data.bytes)
        };
        Ok(())
    }

    /// Frees the memory, unless it is viewed, registered or in a call. Calling it again does nothing.
    fn free(&self) -> PyResult<()> {
        let mut state = lock(&self.state);
        if state.memory.as_ref().is_some_and(|memory| Arc::strong_count(memory) > 1) {
            drop(state);
            return Err(in_use("the memory is still viewed, registered or in a call; release those first"));
        }
        if let Some(memory) = state.memory.take().filter(|_| state.was_viewed) {
            state.retained = Some(memory);
        }
        Ok(())
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.free()
    }

    /// # Safety
    /// `view` points to a `Py_buffer` that Python wants filled.
    unsafe fn __getbuffer__(&self, py: Python<'_>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let memory = self.memory()?;
        lock(&self.state).was_viewed = true;
        // SAFETY: Python gives the view, and the range is the allocation.
        unsafe { lend(py, memory.clone(), memory.host_ptr() as usize, self.size, view, flags) }
    }

    /// This does nothing, but `numpy.frombuffer` keeps its view only of types that define it.
    ///
    /// # Safety
    /// Any pointer will do, since it is not used.
    unsafe fn __releasebuffer__(&self, _view: *mut ffi::Py_buffer) {}
}

/// `count` bytes from `offset` of `size`, or all that follow it.
pub fn part(
    size: usize,
    count: Option<usize>,
    offset: Option<Bound<'_, PyAny>>,
) -> PyResult<std::ops::Range<usize>> {
    let offset = offset.map_or(Ok(0), |offset| natural("offset", &offset))?;
    let count = count.unwrap_or(size.saturating_sub(offset));
    match offset.checked_add(count) {
        Some(end) if end <= size => Ok(offset..end),
        _ => Err(invalid(format!("{count} bytes at offset {offset} do not fit in {size} bytes of memory"))),
    }
}
