//! Clusters points that are spread over the ranks by k-means, and checks the answer.
//!
//! ```text
//! cargo build --release --bins --example k_means
//! target/release/ignis run -n 4 -- target/release/examples/k_means
//! ```
//!
//! Each rank labels its own points, and all-reduces add up each cluster's points and count them.

use ignis::{Communicator, Located, Op, Result};

type Point = [f64; 2];

/// The points are scattered around these, by up to 1 in each direction.
const TRUE_CENTRES: [Point; K] = [[0.0, 0.0], [8.0, 1.0], [1.0, 7.0], [9.0, 9.0]];
const K: usize = 4;
const POINTS: usize = 4000;
const MOST_ITERATIONS: usize = 100;

/// Clusters as one rank of the launcher's job, or alone.
fn main() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    cluster(&mut comm)?;
    comm.close()
}

/// Panics unless it finds the clusters.
pub fn cluster(comm: &mut Communicator) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let points: Vec<Point> = (rank * POINTS / size..(rank + 1) * POINTS / size).map(sample).collect();

    // Each starting centre is the point that is farthest from those before it, whichever rank has it.
    let mut centres = vec![sample(0)];
    while centres.len() < K {
        let candidates = points.iter().map(|&point| (nearest(&centres, point).1, point));
        let (distance, point) = candidates.max_by(|one, other| one.0.total_cmp(&other.0)).unwrap_or_default();
        let holder = comm.all_reduce_scalar(Located::new(distance, rank), Op::Max)?.location();
        centres.push(comm.broadcast_scalar(point, holder)?);
    }

    let (mut labels, mut counts) = (vec![K; points.len()], [0usize; K]);
    for _ in 0..MOST_ITERATIONS {
        let (mut sums, mut has_changed) = ([[0.0; 2]; K], false);
        counts.fill(0);
        for (&point, label) in points.iter().zip(&mut labels) {
            let (centre, _) = nearest(&centres, point);
            has_changed |= std::mem::replace(label, centre) != centre;
            sums[centre] = [sums[centre][0] + point[0], sums[centre][1] + point[1]];
            counts[centre] += 1;
        }
        comm.all_reduce(sums.as_flattened_mut(), Op::Sum)?;
        comm.all_reduce(&mut counts, Op::Sum)?;
        for centre in (0..K).filter(|&centre| counts[centre] > 0) {
            centres[centre] = sums[centre].map(|sum| sum / counts[centre] as f64);
        }
        if !comm.all_reduce_scalar(has_changed, Op::Or)? {
            break;
        }
    }

    for truth in TRUE_CENTRES {
        let (centre, distance) = nearest(&centres, truth);
        if rank == 0 {
            println!("{} points around {:.3?}", counts[centre], centres[centre]);
        }
        assert!(distance < 0.05 && counts[centre] == POINTS / K, "no cluster was found around {truth:?}");
    }
    Ok(())
}

/// The nearest centre, and the distance to it.
fn nearest(centres: &[Point], [x, y]: Point) -> (usize, f64) {
    let distances = centres.iter().map(|centre| (centre[0] - x).hypot(centre[1] - y));
    distances.enumerate().min_by(|one, other| one.1.total_cmp(&other.1)).expect("there is a centre")
}

/// A point of the data set. The clusters come one after another, so most ranks see only some of them.
fn sample(index: usize) -> Point {
    // The multiples of an irrational number are spread evenly over the fractions.
    let scatter = |irrational: f64| 2.0 * (index as f64 * irrational).fract() - 1.0;
    let [x, y] = TRUE_CENTRES[index * K / POINTS];
    [x + scatter(2f64.sqrt()), y + scatter(3f64.sqrt())]
}
