//! The process whose memory is read and written, and its ticket as text.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use ignis::transfer::{Access, HostMemoryMut};

use super::Options;
use super::measure::fill_with_pattern;
use crate::{Invocation, Result, Stdout, complain, hex};

pub fn serve(options: &Options, memory: impl HostMemoryMut<Element = u8>) -> Result<i32> {
    let agent = options.agent("owner")?;
    let region = agent.register(memory, Access::ReadWrite).map_err(|failed| failed.error)?;
    fill_with_pattern(&mut region.take_back(..region.size() / 2)?);
    writeln!(Stdout, "{}", hex(&region.ticket()))?;
    Stdout.flush()?;
    if options.as_owner {
        // The pipe ends with the process that started this one, however that ends.
        io::copy(&mut io::stdin(), &mut io::sink())?;
    } else {
        complain("waiting for `ignis bench transfer --ticket TICKET`, with the ticket above");
        agent.next_notification(None)?;
    }
    agent.close();
    Ok(0)
}

/// White space does not count, since a terminal may have broken the line.
pub fn parse_ticket(text: &str) -> Result<Vec<u8>> {
    let digits: Option<Vec<u32>> =
        text.chars().filter(|it| !it.is_whitespace()).map(|it| it.to_digit(16)).collect();
    let digits = digits.filter(|digits| !digits.is_empty() && digits.len().is_multiple_of(2));
    let digits =
        digits.ok_or("--ticket is not a ticket; give all that `ignis bench transfer --serve` printed")?;
    Ok(digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect())
}

/// An owner on this host. Dropping this ends it.
pub struct LocalOwner(Child);

impl LocalOwner {
    pub fn start(invocation: &Invocation) -> Result<Self> {
        let line = invocation.line()?;
        let mut command = Command::new(&line[0]);
        // A final `--` would make the option a value.
        command.args(line[1..].iter().filter(|it| *it != "--")).arg("--as-owner");
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        Ok(Self(child.map_err(|error| format!("cannot start the owner: {error}"))?))
    }

    pub fn ticket(&mut self) -> Result<String> {
        let line = self.0.stdout.take().and_then(|output| BufReader::new(output).lines().next());
        Ok(line.ok_or("the owner has ended without giving a ticket")??)
    }
}

impl Drop for LocalOwner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
