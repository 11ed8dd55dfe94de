#![forbid(unsafe_code)]

use crate::provider::{Target, Verb};
use crate::{Buffers, Capabilities, Error, ErrorKind, Operation, QueuePairOptions, RemoteRegion, Result};

/// A request for [`QueuePair::post`](crate::QueuePair::post), with its options.
#[derive(Debug)]
#[must_use = "nothing happens until it is posted"]
pub struct Request<'a> {
    pub(crate) verb: Verb,
    pub(crate) buffers: Buffers,
    pub(crate) inline: Option<&'a [u8]>,
    remote_size: u64,
    pub(crate) id: u64,
    pub(crate) immediate: Option<u32>,
    pub(crate) signalled: bool,
    pub(crate) fenced: bool,
}

fn target(remote: RemoteRegion) -> Target {
    Target { address: remote.address(), token: remote.token() }
}

impl<'a> Request<'a> {
    fn new(verb: Verb, buffers: Buffers, remote_size: u64) -> Self {
        let (inline, immediate) = (None, None);
        Self { verb, buffers, inline, remote_size, id: 0, immediate, signalled: true, fenced: false }
    }

    /// Sends a message into the peer's next receive.
    pub fn send(from: impl Into<Buffers>) -> Self {
        Self::new(Verb::Send, from.into(), u64::MAX)
    }

    /// Sends a few unregistered bytes, which are copied during the post.
    pub fn send_inline(bytes: &'a [u8]) -> Self {
        Self { inline: Some(bytes), ..Self::send(Buffers::new()) }
    }

    /// Writes to the start of `to`. The peer gets no completion, but sees the bytes once a later send arrives.
    pub fn write(from: impl Into<Buffers>, to: RemoteRegion) -> Self {
        Self::new(Verb::Write(target(to)), from.into(), to.size())
    }

    /// Writes a few unregistered bytes, which are copied during the post.
    pub fn write_inline(bytes: &'a [u8], to: RemoteRegion) -> Self {
        Self { inline: Some(bytes), ..Self::write(Buffers::new(), to) }
    }

    /// Fills `into` from the start of `from`.
    pub fn read(into: impl Into<Buffers>, from: RemoteRegion) -> Self {
        Self::new(Verb::Read(target(from)), into.into(), from.size())
    }

    /// Adds to the aligned `u64` at the start of `at`, and puts its old value in the 8 bytes of `old`.
    /// Needs [`atomics`](Capabilities::atomics).
    pub fn fetch_add(old: impl Into<Buffers>, at: RemoteRegion, add: u64) -> Self {
        Self::new(Verb::FetchAdd { target: target(at), add }, old.into(), at.size())
    }

    /// Like [`fetch_add`](Self::fetch_add), but stores `new` if the value is `expected`.
    pub fn compare_swap(old: impl Into<Buffers>, at: RemoteRegion, expected: u64, new: u64) -> Self {
        Self::new(Verb::CompareSwap { target: target(at), expected, new }, old.into(), at.size())
    }

    /// Sets the number that the request's completion will carry. The default is 0.
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Makes a write use up one of the peer's receives, whose completion carries `value`.
    /// Needs [`write_with_immediate`](Capabilities::write_with_immediate).
    pub fn immediate(self, value: u32) -> Self {
        Self { immediate: Some(value), ..self }
    }

    /// Gives a completion only on failure. After success, its buffers wait in
    /// [`reclaim`](crate::QueuePair::reclaim) once a later request has completed.
    pub fn unsignalled(self) -> Self {
        Self { signalled: false, ..self }
    }

    /// Starts only when earlier reads and atomics have finished.
    pub fn fenced(self) -> Self {
        Self { fenced: true, ..self }
    }

    pub(crate) fn operation(&self) -> Operation {
        match self.verb {
            Verb::Send => Operation::Send,
            Verb::Write(_) => Operation::Write,
            Verb::Read(_) => Operation::Read,
            Verb::FetchAdd { .. } => Operation::FetchAdd,
            Verb::CompareSwap { .. } => Operation::CompareSwap,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.inline.map_or_else(|| self.buffers.total_len(), <[u8]>::len)
    }

    /// Checks what is particular to each operation.
    pub(crate) fn check(&self, options: &QueuePairOptions, limits: &Capabilities) -> Result<()> {
        let (len, entries) = (self.len(), self.buffers.sges().count());
        let unsupported =
            |what| Err(Error::new(ErrorKind::Unsupported, format!("the adapter has no {what}")));
        let invalid = |message: String| Err(Error::invalid(message));
        match self.verb {
            Verb::Write(_) if self.immediate.is_some() && !limits.write_with_immediate => {
                unsupported("write with immediate; follow the write with a send")
            }
            Verb::FetchAdd { .. } | Verb::CompareSwap { .. } if !limits.atomics => unsupported("atomics"),
            _ if self.immediate.is_some() && self.operation() != Operation::Write => {
                invalid("only a write can carry an immediate value".into())
            }
            _ if len as u64 > self.remote_size => {
                invalid(format!("{len} bytes do not fit in a remote region of {}", self.remote_size))
            }
            _ if self.inline.is_some() && len > options.inline_bytes => invalid(format!(
                "{len} bytes are more than the {} that this queue pair takes inline; post a buffer",
                options.inline_bytes
            )),
            Verb::Send | Verb::Write(_) => Ok(()),
            _ if options.read_limit == 0 => invalid("this queue pair's read_limit is 0".into()),
            Verb::Read(_) if entries > limits.max_read_sge => invalid(format!(
                "a read on this adapter takes {} buffers, not {entries}",
                limits.max_read_sge
            )),
            Verb::FetchAdd { target, .. } | Verb::CompareSwap { target, .. }
                if (len, entries, target.address % 8) != (8, 1, 0) =>
            {
                invalid(
                    "an atomic needs one buffer of 8 bytes, and a remote address that is a multiple of 8"
                        .into(),
                )
            }
            _ => Ok(()),
        }
    }
}
