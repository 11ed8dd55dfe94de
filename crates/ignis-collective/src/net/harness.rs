//! What the receiver of encrypted records may be sent.

use std::io::{self, Read};

use snow::TransportState;

use super::{Buffer, Handshake, Key, Records};
use crate::harness::decode;

/// The two ends of a session. One has the cipher that this processor is fastest with, and the other `snow`'s own.
pub(crate) fn sessions() -> [TransportState; 2] {
    let (mut listener, mut dialer) = (Handshake::new(true, true), Handshake::portable(false));
    listener.set_key(&Key::new(b"secret"));
    dialer.set_key(&Key::new(b"secret"));
    dialer.read::<()>(&listener.write(&())).expect("the challenge is authentic");
    listener.read::<()>(&dialer.write(&())).expect("the answer is authentic");
    [listener, dialer].map(|end| end.into_session().expect("the handshake is over"))
}

/// The plaintext of `wire`, which arrives `step` bytes at a time, and how the reading ended.
pub(super) fn read_all(receiver: &mut Records, mut wire: &[u8], step: usize) -> (Vec<u8>, io::Result<()>) {
    let mut plaintext = Vec::new();
    loop {
        let count = match receiver.peek(|into| wire.by_ref().take(step as u64).read(into)) {
            Ok([]) => return (plaintext, Ok(())),
            Ok(bytes) => (plaintext.extend(bytes), bytes.len()).1,
            Err(error) => return (plaintext, Err(error)),
        };
        receiver.consume(count);
    }
}

/// Seals records, damages the wire as the bytes say, and checks that just the records before the damage are given.
/// The first byte chooses the direction and how the wire arrives.
pub fn records(bytes: &[u8]) -> usize {
    let Some((&choice, bytes)) = bytes.split_first() else { return 0 };
    let mut ends = sessions().map(Records::new);
    ends.rotate_left(usize::from(choice & 1));
    let [mut sender, mut receiver] = ends;
    if choice & 2 != 0 {
        receiver.read_ahead();
    }
    let (mut sent, mut sealed, mut ends) = (Vec::new(), Buffer::default(), vec![(0, 0)]);
    let steps: Vec<(u8, u16, u8)> = decode(bytes).take(16).collect();
    for &(_, length, byte) in &steps {
        let body = vec![byte; usize::from(length).min(super::LONGEST_RECORD)];
        sender.seal(&body, &mut sealed);
        sent.extend(body);
        ends.push((sealed.bytes().len(), sent.len()));
    }
    let mut wire = sealed.bytes().to_vec();
    for &(damage, place, byte) in &steps {
        let at = usize::from(place) * usize::from(byte) % wire.len().max(1);
        let span = at..wire.len().min(at + usize::from(byte));
        match damage {
            2 => wire[span].iter_mut().take(1).for_each(|it| *it ^= byte),
            3 => drop(wire.drain(span)),
            4 => wire.extend_from_within(span),
            5 => wire[at..].rotate_left(span.len()),
            6 => drop(wire.splice(at..at, bytes.iter().copied())),
            _ => {}
        }
    }
    let intact = wire.iter().zip(sealed.bytes()).take_while(|(one, other)| one == other).count();
    let (received, outcome) = read_all(&mut receiver, &wire, 1 << (choice >> 2 & 31).min(20));
    let whole = ends.iter().rposition(|&(end, _)| end <= intact).unwrap_or(0);
    assert!(received == sent[..ends[whole].1], "it gave other bytes than those of the intact records");
    // Damage shows once as many bytes have come as its record had.
    let is_due = intact < wire.len() && ends.get(whole + 1).is_some_and(|&(end, _)| end <= wire.len());
    assert!(outcome.is_err() || !is_due, "damage went unnoticed");
    assert!(outcome.is_ok() || intact < wire.len(), "an intact wire was refused");
    whole
}
