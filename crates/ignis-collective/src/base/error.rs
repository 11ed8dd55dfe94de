use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use super::naming::{Location, Naming, mentions};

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
    /// The agent at the other end of a transfer has closed, died or fallen silent.
    PeerLost,
    /// The bytes are not a ticket, or not one that its agent has given out.
    InvalidTicket,
    /// The ticket's region has been revoked.
    Revoked,
    /// A piece or a range does not lie inside its region.
    OutOfBounds,
    /// The ticket lacks the right for this transfer, or the memory cannot be written.
    AccessDenied,
    /// Some of the bytes are taken back, viewed, or in a transfer of this process's.
    InUse,
    /// The transfer or the receive was cancelled, or the call was withdrawn when its communicator closed.
    Cancelled,
}

impl ErrorKind {
    const ALL: [Self; 17] = {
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
            PeerLost,
            InvalidTicket,
            Revoked,
            OutOfBounds,
            AccessDenied,
            InUse,
            Cancelled,
        ]
    };
}

/// What failed, on which ranks, and what to try. A failed communicator repeats its first error.
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    report: WireError,
    /// The communicator whose numbers the report uses, with its id if it has one yet. It is set once.
    group: Option<(Naming, Option<String>)>,
    global_ranks: Vec<usize>,
    source: Option<Arc<io::Error>>,
}

/// The most ranks that a message lists.
const SHOWN: usize = 8;

impl Error {
    #[doc(hidden)]
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::about(kind, [], message)
    }

    /// The message calls each rank "rank N", with its number in the communicator. [`Self::in_group`] relies on that.
    #[cold]
    pub(crate) fn about(
        kind: ErrorKind,
        ranks: impl IntoIterator<Item = usize>,
        message: impl Into<String>,
    ) -> Self {
        let (kind, message, ranks) = (kind as u8, message.into(), ranks.into_iter().collect());
        WireError { kind, message, ranks, locations: Vec::new(), quote: String::new() }.into()
    }

    #[cold]
    pub(crate) fn system(attempt: impl fmt::Display, source: io::Error) -> Self {
        let error = Self::new(
            ErrorKind::System,
            format!("cannot {attempt}: {}", ignis_os::limits::describe(&source)),
        );
        error.changed(|details| details.source = Some(Arc::new(source)))
    }

    fn changed(mut self, change: impl FnOnce(&mut Details)) -> Self {
        change(Arc::make_mut(&mut self.0));
        self
    }

    /// A local error, as the other ranks should hear of it.
    pub(crate) fn on_rank(&self, rank: usize) -> Self {
        let error = Self::about(self.kind(), [rank], format!("rank {rank}: {}", self.0.report.message));
        error.changed(|details| details.source.clone_from(&self.0.source))
    }

    /// Ends the message with another communicator's error, whose rank numbers stay as they are.
    pub(crate) fn quoting(self, other: &Self) -> Self {
        self.changed(|details| details.report.quote = other.to_string())
    }

    /// Adds the host and the process of each rank that the error is about or mentions, as far as `locate` knows them.
    #[cold]
    pub(crate) fn located(self, locate: impl Fn(usize) -> Option<Location>) -> Self {
        if self.0.group.is_some() {
            return self;
        }
        self.changed(|Details { report: WireError { message, ranks, locations, .. }, .. }| {
            for rank in ranks.iter().copied().chain(mentions(message).map(|(rank, _)| rank)) {
                if locations.len() < SHOWN && locations.iter().all(|(known, _)| *known != rank) {
                    locations.extend(locate(rank).map(|location| (rank, location)));
                }
            }
        })
    }

    /// Says which communicator the rank numbers belong to, unless the error says so already.
    #[cold]
    pub(crate) fn in_group(self, naming: &Naming, id: Option<String>) -> Self {
        if self.0.group.is_some() {
            return self;
        }
        self.changed(|details| {
            details.global_ranks =
                details.report.ranks.iter().map(|&rank| naming.global_rank(rank)).collect();
            details.group = Some((naming.clone(), id));
        })
    }

    /// As [`Self::in_group`], in place of the communicator that the error has named so far.
    pub(crate) fn moved_to_group(self, naming: &Naming, id: Option<String>) -> Self {
        self.changed(|details| details.group = None).in_group(naming, id)
    }

    /// Whether one is a clone of the other.
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        ErrorKind::ALL.get(usize::from(self.0.report.kind)).copied().unwrap_or(ErrorKind::System)
    }

    /// The ranks that were lost, were late or disagreed, as the communicator numbers them. Empty when the cause is local.
    pub fn ranks(&self) -> &[usize] {
        &self.0.report.ranks
    }

    /// The same [`ranks`](Self::ranks) in the same order, as the whole job numbers them. The two differ in a
    /// communicator that was made by a split or a shrink.
    pub fn global_ranks(&self) -> &[usize] {
        &self.0.global_ranks
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let WireError { message, locations, quote, .. } = &self.0.report;
        let (naming, id) = self.0.group.clone().unwrap_or_default();
        if let Some(name) = &naming.name {
            write!(formatter, "in group {name:?}{}: ", id.map(|id| format!(" ({id})")).unwrap_or_default())?;
        }
        let is_renumbered = naming.global_ranks.iter().enumerate().any(|(rank, &global)| rank != global);
        let mut written = 0;
        for (rank, end) in mentions(message).filter(|_| is_renumbered) {
            let global = naming.global_ranks.get(rank);
            let note = global.map_or("not in the group".into(), |global| format!("global rank {global}"));
            write!(formatter, "{} ({note})", &message[written..end])?;
            written = end;
        }
        write!(formatter, "{}{quote}", &message[written..])?;
        let place = |(rank, location): &(usize, Location)| {
            let scope = if is_renumbered && *rank < naming.global_ranks.len() { "global " } else { "" };
            format!("{scope}rank {}: {location}", naming.global_rank(*rank))
        };
        let places: Vec<_> = locations.iter().filter(|_| quote.is_empty()).map(place).collect();
        if places.is_empty() { Ok(()) } else { write!(formatter, " [{}]", places.join("; ")) }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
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
    locations: Vec<(usize, Location)>,
    /// Text that follows the message.
    quote: String,
}

impl From<&Error> for WireError {
    fn from(error: &Error) -> Self {
        const LONGEST: usize = 8000;
        let mut report = error.0.report.clone();
        report.message = report.message.chars().take(LONGEST).collect();
        report
    }
}

impl From<WireError> for Error {
    fn from(report: WireError) -> Self {
        Self(Arc::new(Details { global_ranks: report.ranks.clone(), report, group: None, source: None }))
    }
}

/// Joins the first few items with commas, and counts the rest.
pub(crate) fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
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

    #[test]
    fn an_error_is_renumbered_once_and_travels_without_it() {
        let naming = Naming::default().of_part(Some("tp"), [7, 12].into_iter());
        let locate = |rank| Some(Location { host: "a\n".into(), process: 40 + rank as u32 });
        let plain = Error::about(ErrorKind::RankLost, [1], "rank 1 died: rank 0 saw it, of 2 ranks");
        let named = plain.located(locate).in_group(&naming, None).in_group(&Naming::default(), None);
        assert_eq!((named.ranks(), named.global_ranks()), (&[1][..], &[12][..]));
        assert_eq!(
            named.to_string(),
            "in group \"tp\": rank 1 (global rank 12) died: rank 0 (global rank 7) saw it, of 2 ranks \
             [global rank 12: process 41 on a?; global rank 7: process 40 on a?]"
        );
        assert!(Error::from(WireError::from(&named)).to_string().starts_with("rank 1 died: rank 0 saw it"));
    }
}
