use std::time::Duration;

use ignis_os::bell::Watch;

use super::*;

const BYTES: usize = 3 << 20;

fn pair() -> [Shm; 2] {
    let (name, bell) = (format!("ignis-test-{}", fastrand::u64(..)), Bell::new().unwrap());
    let listener = local::Listener::bind(&name).unwrap();
    let wait = |socket: &Socket| bell.sleep(&mut [Watch::new(socket, true, false)], Duration::from_secs(60));
    let near = local::connect(&name).unwrap().0;
    wait(listener.socket());
    let far = listener.socket().accept().unwrap().unwrap();
    [far, near].map(|socket| Opening::begin(socket, std::process::id(), &bell, 64 << 10).unwrap()).map(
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

#[test]
fn a_loan_lasts_until_it_is_read_and_is_an_error_once_withdrawn() {
    let (private, shared) = (vec![0u8; BYTES], Region::new(BYTES).unwrap());
    // SAFETY: the region holds `BYTES`, and nothing writes to it.
    let shared_bytes = unsafe { std::slice::from_raw_parts(shared.mapping().start(), BYTES) };
    for (payload, kind) in [(&private[..], PULL), (shared_bytes, MAP)] {
        let ([mut sender, mut reader], mut cursor, mut into) =
            (pair(), Cursor::default(), Vec::with_capacity(BYTES));
        sender.send(&[1, 2, 3], payload, Lending::Preferred, &mut cursor).unwrap();
        assert_eq!((reader.header().unwrap(), reader.kind(), cursor.bytes), (Some([1, 2, 3]), kind, 0));

        let taken = receive_some(&mut reader, into.spare_capacity_mut()).unwrap();
        sender.send(&[1, 2, 3], payload, Lending::Preferred, &mut cursor).unwrap();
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
            links[side].send(&[0; 3], &payload, Lending::Never, &mut cursor).unwrap();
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
