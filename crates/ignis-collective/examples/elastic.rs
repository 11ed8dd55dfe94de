//! Training that loses a rank, goes on without it, and then takes a replacement.
//!
//! ```text
//! cargo build --release --bins --example elastic
//! target/release/ignis run -n 4 --keep-going -- target/release/examples/elastic
//! ```
//!
//! It fits a line with exact integer gradients, so it ends with the same bits whatever befalls it.

use std::process::{Child, Command};

use ignis::{Communicator, ErrorKind, Op, UniqueId};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const BATCH: i64 = 64;
const STEPS: i64 = 300;
/// Rank 0 dies at the first of these steps, and is replaced at the second.
const CRASH_AT: i64 = 100;
const REPLACE_AT: i64 = 200;
/// Numbers are fixed-point, with this for 1.
const ONE: i64 = 1 << 20;
/// Gives a replacement its rank and the id.
const INVITATION: &str = "ELASTIC_INVITATION";

/// The steps done, the slope and the intercept.
type State = [i64; 3];

/// Trains as one rank of the launcher's job, as a replacement, or alone.
pub fn main() -> Result<()> {
    let invitation = std::env::var(INVITATION).ok();
    let mut comm = match &invitation {
        Some(invitation) => {
            let (rank, id) = invitation.split_once(' ').ok_or("an invitation is a rank and an id")?;
            let rank: usize = rank.parse()?;
            Communicator::join(&id.parse()?, rank, rank + 1)?
        }
        None => Communicator::from_env()?,
    };
    let (full_size, is_doomed) = (comm.size(), comm.rank() == 0 && comm.size() > 1);
    let (mut state, mut replacement) = (State::default(), None);

    while let Err(error) = train(&mut comm, &mut state, full_size, is_doomed, &mut replacement) {
        // A rank that began to shrink before this one heard of the loss shows as `Aborted`.
        match error.downcast_ref::<ignis::Error>().map(ignis::Error::kind) {
            Some(ErrorKind::RankLost | ErrorKind::Aborted) => comm = comm.shrink()?.communicator,
            _ => return Err(error),
        }
        if comm.rank() == 0 {
            println!("{error}; going on with {} ranks", comm.size());
        }
    }

    if comm.rank() == 0 {
        let [slope, intercept] = [state[1], state[2]].map(|weight| weight as f64 / ONE as f64);
        println!("finished on {} ranks: y = {slope:.6} x + {intercept:.6}", comm.size());
    }
    comm.close()?;
    // The launcher ends whatever a rank leaves running.
    replacement.map(|mut child| child.wait()).transpose()?;
    Ok(())
}

fn train(
    comm: &mut Communicator,
    state: &mut State,
    full_size: usize,
    is_doomed: bool,
    replacement: &mut Option<Child>,
) -> Result<()> {
    catch_up(comm, state)?;
    while state[0] < STEPS {
        if is_doomed && state[0] == CRASH_AT {
            std::process::abort();
        }
        if state[0] == REPLACE_AT && comm.size() < full_size {
            let id = (comm.rank() == 0).then(UniqueId::new).transpose()?;
            if let Some(id) = &id {
                // On a cluster, the scheduler would start it.
                let mut command = Command::new(std::env::current_exe()?);
                command.args(std::env::args_os().skip(1)).env(INVITATION, format!("{} {id}", comm.size()));
                *replacement = Some(command.spawn()?);
            }
            *comm = comm.grow(id.as_ref(), comm.size() + 1)?;
            catch_up(comm, state)?;
        }
        let mut gradient = [0; 2];
        for index in (comm.rank() as i64..BATCH).step_by(comm.size()) {
            let x = (state[0] * BATCH + index) * 648_391 % (2 * ONE) - ONE;
            let error = (state[1] * x / ONE + state[2]) - (3 * x + 2 * ONE);
            gradient = [gradient[0] + error * x / ONE, gradient[1] + error];
        }
        // The state changes only once the call has succeeded.
        comm.all_reduce(&mut gradient, Op::Sum)?;
        *state = [state[0] + 1, state[1] - gradient[0] / (8 * BATCH), state[2] - gradient[1] / (8 * BATCH)];
    }
    Ok(())
}

/// A call that fails may have succeeded on some ranks, and a replacement knows nothing. So all take
/// the state of the rank that is furthest on.
fn catch_up(comm: &mut Communicator, state: &mut State) -> ignis::Result<()> {
    let mut states = vec![0; state.len() * comm.size()];
    comm.all_gather((&*state, &mut states))?;
    *state = *states.as_chunks().0.iter().max().expect("there is a rank");
    Ok(())
}
