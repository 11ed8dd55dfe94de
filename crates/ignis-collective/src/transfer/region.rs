//! A registered region: who is using which of its bytes, and how they are made to stop.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use ignis_rdma::ForeignRegion;
use serde::{Deserialize, Serialize};

use super::claims::Claims;
use super::completion::Completion;
use super::gate::{CLOSED, Gate};
use super::mailbox::Mailbox;
use super::pieces::{Piece, Pieces, overlap};
use super::place::Place;
use super::wire::{Lease, Message, Refusal};
use crate::base::lock;
use crate::{Error, ErrorKind, Result};

/// How long a peer has to say that its adapter keeps off a range. Its queue pair is then closed.
const RECALL_WITHIN: Duration = Duration::from_millis(500);
/// A peer that has left this many recalls unanswered loses its session, since they take memory.
const MOST_RECALLS: u32 = 1 << 16;

/// What the holders of a region's ticket may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Access {
    /// Nothing. The region is only this process's end of its own transfers.
    Local,
    /// They may read.
    Read,
    /// They may write.
    Write,
    /// They may read and write.
    ReadWrite,
}

impl Access {
    pub(crate) fn allows(self, writes: bool) -> bool {
        self == Self::ReadWrite || self == if writes { Self::Write } else { Self::Read }
    }
}

pub(crate) struct RegionState {
    pub id: u64,
    pub place: Place,
    pub access: Access,
    pub(super) gate: Gate,
    /// Its registration with the agent's adapter, or why it has none.
    pub(super) registration: Result<ForeignRegion, String>,
    state: Mutex<State>,
    changed: Condvar,
    /// Held for reading by each copy, so that taking it for writing waits for the copies that have begun.
    copying: RwLock<()>,
}

#[derive(Default)]
struct State {
    is_revoked: bool,
    /// The epoch of the latest claim.
    epoch: u64,
    claims: Claims,
    /// By their addresses.
    uses: BTreeMap<usize, Arc<Footprint>>,
    /// By their sessions and handles.
    holders: BTreeMap<HolderId, Holder>,
    /// The sessions whose peers have been given a handle to its memory.
    importers: BTreeMap<u32, Arc<Mailbox>>,
    waiters: usize,
}

pub(super) type HolderId = (u32, u64);

/// A peer that has opened the region's ticket.
struct Holder {
    mailbox: Arc<Mailbox>,
    lease: Option<LeaseKind>,
    /// The epoch of the last recall that it has answered, and how many have been sent since.
    answered: u64,
    recalls: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LeaseKind {
    /// Its holder only reads, and sees from the gate that a recall is on its way.
    Pulling,
    /// Its holder's adapter reaches the memory until it has answered a recall.
    Posting,
}

struct Footprint {
    pieces: Pieces,
    writes: bool,
    /// The code of a [`Refusal`], once a peer's transfer must stop.
    refusal: AtomicU8,
    /// Only a transfer of this process's has one.
    completion: Option<Arc<Completion>>,
}

/// A transfer's right to touch its pieces of a region.
pub(super) struct Use {
    pub region: Arc<RegionState>,
    footprint: Arc<Footprint>,
}

impl Use {
    pub fn pieces(&self) -> &Pieces {
        &self.footprint.pieces
    }

    /// Lets the caller touch the pieces for as long as it keeps the result, which is for one step.
    pub fn enter(&self) -> Result<RwLockReadGuard<'_, ()>, Refusal> {
        let guard = self.region.copying.read().unwrap_or_else(PoisonError::into_inner);
        Refusal::from_repr(self.footprint.refusal.load(Acquire)).map_or(Ok(guard), Err)
    }

    /// Makes what an adapter has written to GPU memory visible to work that is queued from now on.
    pub fn publish(&self) -> Result<(), Refusal> {
        // SAFETY: the guard delays the region's revocation.
        self.enter().and_then(|_guard| unsafe { self.region.publish() }.map_err(|_| Refusal::Failed))
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        self.region.change(|state| drop(state.uses.remove(&Arc::as_ptr(&self.footprint).addr())));
    }
}

/// A range that transfers keep off until this is dropped.
pub struct Claim {
    region: Arc<RegionState>,
    range: Range<usize>,
    is_exclusive: bool,
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.region.gate.gates.generation.is_inherited() {
            self.region.change(|state| state.claims.remove(&self.range, self.is_exclusive));
        }
    }
}

impl RegionState {
    pub(super) fn new(
        (id, access): (u64, Access),
        place: Place,
        gate: Gate,
        registration: Result<ForeignRegion, String>,
    ) -> Self {
        let state = State { epoch: gate.gates.next_epoch(), ..State::default() };
        gate.set(state.epoch);
        let (changed, copying) = Default::default();
        Self { id, place, access, gate, registration, state: Mutex::new(state), changed, copying }
    }

    pub fn size(&self) -> usize {
        self.place.size
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        if state.waiters > 0 {
            self.changed.notify_all();
        }
    }

    /// # Safety
    /// The region is not revoked meanwhile.
    unsafe fn publish(&self) -> Result<()> {
        // SAFETY: the caller keeps the region from being revoked.
        let allocation = unsafe { self.place.allocation() }.filter(|_| self.registration.is_ok());
        Ok(allocation.map_or(Ok(()), |memory| memory.flush_rdma_writes())?)
    }

    /// Begins a transfer, which is this process's own if it has a `completion`.
    pub(super) fn begin(
        self: &Arc<Self>,
        pieces: Pieces,
        writes: bool,
        completion: Option<Arc<Completion>>,
    ) -> Result<Use, Refusal> {
        let mut state = lock(&self.state);
        if state.is_revoked {
            return Err(Refusal::Revoked);
        } else if writes && !self.place.is_writable {
            return Err(Refusal::AccessDenied);
        } else if state.claims.barred.forbids(pieces.list().iter().map(Piece::local_range), writes) {
            return Err(Refusal::InUse);
        }
        let footprint = Arc::new(Footprint { pieces, writes, refusal: AtomicU8::new(0), completion });
        state.uses.insert(Arc::as_ptr(&footprint).addr(), Arc::clone(&footprint));
        Ok(Use { region: Arc::clone(self), footprint })
    }

    /// Gives a peer a new lease in place of its last. `answer` is called before any recall can follow, and while the
    /// region cannot be revoked.
    pub(super) fn open(
        &self,
        (mailbox, handle): (&Arc<Mailbox>, u64),
        kind: Option<LeaseKind>,
        answer: impl FnOnce(Result<Option<Lease>, Refusal>),
    ) {
        self.change(|state| {
            if state.is_revoked {
                return answer(Err(Refusal::Revoked));
            }
            let holder =
                Holder { mailbox: Arc::clone(mailbox), lease: kind, answered: state.epoch, recalls: 0 };
            state.holders.insert((mailbox.port.port, handle), holder);
            answer(Ok(kind.map(|_| Lease { epoch: state.epoch, barred: state.claims.barred.clone() })));
        });
    }

    /// A peer keeps off what was claimed up to `epoch`. With `None` it has given up its lease.
    pub(super) fn release(&self, id: HolderId, epoch: Option<u64>) {
        self.change(|state| match (state.holders.get_mut(&id), epoch) {
            (Some(holder), Some(epoch)) => (holder.answered, holder.recalls) = (epoch, 0),
            (Some(holder), None) => holder.lease = None,
            (None, _) => {}
        });
    }

    pub(super) fn close(&self, id: HolderId) {
        self.change(|state| drop(state.holders.remove(&id)));
    }

    /// Has the peer of a session told when to unmap the region.
    pub(super) fn add_importer(&self, mailbox: &Arc<Mailbox>) {
        self.change(|state| {
            state.importers.retain(|_, known| !known.has_ended());
            state.importers.insert(mailbox.port.port, Arc::clone(mailbox));
        });
    }

    /// Keeps transfers from writing `range`, and from reading it too if the claim `is_exclusive`. Those of peers that
    /// are under way fail.
    pub fn claim(self: &Arc<Self>, range: Range<usize>, is_exclusive: bool) -> Result<Claim> {
        let mut state = lock(&self.state);
        let conflicts = |it: &&Arc<Footprint>| {
            (is_exclusive || it.writes)
                && it.pieces.list().iter().any(|it| overlap(&it.local_range(), &range))
        };
        let in_use = |why| Error::new(ErrorKind::InUse, format!("some of bytes {range:?} are {why}"));
        if state.is_revoked {
            return Err(Error::new(ErrorKind::Revoked, "the region has been revoked"));
        } else if state.claims.barred.forbids([range.clone()].into_iter(), is_exclusive) {
            return Err(in_use("taken back or viewed already; expose them first"));
        } else if state.uses.values().filter(|it| it.completion.is_some()).any(|it| conflicts(&it)) {
            return Err(in_use("in a transfer of this agent's; wait for it first"));
        }
        state.uses.values().filter(conflicts).for_each(|it| it.refusal.store(Refusal::InUse as u8, Release));
        state.claims.add(range.clone(), is_exclusive);
        let epoch = self.gate.gates.next_epoch();
        state.epoch = epoch;
        if is_exclusive {
            self.gate.set(epoch);
        }
        let matters = |lease| is_exclusive || lease == LeaseKind::Posting && self.access.allows(true);
        let mut is_awaited = false;
        for (&(_, handle), holder) in state.holders.iter_mut().filter(|it| it.1.lease.is_some_and(matters)) {
            (holder.recalls, is_awaited) = (holder.recalls + 1, true);
            match holder.recalls {
                ..MOST_RECALLS => holder.mailbox.send(&Message::Recall {
                    handle,
                    epoch,
                    range: range.clone(),
                    is_exclusive,
                }),
                _ => holder.mailbox.end(Error::new(ErrorKind::PeerLost, "it does not answer")),
            }
        }
        let stopped = self.stop_peers(state, is_awaited.then_some(epoch));
        let claim = Claim { region: Arc::clone(self), range, is_exclusive };
        stopped?;
        let state = lock(&self.state);
        // SAFETY: the lock keeps the region from being revoked.
        let published = if state.is_revoked { Ok(()) } else { unsafe { self.publish() } };
        drop(state);
        published.map(|()| claim)
    }

    /// Returns once no copy that was refused is still running, and every adapter obeys the recall of `epoch`.
    fn stop_peers(&self, mut state: MutexGuard<'_, State>, epoch: Option<u64>) -> Result<()> {
        let is_late = |holder: &Holder| {
            holder.lease == Some(LeaseKind::Posting) && epoch.is_some_and(|epoch| holder.answered < epoch)
        };
        state.waiters += 1;
        let waited =
            self.changed.wait_timeout_while(state, RECALL_WITHIN, |it| it.holders.values().any(is_late));
        let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
        state.waiters -= 1;
        let late = state.holders.iter().filter(|(_, holder)| is_late(holder));
        let late: Vec<_> = late.map(|(&id, holder)| (id, Arc::clone(&holder.mailbox))).collect();
        drop(state);
        for (id, mailbox) in late {
            mailbox.replace_queue_pair(None)?;
            // A peer with a new lease has learnt of the claim with it.
            self.change(|state| {
                if let Some(holder) = state.holders.get_mut(&id).filter(|holder| is_late(holder)) {
                    holder.lease = None;
                }
            });
        }
        drop(self.copying.write());
        Ok(())
    }

    /// Ends every use of the memory. After a failure an adapter may still reach it, so it must be leaked.
    pub(super) fn revoke(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if !std::mem::replace(&mut state.is_revoked, true) {
            self.gate.set(CLOSED);
            state.holders.iter().for_each(|(&(_, handle), it)| it.mailbox.send(&Message::Revoked { handle }));
        }
        let (own, others): (Vec<_>, Vec<_>) = state.uses.values().partition(|it| it.completion.is_some());
        others.into_iter().for_each(|it| it.refusal.store(Refusal::Revoked as u8, Release));
        let own: Vec<_> = own.into_iter().filter_map(|it| it.completion.clone()).collect();
        self.stop_peers(state, Some(u64::MAX))?;
        own.iter().for_each(|completion| completion.cancel());
        // This may be the worker's own thread, so it keeps making passes itself.
        own.iter().for_each(|completion| while completion.wait(Duration::from_millis(10)).is_none() {});
        let importers = std::mem::take(&mut lock(&self.state).importers);
        importers.values().for_each(|mailbox| mailbox.send(&Message::Unmap { region: self.id }));
        let closed = self.registration.as_ref().map_or(Ok(()), ForeignRegion::close);
        closed.map_err(|error| Error::new(ErrorKind::System, format!("cannot revoke the region: {error}")))
    }
}
