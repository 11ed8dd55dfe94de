//! A Python object's memory, held in place without a copy.

use std::any::Any;
use std::ffi::CStr;

use ignis::dynamic::{ElementType, Region};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyString;
use pyo3::{ffi, intern};

use crate::arguments::refused;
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
    pub _owner: Py<PyAny>,
    pub address: usize,
    pub bytes: usize,
    pub element: ElementType,
    pub on_gpu: bool,
}

impl Raw {
    pub fn region(&self) -> Region {
        Region::new(self.address as *const u8, self.bytes)
    }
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
        Ok(Self { _owner: owner, address, bytes, element: described(element)?, on_gpu })
    }
}

pub fn described((kind, size): (Bound<'_, PyAny>, usize)) -> PyResult<ElementType> {
    Ok(match kind.cast::<PyString>() {
        Ok(name) => ElementType::named(name.to_str()?, size),
        Err(_) => element::of_code(kind.extract()?, size),
    })
}

/// Calls a function of `ignis._arrays`, which knows the ways of NumPy, JAX and PyTorch.
pub fn through_arrays<'py>(function: &str, object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let py = object.py();
    let module = MODULE.get_or_try_init(py, || py.import("ignis._arrays").map(Bound::unbind))?;
    module.bind(py).call_method1(function, (object,)).map_err(|error| refused(py, "the array", error))
}

/// A buffer-protocol view. It stays in its box, since its exporter may point into it.
#[repr(transparent)]
pub struct Exported(ffi::Py_buffer);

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
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Box<Self>> {
        let mut buffer = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is live, and the buffer is writable.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *buffer, ffi::PyBUF_RECORDS_RO) } {
            // SAFETY: `Self` has the layout of the view, which is now filled.
            0 => Ok(unsafe { Box::from_raw(Box::into_raw(buffer).cast()) }),
            _ => Err(refused(object.py(), "the buffer", PyErr::fetch(object.py()))),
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
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut self.0) });
    }
}

fn is_jax_array(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    through_arrays("is_jax_array", object)?.is_truthy()
}

impl View {
    /// Views a buffer or a DLPack tensor. GPU memory is made ready for use on `stream`.
    pub fn of(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<Self> {
        if let Ok(raw) = object.cast_exact::<Raw>() {
            let &Raw { address, bytes, element, on_gpu, .. } = raw.get();
            let _owner = Box::new(raw.clone().unbind());
            return Ok(Self { address, bytes, element, on_gpu, writable: true, _owner });
        }
        let has_buffer = Exported::is_offered(object);
        if !has_buffer && object.hasattr(intern!(object.py(), "__dlpack__"))? {
            return Self::of_dlpack(object, stream);
        }
        if !has_buffer {
            let name = object.get_type().name()?;
            return Err(invalid(format!(
                "{name} has neither the buffer protocol nor DLPack; pass an array or a tensor"
            )));
        }
        Self::of_exporter(object, stream)
    }

    /// Views an object that has the buffer protocol, and is in host memory.
    pub fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let view = Self::of_exporter(object, 0)?;
        if view.on_gpu {
            Err(invalid("the buffer is on a GPU, but the call takes host memory"))
        } else {
            Ok(view)
        }
    }

    fn of_dlpack(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<Self> {
        let view =
            dlpack::import(object, stream).map_err(|error| refused(object.py(), "the buffer", error))?;
        // JAX's capsules do not say that they are read-only.
        Ok(Self { writable: view.writable && !is_jax_array(object)?, ..view })
    }

    /// NumPy and JAX have the buffer protocol, but not for every type or device. Those go another way.
    fn of_exporter(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<Self> {
        if let Ok(pinned) = object.cast_exact::<PinnedMemory>() {
            return pinned.get().view();
        }
        match Exported::of(object) {
            Ok(exported) => Self::of_exported(exported),
            Err(_) if is_jax_array(object)? => {
                if object.call_method0("is_deleted")?.is_truthy()? {
                    return Err(invalid("the JAX array has been deleted, or donated to a computation"));
                }
                Self::of_dlpack(object, stream)
            }
            Err(error) => {
                let opaque: Option<(Bound<'_, PyAny>, _)> = through_arrays("as_opaque", object)?.extract()?;
                let (array, element) = opaque.ok_or(error)?;
                Ok(Self { element: described(element)?, ..Self::of_exported(Exported::of(&array)?)? })
            }
        }
    }

    fn of_exported(exported: Box<Exported>) -> PyResult<Self> {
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
            _owner: exported,
        })
    }

    /// Refuses a view of `object` that cannot be written.
    pub fn for_writing(self, object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if self.writable {
            Ok(self)
        } else if is_jax_array(object)? {
            Err(invalid(
                "the buffer is read-only, but the call writes to it: JAX arrays are immutable, so they can be \
                 only inputs; take the result in a NumPy array, as with `out=numpy.empty_like(x)`",
            ))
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
