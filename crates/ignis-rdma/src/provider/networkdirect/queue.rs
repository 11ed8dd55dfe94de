//! A completion queue.

use std::sync::{Arc, Mutex};

use ignis_nd_sys::{IND2CompletionQueue, ND_CQ_NOTIFY_ANY, RequestResult};

use super::loader::create;
use super::reactor::{Call, Reactor};
use super::status::{check, outcome};
use crate::provider::{Queue, WorkCompletion};
use crate::waiters::Waiters;
use crate::{Result, lock};

const BATCH: usize = 32;

pub struct NdQueue {
    pub queue: IND2CompletionQueue,
    notification: Mutex<Option<Call>>,
    waiters: Arc<Waiters>,
    reactor: Arc<Reactor>,
}

impl NdQueue {
    pub fn new(reactor: Arc<Reactor>, depth: usize, waiters: Arc<Waiters>) -> Result<Self> {
        // SAFETY: `create` passes valid pointers. An affinity of 0 leaves the choice to the provider.
        let queue = create("CreateCompletionQueue", |iid, out| unsafe {
            reactor.adapter().CreateCompletionQueue(iid, reactor.file(), depth as u32, 0, 0, out)
        })?;
        Ok(Self { queue, notification: Mutex::default(), waiters, reactor })
    }
}

impl Queue for NdQueue {
    fn poll(&self, out: &mut Vec<WorkCompletion>) -> Result<()> {
        let mut results = [RequestResult::default(); BATCH];
        // SAFETY: the count is the array's.
        let count = unsafe { self.queue.GetResults(results.as_mut_ptr(), BATCH as u32) };
        out.extend(results.iter().take(count as usize).map(outcome));
        Ok(())
    }

    fn arm(&self) -> Result<()> {
        let mut notification = lock(&self.notification);
        match notification.as_ref().map(Call::status) {
            Some(None) => return Ok(()),
            // A failure here is the only sign that the queue, or the adapter, is lost.
            Some(Some(status)) => check("Notify", status)?,
            None => {}
        }
        let waiters = self.waiters.clone();
        // SAFETY: the reactor keeps the `OVERLAPPED` alive until the call ends.
        let begin = |overlapped| unsafe { self.queue.Notify(ND_CQ_NOTIFY_ANY, overlapped) };
        let ended =
            notification.insert(self.reactor.start(&self.queue, begin, move || waiters.wake_all())).status();
        drop(notification);
        if ended.is_some() {
            self.waiters.wake_all();
        }
        Ok(())
    }
}

impl Drop for NdQueue {
    fn drop(&mut self) {
        if let Some(notification) = lock(&self.notification).take() {
            notification.cancel(&self.queue);
        }
    }
}
