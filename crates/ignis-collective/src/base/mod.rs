//! Errors, settings and logging, which every other layer uses.

#![forbid(unsafe_code)]

pub mod clock;
mod conversions;
pub mod error;
pub mod failed;
pub mod log;
pub mod naming;
pub mod settings;
mod variables;

/// The data under every lock stays consistent even if a holder panicked.
pub use ignis_os::exit::lock;

/// The most ranks in one communicator.
pub const MOST_RANKS: usize = 1 << 16;

/// A callback that a wait calls every few hundredths of a second. Returning true aborts the communicator.
pub type Interrupted<'a> = Option<&'a dyn Fn() -> bool>;

/// Calls an interruption callback. If it panics, that counts as an interruption, so that the wait still ends properly.
pub fn is_interrupted(interrupted: Interrupted<'_>) -> bool {
    interrupted.is_some_and(|callback| {
        let mut answer = true;
        run_user_code(|| answer = callback());
        answer
    })
}

/// Runs a user's code, such as a waker or a log subscriber, and stops any panic of its from unwinding further.
pub fn run_user_code(code: impl FnOnce()) {
    // An exit may have ended a thread that held a lock which the code needs.
    if ignis_os::exit::other_threads_have_ended() {
        return std::mem::forget(code);
    }
    // The panic hook has reported the panic. Dropping its payload could panic again.
    std::mem::forget(std::panic::catch_unwind(std::panic::AssertUnwindSafe(code)));
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system has a source of random numbers");
    bytes
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
