//! What an agent refuses.

use std::sync::Arc;

use ignis::ErrorKind::{AccessDenied, InvalidArgument, InvalidTicket, InvalidUsage, OutOfBounds, Revoked};
use ignis::Result;
use ignis::transfer::{Access, LONGEST_NOTE, MOST_PIECES, MOST_REGIONS, Piece};

use crate::buffer::{Buffer, pattern};
use crate::setup::Direction::{Read, Write};
use crate::setup::{BOTH, BULK, Setup, THEIRS, fails};

/// A ticket ends with its region's number, size and rights, a secret of 32 bytes, and a checksum of 8.
fn resealed(ticket: &[u8], before_checksum: usize, change: u8) -> Vec<u8> {
    let mut body = ticket[..ticket.len() - 8].to_vec();
    let index = body.len() - before_checksum;
    body[index] ^= change;
    let mut checksum = blake3::hash(&body).as_bytes()[..8].to_vec();
    checksum[7] |= 1;
    [body, checksum].concat()
}

pub fn bad_tickets_change_nothing(setup: Setup) -> Result<()> {
    let pair = setup.pair(BULK)?;
    let small = Buffer::new(&pair.owner, setup.owner, &[5; 100], Access::Read)?;
    let ticket = small.ticket();
    fails(pair.user.open(b"not a ticket"), InvalidTicket, "not a ticket");
    for index in 0..ticket.len() {
        let mut changed = ticket.clone();
        changed[index] ^= 1 << (index % 8);
        fails(pair.user.open(&changed), InvalidTicket, "unchanged");
        fails(pair.user.open(&ticket[..index]), InvalidTicket, "unchanged");
    }
    // Another secret, the right to write, a greater size, and the number of the pair's region.
    for (place, change) in [(1, 1), (33, 2), (34, 1), (35, (small.id() ^ pair.theirs.id()) as u8)] {
        fails(pair.user.open(&resealed(&ticket, place, change)), InvalidTicket, "agent \"owner\"");
    }
    assert_eq!(pair.user.open(&resealed(&ticket, 1, 0))?.access(), Access::Read);
    assert_eq!(pair.user.open(&[&ticket[..], &[0; 100]].concat())?.size(), 100);
    pair.assert_unchanged();

    let (ticket, before) = (pair.theirs.ticket(), pair.mine.bytes());
    let is_untouched = pair.theirs.revoke(vec![7; BULK])?;
    for (direction, len) in [(Read, BULK), (Write, BULK), (Read, 1), (Write, 1), (Write, 0)] {
        let transfer =
            pair.mine.start(direction, &pair.remote, Some(&[Piece::new(0, 0, len)]), Some(b"note"))?;
        fails(transfer.wait(), Revoked, "agent \"owner\"");
    }
    fails(pair.user.open(&ticket), Revoked, "agent \"owner\"");
    assert!(is_untouched() && pair.mine.bytes() == before);
    assert!(pair.owner.next_notification(std::time::Duration::ZERO).is_err());
    Ok(())
}

pub fn bad_ranges_and_missing_rights_change_nothing(setup: Setup) -> Result<()> {
    let pair = setup.pair(100)?;
    let beyond =
        [(93, 0, 8), (0, 93, 8), (101, 0, 0), (0, 0, usize::MAX), (0, usize::MAX, 2), (usize::MAX, 0, 2)];
    for direction in BOTH {
        for (local, remote, len) in beyond {
            fails(
                pair.run(direction, &[Piece::new(0, 0, 8), Piece::new(local, remote, len)]),
                OutOfBounds,
                "piece 1 ",
            );
        }
        let longer = Buffer::new(&pair.user, setup.user, &[0; 101], Access::Local)?;
        fails(longer.start(direction, &pair.remote, None, None), OutOfBounds, "101 bytes");
    }
    fails(pair.theirs.view(0..101), OutOfBounds, "0..101");
    for (access, direction) in
        [(Access::Read, Write), (Access::Write, Read), (Access::Local, Read), (Access::Local, Write)]
    {
        let theirs = Buffer::new(&pair.owner, setup.owner, &pattern(THEIRS, 100), access)?;
        let remote = pair.user.open(&theirs.ticket())?;
        fails(pair.mine.start(direction, &remote, None, None), AccessDenied, "no right");
        assert!(theirs.bytes() == pattern(THEIRS, 100));
        if access != Access::Local {
            let other = if direction == Read { Write } else { Read };
            let mine = Buffer::new(&pair.user, setup.user, &[0; 100], Access::Local)?;
            setup.finish(other, &mine.start(other, &remote, None, None)?);
            assert!(mine.bytes() == theirs.bytes());
        }
    }
    let constant = Arc::<[u8]>::from([0; 100]);
    let refused = pair.user.register(constant, Access::Write).unwrap_err();
    assert_eq!(refused.error.kind(), InvalidArgument);
    let constant = pair.user.register(refused.buffers, Access::Local)?;
    fails(pair.user.read(&constant, &pair.remote, None, None), AccessDenied, "read-only");
    fails(pair.theirs.start(Read, &pair.remote, None, None), InvalidArgument, "another agent's");
    pair.assert_unchanged();
    Ok(())
}

#[test]
fn the_limits_on_names_notes_and_pieces_hold_exactly() -> Result<()> {
    let setup = crate::tcp::SETUP;
    fails(setup.agent(&"n".repeat(256)), InvalidArgument, "at most 255");
    let pair = setup.pair(8)?;
    let (pieces, note) = (vec![Piece::new(0, 0, 1); MOST_PIECES + 1], [0; LONGEST_NOTE + 1]);
    fails(pair.start(Write, &pieces), InvalidArgument, &format!("at most {MOST_PIECES}"));
    fails(
        pair.mine.start(Write, &pair.remote, None, Some(&note)),
        InvalidArgument,
        &format!("at most {LONGEST_NOTE}"),
    );
    pair.assert_unchanged();
    pair.mine.start(Write, &pair.remote, Some(&pieces[1..]), Some(&note[1..]))?.wait()?;
    assert_eq!(pair.theirs.peek(0..1), pair.mine.peek(0..1));
    Ok(())
}

#[test]
fn one_region_too_many_is_refused_until_another_is_revoked() -> Result<()> {
    let agent = crate::kernel::SETUP.agent("owner")?;
    let register = |_| Ok(agent.register(vec![0u8], Access::Read)?);
    let mut regions: Vec<_> = (0..MOST_REGIONS).map(register).collect::<Result<_>>()?;
    fails(register(0), InvalidUsage, &format!("at most {MOST_REGIONS}"));
    regions.pop();
    register(0).map(drop)
}
