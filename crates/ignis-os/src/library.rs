//! The shared library that this code is linked into.

/// Keeps the library loaded until the process ends, since its threads outlive a request to unload it.
/// On Linux, the library is linked with `-z nodelete` instead.
pub fn keep_loaded() {
    #[cfg(posix)]
    // SAFETY: `dladdr` fills `found`, whose name lives as long as the library. `RTLD_NOLOAD` runs no initialiser.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(keep_loaded as *const _, &mut found) != 0 {
            libc::dlopen(found.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
    #[cfg(windows)]
    {
        use windows_sys::Win32::System::LibraryLoader::{
            GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
        };
        let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
        // SAFETY: with these flags the name is any address in the module, and it is not read.
        unsafe { GetModuleHandleExW(flags, keep_loaded as *const u16, &mut std::ptr::null_mut()) };
    }
}
