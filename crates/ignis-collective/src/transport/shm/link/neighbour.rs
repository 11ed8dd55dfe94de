//! What a link's user can do beside sending messages, because the peer is on the same host.

#![forbid(unsafe_code)]

use std::task::Poll;

use ignis_os::Handle;
use ignis_os::process::{Fingerprint, Process};

use super::ShmLink;
use crate::base::lock;

impl ShmLink {
    /// The peer, for reading its memory.
    pub fn process(&self) -> (&Process, Fingerprint) {
        (&self.connection.peer, self.incoming.fingerprint())
    }

    /// Passes a handle, unless the peer is another user's or the system refuses. Returns whether it did.
    pub fn give_handle(&self, handle: &Handle) -> bool {
        !self.connection.is_other_user() && self.connection.send_opaque(self.peer_id, handle).is_ok()
    }

    /// The next `count` handles, once they have arrived. After a lack of descriptors it gives none, because the count
    /// can no longer be trusted.
    pub fn take_handles(&self, count: usize) -> Poll<Vec<Handle>> {
        let mut handles = lock(&self.inbox.handles);
        if self.inbox.shortage.get().is_some() {
            handles.clear();
            return Poll::Ready(Vec::new());
        }
        if handles.len() < count { Poll::Pending } else { Poll::Ready(handles.drain(..count).collect()) }
    }
}
