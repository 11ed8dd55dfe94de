//! This build and this machine.

use std::env::consts::{ARCH, OS};

use ignis::raw::InstructionSet;
use ignis_os::{cpu, process};
use serde_json::json;

use super::Facts;

pub fn facts() -> Facts {
    vec![
        ("ignis_version", json!(env!("CARGO_PKG_VERSION"))),
        ("name", json!(process::host_name())),
        ("system", json!(format!("{OS} {ARCH}"))),
        ("processors", json!(process::allowed_processors().len())),
        ("kernels", json!(format!("{:?}", InstructionSet::best()).to_lowercase())),
        ("private_cache_bytes", json!(cpu::caches().private)),
        ("shared_cache_bytes", json!(cpu::caches().shared)),
    ]
}
