//! The wire formats, and the protocol fed with whatever a peer might send.

use ignis_iwarp::Status;
use ignis_iwarp::harness::{AREA, Arena, Conditions, READABLE, WRITABLE};
use ignis_iwarp::wire::{self, Enhanced, Fault, Header, MAX_HEADER, ReadRequest, Role, Setup, Terminate};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn frame(header: Header, payload: &[u8], crc: bool) -> Vec<u8> {
    let mut head = [0; MAX_HEADER];
    let size = header.encode(payload.len(), &mut head);
    let mut bytes = [&head[..size], payload].concat();
    wire::seal(&mut bytes, 0, crc);
    bytes
}

fn send(number: u32, offset: u32, last: bool) -> Header {
    Header::Send { number, offset, last, solicited: false, invalidate: None }
}

fn conditions() -> impl Strategy<Value = Conditions> {
    (prop_oneof![1..40usize, 1000..70_000usize], any::<bool>(), any::<bool>())
        .prop_map(|(chunk, crc, is_active)| Conditions { chunk, crc, is_active })
}

fn header() -> impl Strategy<Value = Header> {
    prop_oneof![
        any::<(u32, u64, bool)>().prop_map(|(token, address, last)| Header::Write { token, address, last }),
        any::<(u32, u64, bool)>().prop_map(|(token, address, last)| Header::ReadResponse {
            token,
            address,
            last
        }),
        any::<(u32, u32, bool, bool, Option<u32>)>().prop_map(
            |(number, offset, last, solicited, invalidate)| {
                Header::Send { number, offset, last, solicited, invalidate }
            }
        ),
        Just(Header::Terminate),
    ]
}

/// Lengths and offsets that crowd around the edges of an area.
fn edge() -> impl Strategy<Value = usize> {
    prop_oneof![0..3usize, AREA - 2..AREA + 3, 0..AREA]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5040),
        failure_persistence: None,
        ..ProptestConfig::with_cases(256)
    })]

    #[test]
    fn a_header_survives_the_wire_and_no_prefix_is_taken_for_one(header in header(), len in 0..wire::MAX_PAYLOAD) {
        let mut head = [0; MAX_HEADER];
        let size = header.encode(len, &mut head);
        prop_assert_eq!(Header::decode(&head[..size]), Ok(Some((header, len))));
        for cut in 0..size {
            prop_assert_eq!(Header::decode(&head[..cut]), Ok(None));
        }
    }

    #[test]
    fn a_setup_frame_survives_the_wire(
        flags in any::<[bool; 7]>(), limits in [0..0x4000u16, 0..0x4000u16], private_data in vec(any::<u8>(), 0..508),
    ) {
        let [crc, reject, revision_2, peer_to_peer, ready_by_send, ready_by_write, ready_by_read] = flags;
        let [inbound, outbound] = limits;
        let enhanced = Enhanced { inbound, outbound, peer_to_peer, ready_by_send, ready_by_write, ready_by_read };
        let setup = Setup { crc, reject, enhanced: revision_2.then_some(enhanced), private_data };
        let bytes = setup.encode(Role::Reply);
        prop_assert!(Setup::decode(Role::Request, &bytes).is_err());
        prop_assert_eq!(Setup::decode(Role::Reply, &bytes), Ok(setup));
    }

    #[test]
    fn junk_completes_nothing(junk in vec(any::<u8>(), 0..200), conditions in conditions()) {
        prop_assert!(!Arena::default().feed(&junk, conditions)[..3].contains(&Status::Success));
    }

    #[test]
    fn a_send_arrives_whole_however_it_is_cut(len in edge(), cut in edge(), conditions in conditions()) {
        let message: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        let (front, back) = message.split_at(cut.min(len));
        let stream = [
            frame(send(1, 0, false), front, conditions.crc),
            frame(send(1, front.len() as u32, true), back, conditions.crc),
        ];
        let mut arena = Arena::default();
        let status = arena.feed(&stream.concat(), conditions)[0];
        if len <= AREA {
            prop_assert_eq!((status, &arena.area(2)[..len]), (Status::Success, &message[..]));
        } else {
            prop_assert_eq!(status, Status::ReceiveTooSmall);
        }
    }

    #[test]
    fn a_write_lands_exactly_when_it_is_inside_the_grant(at in edge(), len in edge(), conditions in conditions()) {
        let mut arena = Arena::default();
        let header = Header::Write { token: WRITABLE, address: arena.address(WRITABLE) + at as u64, last: true };
        arena.feed(&frame(header, &vec![1; len], conditions.crc), conditions);
        let changed: Vec<usize> = (0..AREA).filter(|&index| arena.area(0)[index] == 1).collect();
        prop_assert_eq!(changed, if at + len <= AREA { (at..at + len).collect() } else { vec![] });
    }

    #[test]
    fn with_crcs_a_damaged_frame_places_nothing(bit in 0..8 * 120usize, chunk in 1..200usize) {
        let mut arena = Arena::default();
        let header = Header::Write { token: WRITABLE, address: arena.address(WRITABLE), last: true };
        let mut bytes = frame(header, &[1; 100], true);
        bytes[bit / 8] ^= 1 << (bit % 8);
        arena.feed(&bytes, Conditions { chunk, crc: true, is_active: false });
        prop_assert!(!arena.area(0).contains(&1));
    }

    /// The harness itself checks the guards, the completions and what is sent back.
    #[test]
    fn plausible_frames_in_any_order_stay_inside_their_grants(
        steps in vec((0..4u8, 0..4usize, edge(), edge(), any::<bool>()), 1..6), conditions in conditions(),
    ) {
        let mut arena = Arena::default();
        let (mut stream, mut sends, mut reads) = (Vec::new(), 1, 0);
        for (kind, token, at, len, last) in steps {
            let token = [WRITABLE, READABLE, 0x0303, 0x100][token];
            let address = arena.address(token) + at as u64 - 1;
            let mut payload = vec![1; len];
            let header = match kind {
                0 => Header::Write { token, address, last },
                1 => Header::ReadResponse { token, address: at as u64, last },
                2 => {
                    sends += u32::from(last);
                    send(sends - u32::from(last), at as u32, last)
                }
                _ => {
                    let read = ReadRequest { len: len as u32, source_token: token, source_address: address, ..Default::default() };
                    (payload, reads) = (read.encode().to_vec(), reads + 1);
                    Header::ReadRequest { number: reads }
                }
            };
            stream.extend(frame(header, &payload, conditions.crc));
        }
        arena.feed(&stream, conditions);
    }
}

#[test]
fn a_terminate_is_read_in_the_standard_form_and_in_soft_iwarps() {
    let ours = Terminate { fault: Fault::NO_RECEIVE, frame: Some((send(1, 0, true), 8)), read: None };
    assert_eq!(ours.encode()[..6], [0x12, 0x02, 0xc0, 0x00, 0x00, 26]);
    assert_eq!(Terminate::decode(&ours.encode()), Fault::NO_RECEIVE);
    assert_eq!(Terminate::decode(&[0x21, 0x02, 0x03, 0x00]), Fault::NO_RECEIVE);
}

#[test]
fn an_ack_for_more_than_was_sent_completes_nothing() {
    let empty_write = |token, address: &[u8; 8]| {
        frame(Header::Write { token, address: u64::from_be_bytes(*address), last: true }, &[], false)
    };
    let hello = empty_write(1, b"Ignis\0\0\x01");
    let answers = [
        frame(Header::ReadResponse { token: 1, address: 0, last: true }, &[], false),
        frame(Header::ReadResponse { token: 0x100, address: 0, last: true }, &[0; AREA], false),
    ];
    for (acked, write) in [(b"Igns\0\0\0\x01", Status::Success), (b"Igns\0\0\0\x02", Status::Flushed)] {
        let stream = [hello.clone(), answers.concat(), empty_write(2, acked)].concat();
        let statuses = Arena::default().feed(&stream, Conditions { chunk: 20, crc: false, is_active: true });
        assert_eq!(statuses[2..], [Status::Success, write]);
    }
}
