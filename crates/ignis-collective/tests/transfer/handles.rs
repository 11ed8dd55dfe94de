//! What a transfer's handle can do.

use std::time::Duration;

use ignis::ErrorKind::{Cancelled, InvalidUsage, PeerLost, Timeout};
use ignis::Result;
use ignis::transfer::{Access, Piece};
use ignis_cuda_stand_in::harness::eventually;

use crate::buffer::{Buffer, pattern};
use crate::setup::Direction::{Read, Write};
use crate::setup::{BOTH, BULK, Setup, block_on, fails};

pub fn a_transfer_is_waited_for_polled_awaited_or_dropped(setup: Setup) -> Result<()> {
    let pair = setup.pair(BULK)?;
    let remote = block_on(pair.user.open_async(&pair.theirs.ticket()))?;
    fails(pair.owner.next_notification(Duration::ZERO), Timeout, "no notification");
    for (direction, from, to) in [(Read, &pair.theirs, &pair.mine), (Write, &pair.mine, &pair.theirs)] {
        for way in 0..4 {
            let (bytes, path) = (pattern(fastrand::u64(..), BULK), setup.path(direction));
            from.set(&bytes);
            let transfer = pair.mine.start(direction, &remote, None, Some(&[way]))?;
            match way {
                0 => assert_eq!([transfer.wait()?, transfer.wait()?], [path; 2]),
                1 => {
                    eventually("the end of the transfer", || transfer.is_done());
                    transfer.cancel();
                    assert_eq!(transfer.wait_timeout(Duration::ZERO).unwrap()?, path);
                }
                2 => assert_eq!(block_on(transfer)?, path),
                _ => drop(transfer),
            }
            assert_eq!(block_on(pair.owner.notification())?.data, [way]);
            assert!(to.peek(0..BULK) == bytes, "{direction:?} in way {way}");
            // A dropped transfer has ended once a later one has.
            pair.run(direction, &[])?;
        }
    }
    Ok(())
}

pub fn cancelling_ends_one_transfer_and_no_other(setup: Setup) -> Result<()> {
    let size = setup.large();
    let pair = setup.pair(size + 16)?;
    for (direction, from, to) in [(Read, &pair.theirs, &pair.mine), (Write, &pair.mine, &pair.theirs)] {
        let endless = pair.under_way(direction, &setup.endless(size))?;
        let (unwanted, wanted, before) = (size..size + 8, size + 8..size + 16, to.peek(size..size + 16));
        from.take_back(size..size + 16)?.set(&pattern(fastrand::u64(..), 16));
        let queued =
            pair.mine.start(direction, &pair.remote, Some(&[Piece::new(size, size, 8)]), Some(b"no"))?;
        let last = pair.start(direction, &[Piece::new(wanted.start, wanted.start, 8)])?;
        queued.cancel();
        fails(queued.wait(), Cancelled, "cancelled");
        assert!(endless.wait_timeout(Duration::from_millis(1)).is_none() && !last.is_done());
        endless.cancel();
        fails(block_on(endless), Cancelled, "cancelled");
        setup.finish(direction, &last);
        assert!(to.peek(unwanted) == before[..8] && to.peek(wanted.clone()) == from.peek(wanted));
        fails(pair.owner.next_notification(Duration::ZERO), Timeout, "");
    }
    setup.round_trip(&pair.mine, &pair.remote)?;

    // Revoking a region cancels its own agent's transfers.
    let mine = Buffer::new(&pair.user, setup.user, &vec![0; size], Access::Local)?;
    let endless = mine.until_changed(|| mine.start(Read, &pair.remote, Some(&setup.endless(size)), None))?;
    let is_untouched = mine.revoke(vec![7; size])?;
    fails(endless.wait_timeout(Duration::ZERO).unwrap(), Cancelled, "cancelled");
    setup.round_trip(&pair.mine, &pair.remote)?;
    assert!(is_untouched());
    Ok(())
}

pub fn closing_fails_what_is_under_way_at_both_ends(setup: Setup) -> Result<()> {
    let size = setup.large();
    for direction in BOTH {
        let pair = setup.pair(size)?;
        let endless = pair.under_way(direction, &setup.endless(size))?;
        // The end that closes is the one that the bytes land in.
        let (agent, region) =
            if direction == Read { (&pair.user, &pair.mine) } else { (&pair.owner, &pair.theirs) };
        agent.close();
        region.set(&vec![7; size]);
        let (kind, words) =
            if direction == Read { (InvalidUsage, "closed") } else { (PeerLost, "agent \"owner\"") };
        fails(endless.wait(), kind, words);
        let other = if direction == Read { &pair.theirs } else { &pair.mine };
        fails(agent.open(&other.ticket()), InvalidUsage, "closed");
        fails(Buffer::new(agent, setup.owner, &[0], Access::Read), InvalidUsage, "closed");
        fails(agent.next_notification(None), InvalidUsage, "closed");
        assert!(region.bytes() == vec![7; size]);
    }
    Ok(())
}
