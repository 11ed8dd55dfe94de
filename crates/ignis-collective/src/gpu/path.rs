#![forbid(unsafe_code)]

use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

/// How GPU data gets from one rank to another, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum DevicePath {
    /// The GPU reads memory of a rank in the same process.
    #[strum(serialize = "peer")]
    PeerAccess,
    /// The GPU reads another process's memory, mapped with the VMM calls.
    Vmm,
    /// The GPU reads another process's memory, opened with a legacy IPC handle.
    #[strum(serialize = "ipc")]
    LegacyIpc,
    /// Through pinned host memory, and whatever link the two ranks have.
    Staging,
}

impl FromStr for DevicePath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let all = [Self::PeerAccess, Self::Vmm, Self::LegacyIpc, Self::Staging];
        let found = all.into_iter().find(|path| text.trim().eq_ignore_ascii_case(&path.to_string()));
        found.ok_or_else(|| Error::new(ErrorKind::InvalidSetting, "use auto, peer, vmm, ipc or staging"))
    }
}

impl DevicePath {
    /// The path that `IGNIS_CUDA_PATH` forces, if any.
    pub(crate) fn forced(settings: &crate::base::settings::Settings) -> Result<Option<Self>> {
        settings.parse("IGNIS_CUDA_PATH", str::parse)
    }
}
