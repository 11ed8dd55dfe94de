//! `ignis.transfer`: one-sided reads and writes.
//!
//! Only Python's own threads release an array, since that takes the GIL. The library's threads never need it.

mod agent;
mod handle;
mod pieces;
mod region;

use ignis::transfer::{Access, LONGEST_NOTE, MOST_PEERS, MOST_PIECES, MOST_REGIONS, MOST_WAITING_NOTES};
use pyo3::prelude::*;

use crate::error::invalid;

const ACCESSES: [(&str, Access); 4] = [
    ("read", Access::Read),
    ("write", Access::Write),
    ("read_write", Access::ReadWrite),
    ("local", Access::Local),
];

pub fn export(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<agent::Agent>()?;
    module.add_class::<handle::Transfer>()?;
    module.add_class::<region::Region>()?;
    module.add_class::<region::Claim>()?;
    // `ignis.rdma` has a class of the same name.
    module.add("TransferRemoteRegion", module.py().get_type::<agent::RemoteRegion>())?;
    module.add("MOST_PIECES", MOST_PIECES)?;
    module.add("LONGEST_NOTE", LONGEST_NOTE)?;
    module.add("MOST_WAITING_NOTES", MOST_WAITING_NOTES)?;
    module.add("MOST_PEERS", MOST_PEERS)?;
    module.add("MOST_REGIONS", MOST_REGIONS)
}

/// Letter case and what stands between the words do not count.
fn parse_access(text: &str) -> PyResult<Access> {
    let plain =
        |text: &str| text.to_lowercase().replace(|it: char| it.is_whitespace() || "_-/".contains(it), "");
    let found = ACCESSES.into_iter().find(|(name, _)| plain(name) == plain(text));
    found.map(|(_, access)| access).ok_or_else(|| {
        invalid(format!("the access is {text:?}; use {}", ACCESSES.map(|(name, _)| name).join(", ")))
    })
}

fn name_of(access: Access) -> &'static str {
    ACCESSES.into_iter().find(|&(_, known)| known == access).expect("every access has a name").0
}
