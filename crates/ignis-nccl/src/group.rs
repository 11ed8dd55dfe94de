//! `ncclGroupStart` and `ncclGroupEnd`: what a thread collects between them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use ignis::dynamic::{Communicator, GroupCall, Message, Work, refuse_group, run_group};
use ignis::{Error, Result};

use crate::abi::Stream;
use crate::creation::{self, Creation};
use crate::status::{Status, misuse};

#[derive(Default)]
struct Group {
    /// A group that only exchanges host memory on one communicator has these, and no `calls`.
    exchanging: Option<Arc<Communicator>>,
    messages: Vec<Message>,
    calls: Vec<GroupCall>,
    creations: Vec<Creation>,
    /// The error of the first bad call, which refuses the whole group.
    error: Option<Error>,
}

impl Group {
    /// The calls, among which the messages take their places.
    fn calls(&mut self) -> &mut Vec<GroupCall> {
        if let Some(communicator) = self.exchanging.take() {
            let call = |message| GroupCall {
                communicator: Arc::clone(&communicator),
                work: Work::message(message),
                stream: std::ptr::null_mut(),
            };
            self.calls.extend(self.messages.drain(..).map(call));
        }
        &mut self.calls
    }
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
    GROUP.with_borrow_mut(|group| group.calls().push(call));
}

/// As [`defer`], for a send or a receive that is known to be in host memory. It also checks the message.
#[inline]
pub fn defer_message(communicator: &Arc<Communicator>, message: Message, stream: Stream) -> Result<()> {
    GROUP.with_borrow_mut(|group| {
        if group.calls.is_empty()
            && Arc::ptr_eq(group.exchanging.get_or_insert_with(|| Arc::clone(communicator)), communicator)
        {
            group.messages.push(message);
        } else {
            let (communicator, work) = (Arc::clone(communicator), Work::message(message));
            group.calls().push(GroupCall { communicator, work, stream });
        }
    });
    communicator.check_message(&message).inspect_err(fail)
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
    let exchange = GROUP.with_borrow_mut(|group| {
        let communicator =
            group.exchanging.take_if(|_| group.error.is_none() && group.creations.is_empty())?;
        Some((communicator, std::mem::take(&mut group.messages)))
    });
    if let Some((communicator, mut messages)) = exchange {
        // SAFETY: the messages are in host memory, which is valid until this returns.
        let outcome = unsafe { communicator.run_messages(&messages, None, |_, _| ()) };
        messages.clear();
        GROUP.with_borrow_mut(|group| group.messages = messages);
        return outcome.map(Status::from).map_err(|error| communicator.report(error));
    }
    let mut group = GROUP.take();
    let (calls, Group { creations, error, .. }) = (std::mem::take(group.calls()), group);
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
