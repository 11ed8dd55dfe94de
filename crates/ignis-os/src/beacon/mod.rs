//! A name that shows, to this user's processes on this host, that its holder lives.
//!
//! On Windows a dead process's sockets can stay open: a child may have inherited them through a layered
//! provider, and Wine keeps those that were in use. Linux always closes them, so it has no beacons.

#[cfg_attr(unix, path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod sys;

/// Lit until it is dropped or its process ends.
#[derive(Debug)]
pub struct Beacon {
    _event: crate::Handle,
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
