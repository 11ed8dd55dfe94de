//! What can go wrong, and random choices of it.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::{HEARTBEAT_TIME, TIMEOUT_TIME, Time};

pub type Ranks = BTreeSet<usize>;

/// The connections between the ranks of one set and those of another.
#[derive(Clone, Debug)]
pub struct Paths(pub Ranks, pub Ranks);

impl Paths {
    /// Those between `side` and all other ranks.
    pub fn around(side: impl IntoIterator<Item = usize>, size: usize) -> Self {
        let side = Ranks::from_iter(side);
        let rest = (0..size).filter(|rank| !side.contains(rank)).collect();
        Self(side, rest)
    }

    /// A partition, or else some of its paths.
    fn random(rng: &mut Rng, size: usize) -> Self {
        let Self(one, other) = Self::around(some_of(rng, size), size);
        let mut one_or_all =
            |side: Ranks| if rng.bool() { side } else { rng.choice(side).into_iter().collect() };
        Self(one_or_all(one), one_or_all(other))
    }

    pub fn contains(&self, one: usize, other: usize) -> bool {
        self.0.contains(&one) && self.1.contains(&other) || self.0.contains(&other) && self.1.contains(&one)
    }
}

/// One with no length lasts for good.
#[derive(Clone, Debug)]
pub enum Fault {
    Kill(usize),
    Freeze(usize, Option<Time>),
    /// Nothing passes until the ends have dialled again.
    Reset(Paths),
    BlackHole(Paths, Option<Time>),
    /// A firewall resets old connections and refuses new ones.
    Reject(Paths),
    After(Time, Box<Fault>),
}

/// At least one rank, and not all.
pub fn some_of(rng: &mut Rng, size: usize) -> Ranks {
    let mut ranks = Vec::from_iter(0..size);
    rng.shuffle(&mut ranks);
    ranks.into_iter().take(rng.usize(1..size)).collect()
}

impl Fault {
    pub fn after(self, time: Time) -> Self {
        Self::After(time, Box::new(self))
    }

    pub fn kill(rng: &mut Rng, size: usize) -> Self {
        Self::Kill(victim(rng, size))
    }

    /// Faults of any kind but `Reject`, which strike together.
    pub fn any(rng: &mut Rng, size: usize) -> Vec<Self> {
        let length = (rng.u8(..4) > 0).then(|| rng.u64(300..2500));
        match rng.u8(..8) {
            0 => vec![Self::Freeze(victim(rng, size), length)],
            1 | 2 => vec![Self::BlackHole(Paths::around(some_of(rng, size), size), length)],
            3 => vec![Self::BlackHole(Paths::random(rng, size), length)],
            4 => vec![Self::Reset(Paths::random(rng, size)), Self::kill(rng, size).after(rng.u64(..100))],
            5 => {
                let (down, up) = (rng.u64(100..1200), rng.u64(1..300));
                flap(Paths::random(rng, size), down, up)
            }
            _ => vec![Self::kill(rng, size)],
        }
    }

    /// Faults that no rank should notice, in a network with this delay.
    pub fn brief(rng: &mut Rng, size: usize, delay: Time) -> Vec<Self> {
        // A silence also holds the time since the last heartbeat, the redial and a round trip.
        let longest = TIMEOUT_TIME - HEARTBEAT_TIME - 4 * delay - 10;
        let paths = Paths::random(rng, size);
        match rng.u8(..4) {
            0 => vec![Self::Freeze(victim(rng, size), Some(rng.u64(1..longest)))],
            1 => vec![Self::BlackHole(paths, Some(rng.u64(1..longest)))],
            2 => (0..12).map(|count| Self::Reset(paths.clone()).after(count * 250)).collect(),
            _ => flap(paths, rng.u64(1..longest), 4 * delay + rng.u64(10..300)),
        }
    }

    /// An outage that heals about when it is detected or later, while the ranks at one end of it die.
    pub fn outage_with_deaths(rng: &mut Rng, size: usize) -> Vec<Self> {
        let (side, length) = (some_of(rng, size), rng.u64(700..2500));
        let mut paths = Paths::around(side.clone(), size);
        if rng.u8(..3) == 0 {
            // Only the leader loses touch with the others, so the rest of its side sees no silence.
            paths.0 = side.first().copied().into_iter().collect();
        }
        let (spared, earliest) = (rng.usize(..2), if rng.bool() { length - 100 } else { 500 });
        let kill = |&rank| Self::Kill(rank).after(rng.u64(earliest..length + 300));
        let mut faults: Vec<_> = side.iter().skip(spared).map(kill).collect();
        if rng.u8(..3) == 0 {
            let again = Self::BlackHole(Paths::around(side, size), Some(rng.u64(1..600)));
            faults.push(again.after(length + rng.u64(..200)));
        }
        faults.push(Self::BlackHole(paths, Some(length)));
        faults
    }
}

/// Leaders are the lowest ranks, and their loss is the hardest.
fn victim(rng: &mut Rng, size: usize) -> usize {
    if rng.bool() { rng.usize(..size.min(3)) } else { rng.usize(..size) }
}

fn flap(paths: Paths, down: Time, up: Time) -> Vec<Fault> {
    (0..4).map(|count| Fault::BlackHole(paths.clone(), Some(down)).after(count * (down + up))).collect()
}
