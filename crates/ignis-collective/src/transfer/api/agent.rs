#![forbid(unsafe_code)]

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::{Memory, Region, Transfer};
use crate::base::settings::{LONGEST_WAIT, Settings};
use crate::transfer::agent::{AgentState, Operation, closed};
use crate::transfer::completion::Completion;
use crate::transfer::remote::RemoteState;
use crate::transfer::{Access, Notification, Path, Piece};
use crate::{Error, ErrorKind, Failed, Result};

/// A process's end of one-sided transfers. It has one TCP port and at most two threads, however many peers it has.
///
/// Clones are the same agent, and any thread may use it. It stays open until [`close`](Self::close), or until the
/// last clone, region, remote region and transfer of it has been dropped.
#[derive(Clone)]
pub struct Agent(Arc<Closer>);

struct Closer(Arc<AgentState>);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.close();
        if self.0.is_inherited() {
            std::mem::forget(Arc::clone(&self.0));
        }
    }
}

/// A peer's region, whose ticket this agent has opened.
#[derive(Clone)]
pub struct RemoteRegion {
    state: Arc<RemoteState>,
    opened: Arc<Completion>,
    _agent: Agent,
}

impl Agent {
    pub(crate) fn start(name: &str, settings: Settings) -> Result<Self> {
        AgentState::new(name, settings).map(|state| Self(Arc::new(Closer(state))))
    }

    pub(super) fn state(&self) -> &Arc<AgentState> {
        &self.0.0
    }

    /// The name that it was given, which may be empty.
    pub fn name(&self) -> &str {
        self.state().name()
    }

    /// Registers `memory` where it lies. The region owns it until it is revoked, and a refusal hands it back.
    pub fn register<M: Memory>(&self, memory: M, access: Access) -> Result<Region<M>, Failed<M>> {
        Region::new(self, memory, access)
    }

    /// Connects to a ticket's agent, unless this one has already, and has that check the ticket.
    pub fn open(&self, ticket: &[u8]) -> Result<RemoteRegion> {
        let (remote, opening) = self.start_open(ticket)?;
        opening.wait().map(|_| remote)
    }

    /// [`open`](Self::open), on any executor.
    pub async fn open_async(&self, ticket: &[u8]) -> Result<RemoteRegion> {
        let (remote, opening) = self.start_open(ticket)?;
        opening.await.map(|_| remote)
    }

    /// The remote region may be used once the transfer has succeeded.
    #[doc(hidden)]
    pub fn start_open(&self, ticket: &[u8]) -> Result<(RemoteRegion, Transfer)> {
        let (state, opened) = self.state().open(ticket)?;
        Ok((
            RemoteRegion { state, opened: Arc::clone(&opened), _agent: self.clone() },
            Transfer::new(self, opened, true),
        ))
    }

    /// Starts to copy `pieces` from `remote` to `mine`. With `None` it copies all, and the two must be of one size.
    ///
    /// The owner gets `notify`, if there is one, once every byte is here. Transfers with one owner take effect in the
    /// order in which they were started.
    pub fn read<M>(
        &self,
        mine: &Region<M>,
        remote: &RemoteRegion,
        pieces: Option<&[Piece]>,
        notify: Option<&[u8]>,
    ) -> Result<Transfer> {
        self.transfer(mine, remote, Operation { writes: false, pieces, note: notify })
    }

    /// As [`read`](Self::read), from `mine` to `remote`. When it has succeeded, the owner can see every byte.
    pub fn write<M>(
        &self,
        mine: &Region<M>,
        remote: &RemoteRegion,
        pieces: Option<&[Piece]>,
        notify: Option<&[u8]>,
    ) -> Result<Transfer> {
        self.transfer(mine, remote, Operation { writes: true, pieces, note: notify })
    }

    fn transfer<M>(
        &self,
        mine: &Region<M>,
        remote: &RemoteRegion,
        operation: Operation<'_>,
    ) -> Result<Transfer> {
        self.state()
            .start(mine.state(), &remote.state, operation)
            .map(|completion| Transfer::new(self, completion, false))
    }

    /// The oldest note that a peer has left. It fails with [`Timeout`](ErrorKind::Timeout) if none comes in time, and
    /// `None` waits without a limit.
    pub fn next_notification(&self, timeout: impl Into<Option<Duration>>) -> Result<Notification> {
        self.state().check_process()?;
        let limit = timeout.into().unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT);
        match self.state().notes().wait(Instant::now() + limit) {
            Poll::Ready(note) => note.ok_or_else(closed),
            Poll::Pending => {
                Err(Error::new(ErrorKind::Timeout, format!("no notification came within {limit:?}")))
            }
        }
    }

    /// [`next_notification`](Self::next_notification), on any executor. Dropping the future loses nothing.
    pub async fn notification(&self) -> Result<Notification> {
        self.state().check_process()?;
        poll_fn(|context| self.state().notes().poll(Some(context.waker()))).await.ok_or_else(closed)
    }

    /// Fails its own transfers and those of its peers, and stops listening. Its regions keep their memory, and notes
    /// that have come can still be taken.
    pub fn close(&self) {
        self.state().close();
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Agent").field(&self.name()).finish()
    }
}

impl RemoteRegion {
    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.state.size()
    }

    /// What its ticket allows.
    pub fn access(&self) -> Access {
        self.state.access()
    }

    /// The best path to it, as found when it was opened. A transfer's outcome is the path that it took, which also
    /// depends on its direction, its size and this agent's memory.
    pub fn path(&self) -> Path {
        *self.opened.outcome().and_then(|outcome| outcome.as_ref().ok()).expect("it has been opened")
    }

    /// Its agent's name, process and host, as errors give them.
    pub fn owner(&self) -> String {
        self.state.owner()
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "RemoteRegion({} bytes of {}, {:?})", self.size(), self.owner(), self.access())
    }
}
