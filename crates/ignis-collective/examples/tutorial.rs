//! The program that `docs/tutorial.md` builds step by step. Keep the two alike.
//!
//! ```text
//! cargo build --release --bins --example tutorial
//! target/release/ignis run -n 4 --keep-going -- target/release/examples/tutorial [mismatch | stall]
//! ```

use std::time::Duration;

use ignis::{Communicator, ErrorKind, Op};

fn main() -> ignis::Result<()> {
    let mut comm = Communicator::from_env()?;
    let rank = comm.rank();

    let mut values = vec![rank as f32; 4];
    comm.all_reduce(&mut values, Op::Sum)?;
    println!("rank {rank} of {}: {values:?}", comm.size());

    let mut group = comm.split(rank as u64 % 2, 0)?.expect("this rank gave a colour");
    let mut members = vec![0u32; group.size()];
    group.all_gather((&[rank as u32], &mut members))?;
    println!("subgroup: {members:?}");
    group.close()?;

    let pending = comm.start_all_reduce(vec![rank as f32; 1 << 20], Op::Avg)?;
    // Other work can run here while the call advances.
    let gradients = pending.wait()?;
    println!("average: {}", gradients[0]);

    let fault = std::env::args().nth(1).unwrap_or_default();
    if fault == "mismatch" {
        let len = if rank == 3 { 5 } else { 4 };
        comm.all_reduce(&mut vec![1.0f32; len], Op::Sum)?;
    }

    if fault == "stall" {
        if rank == 3 {
            println!("stalling in process {}", std::process::id());
            std::thread::sleep(Duration::from_secs(3600));
        }
        let mut count = [0u32];
        while let Err(error) = comm.all_reduce((&[1u32], &mut count), Op::Sum) {
            if !matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Aborted) {
                return Err(error);
            }
            println!("{error}");
            comm = comm.shrink()?.communicator;
        }
        println!("{} ranks are left", count[0]);
    }

    comm.close()
}
