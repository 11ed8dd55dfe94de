//! Solves Poisson's equation on a grid by conjugate gradients, and checks the answer.
//!
//! ```text
//! cargo build --release --bins --example conjugate_gradients
//! target/release/ignis run -n 4 -- target/release/examples/conjugate_gradients
//! ```
//!
//! Each rank holds a band of rows. The five-point stencil also needs the row above the band and the row below it,
//! which are the *halo*. The neighbours' rows travel while the rank works on the rows that do not need them.

use ignis::{Communicator, Located, Op, Result};

const COLUMNS: usize = 32;
/// The grid grows with the job.
const ROWS_PER_RANK: usize = 12;
const TOLERANCE: f64 = 1e-10;
const MOST_ITERATIONS: usize = 1000;
const HALO_TAG: u32 = 0;

/// Solves as one rank of the launcher's job, or alone.
fn main() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    solve(&mut comm)?;
    comm.close()
}

/// Panics unless it finds the solution.
pub fn solve(comm: &mut Communicator) -> Result<()> {
    // The right-hand side is made from a known solution, so that the result can be checked.
    let len = ROWS_PER_RANK * COLUMNS;
    let first = comm.exclusive_scan_scalar(len, Op::Sum)?;
    let exact: Vec<f64> = (first..first + len).map(|point| (0.37 * point as f64).sin()).collect();
    let mut residual = vec![0.0; len];
    multiply(comm, &exact, &mut residual)?;

    let (mut solution, mut direction, mut product) = (vec![0.0; len], residual.clone(), vec![0.0; len]);
    let mut norm = dot(comm, &residual, &residual)?;
    let (goal, mut iterations) = (norm * TOLERANCE * TOLERANCE, 0);
    // Every rank gets the same bits from an all-reduce, so all leave the loop together.
    while norm > goal && iterations < MOST_ITERATIONS {
        multiply(comm, &direction, &mut product)?;
        let step = norm / dot(comm, &direction, &product)?;
        for point in 0..len {
            solution[point] += step * direction[point];
            residual[point] -= step * product[point];
        }
        let last_norm = std::mem::replace(&mut norm, dot(comm, &residual, &residual)?);
        for (direction, residual) in direction.iter_mut().zip(&residual) {
            *direction = residual + norm / last_norm * *direction;
        }
        iterations += 1;
    }

    let errors = (0..len).map(|point| Located::new((solution[point] - exact[point]).abs(), first + point));
    let worst = errors.max_by(|one, other| one.value().total_cmp(&other.value())).expect("a band has points");
    let worst = comm.all_reduce_scalar(worst, Op::Max)?;
    let (error, row, column) = (worst.value(), worst.location() / COLUMNS, worst.location() % COLUMNS);
    if comm.rank() == 0 {
        println!(
            "after {iterations} iterations, the largest error is {error:.1e}, at row {row} and column {column}"
        );
    }
    assert!(error < 1e-7, "the solution is wrong by {error}");
    Ok(())
}

fn dot(comm: &mut Communicator, one: &[f64], other: &[f64]) -> Result<f64> {
    comm.all_reduce_scalar(one.iter().zip(other).map(|(a, b)| a * b).sum(), Op::Sum)
}

/// Applies the stencil to this rank's band. Beyond the edges of the grid, the values are 0.
fn multiply(comm: &mut Communicator, band: &[f64], result: &mut [f64]) -> Result<()> {
    const LAST: usize = ROWS_PER_RANK - 1;
    let row = |index: usize| &band[index * COLUMNS..][..COLUMNS];
    let (rank, size) = (comm.rank(), comm.size());
    let (mut above, mut below) = ([0.0; COLUMNS], [0.0; COLUMNS]);

    comm.scope(|scope| {
        if rank > 0 {
            scope.receive(&mut above, rank - 1, HALO_TAG)?;
            scope.send(row(0), rank - 1, HALO_TAG)?;
        }
        if rank + 1 < size {
            scope.receive(&mut below, rank + 1, HALO_TAG)?;
            scope.send(row(LAST), rank + 1, HALO_TAG)?;
        }
        for index in 1..LAST {
            stencil([row(index - 1), row(index), row(index + 1)], &mut result[index * COLUMNS..]);
        }
        Ok(())
    })?;

    // The scope has waited for the halo.
    stencil([&above, row(0), row(1)], result);
    stencil([row(LAST - 1), row(LAST), &below], &mut result[LAST * COLUMNS..]);
    Ok(())
}

/// Writes one row, at the start of `result`.
fn stencil([above, row, below]: [&[f64]; 3], result: &mut [f64]) {
    for column in 0..COLUMNS {
        let left = if column > 0 { row[column - 1] } else { 0.0 };
        let right = row.get(column + 1).unwrap_or(&0.0);
        result[column] = 4.0 * row[column] - left - right - above[column] - below[column];
    }
}
