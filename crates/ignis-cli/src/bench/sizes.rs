//! The sizes that a benchmark goes through.

#![forbid(unsafe_code)]

use crate::{Result, size};

#[derive(clap::Args)]
pub struct Sizes {
    /// The first size: the larger of a rank's two buffers [default: 8].
    #[arg(short = 'b', long, value_name = "SIZE", value_parser = size::parse)]
    min_bytes: Option<usize>,
    /// The last size [default: 64M].
    #[arg(short = 'e', long, value_name = "SIZE", value_parser = size::parse)]
    max_bytes: Option<usize>,
    /// Each size is this many times the one before.
    #[arg(short, long, default_value = "2", value_parser = parse_factor)]
    factor: f64,
}

impl Sizes {
    pub fn check(&self) -> Result<()> {
        let (first, last) = (self.first(), self.last());
        if first > last {
            return Err(format!("--min-bytes is {first}, which is above --max-bytes, {last}").into());
        }
        Ok(())
    }

    fn first(&self) -> usize {
        self.min_bytes.unwrap_or(self.max_bytes.unwrap_or(8).min(8))
    }

    pub fn last(&self) -> usize {
        self.max_bytes.unwrap_or(self.min_bytes.unwrap_or(0).max(64 << 20))
    }

    /// From the first size to the last, both included.
    pub fn all(&self) -> impl Iterator<Item = usize> {
        let last = self.last();
        let next = move |&size: &usize| {
            (size < last).then(|| ((size as f64 * self.factor) as usize).clamp(size + 1, last))
        };
        std::iter::successors(Some(self.first()), next)
    }
}

fn parse_factor(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|&factor| factor >= 1.01)
        .ok_or_else(|| "give a number of at least 1.01".into())
}
