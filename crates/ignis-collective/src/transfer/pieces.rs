//! Lists of pieces, and walking through them.

#![forbid(unsafe_code)]

use std::ops::Range;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// A run of bytes that a transfer copies. Offsets and lengths count bytes, whatever the memory's type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(C)]
pub struct Piece {
    /// Where it starts in this process's region.
    pub local: usize,
    /// Where it starts in the peer's region.
    pub remote: usize,
    /// How long it is.
    pub len: usize,
}

impl Piece {
    /// A piece of `len` bytes at these two offsets.
    pub const fn new(local: usize, remote: usize, len: usize) -> Self {
        Self { local, remote, len }
    }

    pub(super) fn local_range(&self) -> Range<usize> {
        self.local..self.local + self.len
    }

    pub(super) fn remote_range(&self) -> Range<usize> {
        self.remote..self.remote + self.len
    }
}

/// Pieces that lie inside their regions. None is empty, and none continues the one before it.
#[derive(Default)]
pub struct Pieces {
    list: SmallVec<[Piece; 1]>,
    pub bytes: usize,
}

/// The index of a piece that does not fit.
pub struct Misfit(pub usize);

/// How far a transfer has got.
#[derive(Clone, Copy, Default)]
pub struct Position {
    index: usize,
    within: usize,
    pub bytes: usize,
}

impl Pieces {
    /// Checks `pieces` against the sizes of the local and the remote region.
    pub fn new(pieces: &[Piece], [local, remote]: [usize; 2]) -> Result<Self, Misfit> {
        let mut checked = Self { list: SmallVec::with_capacity(pieces.len()), bytes: 0 };
        for (index, &piece) in pieces.iter().enumerate() {
            let fits = |start: usize, size| start.checked_add(piece.len).is_some_and(|end| end <= size);
            let bytes = checked.bytes.checked_add(piece.len);
            checked.bytes = bytes
                .filter(|_| fits(piece.local, local) && fits(piece.remote, remote))
                .ok_or(Misfit(index))?;
            match checked.list.last_mut() {
                _ if piece.len == 0 => {}
                Some(last)
                    if (last.local + last.len, last.remote + last.len) == (piece.local, piece.remote) =>
                {
                    last.len += piece.len
                }
                _ => checked.list.push(piece),
            }
        }
        Ok(checked)
    }

    pub fn list(&self) -> &[Piece] {
        &self.list
    }

    /// What is left of the piece at `position`. It is empty at the end.
    pub fn at(&self, position: Position) -> Piece {
        let rest = |it: &Piece| {
            Piece::new(it.local + position.within, it.remote + position.within, it.len - position.within)
        };
        self.list.get(position.index).map(rest).unwrap_or_default()
    }

    /// Moves on by `bytes`, which are within the piece at `position`.
    pub fn advance(&self, position: &mut Position, bytes: usize) {
        (position.within, position.bytes) = (position.within + bytes, position.bytes + bytes);
        if self.list.get(position.index).is_some_and(|piece| piece.len == position.within) {
            (position.index, position.within) = (position.index + 1, 0);
        }
    }

    /// The next `most` bytes, or all that are left. `position` moves with each piece that is taken.
    pub fn take<'a>(
        &'a self,
        position: &'a mut Position,
        mut most: usize,
    ) -> impl Iterator<Item = Piece> + 'a {
        std::iter::from_fn(move || {
            let rest = self.at(*position);
            let len = rest.len.min(most);
            self.advance(position, len);
            most -= len;
            (len > 0).then_some(Piece { len, ..rest })
        })
    }
}

pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes_of(pieces: impl Iterator<Item = Piece>) -> Vec<(usize, usize)> {
        pieces.flat_map(|piece| piece.local_range().zip(piece.remote_range())).collect()
    }

    #[test]
    fn steps_of_any_size_cover_the_same_bytes_in_order() {
        for seed in 0..500 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut new = || Piece::new(rng.usize(..4), rng.usize(..4), rng.usize(..4));
            let given: Vec<_> = (0..seed % 12).map(|_| new()).collect();
            let (pieces, mut position) = (Pieces::new(&given, [6, 6]).ok().unwrap(), Position::default());
            let mut taken = Vec::new();
            while position.bytes < pieces.bytes {
                taken.extend(pieces.take(&mut position, rng.usize(1..6)));
            }
            assert_eq!(bytes_of(taken.into_iter()), bytes_of(given.into_iter()), "seed {seed}");
        }
    }

    #[test]
    fn a_piece_that_wraps_around_or_passes_an_end_is_named() {
        for bad in [Piece::new(usize::MAX, 0, 2), Piece::new(0, 7, 2), Piece::new(11, 0, 0)] {
            assert!(matches!(Pieces::new(&[Piece::new(2, 0, 8), bad], [10, 8]), Err(Misfit(1))), "{bad:?}");
        }
    }
}
