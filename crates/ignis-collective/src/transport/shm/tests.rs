use std::time::Duration;

use ignis_os::doorbell::Watch;

use super::*;

const BYTES: usize = 3 << 20;

fn pair() -> [Shm; 2] {
    let (name, doorbell) = (format!("ignis-test-{}", fastrand::u64(..)), Doorbell::new().unwrap());
    let listener = local::Listener::bind(&name).unwrap();
    let wait =
        |socket: &Socket| doorbell.sleep(&mut [Watch::new(socket, true, false)], Duration::from_secs(60));
    let near = local::connect(&name).unwrap().0;
    wait(listener.socket());
    let far = listener.socket().accept().unwrap().unwrap();
    [far, near].map(|socket| Opening::begin(socket, std::process::id(), &doorbell, 64 << 10).unwrap()).map(
        |opening| {
            wait(opening.socket());
            let offer = opening.receive_offer().unwrap().unwrap();
            opening.finish(offer).unwrap()
        },
    )
}

/// Receives until some bytes come, as a buffer's handle may still be on its way.
fn receive_some(link: &mut Shm, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
    std::iter::repeat_with(|| link.receive(into, false))
        .take(1 << 24)
        .find(|result| !matches!(result, Ok(0)))
        .unwrap()
}

/// `bytes` bytes of `value`, in memory that a peer can map.
struct Mapped(std::sync::Arc<Region>, usize);

impl Mapped {
    fn new(value: u8, bytes: usize) -> Self {
        let region = Region::new(bytes).unwrap();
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

    fn step(&mut self, link: &mut Shm) {
        if !self.cursor.is_done(self.payload.len()) {
            link.send(&[self.number; 3], self.payload, self.zero_copy, &mut self.cursor).unwrap();
        }
    }
}

/// Offers all the sends a step at a time, the last first, and asserts that they arrive whole and in order.
/// The first has begun. If `refuses`, it is a loan, and the reader refuses it.
fn assert_arrive_in_order(sender: &mut Shm, reader: &mut Shm, sends: &mut [Outgoing], refuses: bool) {
    for index in 0..sends.len() {
        let mut step = || sends.iter_mut().rev().for_each(|send| send.step(sender));
        let header = (0..1000).find_map(|_| {
            step();
            reader.header().unwrap()
        });
        assert_eq!(header, Some([sends[index].number; 3]));
        if refuses && index == 0 {
            reader.refuse_loan();
        }
        let expected = sends[index].payload;
        let (mut into, mut done) = (vec![MaybeUninit::new(0); expected.len()], 0);
        let is_whole = (0..1 << 24).any(|_| {
            sends.iter_mut().rev().for_each(|send| send.step(sender));
            done += reader.receive(&mut into[done..], false).unwrap();
            done == expected.len()
        });
        // SAFETY: every byte was initialised when the vector was made.
        let arrived: Vec<u8> = into.iter().map(|byte| unsafe { byte.assume_init() }).collect();
        assert!(is_whole && arrived == expected, "message {index} did not arrive whole");
    }
    assert_eq!(reader.header().unwrap(), None);
}

/// Runs `check` on new links for each way in which a message can be unfinished: its send, which has begun,
/// and whether the reader is to refuse it.
fn with_each_unfinished_send(check: impl Fn([Shm; 2], Outgoing, bool)) {
    let (private, mapped) = (vec![1; 100 << 10], Mapped::new(1, 100 << 10));
    for (payload, zero_copy, refuses) in [
        (&private[..], ZeroCopy::Never, false),
        (&private[..], ZeroCopy::Preferred, false),
        (&private[..], ZeroCopy::Preferred, true),
        (mapped.bytes(), ZeroCopy::Mapped, false),
        (mapped.bytes(), ZeroCopy::Mapped, true),
    ] {
        let (mut links, mut first) = (pair(), Outgoing::new(1, payload, zero_copy));
        first.step(&mut links[0]);
        assert!(first.cursor.begun && !first.cursor.is_done(payload.len()));
        check(links, first, refuses);
    }
}

#[test]
fn an_answer_in_place_keeps_its_tray_and_follows_an_unfinished_send() {
    with_each_unfinished_send(|[mut near, mut far], first, refuses| {
        let (question, result) = ([2; 1000], [3; 1000]);
        Outgoing::new(9, &question, ZeroCopy::Never).step(&mut far);
        assert_eq!(near.header().unwrap(), Some([9; 3]));
        let (lent, mut answer) = (near.borrow(1, 1000).unwrap(), Outgoing::new(2, &result, ZeroCopy::Mapped));
        let tray = near.answer_in_place(1000, &mut answer.cursor).unwrap();
        assert_eq!(tray.cast_const(), lent.start);
        // SAFETY: the tray holds 1000 bytes, and is this end's until the answer is sent.
        unsafe { tray.write_bytes(3, 1000) };
        near.release(1000).unwrap();

        assert_arrive_in_order(&mut near, &mut far, &mut [first, answer], refuses);
        assert_eq!(
            Tray::marked(far.frame.words[3]),
            Some(Tray::Outgoing),
            "the answer came in far's own tray"
        );
        let held = [near, far].map(|mut link| std::iter::from_fn(|| link.trays.take()).count());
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
        with_each_unfinished_send(|[mut near, mut far], first, refuses| {
            assert_arrive_in_order(
                &mut near,
                &mut far,
                &mut [first, Outgoing::new(2, payload, zero_copy)],
                refuses,
            );
        });
    }
}

#[test]
fn a_short_message_is_refused_until_an_unfinished_one_is_done() {
    with_each_unfinished_send(|[mut near, mut far], first, refuses| {
        // SAFETY: the array holds the 8 bytes.
        let send_short = |link: &mut Shm| unsafe { link.send_short(&[2; 3], [2u8; 8].as_ptr(), 8) };
        assert!(!send_short(&mut near));
        let mut sends = [first];
        assert_arrive_in_order(&mut near, &mut far, &mut sends, refuses);
        sends[0].step(&mut near);
        assert!(send_short(&mut near) && far.peek_short(&[2; 3], 8).is_some());
    });
}

#[test]
fn a_loan_lasts_until_it_is_read_and_is_an_error_once_withdrawn() {
    let (private, mapped) = (vec![0u8; BYTES], Mapped::new(0, BYTES));
    for (payload, kind) in [(&private[..], PULL), (mapped.bytes(), MAP)] {
        let ([mut sender, mut reader], mut cursor, mut into) =
            (pair(), Cursor::default(), Vec::with_capacity(BYTES));
        sender.send(&[1, 2, 3], payload, ZeroCopy::Preferred, &mut cursor).unwrap();
        assert_eq!((reader.header().unwrap(), reader.kind(), cursor.bytes), (Some([1, 2, 3]), kind, 0));

        let taken = receive_some(&mut reader, into.spare_capacity_mut()).unwrap();
        sender.send(&[1, 2, 3], payload, ZeroCopy::Preferred, &mut cursor).unwrap();
        assert!(cursor.bytes == taken && taken < BYTES);

        sender.withdraw();
        assert!(
            receive_some(&mut reader, into.spare_capacity_mut()).unwrap_err().to_string().contains("gave up")
        );
    }
}

#[test]
fn chunks_arrive_whole_and_no_tray_is_lost_whoever_sends_when() {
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
            places[usize::from(Tray::marked(link.frame.words[3]).is_some())] += 1;
            let lent = link.borrow(1, expected.len()).unwrap();
            // SAFETY: the bytes stay until they are released.
            assert_eq!(unsafe { std::slice::from_raw_parts(lent.start, lent.bytes) }, expected);
            link.release(lent.bytes).unwrap();
        }
    }
    assert!(places.iter().all(|&uses| uses > 100), "ring and trays were used {places:?} times");
    let held = links.each_mut().map(|link| std::iter::from_fn(|| link.trays.take()).count());
    assert_eq!(held[0] + held[1], 2);
}

#[test]
fn a_frame_that_points_outside_the_ring_is_an_error() {
    let overfull = (CHUNK, chunk_bytes(64 << 10) + 1, Tray::Outgoing.mark());
    for (kind, len, offset) in
        [(CHUNK, 100, (64 << 10) - 99), (CHUNK, 100, u64::MAX - 2), overfull, (INLINE, 33, 0)]
    {
        let [mut sender, mut reader] = pair();
        sender.writer.publish(&sender.outgoing.control().ring, frame(kind, len, &[0; 3], [offset, 0, 0, 0]));
        assert!(reader.header().unwrap().is_some() && reader.borrow(1, len).is_err());
    }
}
