//! A name that shows, to this user's processes on this host, that its holder lives.
//!
//! On Windows a dead process's sockets can stay open: a child may have inherited them through a layered
//! provider, and Wine keeps those that were in use. Linux always closes them, so it has no beacons.

/// Lit until it is dropped or its process ends.
#[derive(Debug)]
pub struct Beacon {
    _event: crate::Handle,
}

#[cfg(windows)]
mod sys {
    use windows_sys::Win32::System::Threading::{CreateEventW, OpenEventW, SYNCHRONIZATION_SYNCHRONIZE};

    use crate::{Handle, win32};

    fn event_name(name: &str) -> Vec<u16> {
        win32::wide(&format!("Local\\{name}-beacon"))
    }

    pub fn light(name: &str) -> Option<Handle> {
        let security = win32::OwnerOnly::new().ok()?;
        // SAFETY: the attributes and the name outlive the call, and the handle is new.
        unsafe { win32::own(CreateEventW(security.attributes(), 0, 0, event_name(name).as_ptr())).ok() }
    }

    pub fn is_lit(name: &str) -> Option<bool> {
        // SAFETY: the name outlives the call, and the handle is new.
        match unsafe { win32::own(OpenEventW(SYNCHRONIZATION_SYNCHRONIZE, 0, event_name(name).as_ptr())) } {
            Ok(_) => Some(true),
            Err(error) => (error.kind() == std::io::ErrorKind::NotFound).then_some(false),
        }
    }
}

#[cfg(unix)]
mod sys {
    pub fn light(_name: &str) -> Option<crate::Handle> {
        None
    }

    pub fn is_lit(_name: &str) -> Option<bool> {
        None
    }
}

impl Beacon {
    /// `None` where the system has no beacons, or refuses one.
    pub fn light(name: &str) -> Option<Self> {
        sys::light(name).map(|event| Self { _event: event })
    }

    /// `None` if the system cannot tell.
    pub fn is_lit(name: &str) -> Option<bool> {
        sys::is_lit(name)
    }
}

#[cfg(all(test, windows))]
mod tests {
    use super::Beacon;

    #[test]
    fn a_beacon_shows_until_it_is_dropped() {
        let name = format!("ignis-test-{}", std::process::id());
        let beacon = Beacon::light(&name);
        assert_eq!(Beacon::is_lit(&name), Some(true));
        drop(beacon);
        assert_eq!(Beacon::is_lit(&name), Some(false));
    }
}
