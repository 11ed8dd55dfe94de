//! The examples that check their own answers, on several ranks.

#[path = "../../examples/conjugate_gradients.rs"]
#[expect(dead_code, reason = "its `main` joins a launcher's job")]
mod conjugate_gradients;
#[path = "../../examples/k_means.rs"]
#[expect(dead_code, reason = "its `main` joins a launcher's job")]
mod k_means;

use crate::support::{builders, on_ranks, run_each};

#[test]
fn conjugate_gradients_finds_the_solution() {
    for size in [1, 3] {
        run_each(&mut builders()[0].local(size).unwrap(), |comm| conjugate_gradients::solve(comm).unwrap());
    }
}

#[test]
fn k_means_finds_the_clusters() {
    on_ranks(&[1, 3], |comm| k_means::cluster(comm).unwrap());
}
