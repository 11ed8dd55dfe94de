//! Runs the protocol against arbitrary bytes, with no socket, for the property tests and the fuzzer.

use std::io;
use std::sync::Arc;

use ignis_os::raw_socket::IoVec;

use super::outbound::append;
use super::{ByteStream, FirstMessage, Negotiated, Protocol};
use crate::grants::{Grant, Grants, Holder};
use crate::request::{Action, Data, Receive};
use crate::wire::{self, Header, Role, Setup};
use crate::{
    Access, CompletionQueue, Flags, Kind, QueuePairConfig, ReadLimits, Receives, Remote, Sge, Status,
};

/// The token of [`AREA`] bytes that the peer may write.
pub const WRITABLE: u32 = 0x0101;
/// The token of [`AREA`] bytes that the peer may read.
pub const READABLE: u32 = 0x0202;
/// The size of each granted area, of each of two posted Receives, and of one posted Read.
pub const AREA: usize = 5000;
const LOCAL: u32 = 0x0303;
const UNTOUCHED: u8 = 0xa5;

/// Five areas with a guard on each side: writable, readable, two Receives and a Read.
pub struct Arena(Box<[u8]>);

impl Default for Arena {
    fn default() -> Self {
        Self(vec![UNTOUCHED; 11 * AREA].into())
    }
}

/// How the stream behaves.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    /// The most bytes that one call moves.
    pub chunk: usize,
    /// Whether frames carry CRCs.
    pub crc: bool,
    /// Whether this end is the one that connected, not the one that accepted.
    pub is_active: bool,
}

struct Script<'a> {
    input: &'a [u8],
    output: Vec<u8>,
    chunk: usize,
}

impl ByteStream for Script<'_> {
    unsafe fn send(&mut self, io_vecs: &[IoVec]) -> io::Result<usize> {
        let before = self.output.len();
        // SAFETY: the trait requires readable entries, and none of them lies in `output`.
        unsafe { append(&mut self.output, crate::request::cut(io_vecs, 0, self.chunk.max(509))) };
        Ok(self.output.len() - before)
    }

    unsafe fn receive(&mut self, io_vecs: &[IoVec]) -> io::Result<usize> {
        let (before, count) = (self.input.len(), self.chunk.min(self.input.len()));
        for (start, len) in crate::request::cut(io_vecs, 0, count).map(IoVec::parts) {
            let (bytes, rest) = self.input.split_at(len);
            // SAFETY: the trait requires writable entries, and `bytes` is as long as this one.
            unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), len) };
            self.input = rest;
        }
        if before == 0 { Err(io::ErrorKind::WouldBlock.into()) } else { Ok(before - self.input.len()) }
    }
}

impl Arena {
    /// The address of the area with token [`WRITABLE`] or [`READABLE`].
    pub fn address(&self, token: u32) -> u64 {
        self.area(usize::from(token == READABLE)).as_ptr().addr() as u64
    }

    /// The bytes of one of the five areas.
    pub fn area(&self, index: usize) -> &[u8] {
        &self.0[(2 * index + 1) * AREA..][..AREA]
    }

    /// Feeds `input` to a new `Protocol`, and returns the statuses of its two Receives, its Read and
    /// its Write.
    ///
    /// # Panics If a byte changes that was not granted, a request does not complete exactly once, or the
    /// protocol sends a frame that it would not accept.
    pub fn feed(&mut self, input: &[u8], conditions: Conditions) -> [Status; 4] {
        for role in [Role::Request, Role::Reply] {
            if let Ok(setup) = Setup::decode(role, input) {
                assert_eq!(Setup::decode(role, &setup.encode(role)), Ok(setup));
            }
        }
        self.0.fill(UNTOUCHED);
        let queue = CompletionQueue::new(8).expect("a valid depth");
        let mut protocol = self.protocol(&queue, conditions);
        let mut script = Script { input, output: Vec::new(), chunk: conditions.chunk.max(1) };
        loop {
            while protocol.has_output() {
                protocol.transmit(&mut script);
            }
            if script.input.is_empty() || protocol.has_ended() {
                break;
            }
            protocol.receive(&mut script);
        }
        protocol.lose();

        for (index, part) in self.0.chunks(AREA).enumerate() {
            let must_stay = index % 2 == 0 || index == 3;
            assert!(!must_stay || part == [UNTOUCHED; AREA], "part {index} was not granted");
        }
        let mut sent = &script.output[..];
        while let Some((header, len)) = Header::decode(sent).expect("our own frame") {
            let Some(frame) = sent.split_off(..header.size() + len + wire::trailer_len(len)) else { break };
            assert!(!conditions.crc || wire::crc_is_good(frame));
            if let Header::ReadResponse { .. } = header {
                assert!(len <= AREA && frame[header.size()..][..len] == [UNTOUCHED; AREA][..len]);
            }
        }
        let mut statuses = [None; 4];
        queue.poll(8, |done| assert!(statuses[done.context as usize].replace(done.status).is_none()));
        statuses.map(|status| status.expect("every request completes"))
    }

    fn protocol(&mut self, queue: &CompletionQueue, conditions: Conditions) -> Protocol {
        let base = self.0.as_mut_ptr();
        let area = |index: usize| base.wrapping_add((2 * index + 1) * AREA);
        let grants = Arc::new(Grants::default());
        for (token, start, len, access, holder) in [
            (WRITABLE, area(0), AREA, Access::REMOTE_WRITE, Holder::AnyPeer),
            (READABLE, area(1), AREA, Access::REMOTE_READ, Holder::AnyPeer),
            (LOCAL, base, self.0.len(), Access::LOCAL_WRITE, Holder::Local),
        ] {
            let start = start.expose_provenance() as u64;
            grants.write().insert(token, Grant { start, len: len as u64, access, holder });
        }
        let data = |index| {
            let half = |at| Sge { start: area(index).wrapping_add(at), len: AREA as u32 / 2, token: LOCAL };
            Data::list(&[half(0), half(AREA / 2)], 2, &grants, Access::LOCAL_WRITE).expect("a valid list").0
        };
        let config = QueuePairConfig {
            send_queue: queue,
            receive_queue: queue,
            send_depth: 2,
            send_sge: 2,
            max_inline: 0,
            receives: Receives::Own { depth: 2, sge: 2 },
            context: 0,
        };
        let mut protocol = Protocol::new(1, grants.clone(), &config);
        let first_message = if conditions.is_active { FirstMessage::Probe } else { FirstMessage::AwaitPeer };
        let limits = ReadLimits { inbound: 2, outbound: 2 };
        protocol.start(Negotiated { crc: conditions.crc, limits, first_message });
        let remote = Remote { token: 7, address: 0 };
        protocol.post_receive(Receive { context: 0, data: data(2), allowed: true }).expect("room");
        protocol.post_receive(Receive { context: 1, data: data(3), allowed: true }).expect("room");
        protocol.post(2, Kind::Read, Flags::default(), data(4), |_| Action::Read(remote)).expect("room");
        protocol.post(3, Kind::Write, Flags::default(), data(1), |_| Action::Write(remote)).expect("room");
        protocol
    }
}
