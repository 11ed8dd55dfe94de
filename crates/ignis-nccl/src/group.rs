//! `ncclGroupStart` and `ncclGroupEnd`: what a thread collects between them.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use ignis::dynamic::{Communicator, GroupCall, Message, Work, refuse_group, run_group};
use ignis::{Error, Result};

use crate::comm::Comm;
use crate::creation::{self, Creation};
use crate::handle::Handle;
use crate::status::{Status, misuse};

#[derive(Default)]
struct Group {
    /// A group that only exchanges host memory on one communicator has these, and no `calls`.
    exchanging: Option<Arc<Comm>>,
    messages: Vec<Message>,
    calls: Vec<GroupCall>,
    creations: Vec<Creation>,
    /// The error of the first bad call, which refuses the whole group.
    error: Option<Error>,
}

impl Group {
    /// The calls, among which the messages take their places.
    fn calls(&mut self) -> &mut Vec<GroupCall> {
        if let Some(communicator) = self.exchanging.take().as_ref().and_then(|comm| comm.communicator().ok())
        {
            let call = |message| GroupCall {
                communicator: Arc::clone(communicator),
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

/// As [`defer`], for a send or a receive in host memory, if the group has only such calls on `comm`. Returns whether it
/// has taken the message, which it does only if that is good.
///
/// The message is made where it is kept. Copying one that has just been written would stall the processor.
#[inline(always)]
pub fn defer_message(comm: Handle, make: impl FnOnce() -> Message) -> bool {
    GROUP.with_borrow_mut(|group| {
        if group.exchanging.is_none() && group.calls.is_empty() {
            group.exchanging = comm.get().ok();
        }
        let exchanging = group.exchanging.as_ref().filter(|exchanging| comm == Handle::of(exchanging));
        let Some(Ok(communicator)) = exchanging.map(|it| it.ready()) else { return false };
        let index = group.messages.len();
        group.messages.reserve(1);
        group.messages.push(make());
        let is_good = communicator.check_message(&group.messages[index]).is_ok();
        group.messages.truncate(index + usize::from(is_good));
        is_good
    })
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
    let exchange = |group: &mut Group| {
        let is_whole = group.error.is_none() && group.creations.is_empty();
        let comm = group.exchanging.take_if(|_| is_whole)?;
        // SAFETY: the messages are in host memory, which is valid until this returns.
        let run = |it: &Arc<Communicator>| unsafe { it.run_messages(&group.messages, None, &mut |_, _| ()) };
        let outcome = comm.communicator().and_then(run).map_err(|error| comm.report(error));
        group.messages.clear();
        Some(outcome)
    };
    if let Some(outcome) = GROUP.with_borrow_mut(exchange) {
        return outcome.map(Status::from);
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
