//! Feeds the protocol raw bytes mixed with well-formed frames, which reach past the first checks.
//! The harness asserts that only granted bytes change and that every request completes once.
#![no_main]

use ignis_iwarp::harness::{Arena, Conditions, READABLE, WRITABLE};
use ignis_iwarp::wire::{self, Header, MAX_HEADER, ReadRequest};
use libfuzzer_sys::arbitrary::{self, Arbitrary};

#[derive(Arbitrary, Debug)]
enum Place {
    Writable(i16),
    Readable(i16),
    Hello,
    Ack(u8),
    Sink(u16),
    Any(u32, u64),
}

#[derive(Arbitrary, Debug)]
enum Step {
    Raw(Vec<u8>),
    Write { to: Place, len: u16, last: bool },
    Response { to: Place, len: u16, last: bool },
    Send { number: u8, offset: u16, len: u16, last: bool, solicited: bool, invalidate: Option<u32> },
    Read { number: u8, from: Place, to: Place, len: u16 },
    Terminate(Vec<u8>),
}

fn locate(place: Place, arena: &Arena) -> (u32, u64) {
    let near = |token, offset: i16| (token, arena.address(token).wrapping_add_signed(offset.into()));
    match place {
        Place::Writable(offset) => near(WRITABLE, offset),
        Place::Readable(offset) => near(READABLE, offset),
        Place::Hello => (1, u64::from_be_bytes(*b"Ignis\0\0\x01")),
        Place::Ack(count) => (2, u64::from_be_bytes(*b"Igns\0\0\0\0") + u64::from(count)),
        Place::Sink(offset) => (0x100, offset.into()),
        Place::Any(token, address) => (token, address),
    }
}

fn encode(step: Step, arena: &Arena, crc: bool, stream: &mut Vec<u8>) {
    let filler = |len: u16| vec![1; usize::from(len).min(65535 - 18)];
    let (header, payload) = match step {
        Step::Raw(bytes) => return stream.extend(bytes),
        Step::Write { to, len, last } => {
            let (token, address) = locate(to, arena);
            (Header::Write { token, address, last }, filler(len))
        }
        Step::Response { to, len, last } => {
            let (token, address) = locate(to, arena);
            (Header::ReadResponse { token, address, last }, filler(len))
        }
        Step::Send { number, offset, len, last, solicited, invalidate } => (
            Header::Send { number: number.into(), offset: offset.into(), last, solicited, invalidate },
            filler(len),
        ),
        Step::Read { number, from, to, len } => {
            let ((source_token, source_address), (sink_token, sink_address)) =
                (locate(from, arena), locate(to, arena));
            let read =
                ReadRequest { sink_token, sink_address, len: len.into(), source_token, source_address };
            (Header::ReadRequest { number: number.into() }, read.encode().to_vec())
        }
        Step::Terminate(bytes) => (Header::Terminate, bytes),
    };
    let (start, mut head) = (stream.len(), [0; MAX_HEADER]);
    let size = header.encode(payload.len(), &mut head);
    stream.extend(&head[..size]);
    stream.extend(payload);
    wire::seal(stream, start, crc);
}

libfuzzer_sys::fuzz_target!(|input: (u16, bool, bool, Vec<Step>)| {
    let (chunk, crc, is_active, steps) = input;
    let (mut arena, mut stream) = (Arena::default(), Vec::new());
    for step in steps.into_iter().take(16) {
        encode(step, &arena, crc, &mut stream);
    }
    arena.feed(&stream, Conditions { chunk: chunk.into(), crc, is_active });
});
