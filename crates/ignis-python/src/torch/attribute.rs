//! Properties and methods that are looked up once. A lookup by name costs more than most of PyTorch's getters.
//!
//! For an instance of exactly the class, a `Property` or a `Method` uses what the class held when it was made.
//! Any other object gets the usual lookup, so a subclass's overrides count.

use std::ptr::null_mut;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCFunction, PyString, PyType};

use super::Any;

struct Attribute {
    class: Py<PyType>,
    name: Py<PyString>,
    descriptor: Py<PyAny>,
}

impl Attribute {
    fn new(class: &Bound<'_, PyType>, name: &str) -> PyResult<Self> {
        let name = PyString::intern(class.py(), name);
        let descriptor = class.getattr(&name)?.unbind();
        Ok(Self { class: class.clone().unbind(), name: name.unbind(), descriptor })
    }

    fn is_of(&self, object: &Any<'_>) -> bool {
        object.get_type_ptr().cast() == self.class.as_ptr()
    }
}

pub struct Property {
    attribute: Attribute,
    /// The descriptor's `__get__`. A plain value has none.
    getter: Option<ffi::descrgetfunc>,
}

impl Property {
    pub fn new(class: &Bound<'_, PyType>, name: &str) -> PyResult<Self> {
        let attribute = Attribute::new(class, name)?;
        let kind = attribute.descriptor.bind(class.py()).get_type_ptr();
        // SAFETY: the descriptor keeps its type alive, and that slot holds null or a `descrgetfunc`.
        let getter = unsafe {
            let slot = ffi::PyType_GetSlot(kind, ffi::Py_tp_descr_get);
            std::mem::transmute::<*mut std::ffi::c_void, Option<ffi::descrgetfunc>>(slot)
        };
        Ok(Self { attribute, getter })
    }

    #[inline]
    pub fn get<'py>(&self, object: &Any<'py>) -> PyResult<Any<'py>> {
        let Attribute { class, name, descriptor } = &self.attribute;
        match self.getter {
            // SAFETY: the GIL is held, the getter is the descriptor's own, and all three objects are live. It
            // returns a new reference, or null with an exception set.
            Some(getter) if self.attribute.is_of(object) => unsafe {
                let value = getter(descriptor.as_ptr(), object.as_ptr(), class.as_ptr());
                Bound::from_owned_ptr_or_err(object.py(), value)
            },
            _ => object.getattr(name),
        }
    }
}

/// An instance method that takes no arguments.
pub struct Method {
    attribute: Attribute,
    /// The first call finds this, since the stable ABI shows it only once it is bound to an instance.
    function: PyOnceLock<Option<ffi::PyCFunction>>,
}

impl Method {
    pub fn new(class: &Bound<'_, PyType>, name: &str) -> PyResult<Self> {
        Ok(Self { attribute: Attribute::new(class, name)?, function: PyOnceLock::new() })
    }

    #[inline]
    pub fn call<'py>(&self, object: &Any<'py>) -> PyResult<Any<'py>> {
        let py = object.py();
        if self.attribute.is_of(object)
            && let Some(function) = self.function.get_or_init(py, || self.c_function(object))
        {
            // SAFETY: the GIL is held, and the function is a METH_NOARGS method of this object's class, which
            // `attribute` keeps alive. It returns a new reference, or null with an exception set.
            return unsafe { Bound::from_owned_ptr_or_err(py, function(object.as_ptr(), null_mut())) };
        }
        object.call_method0(&self.attribute.name)
    }

    /// The method's C function, if it has one that takes only the object.
    #[cold]
    fn c_function(&self, object: &Any<'_>) -> Option<ffi::PyCFunction> {
        let bound = self.attribute.descriptor.bind(object.py()).call_method1("__get__", (object,)).ok()?;
        let method = bound.cast::<PyCFunction>().ok()?.as_ptr();
        // SAFETY: `bound` keeps the method alive, and it is a built-in one, as these functions require.
        unsafe {
            let is_of_object = ffi::PyCFunction_GetSelf(method) == object.as_ptr();
            let takes_nothing = ffi::PyCFunction_GetFlags(method) == ffi::METH_NOARGS;
            ffi::PyCFunction_GetFunction(method).filter(|_| is_of_object && takes_nothing)
        }
    }
}

/// A property that pybind11 has made. Calling its function saves the tuple that the wrappers around it would build.
pub struct Field(Py<PyAny>);

impl Field {
    pub fn new(class: &Bound<'_, PyType>, name: &str) -> PyResult<Self> {
        let getter = class.getattr(name)?.getattr("fget")?;
        Ok(Self(getter.getattr_opt("__func__")?.unwrap_or(getter).unbind()))
    }

    #[inline]
    pub fn get<'py>(&self, object: &Any<'py>) -> PyResult<Any<'py>> {
        // On the stable ABI of Python 3.11, PyO3's `call1` would build that tuple.
        // SAFETY: the GIL is held, both objects are live, and null ends the arguments. The call returns a new
        // reference, or null with an exception set.
        unsafe {
            let end = null_mut::<ffi::PyObject>();
            let value = ffi::PyObject_CallFunctionObjArgs(self.0.as_ptr(), object.as_ptr(), end);
            Bound::from_owned_ptr_or_err(object.py(), value)
        }
    }
}
