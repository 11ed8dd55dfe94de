//! Tells whether a process of this host is alive, without relying on its sockets.
//!
//! On Windows a dead process's sockets can stay open: a child may have inherited them through a layered
//! provider, and Wine keeps those that were in use. Linux and macOS close them, so nothing here is needed there.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

/// A named event that this user's processes can see. It exists until it is dropped or its process ends.
#[derive(Debug)]
pub struct LivenessEvent {
    _event: crate::Handle,
}

impl LivenessEvent {
    /// `None` where the system needs no such event, or refuses one.
    pub fn create(name: &str) -> Option<Self> {
        sys::create(name).map(|event| Self { _event: event })
    }
}

/// Follows another process, or its [`LivenessEvent`].
#[derive(Debug)]
pub struct LivenessWatch(sys::Watch);

impl LivenessWatch {
    /// `None` unless the event can be seen now. One that cannot may belong to another host, session or user.
    pub fn of_event(name: String) -> Option<Self> {
        sys::watch_event(name).map(Self)
    }

    /// Follows a process that is known to be of this host, and may have ended already.
    /// `None` where the system needs no such watch, or refuses one.
    pub fn of_process(id: u32) -> Option<Self> {
        sys::watch_process(id).map(Self)
    }

    /// Whether it is known to be gone. Nothing signals that, so ask from time to time.
    pub fn has_ended(&self) -> bool {
        self.0.has_ended()
    }
}

#[cfg(all(test, windows))]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn the_event_exists_until_it_is_dropped() {
        let name = format!("ignis-test-{}", std::process::id());
        let event = LivenessEvent::create(&name);
        let watch = LivenessWatch::of_event(name.clone()).unwrap();
        assert!(!watch.has_ended());
        drop(event);
        assert!(watch.has_ended() && LivenessWatch::of_event(name).is_none());
    }

    #[test]
    fn a_process_is_followed_to_its_end_and_known_to_be_gone_afterwards() {
        let mut child = Command::new("cmd").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        let watch = LivenessWatch::of_process(child.id()).unwrap();
        assert!(!watch.has_ended());
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(watch.has_ended());
        // Windows gives out low ids first.
        assert!(LivenessWatch::of_process(0x7fff_fff0).unwrap().has_ended());
    }
}
