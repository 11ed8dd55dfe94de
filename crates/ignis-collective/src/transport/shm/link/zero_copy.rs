//! Payloads that the reader takes straight from the sender's memory.
//!
//! The reader either maps the sender's shared buffer, or has the kernel copy from the sender's process. It
//! acknowledges the bytes as it goes. If it cannot read them it declines, and the sender carries on through the
//! ring and never offers that kind again. So the first such payload is also the probe.

#![forbid(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use ignis_os::shared::SharedRegion;

use super::{LEAST_PULLED, MAP, PULL, ShmLink, chunk_bytes, frame};
use crate::base::log::log_later;
use crate::transport::{Cursor, Header, Link, View, ZeroCopy};

/// How much of a payload is taken at a time, so that other work goes on meanwhile.
const MAP_STEP: usize = 256 << 10;
const PULL_STEP: usize = 1 << 20;

impl ShmLink {
    /// The kind and body of a frame that offers `payload`, if that is worth it and the peer may take it.
    fn describe(&mut self, payload: &[u8], zero_copy: ZeroCopy) -> Option<(u32, [u64; 4])> {
        let (len, address) = (payload.len() as u64, payload.as_ptr().addr());
        let allows = |kind: u32| self.declined >> kind & 1 == 0;
        if let Some(region) =
            SharedRegion::containing(payload.as_ptr(), payload.len()).filter(|_| allows(MAP))
        {
            let [slot, handles] = self.exported.export(&region, &self.connection, self.peer_id).ok()?;
            return Some((MAP, [len, (address - region.mapping().start().addr()) as u64, slot, handles]));
        }
        let ring_bytes = self.outgoing.ring_bytes();
        // Two copies through the ring are faster than the kernel's one, which pins every page, unless the ring is small.
        let gains = match zero_copy {
            ZeroCopy::Never | ZeroCopy::Mapped | ZeroCopy::Shared => false,
            ZeroCopy::Any | ZeroCopy::Pipelined => {
                chunk_bytes(ring_bytes) < LEAST_PULLED && payload.len() > 2 * ring_bytes
            }
            ZeroCopy::Preferred => true,
        };
        (gains && payload.len() >= LEAST_PULLED && allows(PULL))
            .then_some((PULL, [len, address as u64, 0, 0]))
    }

    pub(super) fn send_large(
        &mut self,
        header: &Header,
        payload: &[u8],
        zero_copy: ZeroCopy,
        cursor: &mut Cursor,
    ) {
        if let Some((kind, before)) = self.offered {
            let shared = self.outgoing.control();
            self.declined = shared.declined.load(Acquire);
            cursor.bytes =
                (shared.acknowledged.load(Acquire).wrapping_sub(before) as usize).min(payload.len());
            if cursor.bytes == payload.len() {
                self.offered = None;
            } else if self.declined >> kind & 1 == 1 {
                self.offered = None;
                self.send_chunk(header, payload, zero_copy, cursor);
            }
        } else if let Some((kind, body)) =
            (!cursor.begun).then(|| self.describe(payload, zero_copy)).flatten()
        {
            let shared = self.outgoing.control();
            if self.writer.reserve(&shared.ring, 0).is_some() {
                self.offered = Some((kind, shared.acknowledged.load(Relaxed)));
                self.writer.publish(&shared.ring, frame(kind, 0, header, body));
                cursor.begun = true;
            }
        } else {
            self.send_chunk(header, payload, zero_copy, cursor);
        }
    }

    #[cold]
    pub(super) fn decline(&mut self) {
        let shared = self.incoming.control();
        shared.declined.fetch_or(1 << self.kind(), Release);
        self.left = 0;
        self.reader.consume(&shared.ring);
        // The engine sees no progress here, so it would not wake the sender.
        fence(SeqCst);
        self.wake_peer();
    }

    pub(super) fn peek_mapped(&mut self) -> io::Result<View> {
        let [.., len, offset, slot, handles] = self.frame.words;
        // After a shortage, a handle may never come, and the count of those taken cannot be trusted.
        let has_arrived = self.imported.catch_up(handles, &self.inbox)?;
        let is_short = self.position == 0 && self.inbox.shortage.get().is_some();
        if !has_arrived && !is_short {
            return Ok(View::NOTHING);
        }
        let Some(start) = self.imported.find(slot, offset, len).filter(|_| !is_short) else {
            log_later!(INFO, "cannot map a peer's shared buffer, so it will be copied through the ring");
            self.decline();
            return Ok(View::NOTHING);
        };
        Ok(View { start: start.wrapping_add(self.position), bytes: self.left.min(MAP_STEP) })
    }

    pub(super) fn pull(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let bytes = into.len().min(self.left).min(PULL_STEP);
        let address = self.frame.words[4].wrapping_add(self.position as u64);
        if let Err(error) =
            self.connection.peer.read(address, &mut into[..bytes], self.incoming.fingerprint())
        {
            log_later!(
                INFO,
                "cannot read a peer's memory ({error}), so large messages will be copied through the ring"
            );
            self.decline();
            return Ok(0);
        }
        self.consume(bytes).map(|()| bytes)
    }

    pub(super) fn acknowledge(&mut self, bytes: usize) -> io::Result<()> {
        let shared = self.incoming.control();
        // The owner revokes the payload before it changes the memory, so any change that was read shows here.
        fence(Acquire);
        if shared.owner.revoked.load(Relaxed) {
            return Err(io::Error::other("it gave up its call while its buffer was being read"));
        }
        self.acknowledged += bytes as u64;
        shared.acknowledged.store(self.acknowledged, Release);
        Ok(())
    }
}
