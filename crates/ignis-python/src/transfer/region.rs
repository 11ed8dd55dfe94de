//! A registered array, and the ranges of it that its owner is using in place.

use std::any::Any;
use std::sync::{Arc, Mutex};

use ignis::cuda::Device;
use ignis::transfer::{self, Access, RawMemory};
use pyo3::prelude::*;

use super::agent::Agent;
use super::name_of;
use crate::cuda::DeviceMemory;
use crate::error::{Raise, misuse};
use crate::view::{View, through_arrays};
use crate::{lock, natural};

type Owner = Box<dyn Any + Send + Sync>;

/// A region, and what keeps its memory until it has been revoked.
pub struct Registration {
    pub region: transfer::Region<RawMemory>,
    pub gpu: Option<Device>,
    owner: Mutex<Option<Owner>>,
}

/// Also returns the memory's address if it is on a GPU.
fn describe(array: &Bound<'_, PyAny>) -> PyResult<((RawMemory, Option<u64>), Owner)> {
    if let Ok(memory) = array.cast::<DeviceMemory>() {
        return memory.get().lend(array.py(), |buffer| {
            // SAFETY: the owner keeps the allocation where it is, and is kept until the region is revoked.
            (unsafe { RawMemory::of_allocation(buffer.memory()) }, Some(buffer.device_ptr()))
        });
    }
    let View { address, bytes, writable, on_gpu, _owner: owner, .. } =
        View::of(&through_arrays("as_bytes", array)?, 0)?;
    // SAFETY: the owner keeps the bytes, as above. Nothing here makes a reference to them.
    let memory = unsafe {
        if on_gpu {
            RawMemory::on_gpu(address as u64, bytes)
        } else {
            RawMemory::new(address as *mut u8, bytes)
        }
    };
    Ok(((if writable { memory } else { memory.read_only() }, on_gpu.then_some(address as u64)), owner))
}

/// Transfers are not ordered with the user's streams, so work that is queued there must have run before they may begin.
fn synchronize(gpu: Option<Device>) -> ignis::Result<()> {
    Ok(gpu.map_or(Ok(()), Device::synchronize)?)
}

impl Registration {
    pub fn new(agent: &transfer::Agent, array: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let ((memory, address), owner) = describe(array)?;
        let register = || {
            let gpu = address.and_then(ignis::raw::locate).map(|located| located.device);
            synchronize(gpu)?;
            agent.register(memory, access).map(|region| (region, gpu)).map_err(|failed| failed.error)
        };
        let (region, gpu) = array.py().detach(register).map_err(Raise::raise)?;
        Ok(Self { region, gpu, owner: Mutex::new(Some(owner)) })
    }

    fn revoke(&self, py: Python<'_>) -> ignis::Result<()> {
        py.detach(|| self.region.withdraw())?;
        // Releasing the array may run Python code.
        let owner = lock(&self.owner).take();
        drop(owner);
        Ok(())
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        Python::try_attach(|py| self.revoke(py));
        // If it is still here, something may yet touch the memory.
        std::mem::forget(lock(&self.owner).take());
    }
}

/// An array that an agent has registered. It is revoked when it is dropped and its transfers have ended.
#[pyclass(frozen, module = "ignis.transfer")]
pub struct Region {
    pub registration: Arc<Registration>,
    pub _agent: Py<Agent>,
}

impl Region {
    fn claim(
        this: &Bound<'_, Self>,
        [start, stop]: [Option<Bound<'_, PyAny>>; 2],
        is_exclusive: bool,
    ) -> PyResult<Claim> {
        let region = &this.get().registration.region;
        let start = start.map_or(Ok(0), |start| natural("start", &start))?;
        let stop = stop.map_or(Ok(region.size()), |stop| natural("stop", &stop))?;
        let (claim, _) =
            this.py().detach(|| region.claim(start..stop, 1, is_exclusive)).map_err(Raise::raise)?;
        Ok(Claim { claim: Mutex::new(Some(claim)), region: this.clone().unbind() })
    }
}

#[pymethods]
impl Region {
    /// The size in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.registration.region.size()
    }

    /// What its ticket allows.
    #[getter]
    fn access(&self) -> &'static str {
        name_of(self.registration.region.access())
    }

    /// A number that no other region of its agent has. A notification gives it.
    #[getter]
    fn id(&self) -> u64 {
        self.registration.region.id()
    }

    /// What another agent needs to open this region. It is a secret: whoever has it has the region's rights.
    fn ticket(&self) -> Vec<u8> {
        self.registration.region.ticket()
    }

    /// Keeps all transfers off the bytes from `start` to `stop`, by default all, until the result is exposed.
    ///
    /// A transfer that touches them fails with `InUseError`, even a peer's that is under way. So no read succeeds
    /// with half of an update.
    #[pyo3(signature = (start=None, stop=None))]
    fn take_back<'py>(
        this: &Bound<'py, Self>,
        start: Option<Bound<'py, PyAny>>,
        stop: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Claim> {
        Self::claim(this, [start, stop], true)
    }

    /// As `take_back`, but the bytes may still be read.
    #[pyo3(signature = (start=None, stop=None))]
    fn view<'py>(
        this: &Bound<'py, Self>,
        start: Option<Bound<'py, PyAny>>,
        stop: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Claim> {
        Self::claim(this, [start, stop], false)
    }

    /// Withdraws the ticket, cancels this agent's own transfers with the region, and lets go of the array.
    ///
    /// Nothing lands in it afterwards. Calling this again does nothing.
    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        self.registration.revoke(py).map_err(Raise::raise)
    }

    fn __enter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.revoke(py)
    }

    fn __repr__(&self) -> String {
        format!("<Region {}: {} bytes, {}>", self.id(), self.size(), self.access())
    }
}

/// Bytes of a region that are taken back or viewed, until `expose`, the end of a `with` block, or this is dropped.
#[pyclass(frozen, module = "ignis.transfer")]
pub struct Claim {
    claim: Mutex<Option<transfer::Claim>>,
    region: Py<Region>,
}

impl Claim {
    fn end(&self, py: Python<'_>) -> ignis::Result<()> {
        let (claim, gpu) = (lock(&self.claim).take(), self.region.get().registration.gpu);
        claim.map_or(Ok(()), |claim| py.detach(|| synchronize(gpu).map(|()| drop(claim))))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        Python::try_attach(|py| self.end(py));
    }
}

#[pymethods]
impl Claim {
    /// Lets transfers touch the bytes again. For GPU memory it first waits for the work that is queued on that GPU.
    fn expose(&self, py: Python<'_>) -> PyResult<()> {
        self.end(py).map_err(Raise::raise)
    }

    fn __enter__(this: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let is_held = lock(&this.get().claim).is_some();
        is_held
            .then_some(this)
            .ok_or_else(|| misuse("the bytes have been exposed; call `take_back` or `view` again"))
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, py: Python<'_>, _exception: &Bound<'_, PyAny>) -> PyResult<()> {
        self.expose(py)
    }
}
