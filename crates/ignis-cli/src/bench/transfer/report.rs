//! The table, or the JSON.

use std::fmt::Display;
use std::io::Write;

use ignis::transfer::RemoteRegion;
use serde::Serialize;

use super::Options;
use super::measure::{Case, Measurement};
use crate::bench::memory::Kind;
use crate::{Result, Stdout};

#[derive(Serialize)]
pub struct Report {
    #[serde(skip)]
    is_table: bool,
    owner: String,
    /// The best path. A row has the one that its transfers took.
    path: String,
    memory: Kind,
    errors: u64,
    results: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    case: Case,
    bytes: usize,
    path: String,
    microseconds: f64,
    gb_per_s: f64,
    errors: u64,
}

impl Report {
    pub fn begin(remote: &RemoteRegion, options: &Options) -> Result<Self> {
        let (owner, path, memory) = (remote.owner(), remote.path().to_string(), options.memory);
        if !options.json {
            let kind = format!("{memory:?}").to_lowercase();
            let build = if cfg!(debug_assertions) { ", debug build" } else { "" };
            writeln!(Stdout, "# transfers with {owner} over {path}, {kind} memory{build}")?;
            print_row([
                &"# direction",
                &"bytes",
                &"pieces",
                &"piece",
                &"path",
                &"time (us)",
                &"GB/s",
                &"errors",
            ])?;
        }
        Ok(Self { is_table: !options.json, owner, path, memory, errors: 0, results: Vec::new() })
    }

    pub fn add(&mut self, case: Case, Measurement { path, microseconds, errors }: Measurement) -> Result<()> {
        let (bytes, path) = (case.bytes(), path.to_string());
        let gb_per_s = bytes as f64 / microseconds.max(1e-3) / 1e3;
        if self.is_table {
            let direction = format!("{:?}", case.direction).to_lowercase();
            let [time, speed] = [microseconds, gb_per_s].map(|figure| format!("{figure:.2}"));
            print_row([&direction, &bytes, &case.pieces, &case.piece_bytes, &path, &time, &speed, &errors])?;
        }
        self.errors += errors;
        self.results.push(Row { case, bytes, path, microseconds, gb_per_s, errors });
        Ok(())
    }

    /// Prints the table's last line, or else the JSON. Returns the exit status.
    pub fn end(self) -> Result<i32> {
        match self.is_table {
            true => writeln!(Stdout, "# {} wrong bytes", self.errors)?,
            false => writeln!(Stdout, "{}", serde_json::to_string_pretty(&self)?)?,
        }
        Ok(i32::from(self.errors > 0))
    }
}

fn print_row(
    [direction, bytes, pieces, piece, path, time, speed, errors]: [&dyn Display; 8],
) -> std::io::Result<()> {
    writeln!(
        Stdout,
        "{direction:<11} {bytes:>11} {pieces:>8} {piece:>11} {path:>7} {time:>12} {speed:>8} {errors:>7}"
    )
}
