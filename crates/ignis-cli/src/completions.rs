//! `ignis completions`: prints a shell's completion script.

use std::io::Write;

use clap::builder::PossibleValuesParser;
use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use ignis::dynamic::Collective;

use crate::{Command, Result, Stdout};

#[derive(clap::Args)]
#[command(after_help = "\
To load it in every new shell:
  bash        echo 'source <(ignis completions bash)' >> ~/.bashrc
  zsh         echo 'source <(ignis completions zsh)' >> ~/.zshrc
  fish        ignis completions fish > ~/.config/fish/completions/ignis.fish
  powershell  Add-Content $PROFILE 'ignis completions powershell | Out-String | Invoke-Expression'")]
pub struct Options {
    /// The shell that will read the script.
    shell: Shell,
}

pub fn main(options: &Options) -> Result<i32> {
    let mut command = Command::command().mut_subcommand("bench", |bench| {
        bench.mut_arg("operations", |operations| operations.value_parser(collectives()))
    });
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "ignis", &mut script);
    Stdout.write_all(&script)?;
    Ok(0)
}

/// What `ignis bench` can time. Its own parser also takes other spellings, so clap cannot list them.
fn collectives() -> PossibleValuesParser {
    let names = Collective::ALL.map(|collective| collective.to_string().replace('_', "-"));
    let is_timed = |name: &&str| Command::try_parse_from(["ignis", "bench", name]).is_ok();
    // Clap keeps only static strings, and the process is about to exit.
    let names = names.into_iter().map(|name| &*name.leak());
    PossibleValuesParser::new(names.chain(["send-receive", "all"]).filter(is_timed))
}
