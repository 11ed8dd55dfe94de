//! Times an all-reduce that is started and waited for at once, beside a blocking one.
//!
//! Usage: `ignis run -n 2 started_cost`. The two take turns, and each time is a median.

use std::time::Instant;

use ignis::{Communicator, Op, Result};

const ROUNDS: usize = 101;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    let mut comm = Communicator::from_env()?;
    for bytes in [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20] {
        let (mut data, batch) = (vec![0f32; bytes / 4], ((4 << 20) / bytes).clamp(1, 200));
        let mut times = [Vec::new(), Vec::new()];
        for turn in 0..2 * ROUNDS {
            comm.barrier()?;
            let begun = Instant::now();
            for _ in 0..batch {
                match turn % 2 {
                    0 => comm.all_reduce(&mut data, Op::Sum)?,
                    _ => data = comm.start_all_reduce(data, Op::Sum)?.wait()?,
                }
            }
            times[turn % 2].push(begun.elapsed().as_secs_f64() * 1e6 / batch as f64);
        }
        let ratio =
            median(times[0].iter().zip(&times[1]).map(|(blocking, started)| started / blocking).collect());
        let [blocking, started] = times.map(median);
        if comm.rank() == 0 {
            println!(
                "{bytes:>9} bytes: blocking {blocking:.2} µs, started {started:.2} µs, ratio {ratio:.2}"
            );
        }
    }
    comm.close()
}
