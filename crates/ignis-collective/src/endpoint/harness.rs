//! Gives a session arbitrary packets, for the fuzzer and the property tests.

use serde::Deserialize;

use super::frame::Frame;
use super::session::{Arrival, Packet, Session};
use crate::harness::decode;
use crate::net::encode;

#[derive(Deserialize)]
enum Step {
    Receive(Packet<Frame>),
    Send(Frame),
    Reconnect,
}

/// The frames that a session passes on must be those with the numbers 0, 1, 2 and so on.
pub fn session(bytes: &[u8]) -> usize {
    let (mut session, mut expected, mut count) = (Session::new(), 0, 0);
    for step in decode::<Step>(bytes) {
        count += 1;
        match step {
            Step::Receive(packet) => {
                let number = if let Packet::Frame { number, .. } = packet { Some(number) } else { None };
                if let Arrival::Frame(_) = session.receive(packet) {
                    assert_eq!(number, Some(expected));
                    expected += 1;
                }
            }
            Step::Send(frame) => drop(encode(&session.send(frame))),
            Step::Reconnect => session.begin().for_each(|packet| drop(encode(&packet))),
        }
    }
    count
}
