use windows_sys::Win32::System::Threading::{CreateEventW, OpenEventW, SYNCHRONIZATION_SYNCHRONIZE};

use crate::{Handle, win32};

fn event_name(name: &str) -> Vec<u16> {
    win32::wide(&format!("Local\\{name}-alive"))
}

pub fn create(name: &str) -> Option<Handle> {
    let security = win32::OwnerOnly::new().ok()?;
    // SAFETY: the attributes and the name outlive the call, and the handle is new.
    unsafe { win32::own(CreateEventW(security.attributes(), 0, 0, event_name(name).as_ptr())).ok() }
}

pub fn exists(name: &str) -> Option<bool> {
    // SAFETY: the name outlives the call, and the handle is new.
    match unsafe { win32::own(OpenEventW(SYNCHRONIZATION_SYNCHRONIZE, 0, event_name(name).as_ptr())) } {
        Ok(_) => Some(true),
        Err(error) => (error.kind() == std::io::ErrorKind::NotFound).then_some(false),
    }
}
