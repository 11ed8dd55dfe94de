//! `ignis completions`: prints a shell's completion script.

use std::io::Write;

use clap::CommandFactory;
use clap_complete::Shell;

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
    // The generator panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut Command::command(), "ignis", &mut script);
    Stdout.write_all(&script)?;
    Ok(0)
}
