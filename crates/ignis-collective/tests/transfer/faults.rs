//! Owners and initiators that are killed or frozen in the middle of a transfer.

use std::time::Duration;

use ignis::ErrorKind::{Cancelled, PeerLost};
use ignis::transfer::{Access, Path, Piece};
use ignis::{ErrorKind, Result};
use ignis_cuda_stand_in::harness::eventually;

use crate::buffer::{Buffer, pattern};
use crate::peer::{NAME, Peer};
use crate::setup::Direction::{Read, Write};
use crate::setup::{BOTH, BULK, Link, Setup, THEIRS, fails};

pub fn a_killed_owner_fails_only_its_own_transfers(setup: Setup) -> Result<()> {
    let (mut peer, size) = (Peer::start(), setup.large());
    let (pair, writer, list) = (setup.pair(size)?, setup.agent("writer")?, setup.endless(size));
    let ticket = peer.serve(size);
    let (from, into) =
        (pair.user.open(&ticket)?, Buffer::new(&pair.user, setup.user, &vec![0; size], Access::Local)?);
    let (to, source) =
        (writer.open(&ticket)?, Buffer::new(&writer, setup.user, &vec![7; size], Access::Local)?);
    let doomed = [
        into.start(Read, &from, Some(&list), None)?,
        source.start(Write, &to, Some(&list), None)?,
        into.start(Write, &from, None, Some(b"queued"))?,
    ];
    eventually("the writer's bytes at the reader", || into.peek(0..8) == [7; 8]);
    let unrelated = pair.under_way(Read, &list)?;
    peer.kill();
    doomed.iter().for_each(|transfer| fails(transfer.wait(), PeerLost, NAME));
    fails(into.start(Read, &from, None, None).and_then(|it| it.wait()), PeerLost, NAME);
    fails(pair.user.open(&ticket), PeerLost, NAME);
    unrelated.cancel();
    fails(unrelated.wait(), Cancelled, "");
    setup.round_trip(&into, &pair.remote)
}

pub fn killed_initiators_hold_nothing_up(setup: Setup) -> Result<()> {
    let (mut peer, size) = (Peer::start(), setup.large());
    let pair = setup.pair(size)?;
    let used = Buffer::new(&pair.owner, setup.owner, &pattern(THEIRS, size), Access::ReadWrite)?;
    peer.read_and_write(&used)?;
    let unrelated = pair.under_way(Write, &setup.endless(size))?;
    peer.kill();
    used.set(&vec![7; size]);
    unrelated.cancel();
    fails(unrelated.wait(), Cancelled, "");
    pair.mine.start(Read, &pair.user.open(&used.ticket())?, None, None)?.wait()?;
    assert!(pair.mine.bytes() == vec![7; size]);
    assert!(used.revoke(vec![8; size])?());
    Ok(())
}

/// Whether a read needs nothing of the owner's process.
fn is_one_sided(setup: Setup) -> bool {
    let is_verbs = std::env::var("IGNIS_RDMA_PROVIDER").is_ok_and(|name| name == "verbs");
    matches!(setup.path(Read), Path::Kernel | Path::Mapped | Path::Vmm)
        || setup.link == Link::Provider && is_verbs
}

pub fn a_frozen_owner_holds_up_only_what_needs_it(setup: Setup) -> Result<()> {
    let (mut peer, size) = (Peer::start(), setup.large());
    let (pair, writer, list) = (setup.pair(BULK)?, setup.agent("writer")?, setup.endless(size));
    let [read, written] = [peer.serve(size), peer.serve(size)];
    let (from, into) =
        (pair.user.open(&read)?, Buffer::new(&pair.user, setup.user, &vec![0; size], Access::Local)?);
    let (to, source) =
        (writer.open(&written)?, Buffer::new(&writer, setup.user, &vec![7; size], Access::Local)?);
    let (write, watched) = (source.start(Write, &to, Some(&list), None)?, pair.user.open(&written)?);
    eventually("the writer's bytes", || {
        setup.finish(Read, &into.start(Read, &watched, Some(&[Piece::new(0, 0, 8)]), None).unwrap());
        into.peek(0..8) == [7; 8]
    });
    let read = into.until_changed(|| into.start(Read, &from, Some(&list), None))?;
    peer.freeze();
    [&read, &write].into_iter().for_each(|transfer| transfer.cancel());
    setup.round_trip(&pair.mine, &pair.remote)?;
    [&read, &write].into_iter().for_each(|transfer| fails(transfer.wait(), Cancelled, ""));

    // The cancelled transfers have let go of their memory.
    let is_untouched = into.revoke(vec![9; size])?;
    source.set(&vec![9; size]);
    let into = Buffer::new(&pair.user, setup.user, &vec![0; size], Access::Local)?;
    let later = into.start(Read, &from, None, None)?;
    // On an adapter, a cancel that takes too long replaces the connection, which needs the owner.
    if is_one_sided(setup) && setup.link != Link::Provider {
        assert_eq!(later.wait()?, setup.path(Read));
    }
    peer.thaw();
    later.wait()?;
    assert!(into.bytes() == pattern(THEIRS, size) && is_untouched());
    setup.round_trip(&source, &to)?;

    if is_one_sided(setup) {
        into.start(Read, &from, Some(&[Piece::new(0, 0, 1)]), None)?.wait()?;
        peer.freeze();
        assert_eq!(into.start(Read, &from, None, None)?.wait()?, setup.path(Read));
        assert!(into.bytes() == pattern(THEIRS, size));
    }
    peer.kill();
    Ok(())
}

pub fn frozen_initiators_cannot_keep_a_region(setup: Setup) -> Result<()> {
    let (mut peer, size, owner) = (Peer::start(), setup.large(), setup.agent("owner")?);
    let new = || Buffer::new(&owner, setup.owner, &pattern(THEIRS, size), Access::ReadWrite);
    let region = new()?;
    peer.read_and_write(&region)?;
    peer.freeze();
    let mut taken = region.take_back(0..size)?;
    taken.set(&vec![7; size]);
    peer.thaw();
    peer.both_fail("InUse");
    assert!(taken.get() == vec![7; size]);
    drop(taken);
    assert_eq!(peer.ask("again"), "done");

    // Its next transfers begin before it has heard of a claim that is over.
    peer.freeze();
    region.set(&vec![6; size]);
    peer.0.tell("again");
    peer.thaw();
    peer.0.says(&["done"]);

    let region = new()?;
    assert_eq!(peer.ask("forget"), "done");
    peer.read_and_write(&region)?;
    peer.freeze();
    let is_untouched = region.revoke(vec![8; size])?;
    peer.thaw();
    peer.both_fail("Revoked");
    assert!(is_untouched());
    Ok(())
}

/// On a loaded machine, an agent with a short peer timeout may give up an owner that is only slow.
fn patiently<T>(peer: &mut Peer, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    let mut outcome = None;
    peer.wait_for("an attempt that is in time", || {
        let is_late = |error: &ignis::Error| matches!(error.kind(), PeerLost | ErrorKind::Connection);
        !outcome.insert(attempt()).as_ref().inspect_err(|error| eprintln!("{error:?}")).is_err_and(is_late)
    });
    outcome.unwrap()
}

pub fn a_remote_region_outlives_a_long_freeze(setup: Setup) -> Result<()> {
    let peer_timeout = Duration::from_millis(if setup.link == Link::Provider { 2000 } else { 300 });
    let (mut peer, user) = (Peer::start(), setup.builder().peer_timeout(peer_timeout).agent("user")?);
    let (ticket, mine) = (peer.serve(BULK), Buffer::new(&user, setup.user, &[0; BULK], Access::Local)?);
    let remote = patiently(&mut peer, || user.open(&ticket))?;
    peer.freeze();
    // A note needs the owner on every path.
    for transfer in BOTH.map(|direction| mine.start(direction, &remote, None, Some(b"note"))) {
        fails(transfer?.wait(), PeerLost, NAME);
    }
    peer.thaw();
    patiently(&mut peer, || setup.round_trip(&mine, &remote))
}

#[test]
fn a_frozen_owner_ends_in_a_timeout_if_that_is_the_shorter_limit() {
    crate::tcp::SETUP.run(|setup| {
        let (mut peer, user) =
            (Peer::start(), setup.builder().timeout(Duration::from_millis(100)).agent("user")?);
        let ticket = peer.serve(8);
        peer.freeze();
        fails(user.open(&ticket), ErrorKind::Timeout, NAME);
        Ok(())
    });
}

/// Each claim waits half a second for the frozen peer, and then closes its queue pairs.
#[test]
#[cfg_attr(windows, ignore = "slow under Wine")]
fn rdma_goes_on_however_often_a_late_peer_is_cut_off() {
    crate::soft::SETUP.run(|setup| {
        let (mut peer, owner) = (Peer::start(), setup.agent("owner")?);
        let region = Buffer::new(&owner, setup.owner, &pattern(THEIRS, setup.large()), Access::ReadWrite)?;
        peer.read_and_write(&region)?;
        for _ in 0..5 {
            peer.freeze();
            drop(region.take_back(0..0)?);
            region.poke(&[0; 8]);
            peer.thaw();
            peer.wait_for("the writer's bytes", || region.peek(0..8) != [0; 8]);
        }
        let _taken = region.take_back(0..8)?;
        peer.both_fail("InUse");
        Ok(())
    });
}
