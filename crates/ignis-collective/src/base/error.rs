use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
// A kind's position is its code on the wire, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument was refused before anything was sent. The communicator stays usable if every rank's was.
    InvalidArgument,
    /// A builder option or an environment variable cannot be used.
    InvalidSetting,
    /// The call is not possible now, such as in a forked child.
    InvalidUsage,
    /// Ranks made different calls, or differ in settings or version.
    Mismatch,
    /// A rank died, fell silent or left early.
    RankLost,
    /// A rank did not join, or did not make the call, in time.
    Timeout,
    /// A rank aborted the communicator.
    Aborted,
    /// A rank could not be reached, or the job's secret was refused.
    Connection,
    /// The system refused memory, a socket or a thread.
    System,
    /// Too few ranks could be reached for this side to go on after a shrink.
    NoMajority,
}

impl ErrorKind {
    const ALL: [Self; 10] = {
        use ErrorKind::*;
        [
            InvalidArgument,
            InvalidSetting,
            InvalidUsage,
            Mismatch,
            RankLost,
            Timeout,
            Aborted,
            Connection,
            System,
            NoMajority,
        ]
    };
}

/// What failed, on which ranks, and what to try. A failed communicator repeats its first error.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
    source: Option<io::Error>,
}

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::about(kind, [], message)
    }

    #[cold]
    pub(crate) fn about(
        kind: ErrorKind,
        ranks: impl IntoIterator<Item = usize>,
        message: impl Into<String>,
    ) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            ranks: ranks.into_iter().collect(),
            source: None,
        }))
    }

    #[cold]
    pub(crate) fn system(attempt: impl fmt::Display, source: io::Error) -> Self {
        let message = format!("cannot {attempt}: {source}");
        Self(Arc::new(Details { kind: ErrorKind::System, message, ranks: Vec::new(), source: Some(source) }))
    }

    /// A local error, as the other ranks should hear of it.
    pub(crate) fn on_rank(&self, rank: usize) -> Self {
        Self::about(self.kind(), [rank], format!("rank {rank}: {self}"))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks that were lost, were late or disagreed. Empty when the cause is local.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_ref().map(|source| source as _)
    }
}

impl From<ignis_memory::Error> for Error {
    fn from(error: ignis_memory::Error) -> Self {
        use ignis_memory::Error::*;
        let kind = match error {
            NoSuchDevice { .. } | WrongDevice { .. } | ForeignStream { .. } => ErrorKind::InvalidArgument,
            Capturing | Forked => ErrorKind::InvalidUsage,
            _ => ErrorKind::System,
        };
        Self::new(kind, error.to_string())
    }
}

/// An error as it travels between ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WireError {
    kind: u8,
    message: String,
    ranks: Vec<usize>,
}

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        const LONGEST: usize = 8000;
        let message = error.0.message.chars().take(LONGEST).collect();
        Self { kind: error.kind() as u8, message, ranks: error.ranks().to_vec() }
    }
}

impl From<WireError> for Error {
    fn from(fault: WireError) -> Self {
        let kind = ErrorKind::ALL.get(usize::from(fault.kind)).copied().unwrap_or(ErrorKind::System);
        Self::about(kind, fault.ranks, fault.message)
    }
}

/// Joins the first few items with commas, and counts the rest.
pub(crate) fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown: Vec<String> = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// "rank 2, rank 5", so that a search for one rank finds every message about it.
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    list(ranks.iter().map(|rank| format!("rank {rank}")))
}

/// The error for a peer whose bytes make no sense.
#[cold]
pub(crate) fn garbled(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it sent {what}"))
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    /// Only tests derive the trait, because on a public enum it would make strum part of the API.
    #[test]
    fn the_lists_hold_every_variant_in_order() {
        assert_eq!(ErrorKind::ALL, ErrorKind::VARIANTS);
    }
}
