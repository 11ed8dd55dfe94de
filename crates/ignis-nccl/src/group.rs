//! `ncclGroupStart` and `ncclGroupEnd`: what a thread collects between them.

use std::cell::{Cell, RefCell};

use ignis::{Error, Result};

use crate::creation::{self, Creation};
use crate::dispatch::{self, Deferred};
use crate::status::{Status, misuse};

#[derive(Default)]
struct Group {
    calls: Vec<Deferred>,
    creations: Vec<Creation>,
    /// The first bad call. It refuses the whole group.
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

pub fn defer(call: Deferred) {
    GROUP.with_borrow_mut(|group| group.calls.push(call));
}

pub fn defer_creation(creation: Creation) {
    GROUP.with_borrow_mut(|group| group.creations.push(creation));
}

/// Makes the open group, if there is one, end with this error.
#[cold]
pub fn spoil(error: &Error) {
    if is_open() {
        GROUP.with_borrow_mut(|group| _ = group.error.get_or_insert_with(|| error.clone()));
    }
}

pub unsafe fn end() -> Result<Status> {
    DEPTH.set(DEPTH.get().checked_sub(1).ok_or_else(|| misuse("ncclGroupEnd has no ncclGroupStart"))?);
    if is_open() {
        return Ok(Status::Success);
    }
    let Group { calls, creations, error } = GROUP.take();
    let mixed = !calls.is_empty() && !creations.is_empty();
    let error =
        error.or_else(|| mixed.then(|| misuse("one group cannot both make communicators and call them")));
    // SAFETY: by the crate's contract, what the group's calls were given is valid until now.
    unsafe {
        if let Some(error) = error {
            dispatch::refuse_together(calls);
            creations.into_iter().for_each(|creation| creation.cancel());
            Err(error)
        } else if creations.is_empty() {
            dispatch::run_together(calls).map(Status::from)
        } else {
            creation::run_together(creations)
        }
    }
}
