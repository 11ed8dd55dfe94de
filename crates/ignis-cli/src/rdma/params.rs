//! One latency or bandwidth test, and what its two ends tell each other about it.

use clap::ValueEnum;
use serde::Serialize;

use crate::Result;

/// The largest request. A server allocates twice this for a client that it knows nothing about.
pub const MAX_BYTES: usize = 256 << 20;
const MAGIC: [u8; 6] = *b"ignis\x01";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Send,
    Write,
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Measure {
    Latency,
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct TestParams {
    pub measure: Measure,
    pub operation: Operation,
    pub bytes: usize,
    pub iterations: u32,
}

impl TestParams {
    /// The number of untimed iterations that come first.
    pub fn warm_up(&self) -> u32 {
        self.iterations / 10
    }

    pub fn total(&self) -> u64 {
        u64::from(self.warm_up()) + u64::from(self.iterations)
    }

    /// What every message holds. No byte is 0, which is what a destination starts as.
    pub fn pattern(&self) -> Vec<u8> {
        let mut bytes = (1..=251).collect::<Vec<u8>>().repeat(self.bytes.div_ceil(251));
        bytes.truncate(self.bytes);
        bytes
    }

    /// Encodes the parameters as the private data of the client's connect.
    pub fn encode(&self) -> Vec<u8> {
        let kind = [self.measure as u8, self.operation as u8];
        [&MAGIC[..], &kind, &(self.bytes as u32).to_be_bytes(), &self.iterations.to_be_bytes()].concat()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let read = || {
            let &[measure, operation, a, b, c, d, e, f, g, h, ..] = bytes.strip_prefix(&MAGIC)? else {
                return None;
            };
            Some(Self {
                measure: *Measure::value_variants().get(usize::from(measure))?,
                operation: *Operation::value_variants().get(usize::from(operation))?,
                bytes: Some(u32::from_be_bytes([a, b, c, d]) as usize)
                    .filter(|bytes| (1..=MAX_BYTES).contains(bytes))?,
                iterations: u32::from_be_bytes([e, f, g, h]),
            })
        };
        Ok(read().ok_or("the client is not this version of `ignis rdma`")?)
    }
}
