//! A membership whose peers say anything at all.

use std::time::Duration;

use serde::Deserialize;

use super::contacts::Absence;
use super::detector::{Event, Membership, Notice};
use super::message::Message;
use super::{Stall, Terms};
use crate::bootstrap::Card;
use crate::harness::decode;
use crate::model::recorder::FlightRecorder;
use crate::model::signature::Signature;
use crate::status::{Errand, Knock, Seats, write_trace};

const SIZE: usize = 4;

#[derive(Deserialize)]
enum Step {
    Hear(u8, Message),
    Wait(u8),
    Shrink { allow_minority: bool },
    Lose(u8, Absence),
    Call { completes: bool },
    TimeOut { verifies: bool },
    GiveUp,
    Close,
    Status(Knock, Errand, Seats),
}

/// The control lane's messages, and those of `ignis status`.
pub fn control(bytes: &[u8]) -> usize {
    let Some((&rank, bytes)) = bytes.split_first() else { return 0 };
    let (rank, limit, mut now) = (usize::from(rank) % SIZE, Duration::from_secs(1), Duration::ZERO);
    let (mut membership, recorder) =
        (Membership::new(rank, SIZE, limit, limit / 5, now), FlightRecorder::new());
    let peer = |byte: u8| (rank + 1 + usize::from(byte) % (SIZE - 1)) % SIZE;
    let take = |step| {
        let event = match step {
            Step::Hear(from, message) => Event::Message(peer(from), message),
            Step::Wait(ticks) => {
                now += limit / 100 * ticks.into();
                Event::Stalled(None)
            }
            Step::Shrink { allow_minority } => {
                Event::Shrink(Terms { exclude: Vec::new(), allow_minority }, Card::default())
            }
            Step::Lose(lost, Absence::Exited) => Event::Closed(peer(lost)),
            Step::Lose(lost, absence) => Event::Unreached(peer(lost), absence, String::new()),
            Step::Call { completes } => {
                let call = recorder.collectives.enter(Signature::default()).sequence;
                completes.then(|| recorder.complete(call));
                Event::Stalled(Some(Stall { call: Some(call), peers: [peer(0)].into(), ..Stall::default() }))
            }
            Step::TimeOut { verifies: true } => Event::Verify(limit),
            Step::TimeOut { .. } => Event::TimedOut { sequence: recorder.collectives.entered(), limit },
            Step::GiveUp => Event::GiveUp(limit),
            Step::Close => Event::Close,
            Step::Status(_knock, _errand, seats) => {
                let ranks: Vec<_> =
                    seats.iter().flatten().map(|it| (&*it.communicator, &it.status)).collect();
                return write_trace(&ranks, std::io::sink()).unwrap();
            }
        };
        membership.handle(event, now, &recorder);
        assert!(membership.advance(now, &recorder) > now, "the endpoint thread would spin");
        // These are used as indices.
        assert!(membership.contacts.outbox.drain(..).all(|(to, _)| to < SIZE && to != rank));
        for notice in membership.notices.drain(..) {
            if let Notice::Shrunk(Ok(view)) = notice {
                let members: Vec<usize> = view.members.iter().map(|member| member.0).collect();
                assert!(
                    members.contains(&rank)
                        && members.is_sorted_by(|a, b| a < b)
                        && members.last() < Some(&SIZE)
                );
            }
        }
    };
    decode(bytes).map(take).count()
}
