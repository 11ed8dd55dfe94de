//! Reductions with the caller's own operator.
//!
//! The engine runs none of the user's code, so these are made of collectives that only move data, with the operator
//! applied between them on the calling thread. A barrier comes first, which carries the whole call's signature.
//!
//! The data then goes in *pieces*. Each element has one *owner*, which collects a *row* of operands from every rank
//! and folds them. So all ranks get the same bits, whatever the operator does. One rank owns all of a small call, and
//! otherwise each rank owns one slice of each piece.

#![forbid(unsafe_code)]

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use crate::dynamic::{Collective, ElementType};
use crate::model::call::{check_rank, invalid};
use crate::model::signature::Signature;
use crate::{Buffers, Communicator, Error, ErrorKind, Op, Plain, Result};

/// One rank owns the whole call if all ranks' inputs together have at most this many bytes.
const ONE_OWNER_BYTES: usize = 64 << 10;
const PIECE_BYTES: usize = 2 << 20;

/// These take the operator as a function, for elements of any [`Plain`] type. Every rank gives the same one.
///
/// A result is `op(op(x0, x1), x2)` and so on, where `xr` is rank r's element. So the operator need be neither
/// commutative nor associative. It runs only on the calling thread, and holds none of Ignis's locks. If it panics, the
/// communicator fails on every rank, and the panic goes on to this rank's caller.
impl Communicator {
    /// [`all_reduce`](Self::all_reduce) with your own operator.
    ///
    /// ```
    /// # let mut comm = ignis::Communicator::local(1)?.remove(0);
    /// // Each rank has the map x -> ax + b. Every rank gets their composition, with rank 0's applied first.
    /// let mut map = [[2.0, 1.0]];
    /// comm.all_reduce_with(&mut map, |[a, b], [c, d]| [c * a, c * b + d])?;
    /// # Ok::<(), ignis::Error>(())
    /// ```
    pub fn all_reduce_with<T: Plain>(
        &mut self,
        mut buffers: impl Buffers<Plain = T>,
        op: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        self.fold(Form::AllReduce, buffers.input_and_output(), op)
    }

    /// [`reduce`](Self::reduce) with your own operator.
    pub fn reduce_with<T: Plain>(
        &mut self,
        mut buffers: impl Buffers<Plain = T>,
        op: impl FnMut(T, T) -> T,
        root: usize,
    ) -> Result<()> {
        self.fold(Form::Reduce { root }, buffers.input_and_output(), op)
    }

    /// [`scan`](Self::scan) with your own operator.
    pub fn scan_with<T: Plain>(
        &mut self,
        mut buffers: impl Buffers<Plain = T>,
        op: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        self.fold(Form::Scan, buffers.input_and_output(), op)
    }

    /// [`exclusive_scan`](Self::exclusive_scan) with your own operator. Rank 0's output is filled with its
    /// `identity`, which is not an operand of any other result.
    pub fn exclusive_scan_with<T: Plain>(
        &mut self,
        mut buffers: impl Buffers<Plain = T>,
        op: impl FnMut(T, T) -> T,
        identity: T,
    ) -> Result<()> {
        self.fold(Form::ExclusiveScan { identity }, buffers.input_and_output(), op)
    }
}

#[derive(Clone, Copy)]
enum Form<T> {
    AllReduce,
    Reduce { root: usize },
    Scan,
    ExclusiveScan { identity: T },
}

impl Communicator {
    /// With no `input`, the call is in place.
    fn fold<T: Plain>(
        &mut self,
        form: Form<T>,
        (input, output): (Option<&[T]>, &mut [T]),
        mut op: impl FnMut(T, T) -> T,
    ) -> Result<()> {
        let (collective, root) = match form {
            Form::AllReduce => (Collective::AllReduce, 0),
            Form::Reduce { root } => (Collective::Reduce, root),
            Form::Scan => (Collective::Scan, 0),
            Form::ExclusiveScan { .. } => (Collective::ExclusiveScan, 0),
        };
        let (rank, size, count) = (self.rank(), self.size(), input.unwrap_or(output).len());
        let has_output = collective.writes(rank == root, false);
        self.compare_calls(
            collective,
            ElementType::of::<T>(),
            root,
            count,
            has_output.then_some(output.len()),
        )?;

        let row_bytes = size_of::<T>().max(1) * size;
        let owner = (count.saturating_mul(row_bytes) <= ONE_OWNER_BYTES).then_some(root);
        let (piece_len, mut rows) = ((PIECE_BYTES / row_bytes).max(1) * size, Vec::new());
        for piece in (0..count).step_by(piece_len).map(|start| start..count.min(start + piece_len)) {
            let owned = self.collect_rows(&input.unwrap_or(output)[piece.clone()], owner, &mut rows)?;
            let row_len = rows.len() / size;
            if let Form::ExclusiveScan { .. } = form {
                rows.rotate_right(row_len);
                self.scan_rows(collective, &mut rows[row_len..], row_len, owned, &mut op);
            } else {
                self.scan_rows(collective, &mut rows, row_len, owned, &mut op);
            }
            let results = self.deliver_rows(form, owner, &mut rows)?;
            match form {
                Form::ExclusiveScan { identity } if rank == 0 => output[piece].fill(identity),
                _ if has_output => output[piece.clone()].copy_from_slice(&rows[results][..piece.len()]),
                _ => {}
            }
        }
        // The other ranks of a reduce have only sent, so they would not learn of an owner's panic.
        if collective.has_root() { self.barrier() } else { Ok(()) }
    }

    /// Checks the arguments, and that all ranks are making this call.
    fn compare_calls(
        &self,
        collective: Collective,
        element: ElementType,
        root: usize,
        count: usize,
        output_len: Option<usize>,
    ) -> Result<()> {
        let checked = check_rank("root", root, self.size()).and_then(|_| match output_len {
            Some(len) if len != count => {
                Err(invalid(format!("the output of {collective} has {len} elements, but needs {count}")))
            }
            _ => Ok(()),
        });
        checked.inspect_err(|_| self.inner.refuse())?;
        let carried = count.saturating_mul(element.size() / element.carrier().size());
        let signature = Signature::new(collective, element, Op::Sum, root, Some(carried)).with_own_operator();
        let compared = self.inner.executor().barrier_as(signature, self.timeout().unwrap_or(Duration::MAX));
        compared.map_err(|error| self.inner.report(error))
    }

    /// Makes `rows` hold a row from each rank. Returns how many elements of each row this rank owns.
    fn collect_rows<T: Plain>(
        &mut self,
        piece: &[T],
        owner: Option<usize>,
        rows: &mut Vec<T>,
    ) -> Result<usize> {
        let (rank, size) = (self.rank(), self.size());
        if let Some(owner) = owner {
            *rows = piece.repeat(size);
            return self.gather(rows, owner).map(|()| if rank == owner { piece.len() } else { 0 });
        }
        let row_len = piece.len().div_ceil(size);
        rows.clear();
        rows.extend_from_slice(piece);
        rows.resize(row_len * size, ignis_reduce::zeroed());
        self.all_to_all(rows).map(|()| piece.len().saturating_sub(rank * row_len).min(row_len))
    }

    /// Replaces the first `owned` elements of each row with their fold over that row and all before it.
    fn scan_rows<T: Plain>(
        &self,
        collective: Collective,
        rows: &mut [T],
        row_len: usize,
        owned: usize,
        op: &mut impl FnMut(T, T) -> T,
    ) {
        let scan = || {
            rows.chunks_exact_mut(row_len).reduce(|before, row| {
                for (left, right) in before[..owned].iter().zip(&mut *row) {
                    *right = op(*left, *right);
                }
                row
            });
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(scan)) {
            let rank = self.rank();
            let message = format!("the operator that rank {rank} gave to {collective}_with panicked");
            self.inner.executor().state.fail(Error::about(ErrorKind::Aborted, [rank], message));
            resume_unwind(panic);
        }
    }

    /// Sends the results to the ranks that need them. Returns where in `rows` this rank's are, with any padding.
    fn deliver_rows<T: Plain>(
        &mut self,
        form: Form<T>,
        owner: Option<usize>,
        rows: &mut [T],
    ) -> Result<Range<usize>> {
        let (rank, size, all) = (self.rank(), self.size(), 0..rows.len());
        let [own, last] = [rank, size - 1].map(|row| row * all.len() / size..(row + 1) * all.len() / size);
        match (form, owner) {
            (Form::AllReduce, Some(owner)) => self.broadcast(&mut rows[last.clone()], owner).map(|()| last),
            (Form::Reduce { .. }, Some(_)) => Ok(last),
            (Form::AllReduce, None) => {
                rows.copy_within(last, own.start);
                self.all_gather(rows).map(|()| all)
            }
            (Form::Reduce { root }, None) => {
                rows.copy_within(last, own.start);
                self.gather(rows, root).map(|()| all)
            }
            (Form::Scan | Form::ExclusiveScan { .. }, Some(owner)) => self.scatter(rows, owner).map(|()| own),
            (Form::Scan | Form::ExclusiveScan { .. }, None) => self.all_to_all(rows).map(|()| all),
        }
    }
}
