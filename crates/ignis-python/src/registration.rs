//! A user's buffer, kept in place so that a card can keep it registered.

use std::sync::Mutex;

use ignis_os::registrable::Registrable;
use pyo3::prelude::*;

use crate::lock;
use crate::view::{Raw, View};

/// What `ignis.register` returns. The buffer stays registered until this is closed or collected.
#[pyclass(frozen, module = "ignis")]
pub struct Registration(Mutex<Option<(Registrable, View)>>);

#[pymethods]
impl Registration {
    #[new]
    fn new(buffer: &Bound<'_, PyAny>) -> PyResult<Self> {
        let view =
            if buffer.is_instance_of::<Raw>() { View::of(buffer, 0) } else { View::of_buffer(buffer) }?;
        // SAFETY: the view keeps the bytes, and is dropped after the listing.
        let registrable = unsafe { Registrable::new(view.address as *const u8, view.bytes) };
        Ok(Self(Mutex::new(Some((registrable, view)))))
    }

    /// Deregisters the buffer, once no call uses it. Calling it again does nothing.
    fn close(&self) {
        // Releasing the view may run Python code, so the lock is let go first.
        let held = lock(&self.0).take();
        drop(held);
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyAny>) {
        self.close();
    }
}
