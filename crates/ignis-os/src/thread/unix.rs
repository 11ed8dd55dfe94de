use std::ffi::{CString, c_void};
use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};

use crate::fork::Generation;
use crate::limits::{self, Limit};

/// The standard library's size, which `RUST_MIN_STACK` may raise.
const STACK_BYTES: usize = 2 << 20;

pub type Id = usize;

/// A thread that has been neither joined nor detached.
pub struct Thread(Id, Generation);

struct Start {
    name: CString,
    main: Box<dyn FnOnce() + Send>,
}

pub fn current() -> Id {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as Id }
}

extern "C" fn run(start: *mut c_void) -> *mut c_void {
    // SAFETY: `Thread::start` gave up this box to this thread.
    let Start { name, main } = *unsafe { Box::from_raw(start.cast::<Start>()) };
    crate::extensions::name_thread(&name);
    main();
    std::ptr::null_mut()
}

impl Thread {
    pub fn start(name: &str, main: Box<dyn FnOnce() + Send>) -> io::Result<(Self, Id)> {
        let asked = std::env::var("RUST_MIN_STACK").ok().and_then(|bytes| bytes.parse().ok());
        let stack = asked.unwrap_or(0).clamp(STACK_BYTES, 1 << 40).next_multiple_of(1 << 16);
        limits::check_address_space(stack)?;
        let start = Box::into_raw(Box::new(Start { name: CString::new(name)?, main }));
        let (mut attributes, mut id) = (MaybeUninit::uninit(), 0 as libc::pthread_t);
        // SAFETY: the attributes are initialised before they are used. The box goes to the thread if there is one.
        let refusal = unsafe {
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), stack);
            let refusal = libc::pthread_create(&mut id, attributes.as_ptr(), run, start.cast());
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            if refusal != 0 {
                drop(Box::from_raw(start));
            }
            refusal
        };
        match refusal {
            0 => Ok((Self(id as Id, Generation::current()), id as Id)),
            code => Err(Limit::Threads.caused(io::Error::from_raw_os_error(code))),
        }
    }

    /// A forked child does not have the thread, and may have given its id to another.
    pub fn join(self) {
        let this = ManuallyDrop::new(self);
        if !this.1.is_inherited() {
            // SAFETY: the thread is this process's, and is joined once.
            let refusal = unsafe { libc::pthread_join(this.0 as _, std::ptr::null_mut()) };
            assert_eq!(refusal, 0, "a thread cannot wait for itself");
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if !self.1.is_inherited() {
            // SAFETY: the thread is this process's, and has not been joined.
            unsafe { libc::pthread_detach(self.0 as _) };
        }
    }
}
