use std::sync::Arc;
use std::time::{Duration, Instant};

use super::WINDOW;
use super::multipath::PathMessage;
use super::multiplexer::ControlMessage;
use crate::net::{Channel, encode};
use crate::transport::testing::{Pair, receive, soon, tcp_sockets};
use crate::transport::{Cursor, Direction, LinkSlot, Sleeper, WaitSet, tcp};

fn connect() -> Pair {
    Pair::connect([Arc::new(tcp::Tcp::new(2)), Arc::new(tcp::Tcp::new(2))], tcp_sockets()).unwrap()
}

/// Does what an engine does before it sleeps on a send.
fn arm(link: &mut LinkSlot) {
    link.link().unwrap().arm(Direction::Send, &Sleeper::new().unwrap(), &mut WaitSet::new(Duration::MAX));
}

/// Sends until nothing has moved for a while.
fn send_until_blocked(pair: &Pair, link: &mut LinkSlot, payload: &[u8], cursor: &mut Cursor) {
    let mut moved = Instant::now();
    while moved.elapsed() < Duration::from_millis(100) {
        let before = *cursor;
        assert!(!pair.try_send(link, payload, cursor));
        moved = if *cursor == before { moved } else { Instant::now() };
    }
}

#[test]
fn links_that_share_a_stream_each_get_their_own_messages_in_order() {
    let pair = connect();
    std::thread::scope(|scope| {
        for id in 0..4 {
            let payloads = move || {
                let mut random = fastrand::Rng::with_seed(id);
                (0..200).map(move |index| {
                    let mut payload = vec![0; random.usize(..[1, 100, 9000, 900_000][index % 4])];
                    random.fill(&mut payload);
                    payload
                })
            };
            let ([mut sender, mut reader], pair) = (pair.open(id, 2), &pair);
            scope.spawn(move || payloads().for_each(|payload| pair.send(&mut sender, &payload)));
            scope.spawn(move || payloads().for_each(|payload| assert!(receive(&mut reader) == payload)));
        }
    });
}

#[test]
fn a_link_that_nobody_reads_holds_up_no_other_and_is_bounded_by_its_window() {
    let pair = connect();
    let ([mut stuck, mut stuck_reader], [mut sender, mut reader]) = (pair.open(1, 2), pair.open(2, 2));
    let (large, mut cursor) =
        (Vec::from_iter((0..2 * WINDOW).map(|index| (index % 251) as u8)), Cursor::default());
    while (cursor.bytes as u64) < WINDOW - 1000 {
        send_until_blocked(&pair, &mut stuck, &large, &mut cursor);
        // The socket is full, and nobody reads it, yet this send ends.
        let mut small = Cursor::default();
        soon(|| {
            arm(&mut sender);
            pair.try_send(&mut sender, b"past", &mut small).then_some(())
        });
        assert_eq!(receive(&mut reader), b"past");
    }
    send_until_blocked(&pair, &mut stuck, &large, &mut cursor);
    assert!(cursor.bytes as u64 <= WINDOW);

    std::thread::scope(|scope| {
        scope.spawn(|| soon(|| pair.try_send(&mut stuck, &large, &mut cursor).then_some(())));
        assert!(receive(&mut stuck_reader) == large);
    });
}

#[test]
fn a_link_that_is_dropped_halfway_through_a_frame_leaves_the_stream_usable() {
    let pair = connect();
    let ([mut dropped, reader_of_dropped], [mut sender, mut reader]) = (pair.open(1, 2), pair.open(2, 2));
    send_until_blocked(&pair, &mut dropped, &vec![1; 2 * WINDOW as usize], &mut Cursor::default());
    drop(reader_of_dropped);
    std::thread::scope(|scope| {
        scope.spawn(|| drop(dropped));
        scope.spawn(|| pair.send(&mut sender, &[2; 700_000]));
        assert!(receive(&mut reader) == [2; 700_000]);
    });
}

/// The sender overwrites each byte as soon as its cursor says that it may, as an in-place reduction does.
#[test]
fn bytes_that_were_lent_are_sent_again_unchanged() {
    let (pair, mut random) = (connect(), fastrand::Rng::with_seed(7));
    let [mut sender, mut reader] = pair.open(1, 2);
    for id in 0..12 {
        let mut payload = vec![0; random.usize(200_000..6_000_000)];
        random.fill(&mut payload);
        let (original, mut cursor, reader) = (payload.clone(), Cursor::default(), &mut reader);
        std::thread::scope(|scope| {
            let received = scope.spawn(move || receive(reader) == original);
            let mut breaks_at = Some(random.usize(..payload.len()));
            soon(|| {
                if !cursor.is_done(payload.len()) {
                    let before = cursor.bytes;
                    pair.try_send(&mut sender, &payload, &mut cursor);
                    payload[before..cursor.bytes].fill(0);
                }
                if breaks_at.take_if(|place| *place <= cursor.bytes).is_some() {
                    let lost = PathMessage::Lost { path: id, received: 0, uncopied: 0 };
                    pair.ends[random.usize(..2)].receive(&encode(&ControlMessage::Path(lost)));
                    for (end, socket) in pair.ends.iter().zip(tcp_sockets()) {
                        let mut channel = Channel::new(socket);
                        (channel.id, channel.is_direct) = (id + 1, true);
                        end.add_path(channel);
                    }
                }
                pair.serve();
                (received.is_finished() && cursor.is_done(payload.len())).then_some(())
            });
            assert!(received.join().unwrap());
        });
    }
}

#[test]
fn a_sender_gets_credit_even_if_it_never_reads_the_frames_that_carry_it() {
    let pair = connect();
    let [mut sender, mut reader] = pair.open(1, 2);
    let (messages, payload) = ((2 * WINDOW) >> 20, vec![3; 1 << 20]);
    std::thread::scope(|scope| {
        scope.spawn(|| (0..messages).for_each(|_| pair.send(&mut sender, &payload)));
        for _ in 0..messages {
            assert!(receive(&mut reader) == payload);
            pair.send(&mut reader, b"unread");
        }
    });
}
