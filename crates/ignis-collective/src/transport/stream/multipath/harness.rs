//! Paths in memory, for the fuzzer and the tests.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::segment::Header;
use super::{Multipath, PathMessage, SparePool};
use crate::base::lock;
use crate::harness::decode;
use crate::transport::stream::multiplexer::ControlMessage;
use crate::transport::stream::{Stream, copy_to_uninit};
use crate::transport::{Control, Direction, WaitSet};

/// One direction of a path.
#[derive(Default)]
pub struct Pipe {
    pub bytes: VecDeque<u8>,
    /// How many of them have reached the reader's host, and how many it holds at most.
    pub arrived: usize,
    pub capacity: usize,
    pub is_broken: bool,
}

pub struct PipeEnd {
    pub incoming: Arc<Mutex<Pipe>>,
    pub outgoing: Arc<Mutex<Pipe>>,
}

impl Stream for PipeEnd {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let pipe = &mut *lock(&self.outgoing);
        if pipe.is_broken {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let before = pipe.bytes.len();
        for part in parts {
            pipe.bytes.extend(&part[..part.len().min(pipe.capacity - pipe.bytes.len())]);
        }
        Ok(pipe.bytes.len() - before)
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let pipe = &mut *lock(&self.incoming);
        if pipe.is_broken && pipe.arrived == 0 {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let got = copy_to_uninit(&pipe.bytes.make_contiguous()[..pipe.arrived], into);
        pipe.bytes.drain(..got);
        pipe.arrived -= got;
        Ok(got)
    }

    fn arm(&mut self, _: Direction, _: &Waker, _: &mut WaitSet) {}
}

/// A stream with no path, and the messages that it sends to its peer.
pub fn stream(limit: u64, peer: &Arc<()>) -> (Multipath, Arc<Mutex<Vec<PathMessage>>>) {
    let mail = Arc::<Mutex<Vec<PathMessage>>>::default();
    let outbox = Arc::clone(&mail);
    let send = move |bytes: Vec<u8>| match postcard::from_bytes(&bytes) {
        Ok(ControlMessage::Path(message)) => lock(&outbox).push(message),
        _ => unreachable!("a stream talks only of its paths"),
    };
    let control = Control { send: Arc::new(send), wake: Arc::new(|| ()), peer: Arc::downgrade(peer) };
    (Multipath::new(control, limit, SparePool::default()), mail)
}

impl Multipath {
    /// The bytes that it keeps for resending, and those that it has set aside. A buffer is freed only as a whole, so
    /// the part of one that has just been acknowledged, or read, does not count.
    pub fn held(&self) -> [u64; 2] {
        let count = |start: u64, bytes: &[u8], done: u64| {
            let end = start + bytes.len() as u64;
            end - if (start..end).contains(&done) { done } else { start }
        };
        let kept = self.paths.iter().flat_map(|path| &path.unacknowledged).map(|(segment, _)| segment);
        let kept = kept.chain(&self.resend).map(|it| count(it.start, &it.bytes, self.acknowledged));
        [kept.sum(), self.early.iter().map(|(&start, bytes)| count(start, bytes, self.received)).sum()]
    }
}

#[derive(serde::Deserialize)]
enum Step {
    /// Bytes arrive on a path: anything at all, or a well-formed header and so many of its bytes.
    Bytes(u8, Vec<u8>),
    Segment(u8, [u16; 4], u16),
    Message(PathMessage),
    Break(u8),
    Read(u16),
    Write(u16),
    Poll,
}

/// Gives a stream arbitrary segments and messages.
pub fn segments(bytes: &[u8]) -> usize {
    const LIMIT: u64 = 20_000;
    let peer = Arc::default();
    let (mut stream, _mail) = stream(LIMIT, &peer);
    let mut pipes = [None, None, None];
    let mut count = 0;
    for step in decode::<Step>(bytes) {
        count += 1;
        let mut arrive = |path: u8, bytes: &[u8], breaks: bool| {
            let slot = &mut pipes[usize::from(path) % 3];
            let pipe = slot.get_or_insert_with(|| {
                let outgoing = Arc::new(Mutex::new(Pipe { capacity: 5000, ..Pipe::default() }));
                let end = PipeEnd { incoming: Arc::default(), outgoing };
                let incoming = Arc::clone(&end.incoming);
                stream.add_stream(path.into(), Box::new(end));
                incoming
            });
            let mut pipe = lock(pipe);
            pipe.bytes.extend(bytes);
            (pipe.arrived, pipe.is_broken) = (pipe.bytes.len(), breaks);
            drop(pipe);
            slot.take_if(|_| breaks);
        };
        match step {
            Step::Bytes(path, bytes) => arrive(path, &bytes, false),
            Step::Segment(path, [start, received, length, unacknowledged], present) => {
                let header = Header {
                    start: start.into(),
                    received: received.into(),
                    length: length.into(),
                    unacknowledged: unacknowledged.into(),
                };
                let body = vec![0; length.min(present).into()];
                arrive(path, &[&header.encode()[..header.bytes()], &body].concat(), false);
            }
            Step::Break(path) => arrive(path, &[], true),
            Step::Message(message) => stream.hear(message),
            Step::Read(bytes) => _ = stream.read(&mut vec![MaybeUninit::uninit(); bytes.into()]),
            Step::Write(bytes) => _ = stream.write(&[IoSlice::new(&vec![0; bytes.into()])]),
            Step::Poll => _ = (stream.poll(), stream.flush()),
        }
        assert!(stream.held()[1] <= LIMIT && stream.sent - stream.acknowledged <= LIMIT);
    }
    count
}
