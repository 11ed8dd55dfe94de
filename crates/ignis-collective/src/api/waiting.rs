//! Waiting for any of several calls.

#![forbid(unsafe_code)]

use crate::{Pending, Receiving, Scoped, dynamic};

mod sealed {
    pub trait Call {
        fn call(&self) -> &crate::dynamic::Pending;
    }
}

/// A call that [`wait_any`] can wait for: a [`Pending`], a [`Scoped`], a [`Receiving`], or a reference to one.
pub trait InFlight: sealed::Call {}

impl<C: sealed::Call + ?Sized> InFlight for C {}

impl<B: Send + 'static, T> sealed::Call for Pending<B, T> {
    fn call(&self) -> &dynamic::Pending {
        &self.call
    }
}

impl<B, T> sealed::Call for Scoped<'_, B, T> {
    fn call(&self) -> &dynamic::Pending {
        &self.call
    }
}

impl<T> sealed::Call for Receiving<T> {
    fn call(&self) -> &dynamic::Pending {
        &self.call
    }
}

impl<C: sealed::Call + ?Sized> sealed::Call for &C {
    fn call(&self) -> &dynamic::Pending {
        C::call(self)
    }
}

/// Blocks until one of `calls` has ended, well or badly, and returns the index of the first that has. That call's
/// `wait` then returns at once. The result is `None` only if there are no calls.
///
/// The calls may belong to several communicators. For calls of different types, pass `&dyn InFlight`s.
///
/// ```
/// # let comm = ignis::Communicator::local(1)?.remove(0);
/// let mut receives = vec![comm.receive_async::<u8>(0, 1), comm.receive_async(0, 2)];
/// comm.send(b"second", 0, 2)?;
/// while let Some(index) = ignis::wait_any(&receives) {
///     let (bytes, received) = receives.swap_remove(index).wait()?;
///     if received.tag == 2 {
///         comm.send(&bytes, 0, 1)?;
///     }
/// }
/// # Ok::<(), ignis::Error>(())
/// ```
pub fn wait_any<C: InFlight>(calls: &[C]) -> Option<usize> {
    let ended = calls.iter().position(|call| call.call().is_done());
    ended.or_else(|| dynamic::wait_any(&Vec::from_iter(calls.iter().map(C::call)), None))
}
