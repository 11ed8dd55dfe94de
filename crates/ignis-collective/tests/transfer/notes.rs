//! Notes, which tell an owner that a transfer has ended.

use std::time::Duration;

use ignis::Result;
use ignis::transfer::{Access, LONGEST_NOTE, MOST_WAITING_NOTES, Piece, Transfer};

use crate::buffer::{Buffer, pattern};
use crate::job::TIME_LIMIT;
use crate::peer::Peer;
use crate::setup::Direction::Write;
use crate::setup::{BOTH, BULK, Setup};

pub fn notes_come_in_order_and_after_their_bytes(setup: Setup) -> Result<()> {
    let (mut rng, mut size) = (fastrand::Rng::with_seed(3), 0);
    let mut next = |_| {
        let len = BULK >> rng.u32(..12);
        size += len;
        (
            BOTH[rng.usize(..2)],
            size - len..size,
            pattern(size as u64, [0, 1, 100, LONGEST_NOTE][rng.usize(..4)]),
        )
    };
    let plan: Vec<_> = (0..setup.scaled(60).max(12)).map(&mut next).collect();
    let pair = setup.pair(size)?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (direction, range, data) in &plan {
                let note = pair.owner.next_notification(TIME_LIMIT).unwrap();
                assert!(
                    pair.mine.peek(range.clone()) == pair.theirs.peek(range.clone()),
                    "{direction:?} of {range:?}"
                );
                assert!((&note.data, &*note.sender, note.region) == (data, "user", pair.theirs.id()));
                // The transfer succeeds although the owner uses the bytes at once.
                pair.theirs.take_back(range.clone()).unwrap().set(&vec![0; range.len()]);
            }
        });
        let start = |(direction, range, note): &(_, std::ops::Range<usize>, Vec<u8>)| {
            let pieces = [Piece::new(range.start, range.start, range.len())];
            pair.mine.start(*direction, &pair.remote, Some(&pieces), Some(note))
        };
        let started: Vec<_> = plan.iter().map(start).collect::<Result<_>>()?;
        plan.iter().zip(started).for_each(|((direction, ..), transfer)| setup.finish(*direction, &transfer));
        Ok(())
    })
}

/// The owner pulls the bytes, receives them, or has no part in them. Filling the queue is too slow for every path.
mod a_full_queue_holds_the_writer_and_loses_nothing {
    #[test]
    fn kernel() {
        crate::kernel::SETUP.run(super::fill_the_queue);
    }

    #[test]
    #[cfg_attr(windows, ignore = "slow under Wine")]
    fn tcp() {
        crate::tcp::SETUP.run(super::fill_the_queue);
    }

    #[test]
    #[cfg_attr(windows, ignore = "slow under Wine")]
    fn soft() {
        crate::soft::SETUP.run(super::fill_the_queue);
    }
}

fn fill_the_queue(setup: Setup) -> Result<()> {
    let pair = setup.pair(BULK)?;
    let start = |index: usize| {
        let pieces = (index < MOST_WAITING_NOTES).then_some(&[][..]);
        pair.mine.start(Write, &pair.remote, pieces, Some(&index.to_le_bytes()))
    };
    let started: Vec<_> = (0..MOST_WAITING_NOTES + 3).map(start).collect::<Result<_>>()?;
    let (fitting, held) = started.split_at(MOST_WAITING_NOTES);
    fitting[MOST_WAITING_NOTES - 1].wait()?;
    assert!(held[0].wait_timeout(Duration::from_millis(20)).is_none());
    for index in 0..started.len() {
        assert_eq!(pair.owner.next_notification(TIME_LIMIT)?.data, index.to_le_bytes());
        if index == 0 {
            assert_eq!(held[0].wait()?, setup.path(Write));
            assert!(!held[1].is_done());
        }
    }
    started.iter().try_for_each(|transfer| transfer.wait().map(drop))
}

pub fn an_owner_may_leave_as_soon_as_it_has_the_note(setup: Setup) -> Result<()> {
    let user = setup.agent("user")?;
    let mine = Buffer::new(&user, setup.user, &[1; BULK], Access::Local)?;
    // Three transfers, of which the last is a read or a write, and short or long.
    let send = |ticket: &[u8], round: usize| -> Result<()> {
        let (remote, last) = (user.open(ticket)?, (BOTH[(round + 1) % 2], [BULK, 8][round / 2 % 2]));
        let start =
            |(direction, len)| mine.start(direction, &remote, Some(&[Piece::new(0, 0, len)]), Some(b"note"));
        let started: Vec<Transfer> =
            [(Write, 8), (Write, 8), last].into_iter().map(start).collect::<Result<_>>()?;
        started.iter().try_for_each(|transfer| transfer.wait().map(drop))
    };
    for round in 0..4 {
        let owner = setup.agent("owner")?;
        let theirs = Buffer::new(&owner, setup.owner, &[0; BULK], Access::ReadWrite)?;
        let ticket = theirs.ticket();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                (0..3).for_each(|_| drop(owner.next_notification(TIME_LIMIT).unwrap()));
                // In two rounds the region goes first.
                if round % 3 == 0 {
                    owner.close();
                }
                drop(theirs);
            });
            send(&ticket, round)
        })?;
    }
    let mut peer = Peer::start();
    let ticket = peer.serve(BULK);
    peer.0.tell("exit-after 3");
    send(&ticket, 0)?;
    peer.0.says(&["ok"]);
    Ok(())
}
