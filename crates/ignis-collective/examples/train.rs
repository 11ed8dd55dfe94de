//! Data-parallel training of a small neural network.
//!
//! ```text
//! cargo build --release --bins --example train
//! target/release/ignis run -n 4 -- target/release/examples/train
//! ```
//!
//! Each rank works out the gradient for its share of a batch, and one all-reduce adds the shares.
//! So any number of ranks learns the same model, up to rounding.

use ignis::{Communicator, Op};

const HIDDEN: usize = 16;
/// For each hidden unit: two input weights, a bias and an output weight.
const PARAMETERS: usize = 4 * HIDDEN;
const BATCH: usize = 128;
const STEPS: usize = 400;
const LEARNING_RATE: f32 = 0.1;

/// Trains as one rank of the launcher's job, or alone.
pub fn main() -> ignis::Result<()> {
    let mut comm = Communicator::from_env()?;

    // Every rank must start from the same weights.
    let mut weights = vec![0.0; PARAMETERS];
    if comm.rank() == 0 {
        weights = (0..PARAMETERS).map(noise).collect();
    }
    comm.broadcast(&mut weights, 0)?;

    for step in 0..=STEPS {
        // The loss travels behind the gradient, which saves a call.
        let mut totals = [0.0; PARAMETERS + 1];
        for index in (comm.rank()..BATCH).step_by(comm.size()) {
            let (input, target) = sample(step * BATCH + index);
            let error = predict(&weights, input) - target;
            add_gradient(&weights, input, error, &mut totals[..PARAMETERS]);
            totals[PARAMETERS] += error * error;
        }
        comm.all_reduce(&mut totals, Op::Sum)?;

        for (weight, gradient) in weights.iter_mut().zip(totals) {
            *weight -= LEARNING_RATE * gradient / BATCH as f32;
        }
        if comm.rank() == 0 && step % 50 == 0 {
            println!("loss at step {step}: {:.6}", totals[PARAMETERS] / BATCH as f32);
        }
    }

    if comm.rank() == 0 {
        let corners = [[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]];
        println!(
            "predictions: {}",
            corners.map(|input| format!("{:.6}", predict(&weights, input))).join(" ")
        );
    }
    comm.close()
}

/// The data set: points in a square, and the function to learn.
fn sample(index: usize) -> ([f32; 2], f32) {
    let [x, y] = [0, 1].map(|axis| noise(PARAMETERS + 2 * index + axis));
    ([x, y], (2.0 * x).sin() + x * y)
}

fn activation(unit: &[f32], [x, y]: [f32; 2]) -> f32 {
    (unit[0] * x + unit[1] * y + unit[2]).tanh()
}

fn predict(weights: &[f32], input: [f32; 2]) -> f32 {
    weights.chunks(4).map(|unit| unit[3] * activation(unit, input)).sum()
}

/// Adds the gradient of half the squared error.
fn add_gradient(weights: &[f32], input: [f32; 2], error: f32, gradient: &mut [f32]) {
    for (unit, gradient) in weights.chunks(4).zip(gradient.chunks_mut(4)) {
        let output = activation(unit, input);
        let slope = error * unit[3] * (1.0 - output * output);
        for (total, term) in
            gradient.iter_mut().zip([slope * input[0], slope * input[1], slope, error * output])
        {
            *total += term;
        }
    }
}

/// A number from -1 to 1 that depends only on the seed.
fn noise(seed: usize) -> f32 {
    let mix = |bits: u64| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mix(mix(mix(seed as u64 + 1))) >> 40) as f32 / (1 << 23) as f32 - 1.0
}
