//! A named event that shows, to this user's processes on this host, that its holder is alive.
//!
//! On Windows a dead process's sockets can stay open: a child may have inherited them through a layered
//! provider, and Wine keeps those that were in use. Linux always closes them, so it needs no such event.

#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

/// Exists until it is dropped or its process ends.
#[derive(Debug)]
pub struct LivenessEvent {
    _event: crate::Handle,
}

impl LivenessEvent {
    /// `None` where the system needs no such event, or refuses one.
    pub fn create(name: &str) -> Option<Self> {
        sys::create(name).map(|event| Self { _event: event })
    }

    /// `None` if the system cannot tell.
    pub fn exists(name: &str) -> Option<bool> {
        sys::exists(name)
    }
}

#[cfg(all(test, windows))]
mod tests {
    use super::LivenessEvent;

    #[test]
    fn the_event_exists_until_it_is_dropped() {
        let name = format!("ignis-test-{}", std::process::id());
        let event = LivenessEvent::create(&name);
        assert_eq!(LivenessEvent::exists(&name), Some(true));
        drop(event);
        assert_eq!(LivenessEvent::exists(&name), Some(false));
    }
}
