//! Runs the command as a user would.

#![allow(dead_code, reason = "each test file uses some of it")]

use std::process::{Command, Output, Stdio};

/// The command, with these arguments split at spaces.
pub fn ignis(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ignis"));
    command.args(arguments.split_whitespace()).env("IGNIS_INTERFACE", "127.0.0.1").stdin(Stdio::null());
    command
}

/// `ignis run`, with one of this file's ignored tests as the program.
pub fn launch(options: &str, test: &str) -> Command {
    let mut command = ignis(&format!("run {options} --"));
    command.arg(std::env::current_exe().unwrap()).args(only(test));
    command
}

pub fn only(test: &str) -> [&str; 5] {
    [test, "--exact", "--ignored", "--nocapture", "--quiet"]
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub errors: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), out: text(&output.stdout), errors: text(&output.stderr) }
    }
}

#[track_caller]
pub fn ends_with(code: i32, command: &mut Command) -> Ran {
    let ran = Ran::from(command.output().unwrap());
    assert_eq!(ran.code, Some(code), "{}{}", ran.out, ran.errors);
    ran
}

#[track_caller]
pub fn json(command: &mut Command) -> serde_json::Value {
    serde_json::from_str(&ends_with(0, command.arg("--json")).out).unwrap()
}
