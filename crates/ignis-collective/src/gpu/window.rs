//! A rank's window: device memory that only it writes, and that the ranks of its domain read.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use ignis_memory::cuda::sys::CUipcMemHandle;
use ignis_memory::cuda::{Allocation, Device, DeviceMemory, MemoryHandle, Offer};
use serde::{Deserialize, Serialize};

use super::DevicePath;
use super::spares::Spares;
use crate::{Error, ErrorKind, Result, lock};

/// The offering thread only has to wake up, but its process may be starved.
const FETCH_TIMEOUT: Duration = Duration::from_secs(30);

static IN_PROCESS: Mutex<Vec<(u128, Weak<Window>)>> = Mutex::new(Vec::new());
/// Plain blocks. Besides, freeing one that another process still has open is undefined.
static SPARES: Spares<DeviceMemory> = Spares::new();

pub(super) struct Window {
    /// Present until it is dropped.
    memory: Option<DeviceMemory>,
    is_plain: bool,
    /// After a failure nobody knows whether another process is still reading a plain block.
    abandoned: AtomicBool,
}

/// How other ranks of the host reach a window.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Door {
    id: u128,
    key: Key,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Key {
    Ticket(String),
    Legacy(Vec<u8>),
    None,
}

/// A window as one of its readers holds it.
pub(super) enum View {
    InProcess(Arc<Window>),
    Mapped(DeviceMemory, DevicePath),
}

impl Window {
    /// Allocates it for `wanted`, or the best path that the GPU has. The offer must outlive peers' `open`.
    pub fn new(
        device: Device,
        bytes: usize,
        wanted: Option<DevicePath>,
    ) -> Result<(Arc<Self>, Door, Option<Offer>)> {
        let is_plain = match wanted {
            Some(DevicePath::Vmm) => false,
            Some(DevicePath::LegacyIpc) => true,
            _ => !device.info()?.shareable_handles,
        };
        let allocation = if is_plain { Allocation::Plain } else { Allocation::Shareable };
        let spare = is_plain.then(|| SPARES.take(device, bytes)).flatten();
        let memory = spare.map_or_else(|| DeviceMemory::new(device, bytes, allocation), Ok)?;
        let window = Arc::new(Self { memory: Some(memory), is_plain, abandoned: false.into() });

        let (mut key, mut offer) = (Key::None, None);
        if is_plain {
            key = window.memory().ipc_handle().map_or(key, |handle| Key::Legacy(handle.reserved.into()));
        } else {
            key = Key::Ticket(offer.insert(window.memory().export()?.offer()?).ticket().into());
        }
        let mut id = [0; 16];
        getrandom::fill(&mut id).map_err(|error| Error::system("get random bytes", error.into()))?;
        let id = u128::from_le_bytes(id);
        let mut windows = lock(&IN_PROCESS);
        windows.retain(|(_, window)| window.strong_count() > 0);
        windows.push((id, Arc::downgrade(&window)));
        Ok((window, Door { id, key }, offer))
    }

    fn memory(&self) -> &DeviceMemory {
        self.memory.as_ref().expect("it has not been dropped")
    }

    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        match self.memory.take_if(|_| self.is_plain) {
            Some(memory) if *self.abandoned.get_mut() => std::mem::forget(memory),
            Some(memory) => SPARES.keep(memory.device(), memory.size(), memory),
            None => {}
        }
    }
}

impl Door {
    /// Makes the window readable by `device`.
    pub fn open(&self, device: Device, bytes: usize) -> Result<View> {
        let nearby = lock(&IN_PROCESS).iter().find(|(id, _)| *id == self.id).and_then(|(_, it)| it.upgrade());
        if let Some(window) = nearby {
            window.memory().allow(device)?;
            return Ok(View::InProcess(window));
        }
        let unusable = |why| Error::new(ErrorKind::System, why);
        match &self.key {
            Key::Ticket(ticket) => {
                let handle = MemoryHandle::fetch(ticket, FETCH_TIMEOUT)?;
                if handle.size() != bytes {
                    return Err(unusable("its window has a different size"));
                }
                // Nothing is written there, but staging would be a high price if a driver lacked read-only mappings.
                let import = |writable| DeviceMemory::import(device, &handle, writable);
                Ok(View::Mapped(import(false).or_else(|_| import(true))?, DevicePath::Vmm))
            }
            Key::Legacy(handle) => {
                let reserved = handle[..].try_into().map_err(|_| unusable("its IPC handle is malformed"))?;
                // SAFETY: a rank never frees a plain window. Its death is a risk that this path has to take.
                let memory = unsafe { DeviceMemory::open_ipc(device, CUipcMemHandle { reserved }, bytes)? };
                Ok(View::Mapped(memory, DevicePath::LegacyIpc))
            }
            Key::None => Err(unusable("its GPU has neither shareable VMM memory nor legacy IPC")),
        }
    }
}

impl View {
    pub fn address(&self) -> u64 {
        match self {
            Self::InProcess(window) => window.memory().address(),
            Self::Mapped(memory, _) => memory.address(),
        }
    }

    pub fn path(&self) -> DevicePath {
        match self {
            Self::InProcess(_) => DevicePath::PeerAccess,
            Self::Mapped(_, path) => *path,
        }
    }
}

pub(super) fn free_spares() {
    SPARES.free();
}
