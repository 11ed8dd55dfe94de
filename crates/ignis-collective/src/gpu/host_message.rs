//! The messages with which ranks arrange GPU transfers, on their host communicator.

use std::sync::Arc;
use std::time::Duration;

use ignis_reduce::DataType;

use crate::Result;
use crate::base::Interrupted;
use crate::model::call::Region;
use crate::model::message::{Message, Route};
use crate::runtime::{CallHandle, Executor};

/// A message in flight on the host communicator. Dropping it before it ends aborts the communicator.
pub(super) struct HostMessage {
    host: Arc<Executor>,
    handle: CallHandle,
    /// The contents, unless the message was given other memory.
    pub words: Vec<u64>,
}

impl HostMessage {
    /// Sends `words`, or receives as many.
    pub fn of_words(
        host: &Arc<Executor>,
        (route, tag): (Route, u32),
        mut words: Vec<u64>,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let region = Region::new(words.as_mut_ptr().cast(), size_of_val(&*words));
        // SAFETY: the message holds `words`, and dropping it waits for its end.
        let mut message = unsafe { Self::of_memory(host, (route, tag), region, timeout)? };
        message.words = words;
        Ok(message)
    }

    /// # Safety
    /// The memory is not reused until the message has ended, or has been dropped.
    pub unsafe fn of_memory(
        host: &Arc<Executor>,
        (route, tag): (Route, u32),
        region: Region,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        let message = Message { timeout, ..Message::new(route, tag, DataType::U8, region) };
        // SAFETY: the caller keeps the memory until the message has ended, for which dropping it waits.
        let handle = unsafe { host.queue_message(message)? };
        host.wake_progress_thread();
        Ok(Self { host: Arc::clone(host), handle, words: Vec::new() })
    }

    pub fn has_ended(&self) -> Result<bool> {
        if self.handle.is_done() { self.handle.wait(None).map(|_| true) } else { Ok(false) }
    }

    /// Blocks until the message has ended, and returns its words.
    pub fn wait(&self, interrupted: Interrupted<'_>) -> Result<&[u64]> {
        self.handle.wait(interrupted).map(|_| &self.words[..])
    }
}

impl Drop for HostMessage {
    fn drop(&mut self) {
        if !self.handle.is_done() {
            self.host.abort();
            let _ = self.handle.wait(None);
        }
    }
}
