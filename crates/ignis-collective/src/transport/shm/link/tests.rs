use ignis_os::shared::SharedRegion;

use super::*;
use crate::transport::LinkSlot;
use crate::transport::shm::Factory;
use crate::transport::testing::{Pair, local_sockets};

const BYTES: usize = 3 << 20;

/// Both ends of a link whose rings grow to 64 KiB.
fn pair() -> [ShmLink; 2] {
    let pair = Pair::connect([Arc::new(Factory), Arc::new(Factory)], local_sockets()).unwrap();
    pair.open(1, 32).map(|slot| if let LinkSlot::Shm(link) = slot { *link } else { unreachable!() })
}

/// Receives as the engine does, after the endpoint thread has taken any handles.
fn receive(link: &mut ShmLink, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    link.connection.poll();
    link.receive(into, false)
}

/// Receives until some bytes come, as a buffer's handle may still be on its way.
fn receive_some(link: &mut ShmLink, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    std::iter::repeat_with(|| receive(link, into))
        .take(1 << 24)
        .find(|result| !matches!(result, Ok(0)))
        .unwrap()
}

/// `bytes` bytes of `value`, in memory that a peer can map.
struct Mapped(std::sync::Arc<SharedRegion>, usize);

impl Mapped {
    fn new(value: u8, bytes: usize) -> Self {
        let region = SharedRegion::new(bytes).unwrap();
        // SAFETY: the region holds `bytes`, and nothing else has it yet.
        unsafe { region.mapping().start().write_bytes(value, bytes) };
        Self(region, bytes)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the region holds that many bytes, and nothing writes to it after `new`.
        unsafe { std::slice::from_raw_parts(self.0.mapping().start(), self.1) }
    }
}

/// A send whose header is its number.
struct Outgoing<'a> {
    number: u64,
    payload: &'a [u8],
    zero_copy: ZeroCopy,
    cursor: Cursor,
}

impl<'a> Outgoing<'a> {
    fn new(number: u64, payload: &'a [u8], zero_copy: ZeroCopy) -> Self {
        Self { number, payload, zero_copy, cursor: Cursor::default() }
    }

    fn step(&mut self, link: &mut ShmLink) {
        if !self.cursor.is_done(self.payload.len()) {
            link.send(&[self.number; 3], self.payload, self.zero_copy, &mut self.cursor).unwrap();
        }
    }
}

/// Offers all the sends a step at a time, the last first, and asserts that they arrive whole and in order.
/// The first has begun. If `declines`, it is zero-copy, and the reader declines it.
fn assert_arrive_in_order(
    sender: &mut ShmLink,
    reader: &mut ShmLink,
    sends: &mut [Outgoing],
    declines: bool,
) {
    for index in 0..sends.len() {
        let mut step = || sends.iter_mut().rev().for_each(|send| send.step(sender));
        let header = (0..1000).find_map(|_| {
            step();
            reader.header().unwrap()
        });
        assert_eq!(header, Some([sends[index].number; 3]));
        if declines && index == 0 {
            reader.decline();
        }
        let expected = sends[index].payload;
        let (mut into, mut done) = (vec![MaybeUninit::new(0); expected.len()], 0);
        let is_whole = (0..1 << 24).any(|_| {
            sends.iter_mut().rev().for_each(|send| send.step(sender));
            done += receive(reader, &mut into[done..]).unwrap();
            done == expected.len()
        });
        // SAFETY: every byte was initialised when the vector was made.
        let arrived: Vec<u8> = into.iter().map(|byte| unsafe { byte.assume_init() }).collect();
        assert!(is_whole && arrived == expected, "message {index} did not arrive whole");
    }
    assert_eq!(reader.header().unwrap(), None);
}

/// Runs `check` on new links for each way in which a message can be unfinished: its send, which has begun,
/// and whether the reader is to decline it.
fn with_each_unfinished_send(check: impl Fn([ShmLink; 2], Outgoing, bool)) {
    let (private, mapped) = (vec![1; 100 << 10], Mapped::new(1, 100 << 10));
    for (payload, zero_copy, declines) in [
        (&private[..], ZeroCopy::Never, false),
        (&private[..], ZeroCopy::Preferred, false),
        (&private[..], ZeroCopy::Preferred, true),
        (mapped.bytes(), ZeroCopy::Mapped, false),
        (mapped.bytes(), ZeroCopy::Mapped, true),
    ] {
        let (mut links, mut first) = (pair(), Outgoing::new(1, payload, zero_copy));
        first.step(&mut links[0]);
        assert!(first.cursor.begun && !first.cursor.is_done(payload.len()));
        check(links, first, declines);
    }
}

#[test]
fn an_reply_in_place_keeps_its_buffer_and_follows_an_unfinished_send() {
    with_each_unfinished_send(|[mut near, mut far], first, declines| {
        let (question, result) = ([2; 1000], [3; 1000]);
        Outgoing::new(9, &question, ZeroCopy::Never).step(&mut far);
        assert_eq!(near.header().unwrap(), Some([9; 3]));
        let (view, mut reply) = (near.peek(1, 1000).unwrap(), Outgoing::new(2, &result, ZeroCopy::Mapped));
        let buffer = near.reply_in_place(1000, &mut reply.cursor).unwrap();
        assert_eq!(buffer.cast_const(), view.start);
        // SAFETY: the buffer holds 1000 bytes, and is this end's until the reply is sent.
        unsafe { buffer.write_bytes(3, 1000) };
        near.consume(1000).unwrap();

        assert_arrive_in_order(&mut near, &mut far, &mut [first, reply], declines);
        assert_eq!(
            PingPongBuffer::marked(far.frame.words[3]),
            Some(PingPongBuffer::Outgoing),
            "the reply came in far's own buffer"
        );
        let held = [near, far].map(|mut link| std::iter::from_fn(|| link.buffers.take()).count());
        assert_eq!(held[0] + held[1], 2);
    });
}

#[test]
fn no_kind_of_message_begins_while_another_is_unfinished() {
    let (private, mapped) = (vec![2; 40 << 10], Mapped::new(2, 40 << 10));
    for (payload, zero_copy) in [
        (&private[..8], ZeroCopy::Never),
        (&private[..1000], ZeroCopy::Never),
        (&private[..], ZeroCopy::Preferred),
        (mapped.bytes(), ZeroCopy::Mapped),
    ] {
        with_each_unfinished_send(|[mut near, mut far], first, declines| {
            assert_arrive_in_order(
                &mut near,
                &mut far,
                &mut [first, Outgoing::new(2, payload, zero_copy)],
                declines,
            );
        });
    }
}

#[test]
fn a_short_message_is_refused_until_an_unfinished_one_is_done() {
    with_each_unfinished_send(|[mut near, mut far], first, declines| {
        // SAFETY: the array holds the 8 bytes.
        let send_short = |link: &mut ShmLink| unsafe { link.send_short(&[2; 3], [2u8; 8].as_ptr(), 8) };
        assert!(!send_short(&mut near));
        let mut sends = [first];
        assert_arrive_in_order(&mut near, &mut far, &mut sends, declines);
        sends[0].step(&mut near);
        assert!(send_short(&mut near) && far.peek_short(&[2; 3], 8).is_some());
    });
}

#[test]
fn a_zero_copy_send_lasts_until_it_is_read_and_is_an_error_once_revoked() {
    let (private, mapped) = (vec![0u8; BYTES], Mapped::new(0, BYTES));
    // The POSIX back end cannot read another process's private memory.
    let kinds = [(&private[..], PULL), (mapped.bytes(), MAP)];
    for (payload, kind) in kinds.into_iter().skip(ignis_os::IS_PORTABLE.into()) {
        let ([mut sender, mut reader], mut cursor, mut into) =
            (pair(), Cursor::default(), Vec::with_capacity(BYTES));
        sender.send(&[1, 2, 3], payload, ZeroCopy::Preferred, &mut cursor).unwrap();
        assert_eq!((reader.header().unwrap(), reader.kind(), cursor.bytes), (Some([1, 2, 3]), kind, 0));

        let taken = receive_some(&mut reader, into.spare_capacity_mut()).unwrap();
        sender.send(&[1, 2, 3], payload, ZeroCopy::Preferred, &mut cursor).unwrap();
        assert!(cursor.bytes == taken && taken < BYTES);

        sender.revoke();
        assert!(
            receive_some(&mut reader, into.spare_capacity_mut()).unwrap_err().to_string().contains("gave up")
        );
    }
}

#[test]
fn chunks_arrive_whole_and_no_buffer_is_lost_whoever_sends_when() {
    let (mut links, mut random) = (pair(), fastrand::Rng::with_seed(7));
    let mut in_flight = [(); 2].map(|()| std::collections::VecDeque::<Vec<u8>>::new());
    let mut places = [0; 2];
    for step in 0..3000 {
        let side = random.usize(..2);
        if step < 2800 && random.bool() {
            let (mut payload, mut cursor) = (vec![0; random.usize(33..=16 << 10)], Cursor::default());
            random.fill(&mut payload);
            links[side].send(&[0; 3], &payload, ZeroCopy::Never, &mut cursor).unwrap();
            in_flight[side].extend(cursor.begun.then_some(payload));
        } else if let Some(expected) = in_flight[1 - side].pop_front() {
            let link = &mut links[side];
            link.header().unwrap().unwrap();
            places[usize::from(PingPongBuffer::marked(link.frame.words[3]).is_some())] += 1;
            let view = link.peek(1, expected.len()).unwrap();
            // SAFETY: the bytes stay until they are released.
            assert_eq!(unsafe { std::slice::from_raw_parts(view.start, view.bytes) }, expected);
            link.consume(view.bytes).unwrap();
        }
    }
    assert!(places.iter().all(|&uses| uses > 100), "ring and buffers were used {places:?} times");
    let held = links.each_mut().map(|link| std::iter::from_fn(|| link.buffers.take()).count());
    assert_eq!(held[0] + held[1], 2);
}

#[test]
fn a_frame_that_points_outside_the_ring_is_an_error() {
    let overfull = (CHUNK, chunk_bytes(64 << 10) + 1, PingPongBuffer::Outgoing.mark());
    for (kind, len, offset) in
        [(CHUNK, 100, (64 << 10) - 99), (CHUNK, 100, u64::MAX - 2), overfull, (INLINE, 33, 0)]
    {
        let [mut sender, mut reader] = pair();
        sender.writer.publish(&sender.outgoing.control().ring, frame(kind, len, &[0; 3], [offset, 0, 0, 0]));
        assert!(reader.header().unwrap().is_some() && reader.peek(1, len).is_err());
    }
}

#[test]
fn a_ring_grows_only_as_its_traffic_needs_and_loses_nothing_in_flight() {
    let ([mut sender, mut reader], mut sent) = (pair(), std::collections::VecDeque::new());
    let send = |sender: &mut ShmLink, value: u8, bytes: usize| {
        let mut cursor = Cursor::default();
        sender.send(&[0; 3], &vec![value; bytes], ZeroCopy::Never, &mut cursor).unwrap();
        assert!(cursor.is_done(bytes));
        vec![value; bytes]
    };
    let mut check = |expected: Vec<u8>| {
        reader.header().unwrap().unwrap();
        let view = reader.peek(1, expected.len()).unwrap();
        // SAFETY: the bytes stay until they are consumed.
        assert_eq!(unsafe { std::slice::from_raw_parts(view.start, view.bytes) }, expected);
        reader.consume(view.bytes).unwrap();
    };
    (0..100).for_each(|value| check(send(&mut sender, value, 1000)));
    assert_eq!(sender.writer.capacity(), FIRST_RING_BYTES);
    sent.extend((0..25).map(|value| send(&mut sender, value, 1000)));
    assert_eq!(sender.writer.capacity(), 2 * FIRST_RING_BYTES);
    sent.push_back(send(&mut sender, 200, 16 << 10));
    assert_eq!(sender.writer.capacity(), 64 << 10);
    sent.into_iter().for_each(check);
}

/// Every kernel with NUMA has node 0, so this needs no second one.
#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs a kernel with NUMA, and `mbind`, which containers refuse"]
fn a_ring_prefers_the_node_of_its_reader() {
    let policy = |peer_node| {
        let mut pair = Pair::connect([Arc::new(Factory), Arc::new(Factory)], local_sockets()).unwrap();
        pair.peer_node = peer_node;
        let [LinkSlot::Shm(link), _] = &pair.open(1, 2) else { unreachable!() };
        let start = format!("{:x} ", std::ptr::from_ref(link.outgoing.control()).addr());
        let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
        maps.lines().find_map(|line| line.strip_prefix(&start)?.split(' ').next()).unwrap().to_owned()
    };
    assert_eq!([policy(Some(0)), policy(None)], ["prefer:0", "default"]);
}
