//! Times one kind of transfer, and checks its bytes.

use std::time::Instant;

use ignis::transfer::{Agent, HostMemoryMut, Path, Piece, Region, RemoteRegion};
use serde::Serialize;

use crate::Result;
use crate::bench::memory::on_heap;

/// Each write sends the pattern from another offset, so that the bytes of an earlier one do not pass for its own.
const SHIFTS: usize = 4093;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Case {
    pub direction: Direction,
    pub pieces: usize,
    pub piece_bytes: usize,
}

pub struct Measurement {
    pub path: Path,
    pub microseconds: f64,
    /// The wrong bytes of all rounds.
    pub errors: u64,
}

impl Case {
    pub fn bytes(self) -> usize {
        self.pieces * self.piece_bytes
    }

    /// The pieces lie in order here, and scattered in as many bytes from `start` there. None continues the one
    /// before it, since the library would merge the two.
    fn scatter(self, start: usize) -> Vec<Piece> {
        let (count, len) = (self.pieces as u64, self.piece_bytes);
        let step = (1..=count * 3 / 8).rfind(|&step| greatest_divisor(step, count) == 1).unwrap_or(1);
        let slot = |index| (count - 1 - index * step % count) as usize;
        (0..count).map(|index| Piece::new(index as usize * len, start + slot(index) * len, len)).collect()
    }

    fn usual_rounds(self) -> usize {
        ((128 << 20) / (self.bytes() + 512 * self.pieces)).clamp(5, 201)
    }
}

fn greatest_divisor(one: u64, other: u64) -> u64 {
    if other == 0 { one } else { greatest_divisor(other, one % other) }
}

/// No byte of the pattern is 0, which is what a destination holds beforehand.
pub fn fill_with_pattern(bytes: &mut [u8]) {
    for (index, word) in (1u64..).zip(bytes.chunks_mut(8)) {
        let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) | 0x0101_0101_0101_0101;
        word.copy_from_slice(&mixed.to_le_bytes()[..word.len()]);
    }
}

/// Counts the bytes that differ between each piece's local range in `here` and its remote range in `there`.
fn wrong_bytes(here: &[u8], there: &[u8], pieces: &[Piece]) -> u64 {
    let pairs = pieces.iter().map(|it| (&here[it.local..][..it.len], &there[it.remote..][..it.len]));
    let bytes = pairs.filter(|(here, there)| here != there).flat_map(|(here, there)| here.iter().zip(there));
    bytes.filter(|(here, there)| here != there).count() as u64
}

pub struct Bench<'a, M> {
    agent: &'a Agent,
    mine: &'a Region<M>,
    remote: &'a RemoteRegion,
    pattern: Vec<u8>,
    shift: usize,
}

impl<'a, M: HostMemoryMut<Element = u8>> Bench<'a, M> {
    pub fn new(agent: &'a Agent, mine: &'a Region<M>, remote: &'a RemoteRegion) -> Result<Self> {
        let mut pattern = on_heap(mine.size() + SHIFTS)?;
        fill_with_pattern(&mut pattern);
        Ok(Self { agent, mine, remote, pattern, shift: 0 })
    }

    /// The time is the median, without a first round that warms up.
    pub fn measure(&mut self, case: Case, rounds: Option<u32>) -> Result<Measurement> {
        let rounds = rounds.map_or(case.usual_rounds(), |rounds| rounds as usize);
        let (relative, in_second_half) = (case.scatter(0), case.scatter(self.remote.size() / 2));
        let round = |_| match case.direction {
            Direction::Read => self.read(&relative, case.bytes()),
            Direction::Write => self.write(&in_second_half, &relative, case.bytes()),
        };
        let mut all = (0..=rounds).map(round).collect::<Result<Vec<_>>>()?;
        let errors = all.iter().map(|round| round.errors).sum();
        all[1..].sort_by(|one, other| one.microseconds.total_cmp(&other.microseconds));
        Ok(Measurement { errors, ..all[1 + rounds / 2] })
    }

    /// Clears the first `bytes`, and times a read into them.
    fn fetch(&self, pieces: &[Piece], bytes: usize) -> Result<Measurement> {
        self.mine.take_back(..bytes)?.fill(0);
        timed(|| self.agent.read(self.mine, self.remote, Some(pieces), None)?.wait())
    }

    fn read(&self, pieces: &[Piece], bytes: usize) -> Result<Measurement> {
        let measured = self.fetch(pieces, bytes)?;
        Ok(Measurement { errors: wrong_bytes(&self.mine.view(..bytes)?, &self.pattern, pieces), ..measured })
    }

    /// What was written is read back as one piece, in which `relative` says where each piece should lie.
    fn write(&mut self, pieces: &[Piece], relative: &[Piece], bytes: usize) -> Result<Measurement> {
        self.shift = (self.shift + 1) % SHIFTS;
        let sent = &self.pattern[self.shift..][..bytes];
        self.mine.take_back(..bytes)?.copy_from_slice(sent);
        let measured = timed(|| self.agent.write(self.mine, self.remote, Some(pieces), None)?.wait())?;
        self.fetch(&[Piece::new(0, self.remote.size() / 2, bytes)], bytes)?;
        Ok(Measurement { errors: wrong_bytes(sent, &self.mine.view(..bytes)?, relative), ..measured })
    }
}

fn timed(transfer: impl FnOnce() -> ignis::Result<Path>) -> Result<Measurement> {
    let begun = Instant::now();
    let path = transfer()?;
    Ok(Measurement { path, microseconds: begun.elapsed().as_secs_f64() * 1e6, errors: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_their_bytes_once_and_cannot_be_merged() {
        for pieces in (1..200).chain([1 << 14]) {
            let list = Case { direction: Direction::Read, pieces, piece_bytes: 3 }.scatter(30);
            assert!(list.windows(2).all(|pair| pair[0].remote + 3 != pair[1].remote), "{pieces}");
            let mut starts: Vec<_> = list.iter().map(|piece| piece.remote).collect();
            starts.sort();
            assert!(starts.into_iter().eq((10..10 + pieces).map(|slot| slot * 3)), "{pieces}");
        }
    }

    #[test]
    fn each_wrong_byte_is_counted() {
        let pieces = [Piece::new(0, 2, 2), Piece::new(2, 0, 2)];
        assert_eq!([b"cdab", b"cda?", b"abcd"].map(|here| wrong_bytes(here, b"abcd", &pieces)), [0, 1, 4]);
    }
}
