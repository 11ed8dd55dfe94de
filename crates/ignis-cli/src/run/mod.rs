//! `ignis run`: starts the ranks of a job on this machine.

#![forbid(unsafe_code)]

mod output;
mod supervisor;

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};

use self::supervisor::Supervisor;
use crate::Result;

/// The most ranks on one machine.
const MOST_RANKS: usize = 1024;

#[derive(clap::Args)]
pub struct Options {
    /// How many copies of the command to start.
    #[arg(short = 'n', long, value_parser = parse_ranks)]
    pub ranks: usize,
    /// Let the other ranks go on after one fails, and succeed if any of them does.
    #[arg(long)]
    pub keep_going: bool,
    /// Let the ranks write straight to this terminal, with no "[rank]" before each line.
    #[arg(long)]
    pub no_prefix: bool,
    /// The program and its arguments. No shell reads them.
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MOST_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("give a number of ranks from 1 to {MOST_RANKS}"))
}

pub fn main(options: &Options) -> Result<i32> {
    let shared = [
        ("WORLD_SIZE", options.ranks.to_string()),
        ("LOCAL_WORLD_SIZE", options.ranks.to_string()),
        ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
        ("MASTER_PORT", free_port().to_string()),
        ("IGNIS_JOB", random_hex::<8>()?),
        ("IGNIS_TOKEN", random_hex::<32>()?),
    ];
    let cannot_start = |rank: usize, error: std::io::Error| {
        let why = ignis_os::limits::describe(&error);
        crate::complain(format_args!("cannot start {:?} as rank {rank}: {why}", options.command[0]));
        // Shells use these two statuses for a command that is missing or cannot run.
        Ok(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 })
    };
    let (mut supervisor, mut outputs) = (Supervisor::new(options.keep_going), Vec::new());
    for rank in 0..options.ranks {
        let mut command = Command::new(&options.command[0]);
        command.args(&options.command[1..]).envs(shared.clone());
        command.env("RANK", rank.to_string()).env("LOCAL_RANK", rank.to_string());
        // Under torchrun, this variable would send the ranks to a store that is not at their port.
        command.env_remove("TORCHELASTIC_USE_AGENT_STORE");
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        if !options.no_prefix {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
            // Python would otherwise buffer what it writes to a pipe.
            command
                .env("PYTHONUNBUFFERED", std::env::var_os("PYTHONUNBUFFERED").unwrap_or_else(|| "1".into()));
        }
        match supervisor.start(command) {
            Ok(output) => outputs.push(output),
            Err(error) => return cannot_start(rank, error),
        }
    }
    for (rank, output) in outputs.into_iter().enumerate() {
        if let Err(error) = supervisor.watch(rank, output) {
            return cannot_start(rank, error);
        }
    }
    supervisor.wait()
}

/// Finds a port for programs that open a store of their own, as PyTorch does. Ignis finds its ranks by the
/// job's name, so a machine with no loopback address still runs jobs.
fn free_port() -> u16 {
    let bound = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
    bound.map_or(29500, |address| address.port())
}

fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes)?;
    Ok(crate::hex(&bytes))
}
