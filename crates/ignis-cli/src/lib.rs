//! The `ignis` command, as a library so that the Python package can carry it too. Not for other use.
//!
//! Each subcommand is a module with clap `Options` and a `main` that returns the exit status.

mod bench;
mod completions;
mod info;
mod nd;
mod rdma;
mod run;
mod size;
mod status;

use std::env::current_exe;
use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

/// An error is printed, and the exit status is then 1.
type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Collectives and RDMA for Linux and Windows.
#[derive(Parser)]
#[command(name = "ignis", bin_name = "ignis", version)]
enum Command {
    /// Show what Ignis can use on this machine, and why not for the rest.
    Info(info::Options),
    /// Start a command as the ranks of a job on this machine.
    Run(run::Options),
    /// Time a collective or transfers, and check every result.
    Bench(bench::Options),
    /// List RDMA adapters, or test one's latency and bandwidth.
    Rdma(rdma::Options),
    /// List NetworkDirect providers, or install the software one.
    Nd(nd::Options),
    /// Show what each rank of the running jobs is doing, and whom it waits for.
    Status(status::Options),
    /// Print the script that makes a shell complete this command.
    Completions(completions::Options),
}

/// How to start this command again.
struct Invocation {
    /// The program and any arguments that come before the command's own. Empty for this executable.
    program: Vec<OsString>,
    /// From the subcommand on.
    arguments: Vec<OsString>,
}

impl Invocation {
    /// The same command line.
    fn line(&self) -> io::Result<Vec<OsString>> {
        let program = if self.program.is_empty() { &vec![current_exe()?.into()] } else { &self.program };
        Ok([&program[..], &self.arguments].concat())
    }

    /// The same command line, with one more option for the subcommand.
    fn with_option(&self, option: &str) -> io::Result<Vec<OsString>> {
        let mut line = self.line()?;
        line.insert(line.len() - self.arguments.len() + 1, option.into());
        Ok(line)
    }
}

/// Runs the command and returns its exit status. The first argument is the program's name.
///
/// The process should exit next: `run` and `bench` take over its signals and children.
pub fn main(args: impl IntoIterator<Item = OsString>) -> i32 {
    main_as(Vec::new(), args)
}

/// As [`main`], inside another executable. `program` starts a copy of the command: `python -m ignis`.
pub fn main_as(program: Vec<OsString>, args: impl IntoIterator<Item = OsString>) -> i32 {
    let args: Vec<OsString> = args.into_iter().collect();
    let command = match Command::try_parse_from(&args) {
        Ok(command) => command,
        Err(error) if error.use_stderr() => {
            let _ = error.print();
            return error.exit_code();
        }
        Err(help) => return finish(help.print().map(|()| 0).map_err(|error| Stdout::explain(error).into())),
    };
    let invocation = Invocation { program, arguments: args[1..].to_vec() };
    let outcome = match command {
        Command::Info(options) => info::main(&options),
        Command::Status(options) => status::main(&options),
        Command::Run(options) => run::main(&options),
        Command::Bench(options) => bench::main(&options, &invocation),
        Command::Nd(options) => nd::main(&options),
        Command::Rdma(options) => rdma::main(&options),
        Command::Completions(options) => completions::main(&options),
    };
    finish(outcome)
}

/// Returns the exit status. A reader that has closed its pipe wants no more output, so that gets no message.
fn finish(outcome: Result<i32>) -> i32 {
    // Whole lines are out already. After an interruption, a flush could wait for ever on a reader that has stalled.
    let outcome =
        outcome.and_then(|status| if status == 0 { Ok(Stdout.flush().map(|()| 0)?) } else { Ok(status) });
    outcome.unwrap_or_else(|error| {
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            complain(error);
        }
        1
    })
}

/// Standard output, with errors that say what could not be written.
struct Stdout;

impl Stdout {
    fn explain(error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("cannot write to standard output: {error}"))
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stdout().write(bytes).map_err(Self::explain)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush().map_err(Self::explain)
    }
}

/// Writes one line to standard error, whole, so that ranks' lines do not mix.
fn complain(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("ignis: {message}\n").as_bytes());
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
