//! Collectives of one value for each rank, which return their result.

#![forbid(unsafe_code)]

use crate::{Communicator, Op, Plain, Result};

/// Each of these is the collective of the same name with a count of 1, and matches that call on another rank.
impl Communicator {
    /// Returns the reduction of all ranks' values.
    ///
    /// ```
    /// # use ignis::{Communicator, Located, Op};
    /// # let (mut comm, rows, loss) = (Communicator::local(1)?.remove(0), [0; 3], 0.25);
    /// let all_rows = comm.all_reduce_scalar(rows.len(), Op::Sum)?;
    /// let has_converged = comm.all_reduce_scalar(loss < 0.5, Op::And)?;
    /// let best_rank = comm.all_reduce_scalar(Located::new(loss, comm.rank()), Op::Min)?.location();
    /// # assert_eq!((all_rows, has_converged, best_rank), (3, true, 0));
    /// # Ok::<(), ignis::Error>(())
    /// ```
    pub fn all_reduce_scalar<T: Plain>(&mut self, value: T, op: Op) -> Result<T> {
        in_place(value, |buffer| self.all_reduce(buffer, op))
    }

    /// Returns the reduction of all ranks' values at the root, and `None` on the other ranks.
    pub fn reduce_scalar<T: Plain>(&mut self, value: T, op: Op, root: usize) -> Result<Option<T>> {
        let reduced = in_place(value, |buffer| self.reduce(buffer, op, root))?;
        Ok((self.rank() == root).then_some(reduced))
    }

    /// Returns the reduction of the values of ranks 0 to this one.
    pub fn scan_scalar<T: Plain>(&mut self, value: T, op: Op) -> Result<T> {
        in_place(value, |buffer| self.scan(buffer, op))
    }

    /// Returns the reduction of the values of the ranks before this one. Rank 0 gets the operator's identity.
    pub fn exclusive_scan_scalar<T: Plain>(&mut self, value: T, op: Op) -> Result<T> {
        in_place(value, |buffer| self.exclusive_scan(buffer, op))
    }

    /// Returns the root's value. The other ranks' values are not used.
    pub fn broadcast_scalar<T: Plain>(&mut self, value: T, root: usize) -> Result<T> {
        in_place(value, |buffer| self.broadcast(buffer, root))
    }

    /// Returns every rank's value, in rank order.
    pub fn all_gather_scalar<T: Plain>(&mut self, value: T) -> Result<Vec<T>> {
        let mut values = vec![value; self.size()];
        self.all_gather(&mut values).map(|()| values)
    }

    /// Returns every rank's value at the root, in rank order, and `None` on the other ranks.
    pub fn gather_scalar<T: Plain>(&mut self, value: T, root: usize) -> Result<Option<Vec<T>>> {
        let is_root = self.rank() == root;
        let mut values = vec![value; if is_root { self.size() } else { 0 }];
        self.gather((&[value], &mut values), root).map(|()| is_root.then_some(values))
    }

    /// Returns this rank's one of the root's `values`, of which there is one for each rank. The other ranks'
    /// `values` are not used.
    pub fn scatter_scalar<T: Plain>(&mut self, values: &[T], root: usize) -> Result<T> {
        in_place(ignis_reduce::zeroed(), |output| self.scatter((values, output), root))
    }
}

fn in_place<T: Plain>(value: T, call: impl FnOnce(&mut [T; 1]) -> Result<()>) -> Result<T> {
    let mut buffer = [value];
    call(&mut buffer).map(|()| buffer[0])
}
