//! The shared library that this code is linked into.

/// Keeps the library loaded until the process ends, since its threads outlive a request to unload it.
/// On Linux, the library is linked with `-z nodelete` instead.
pub fn keep_loaded() {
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
