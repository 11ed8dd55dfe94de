//! Kills one of four local processes that loop on all-reduce, and times the slowest survivor: until its
//! call fails, and until it has shrunk and finished its next all-reduce. `IGNIS_TRANSPORT` applies.
//!
//! ```text
//! cargo run --release --example recovery_time
//! ```

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{SystemTime, UNIX_EPOCH};

use ignis::{Communicator, Op};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RANKS: usize = 4;
const KILLS: usize = 40;

fn main() -> Result<()> {
    if let (Some(rank), Ok(id)) = (std::env::args().nth(1), std::env::var("RECOVERY_ID")) {
        return survive(Communicator::join(&id.parse()?, rank.parse()?, RANKS)?);
    }
    let trials: Vec<[f64; 2]> = (0..KILLS).map(|trial| kill_one(trial % RANKS)).collect::<Result<_>>()?;
    for (column, name) in ["reported to all survivors", "next all-reduce finished"].into_iter().enumerate() {
        let mut times: Vec<f64> = trials.iter().map(|trial| trial[column]).collect();
        times.sort_by(f64::total_cmp);
        println!(
            "{name}: median {:.1} ms, worst {:.1} ms, of {KILLS} kills",
            times[KILLS / 2],
            times[KILLS - 1]
        );
    }
    Ok(())
}

/// The one clock that processes can compare.
fn milliseconds() -> Result<f64> {
    Ok(SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64() * 1e3)
}

fn survive(mut comm: Communicator) -> Result<()> {
    let (input, mut output) = (vec![1f32; 1024], vec![0f32; 1024]);
    comm.all_reduce((&input, &mut output), Op::Sum)?;
    println!("running");
    while comm.all_reduce((&input, &mut output), Op::Sum).is_ok() {}
    let reported = milliseconds()?;
    let mut comm = comm.shrink()?.communicator;
    comm.all_reduce((&input, &mut output), Op::Sum)?;
    let recovered = milliseconds()?;
    assert_eq!(output, vec![(RANKS - 1) as f32; 1024]);
    println!("{reported} {recovered}");
    Ok(comm.close()?)
}

fn kill_one(victim: usize) -> Result<[f64; 2]> {
    let id = Communicator::builder().interface("127.0.0.1").unique_id()?;
    let mut ranks = Vec::new();
    for rank in 0..RANKS {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child = command
            .arg(rank.to_string())
            .env("RECOVERY_ID", id.to_string())
            .stdout(Stdio::piped())
            .spawn()?;
        let lines = BufReader::new(child.stdout.take().ok_or("no pipe")?).lines();
        ranks.push((child, lines));
    }
    for (_, lines) in &mut ranks {
        lines.next().ok_or("a rank did not start")??;
    }
    let (killed, mut slowest) = (milliseconds()?, [0f64; 2]);
    ranks[victim].0.kill()?;
    for (rank, (mut child, mut lines)) in ranks.into_iter().enumerate() {
        if rank != victim {
            for (slowest, time) in
                slowest.iter_mut().zip(lines.next().ok_or("a survivor failed")??.split(' '))
            {
                *slowest = slowest.max(time.parse::<f64>()? - killed);
            }
        }
        child.wait()?;
    }
    Ok(slowest)
}
