//! Result codes, and the text of the last error.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

use ignis::dynamic::lock;
use ignis::{Error, ErrorKind, Result};
use ignis_os::fork::ForkSafe;

use crate::handle::Handle;

/// `ncclResult_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Status {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
    InProgress = 7,
    Timeout = 8,
}

impl From<()> for Status {
    fn from((): ()) -> Self {
        Self::Success
    }
}

static LAST_OF_PROCESS: ForkSafe<Mutex<Option<CString>>> = ForkSafe::new(Mutex::new(None));

thread_local! {
    static LAST_OF_THREAD: RefCell<Option<CString>> = const { RefCell::new(None) };
    /// What this thread's last `ncclGetLastError` points to.
    static SHOWN: RefCell<CString> = RefCell::default();
}

/// Runs an exported function's body. No panic leaves it.
#[inline(always)]
pub fn guard<T: Into<Status>>(function: &str, body: impl FnOnce() -> Result<T>) -> Status {
    attempt(function, body).map_or_else(|status| status, Into::into)
}

/// As [`guard`], for a function that returns a value and no code.
#[inline(always)]
pub fn attempt<T>(function: &str, body: impl FnOnce() -> Result<T>) -> Result<T, Status> {
    const PANICKED: &str = "a call panicked inside Ignis; please report this";
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(done)) => Ok(done),
        Ok(Err(error)) => {
            log(function, &error.to_string());
            Err(report(&error))
        }
        Err(_) => {
            log(function, PANICKED);
            remember(PANICKED);
            Err(Status::InternalError)
        }
    }
}

/// Most programs print only the code of an error, so the log is where their users can find its message.
#[cold]
pub fn log(function: &str, message: &str) {
    crate::environment::options().warn(&format!("{function}: {message}"));
}

/// Makes this the last error, and returns its code.
#[cold]
pub fn report(error: &Error) -> Status {
    remember(&error.to_string());
    match error.kind() {
        ErrorKind::InvalidArgument => Status::InvalidArgument,
        ErrorKind::InvalidSetting | ErrorKind::InvalidUsage | ErrorKind::Mismatch => Status::InvalidUsage,
        ErrorKind::RankLost | ErrorKind::Aborted | ErrorKind::NoMajority => Status::RemoteError,
        ErrorKind::Timeout => Status::Timeout,
        _ => Status::SystemError,
    }
}

fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn remember(text: &str) {
    *lock(&LAST_OF_PROCESS) = Some(c_text(text));
    let _ = LAST_OF_THREAD.try_with(|last| last.replace(Some(c_text(text))));
}

/// What failed the communicator, or else this thread's last error, or else the process's.
pub fn last_error(comm: Handle) -> *const c_char {
    let failure = comm.get().ok().and_then(|comm| comm.known_error());
    let text = failure
        .map(|error| c_text(&error.to_string()))
        .or_else(|| LAST_OF_THREAD.try_with(|last| last.borrow().clone()).ok()?)
        .or_else(|| lock(&LAST_OF_PROCESS).clone())
        .unwrap_or_default();
    let show = |shown: &RefCell<CString>| {
        if *shown.borrow() != text {
            shown.replace(text);
        }
        shown.borrow().as_ptr()
    };
    SHOWN.try_with(show).unwrap_or(c"".as_ptr())
}

pub fn describe(code: c_int) -> *const c_char {
    let texts = [
        c"no error",
        c"a CUDA call failed (see ncclGetLastError)",
        c"the system or the network refused something (see ncclGetLastError)",
        c"internal error in Ignis; please report it",
        c"invalid argument (see ncclGetLastError)",
        c"invalid usage (see ncclGetLastError)",
        c"a rank was lost or aborted (see ncclGetLastError)",
        c"the operation is in progress",
        c"a rank did not come in time (see ncclGetLastError)",
    ];
    texts.get(code as usize).unwrap_or(&c"unknown result code").as_ptr()
}

#[cold]
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

#[cold]
pub fn misuse(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidUsage, message)
}
