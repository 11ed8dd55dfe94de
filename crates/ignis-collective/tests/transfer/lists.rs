//! Lists of pieces arrive where they should, in the order in which they were started.

use std::sync::Arc;

use fastrand::Rng;
use ignis::transfer::{Access, Piece};
use ignis::{Result, bf16};

use crate::buffer::{Buffer, Kind, pattern};
use crate::setup::Direction::{self, Read, Write};
use crate::setup::{BOTH, BULK, Link, MINE, Pair, Setup, THEIRS};

/// What the two regions of a pair should hold.
struct Model {
    mine: Vec<u8>,
    theirs: Vec<u8>,
}

impl Model {
    fn new(size: usize) -> Self {
        Self { mine: pattern(MINE, size), theirs: pattern(THEIRS, size) }
    }

    fn apply(&mut self, direction: Direction, pieces: &[Piece]) {
        for &Piece { local, remote, len } in pieces {
            let (mine, theirs) = (&mut self.mine[local..local + len], &mut self.theirs[remote..remote + len]);
            if direction == Read { mine.copy_from_slice(theirs) } else { theirs.copy_from_slice(mine) }
        }
    }

    fn matches(&self, pair: &Pair) -> bool {
        pair.mine.bytes() == self.mine && pair.theirs.bytes() == self.theirs
    }
}

/// Pieces of lengths up to a random limit, in any order. Their sources may overlap, and their destinations do not.
fn random_list(rng: &mut Rng, direction: Direction, size: usize) -> Vec<Piece> {
    let (longest, mut list, mut next) =
        (1 << rng.u32(3..=size.ilog2() + 1), Vec::new(), rng.usize(..size / 4));
    let mut source = 0;
    for _ in 0..rng.usize(1..60) {
        let len = rng.usize(..longest).min(size - next);
        // Some pieces continue the one before.
        if rng.bool() || source + len > size {
            (next, source) =
                (next + rng.usize(..=(size - next - len).min(longest)), rng.usize(..=size - len));
        }
        list.push(if direction == Read {
            Piece::new(next, source, len)
        } else {
            Piece::new(source, next, len)
        });
        (next, source) = (next + len, source + len);
    }
    if rng.bool() {
        rng.shuffle(&mut list);
    }
    list
}

pub fn random_lists_match_a_model(setup: Setup) -> Result<()> {
    let size = setup.large() + BULK;
    let pair = setup.pair(size)?;
    assert_eq!((pair.remote.size(), pair.remote.access()), (size, Access::ReadWrite));
    assert_eq!(pair.remote.path(), setup.path(Read));
    setup.round_trip(&pair.mine, &pair.remote)?;
    for seed in 0..setup.scaled(6).max(3) as u64 {
        let (mut rng, mut model, mut started) = (Rng::with_seed(seed), Model::new(size), Vec::new());
        pair.mine.set(&model.mine);
        pair.theirs.set(&model.theirs);
        for _ in 0..6 {
            let direction = BOTH[rng.usize(..2)];
            let pieces = random_list(&mut rng, direction, size);
            model.apply(direction, &pieces);
            started.push((direction, pieces.iter().any(|it| it.len > 0), pair.start(direction, &pieces)?));
        }
        for (direction, has_bytes, transfer) in started {
            if has_bytes { setup.finish(direction, &transfer) } else { transfer.wait().map(drop)? }
        }
        assert!(model.matches(&pair), "seed {seed}");
    }
    Ok(())
}

pub fn every_kind_of_memory_is_read_and_written(setup: Setup) -> Result<()> {
    let Pair { owner, user, theirs, mine, remote } = setup.pair(BULK)?;
    let of_gpus = [Kind::DriverPinned, Kind::Gpu, Kind::ShareableGpu].into_iter().filter(|_| setup.has_gpu());
    let of_hosts = [Kind::Heap, Kind::Shared, Kind::Pinned, Kind::Pooled, Kind::Registered, Kind::Raw];
    for kind in of_hosts.into_iter().chain(of_gpus) {
        let other = Buffer::new(&owner, kind, &[0; BULK], Access::ReadWrite)?;
        Setup { owner: kind, ..setup }.round_trip(&mine, &user.open(&other.ticket())?)?;
        assert!(other.bytes() == mine.bytes(), "{kind:?} at the owner");
        let other = Buffer::new(&user, kind, &[0; BULK], Access::Local)?;
        Setup { user: kind, ..setup }.round_trip(&other, &remote)?;
        assert!(other.bytes() == theirs.bytes(), "{kind:?} at the initiator");
    }

    // Read-only memory, in the program's image too, and elements of other types.
    static CONSTANT: [bf16; 4] = [bf16::ONE, bf16::PI, bf16::MAX, bf16::NEG_ONE];
    let (constant, counted) = (owner.register(&CONSTANT[..], Access::Read)?, Arc::<[bf16]>::from(CONSTANT));
    let (boxed, counted) = (
        user.register(Box::from([bf16::ZERO; 4]) as Box<[_]>, Access::Local)?,
        user.register(counted, Access::Local)?,
    );
    user.read(&boxed, &user.open(&constant.ticket())?, None, None)?.wait()?;
    assert!(*boxed.view(1..=2)? == CONSTANT[1..3] && *boxed.revoke()? == CONSTANT);
    user.write(&counted, &remote, Some(&[Piece::new(0, 3, 8)]), None)?.wait()?;
    assert_eq!(theirs.view(3..11)?.get(), CONSTANT.map(bf16::to_ne_bytes).concat());
    Ok(())
}

#[test]
fn gpu_memory_crosses_tcp() {
    let setup = Setup { owner: Kind::Gpu, user: Kind::ShareableGpu, ..crate::tcp::SETUP };
    setup.run(|setup| {
        random_lists_match_a_model(setup).and_then(|()| every_kind_of_memory_is_read_and_written(setup))
    });
}

pub fn empty_lists_and_regions_copy_nothing(setup: Setup) -> Result<()> {
    let pair = setup.pair(100)?;
    let theirs = Buffer::new(&pair.owner, Kind::Heap, &[], Access::ReadWrite)?;
    let (mine, remote) =
        (Buffer::new(&pair.user, Kind::Heap, &[], Access::Local)?, pair.user.open(&theirs.ticket())?);
    for direction in BOTH {
        pair.run(direction, &[])?;
        pair.run(direction, &[Piece::new(100, 100, 0), Piece::new(3, 7, 0)])?;
        pair.mine.start(direction, &remote, Some(&[Piece::new(5, 0, 0)]), None)?.wait()?;
        mine.start(direction, &remote, None, Some(b""))?.wait()?;
        let note = pair.owner.next_notification(crate::job::TIME_LIMIT)?;
        assert_eq!((note.data.len(), note.region), (0, theirs.id()));
    }
    pair.assert_unchanged();
    Ok(())
}

pub fn a_long_list_is_one_transfer(setup: Setup) -> Result<()> {
    // Each piece is a request of its own to an adapter or to a GPU, and their imitations are slow.
    let count = setup.scaled(match setup.link {
        _ if setup.has_gpu() => 1000,
        Link::Soft | Link::Provider => 20_000,
        _ => 100_000,
    });
    let (pair, mut model) = (setup.pair(count * 8)?, Model::new(count * 8));
    for (direction, offset) in [(Read, 0), (Write, 4)] {
        // The stride is a prime, so each slot is used once.
        let piece = |index| Piece::new(index * 8 + offset, index * 7919 % count * 8 + offset, 1 + index % 4);
        let pieces: Vec<_> = (0..count).map(piece).collect();
        let transfer = pair.start(direction, &pieces)?;
        model.apply(direction, &pieces);
        setup.finish(direction, &transfer);
    }
    assert!(model.matches(&pair));
    Ok(())
}

/// The regions are so small that nearly every transfer depends on those before it, at both ends.
pub fn thousands_of_transfers_take_effect_in_order(setup: Setup) -> Result<()> {
    let (count, mut rng) = (setup.scaled(if setup.has_gpu() { 300 } else { 2000 }), Rng::with_seed(1));
    let (pair, mut model, mut started) = (setup.pair(count * 8)?, Model::new(count * 8), Vec::new());
    for index in 0..count {
        // Each has bytes of its own at either end too, so that the mixing never runs out of differences.
        let (direction, own) = (BOTH[rng.usize(..2)], index * 8);
        let mut slot = |is_own| if is_own && index >= 4 { own } else { rng.usize(..4) * 8 };
        let pieces = [Piece::new(slot(index % 3 == 0), slot(index % 3 == 1), 8)];
        model.apply(direction, &pieces);
        started.push((direction, pair.start(direction, &pieces)?));
    }
    started.iter().rev().for_each(|(direction, transfer)| setup.finish(*direction, transfer));
    assert!(model.matches(&pair));
    Ok(())
}

pub fn threads_share_two_agents_in_both_directions(setup: Setup) -> Result<()> {
    const THREADS: usize = 3;
    let pair = setup.pair(THREADS * BULK)?;
    let theirs = Buffer::new(&pair.user, setup.owner, &vec![0; THREADS * BULK], Access::ReadWrite)?;
    let mine = Buffer::new(&pair.owner, setup.user, &vec![0; THREADS * BULK], Access::Local)?;
    let remote = pair.owner.open(&theirs.ticket())?;
    let work = |thread: usize, [mine, theirs]: [&Buffer; 2], remote| -> Result<()> {
        let mut rng = Rng::with_seed(thread as u64);
        for _ in 0..setup.scaled(10) {
            let (start, len) = (thread % THREADS * BULK, BULK >> rng.u32(..14));
            let (pieces, range) = ([Piece::new(start, start, len)], start..start + len);
            for (direction, from, to) in [(Write, mine, theirs), (Read, theirs, mine)] {
                let bytes = pattern(rng.u64(..), len);
                from.take_back(range.clone())?.set(&bytes);
                setup.finish(direction, &mine.start(direction, remote, Some(&pieces), None)?);
                assert!(to.peek(range.clone()) == bytes, "{direction:?} of thread {thread}");
            }
        }
        Ok(())
    };
    let ends = [([&pair.mine, &pair.theirs], &pair.remote), ([&mine, &theirs], &remote)];
    std::thread::scope(|scope| {
        for thread in 0..2 * THREADS {
            let (buffers, remote) = ends[thread / THREADS];
            scope.spawn(move || work(thread, buffers, remote).unwrap());
        }
    });
    Ok(())
}

/// Programs in which every process opens every ticket need no special case.
pub fn an_agent_opens_its_own_ticket(setup: Setup) -> Result<()> {
    let agent = setup.agent("both")?;
    let theirs = Buffer::new(&agent, setup.owner, &pattern(1, BULK), Access::ReadWrite)?;
    let mine = Buffer::new(&agent, setup.user, &pattern(2, BULK), Access::Local)?;
    setup.round_trip(&mine, &agent.open(&theirs.ticket())?)
}

/// The list is long enough for two threads to share, were its destinations apart.
pub fn the_last_of_overlapping_pieces_wins(setup: Setup) -> Result<()> {
    let (count, len) = (setup.scaled(if setup.has_gpu() { 100 } else { 2000 }), 8 << 10);
    let (pair, mut model) = (setup.pair(BULK)?, Model::new(BULK));
    for direction in BOTH {
        let piece = |index| match (direction, index * 101, index % 61 * 4000) {
            (Read, source, destination) => Piece::new(destination, source, len),
            (Write, source, destination) => Piece::new(source, destination, len),
        };
        let pieces: Vec<_> = (0..count).map(piece).collect();
        assert_eq!(pair.run(direction, &pieces)?, setup.path(direction));
        model.apply(direction, &pieces);
        assert!(model.matches(&pair), "{direction:?}");
    }
    Ok(())
}
