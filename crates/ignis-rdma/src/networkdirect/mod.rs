//! NetworkDirect as Microsoft's `ndutil` library presents it: start-up, clean-up, the address list, opening
//! an adapter by address, and the statuses.
//!
//! The constants and [`check_status`] work on every system. The other calls need Windows and a provider, and
//! otherwise say what is missing. [`Adapter::builder`] opens the same adapters with no start-up.
//!
//! ```
//! use ignis_rdma::networkdirect::{self, ND_CONNECTION_REFUSED, check_status};
//!
//! let error = check_status(ND_CONNECTION_REFUSED, "Connect").unwrap_err();
//! assert_eq!(error.native_code().unwrap().value, 0xC000_0236);
//!
//! if networkdirect::available() {
//!     networkdirect::startup()?;
//!     let adapter = networkdirect::open_adapter(networkdirect::query_address_list()?[0])?;
//!     adapter.close()?;
//!     networkdirect::cleanup()?;
//! }
//! # Ok::<(), ignis_rdma::Error>(())
//! ```
#![forbid(unsafe_code)]

mod status;

use std::collections::HashSet;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use ignis_nd_sys::Status;
use ignis_os::fork::ForkSafe;
pub use status::*;

use crate::provider::networkdirect::status::native;
use crate::{Adapter, AdapterBuilder, Error, ErrorKind, Provider, Result, lock};

struct Started {
    /// The start-ups that have had no clean-up. It is never 0.
    count: usize,
    /// The DLL that the first of them named.
    dll: Option<PathBuf>,
}

static STARTED: ForkSafe<Mutex<Option<Started>>> = ForkSafe::new(Mutex::new(None));

/// Whether a NetworkDirect provider loads and has an adapter. It needs no start-up.
pub fn available() -> bool {
    load_error().is_none()
}

/// Why NetworkDirect is not [`available`], if it is not.
pub fn load_error() -> Option<String> {
    let dll = started_dll().unwrap_or_default();
    builder(dll.as_deref()).adapters(Provider::NetworkDirect).err().map(|error| error.to_string())
}

/// Starts Winsock and loads the providers, as `NdStartup` does. It fails if none has an adapter.
///
/// They are those of the Winsock catalog, or the DLL in `IGNIS_ND_PROVIDER`. Start-ups are counted for the
/// whole process, and each that succeeds needs one [`cleanup`].
pub fn startup() -> Result<()> {
    start(started_dll().unwrap_or_default())
}

/// [`startup`] with this provider alone. It fails while an earlier start-up has other providers.
pub fn startup_with(dll: impl AsRef<Path>) -> Result<()> {
    // The current folder may change before the DLL is next needed.
    let dll =
        std::path::absolute(dll).map_err(|error| Error::invalid(format!("the provider's DLL: {error}")))?;
    start(Some(dll))
}

/// Undoes one [`startup`], as `NdCleanup` does. Open adapters keep working, and DLLs stay loaded.
pub fn cleanup() -> Result<()> {
    let mut started = lock(&STARTED);
    match &mut *started {
        None => return Err(not_started()),
        Some(Started { count: 1, .. }) => *started = None,
        Some(Started { count, .. }) => *count -= 1,
    }
    Ok(())
}

/// The local addresses that have an adapter, as `NdQueryAddressList` gives them. Those of cards come first.
pub fn query_address_list() -> Result<Vec<IpAddr>> {
    let adapters = builder(started_dll()?.as_deref()).adapters(Provider::NetworkDirect)?;
    // A software provider also claims the addresses of cards.
    let mut seen = HashSet::new();
    Ok(adapters.into_iter().flat_map(|it| it.addresses).filter(|&address| seen.insert(address)).collect())
}

/// Opens the adapter that has this local address, as `NdOpenAdapter` does. It never falls back to `soft`.
pub fn open_adapter(address: IpAddr) -> Result<Adapter> {
    builder(started_dll()?.as_deref()).address(address).open()
}

fn start(dll: Option<PathBuf>) -> Result<()> {
    // Loading runs the provider's code, so it comes before the lock.
    builder(dll.as_deref()).adapters(Provider::NetworkDirect)?;
    let mut started = lock(&STARTED);
    let started = started.get_or_insert_with(|| Started { count: 0, dll: dll.clone() });
    if started.dll != dll {
        let current =
            started.dll.as_ref().map_or("its default providers".into(), |it| it.display().to_string());
        return Err(Error::invalid(format!("NetworkDirect is started with {current}; call `cleanup` first")));
    }
    started.count += 1;
    Ok(())
}

fn started_dll() -> Result<Option<PathBuf>> {
    lock(&STARTED).as_ref().map(|started| started.dll.clone()).ok_or_else(not_started)
}

fn not_started() -> Error {
    if !cfg!(windows) {
        return Error::new(ErrorKind::Unavailable, "NetworkDirect is only on Windows");
    }
    Error::new(ErrorKind::Closed, "NetworkDirect is not started; call `startup` first")
        .with_native(native(Status::DEVICE_NOT_READY))
}

fn builder(dll: Option<&Path>) -> AdapterBuilder {
    let builder = Adapter::builder().provider(Provider::NetworkDirect);
    match dll {
        Some(dll) => builder.nd_provider(dll),
        None => builder,
    }
}
