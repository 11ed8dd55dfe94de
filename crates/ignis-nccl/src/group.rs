//! `ncclGroupStart` and `ncclGroupEnd`: what a thread collects between them.

use std::cell::{Cell, RefCell};

use ignis::dynamic::{GroupCall, refuse_group, run_group};
use ignis::{Error, Result};

use crate::creation::{self, Creation};
use crate::status::{Status, misuse};

#[derive(Default)]
struct Group {
    calls: Vec<GroupCall>,
    creations: Vec<Creation>,
    /// The error of the first bad call, which refuses the whole group.
    error: Option<Error>,
}

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: RefCell<Group> = RefCell::default();
}

#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

pub fn start() -> Result<()> {
    DEPTH.set(DEPTH.get() + 1);
    Ok(())
}

pub fn defer(call: GroupCall) {
    GROUP.with_borrow_mut(|group| group.calls.push(call));
}

pub fn defer_creation(creation: Creation) {
    GROUP.with_borrow_mut(|group| group.creations.push(creation));
}

/// Makes the open group, if there is one, end with this error.
#[cold]
pub fn fail(error: &Error) {
    if is_open() {
        GROUP.with_borrow_mut(|group| group.error = group.error.take().or(Some(error.clone())));
    }
}

/// # Safety
/// The buffers and streams of the group's calls are still valid.
pub unsafe fn end() -> Result<Status> {
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or_else(|| misuse("ncclGroupEnd has no ncclGroupStart"))?);
    if is_open() {
        return Ok(Status::Success);
    }
    let Group { calls, creations, error } = GROUP.take();
    let mixed = !calls.is_empty() && !creations.is_empty();
    let error =
        error.or_else(|| mixed.then(|| misuse("one group cannot both make communicators and call them")));
    if let Some(error) = error {
        refuse_group(calls);
        creations.into_iter().for_each(Creation::cancel);
        Err(error)
    } else if creations.is_empty() {
        // SAFETY: host memory and streams are valid until this returns, and GPU memory until it is used.
        unsafe { run_group(calls) }.map(Status::from)
    } else {
        creation::run_together(creations)
    }
}
