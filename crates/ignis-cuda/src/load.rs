//! Finds the driver, once per process.

use std::ffi::OsString;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use ignis_os::descriptors::reserve_standard;
use ignis_os::fork::{self, ForkSafe};
use libloading::Library;

use crate::sys::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
use crate::{Driver, LoadError};

/// The setting that names a driver library to load instead of the system's, or `none`.
pub const DRIVER_VARIABLE: &str = "IGNIS_CUDA_DRIVER";

/// The name of NVIDIA's driver library on this system. `IGNIS_CUDA_DRIVER` has Ignis load another.
pub const DRIVER_LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// CUDA 12.0, whose compiler made our PTX.
const OLDEST_VERSION: i32 = 12_000;

/// The initialised driver, which has at least one device, or why there is none.
#[inline]
pub fn driver() -> Result<&'static Driver, &'static LoadError> {
    static DRIVER: ForkSafe<OnceLock<Result<Driver, LoadError>>> = ForkSafe::new(OnceLock::new());
    static BEGUN: AtomicBool = AtomicBool::new(false);
    let load_once = || {
        // Only a forked child comes here twice, and the driver's own locks may be held there.
        if BEGUN.swap(true, SeqCst) {
            return Err(LoadError::absence(
                "this process was forked while its parent looked for the driver; start it afresh",
            ));
        }
        reserve_standard();
        load(std::env::var_os(DRIVER_VARIABLE))
    };
    DRIVER.get_or_init(load_once).as_ref()
}

fn load(setting: Option<OsString>) -> Result<Driver, LoadError> {
    let word = setting.as_ref().map(|setting| setting.to_string_lossy().trim().to_ascii_lowercase());
    let library = match (setting, word.as_deref()) {
        (_, Some("none")) => {
            return Err(LoadError::absence(format!("CUDA is turned off by {DRIVER_VARIABLE}=none")));
        }
        (None, _) | (_, Some("" | "auto")) if cfg!(target_os = "macos") => {
            return Err(LoadError::absence("no NVIDIA driver: there is none for macOS, so use host memory"));
        }
        (None, _) | (_, Some("" | "auto")) => fork::postpone(open_system_driver).map_err(|error| {
            LoadError::absence(format!(
                "no NVIDIA driver: {DRIVER_LIBRARY} cannot be loaded ({error}); install one to use a GPU"
            ))
        })?,
        // SAFETY: the user has named this library as the CUDA driver, so its initialisers are trusted.
        (Some(path), _) => fork::postpone(|| unsafe { Library::new(&path) }).map_err(|error| {
            LoadError::rejection(format!("{DRIVER_VARIABLE}={} cannot be loaded: {error}", path.display()))
        })?,
    };
    // SAFETY: the library is a CUDA driver. It is never unloaded, since drivers start threads.
    let driver = unsafe { Driver::resolve(Box::leak(Box::new(library))) };
    initialise(&driver)?;
    Ok(driver)
}

#[cfg(unix)]
fn open_system_driver() -> Result<Library, libloading::Error> {
    // SAFETY: the driver's initialisers have no preconditions.
    unsafe { Library::new(DRIVER_LIBRARY) }
}

/// Looks only in System32, so that a DLL planted in the current folder is never run.
#[cfg(windows)]
fn open_system_driver() -> Result<Library, libloading::Error> {
    use libloading::os::windows::{self, LOAD_LIBRARY_SEARCH_SYSTEM32};
    // SAFETY: the driver's initialisers have no preconditions.
    unsafe { windows::Library::load_with_flags(DRIVER_LIBRARY, LOAD_LIBRARY_SEARCH_SYSTEM32) }.map(Into::into)
}

fn initialise(driver: &Driver) -> Result<(), LoadError> {
    const NO_DEVICE: &str = "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES and `nvidia-smi`";
    let (mut version, mut devices) = (0, 0);
    // SAFETY: these calls only write the integers given.
    let started = unsafe {
        (driver.cuInit(0))
            .and_then(|()| driver.cuDriverGetVersion(&mut version))
            .and_then(|()| driver.cuDeviceGetCount(&mut devices))
    };
    match started {
        Err(error) if error.code == CUDA_ERROR_NO_DEVICE => Err(LoadError::absence(NO_DEVICE)),
        Err(error) if error.code == CUDA_ERROR_STUB_LIBRARY => Err(LoadError::absence(format!(
            "{DRIVER_LIBRARY} is the toolkit's stub, not a driver; take its folder off the library path"
        ))),
        Err(error) => Err(LoadError::absence(format!("the NVIDIA driver does not start: {error}"))),
        Ok(()) if version < OLDEST_VERSION => Err(LoadError::rejection(format!(
            "the NVIDIA driver supports CUDA {}.{} and Ignis needs 12.0; update the driver",
            version / 1000,
            version % 1000 / 10
        ))),
        Ok(()) if devices == 0 => Err(LoadError::absence(NO_DEVICE)),
        Ok(()) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn none_turns_cuda_off_however_it_is_typed() {
        assert!(load(Some(" None ".into())).unwrap_err().to_string().contains("turned off"));
    }

    #[test]
    fn a_missing_library_is_named_with_the_setting() {
        let reason = load(Some("/no/such/driver".into())).unwrap_err().to_string();
        assert!(reason.contains("IGNIS_CUDA_DRIVER=/no/such/driver"), "{reason}");
    }

    #[test]
    fn a_library_that_is_no_driver_is_refused() {
        let library = match std::env::consts::OS {
            "windows" => "kernel32.dll",
            "macos" => "/usr/lib/libSystem.B.dylib",
            _ => "libc.so.6",
        };
        let reason = load(Some(library.into())).unwrap_err().to_string();
        assert!(reason.contains("cuInit") && reason.contains("no such function"), "{reason}");
    }
}
