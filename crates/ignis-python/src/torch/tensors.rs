//! Finds the memory of PyTorch's tensors.

#![forbid(unsafe_code)]

use ignis::dynamic::ElementType;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use super::Any;
use super::attribute::{Method, Property};
use crate::error::invalid;
use crate::view::{Raw, described};

struct Dtype {
    object: Py<PyAny>,
    element: ElementType,
    is_complex: bool,
}

/// Describes tensors as `Raw`. `is_cpu` and `is_cuda` are looked up each time, as imitations of CUDA replace them.
#[pyclass(frozen, module = "ignis._native")]
pub struct TensorReader {
    tensor_class: Py<PyType>,
    strided: Py<PyAny>,
    dtypes: Vec<Dtype>,
    dtype: Property,
    layout: Property,
    nbytes: Property,
    is_contiguous: Method,
    is_neg: Method,
    is_conj: Method,
    data_ptr: Method,
    storage_offset: Method,
    untyped_storage: Method,
    storage_nbytes: Method,
}

#[pymethods]
impl TensorReader {
    /// `elements` maps each dtype to its element as `Raw` takes it. They are searched in order.
    #[new]
    fn new(torch: &Any<'_>, elements: &Bound<'_, PyDict>) -> PyResult<Self> {
        let tensor = torch.getattr("Tensor")?.cast_into::<PyType>()?;
        let storage = torch.getattr("UntypedStorage")?.cast_into::<PyType>()?;
        let read = |(dtype, element): (Any<'_>, Any<'_>)| {
            let is_complex = dtype.getattr("is_complex")?.is_truthy()?;
            Ok(Dtype { object: dtype.unbind(), element: described(element.extract()?)?, is_complex })
        };
        Ok(Self {
            strided: torch.getattr("strided")?.unbind(),
            dtypes: elements.iter().map(read).collect::<PyResult<_>>()?,
            dtype: Property::new(&tensor, "dtype")?,
            layout: Property::new(&tensor, "layout")?,
            nbytes: Property::new(&tensor, "nbytes")?,
            is_contiguous: Method::new(&tensor, "is_contiguous")?,
            is_neg: Method::new(&tensor, "is_neg")?,
            is_conj: Method::new(&tensor, "is_conj")?,
            data_ptr: Method::new(&tensor, "data_ptr")?,
            storage_offset: Method::new(&tensor, "storage_offset")?,
            untyped_storage: Method::new(&tensor, "untyped_storage")?,
            storage_nbytes: Method::new(&storage, "nbytes")?,
            tensor_class: tensor.unbind(),
        })
    }

    /// Describes a tensor that the caller knows to be dense and contiguous. None stays None.
    fn raw(&self, tensor: Option<&Any<'_>>) -> PyResult<Option<Raw>> {
        let Some(tensor) = tensor else { return Ok(None) };
        let on_gpu = tensor.getattr(intern!(tensor.py(), "is_cuda"))?.is_truthy()?;
        self.memory_of(tensor, self.dtype_of(tensor)?.element, on_gpu).map(Some)
    }
}

impl TensorReader {
    /// As `raw`, for a plain tensor: one on the CPU, of no subclass, that needs no copy. Otherwise `None`.
    pub fn raw_if_plain(&self, tensor: &Any<'_>) -> PyResult<Option<Raw>> {
        let py = tensor.py();
        let is_contiguous_on_cpu = tensor.is_exact_instance(self.tensor_class.bind(py))
            && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && self.layout.get(tensor)?.is(&self.strided)
            && self.is_contiguous.call(tensor)?.is_truthy()?;
        if !is_contiguous_on_cpu {
            return Ok(None);
        }
        let dtype = self.dtype_of(tensor)?;
        // PyTorch negates and conjugates lazily, so the memory of such a view holds other values.
        let is_lazy = self.is_neg.call(tensor)?.is_truthy()?
            || dtype.is_complex && self.is_conj.call(tensor)?.is_truthy()?;
        if is_lazy { Ok(None) } else { self.memory_of(tensor, dtype.element, false).map(Some) }
    }

    fn dtype_of(&self, tensor: &Any<'_>) -> PyResult<&Dtype> {
        let dtype = self.dtype.get(tensor)?;
        let found = self.dtypes.iter().find(|known| dtype.is(&known.object));
        found.ok_or_else(|| invalid(format!("the tensor holds {dtype}, which is not one of PyTorch's types")))
    }

    fn memory_of(&self, tensor: &Any<'_>, element: ElementType, on_gpu: bool) -> PyResult<Raw> {
        let address = unsigned(self.data_ptr.call(tensor)?)?;
        let bytes = unsigned(self.nbytes.get(tensor)?)?;
        // FSDP frees a tensor's storage and keeps its shape.
        if bytes > 0 {
            let offset = unsigned(self.storage_offset.call(tensor)?)?;
            let stored = unsigned(self.storage_nbytes.call(&self.untyped_storage.call(tensor)?)?)?;
            if offset.saturating_mul(element.size()).saturating_add(bytes) > stored {
                return Err(invalid("the tensor is larger than its storage, which may have been freed"));
            }
        }
        Ok(Raw { _owner: tensor.clone().unbind(), address, bytes, element, on_gpu })
    }
}

/// Reads an address or a size. Python converts to a signed integer faster than to an unsigned one.
#[inline]
fn unsigned(value: Any<'_>) -> PyResult<usize> {
    Ok(value.extract::<i64>()?.try_into()?)
}
