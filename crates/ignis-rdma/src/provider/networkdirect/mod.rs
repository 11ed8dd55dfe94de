//! The `networkdirect` provider: Windows' NetworkDirect SPI, version 2.
//!
//! `catalog` and `status` are plain functions, and are tested on every system.

#[cfg(windows)]
mod attempt;
#[cfg(any(windows, test))]
mod catalog;
#[cfg(windows)]
mod connection;
#[cfg(windows)]
mod device;
#[cfg(all(windows, test))]
mod faulty;
#[cfg(windows)]
mod listener;
#[cfg(windows)]
mod loader;
#[cfg(windows)]
mod pair;
#[cfg(windows)]
mod queue;
#[cfg(windows)]
mod reactor;
#[cfg(windows)]
mod shared_queue;
#[cfg_attr(not(any(windows, test)), expect(dead_code, reason = "other systems need only `check`"))]
pub(crate) mod status;
#[cfg(windows)]
mod winsock;

/// The providers in the catalog, or one DLL instead.
#[derive(Clone, Debug, Default)]
#[cfg_attr(not(windows), expect(dead_code, reason = "only Windows has the provider"))]
pub(crate) struct NetworkDirect {
    pub dll: Option<std::path::PathBuf>,
}

/// The Winsock catalog, for `ignis nd`. On other systems every call fails.
pub mod admin {
    use std::path::PathBuf;

    #[cfg(windows)]
    use super::winsock::WINSOCK;
    use crate::Result;

    /// A NetworkDirect provider in the catalog.
    #[derive(Clone, Debug, PartialEq, Eq)]
    #[non_exhaustive]
    pub struct Installed {
        /// The provider's GUID.
        pub id: u128,
        /// The provider's name in the catalog.
        pub name: String,
        /// The version of the SPI: 1 or 2.
        pub version: u8,
        /// The provider's DLL, if the catalog has one.
        pub path: Option<PathBuf>,
    }

    /// Every provider, in the catalog's order.
    pub fn installed() -> Result<Vec<Installed>> {
        #[cfg(windows)]
        return WINSOCK.installed();
        #[cfg(not(windows))]
        absent()
    }

    /// Enters `dll` as Ignis's software provider, in the place of an earlier one. Returns its full path.
    pub fn install(dll: &std::path::Path) -> Result<PathBuf> {
        #[cfg(windows)]
        {
            let dll = super::loader::check_is_software(dll)?;
            WINSOCK.install(&dll).map(|()| dll)
        }
        #[cfg(not(windows))]
        absent().map(|()| dll.into())
    }

    /// Removes the software provider's entry. Returns whether there was one.
    pub fn uninstall() -> Result<bool> {
        #[cfg(windows)]
        return WINSOCK.uninstall();
        #[cfg(not(windows))]
        absent()
    }

    #[cfg(not(windows))]
    fn absent<T>() -> Result<T> {
        Err(crate::Error::new(crate::ErrorKind::Unavailable, "NetworkDirect is only on Windows"))
    }
}
