//! A Python object's memory, held in place without a copy.

use std::any::Any;
use std::ffi::CStr;

use ignis::dynamic::{ElementType, Region};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};

use crate::error::invalid;
use crate::memory::PinnedMemory;
use crate::{dlpack, element, format};

pub const NOT_CONTIGUOUS: &str = "the buffer is not contiguous in C order; pass a contiguous copy";

pub struct View {
    pub address: usize,
    pub bytes: usize,
    pub element: ElementType,
    pub writable: bool,
    pub on_gpu: bool,
    /// Keeps the memory. Dropping it takes the GIL.
    pub _owner: Box<dyn Any + Send + Sync>,
}

/// Memory that the Python package describes itself. Tensors come this way, as DLPack costs microseconds.
#[pyclass(frozen, module = "ignis._native")]
pub struct Raw {
    _owner: Py<PyAny>,
    address: usize,
    bytes: usize,
    element: ElementType,
    on_gpu: bool,
}

#[pymethods]
impl Raw {
    /// `element` is DLPack's type code or else the type's name, and the size in bytes.
    #[new]
    fn new(
        owner: Py<PyAny>,
        address: usize,
        bytes: usize,
        element: (Bound<'_, PyAny>, usize),
        on_gpu: bool,
    ) -> PyResult<Self> {
        let element = match element.0.cast::<PyString>() {
            Ok(name) => ElementType::named(name.to_str()?, element.1),
            Err(_) => element::of_code(element.0.extract()?, element.1),
        };
        Ok(Self { _owner: owner, address, bytes, element, on_gpu })
    }
}

/// A buffer-protocol view. It is boxed, since its exporter may point into it.
pub struct Exported(Box<ffi::Py_buffer>);

// SAFETY: the view is tied to no thread, and is released with the GIL held.
unsafe impl Send for Exported {}
// SAFETY: a shared reference only reads the view's fields, which never change.
unsafe impl Sync for Exported {}

impl Exported {
    pub fn is_offered(object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the object is live.
        unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) != 0 }
    }

    /// Views an object, whatever its strides.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut buffer = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is live, and the buffer is writable.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *buffer, ffi::PyBUF_RECORDS_RO) } {
            0 => Ok(Self(buffer)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    pub fn fields(&self) -> &ffi::Py_buffer {
        &self.0
    }

    /// The element type, in the syntax of the `struct` module.
    pub fn format(&self) -> &CStr {
        // SAFETY: a filled buffer's format is null or a C string, which lives until the buffer is released.
        if self.0.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(self.0.format) } }
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        // SAFETY: `PyObject_GetBuffer` filled the view, and it is released once.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

impl View {
    /// Views a buffer or a DLPack tensor. GPU memory is made ready for use on `stream`.
    pub fn of(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<Self> {
        if let Ok(raw) = object.cast::<Raw>() {
            let &Raw { address, bytes, element, on_gpu, .. } = raw.get();
            let _owner = Box::new(raw.clone().unbind());
            return Ok(Self { address, bytes, element, on_gpu, writable: true, _owner });
        }
        let has_buffer = Exported::is_offered(object);
        if !has_buffer && object.hasattr(intern!(object.py(), "__dlpack__"))? {
            return dlpack::import(object, stream);
        }
        if !has_buffer {
            let name = object.get_type().name()?;
            return Err(invalid(format!(
                "{name} has neither the buffer protocol nor DLPack; pass an array or a tensor"
            )));
        }
        Self::of_buffer(object)
    }

    /// Views an object through the buffer protocol, which covers host memory only.
    pub fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(pinned) = object.cast::<PinnedMemory>() {
            return pinned.get().view();
        }
        let exported = Exported::of(object)?;
        let buffer = exported.fields();
        // SAFETY: the buffer has been filled.
        if unsafe { ffi::PyBuffer_IsContiguous(buffer, b'C' as _) } == 0 {
            return Err(invalid(NOT_CONTIGUOUS));
        }
        Ok(Self {
            address: buffer.buf as usize,
            bytes: buffer.len as usize,
            element: format::element(&exported.format().to_string_lossy(), buffer.itemsize as usize)?,
            writable: buffer.readonly == 0,
            on_gpu: false,
            _owner: Box::new(exported),
        })
    }

    pub fn for_writing(self) -> PyResult<Self> {
        if self.writable {
            Ok(self)
        } else {
            Err(invalid("the buffer is read-only, but the call writes to it"))
        }
    }

    /// The bytes of a view from `of_buffer`.
    pub fn as_slice(&self) -> &[u8] {
        assert!(!self.on_gpu);
        if self.bytes == 0 {
            &[]
        } else {
            // SAFETY: `_owner` keeps the bytes alive. Python cannot rule out a race on their contents.
            unsafe { std::slice::from_raw_parts(self.address as *const u8, self.bytes) }
        }
    }

    pub fn region(&self) -> Region {
        Region::new(self.address as *const u8, self.bytes)
    }
}
