//! An agent: how it starts, and the checks on what its user asks of it.

#![forbid(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use ignis_os::process::host_hint;

use super::catalog::Catalog;
use super::completion::Completion;
use super::initiator::TransferState;
use super::notes::Notes;
use super::peers::Peers;
use super::pieces::{Misfit, Piece, Pieces};
use super::place::Place;
use super::rdma::Rdma;
use super::region::{Access, RegionState};
use super::remote::RemoteState;
use super::ticket::{Contact, Ticket};
use super::wire::{Profile, Refusal};
use super::worker::Worker;
use super::{LONGEST_NOTE, MOST_PIECES};
use crate::base::log::log;
use crate::base::settings::{Settings, unreadable};
use crate::base::{lock, random};
use crate::endpoint::{InterfaceOptions, Port};
use crate::model::call::invalid;
use crate::net::{Binding, Exposure, Key};
use crate::transport::{self, OneSided};
use crate::{Error, ErrorKind, Result};

pub(super) const LONGEST_NAME: usize = 255;
/// Transports size their buffers as for a job of this many ranks.
const USUAL_PEERS: usize = 16;

pub(crate) struct AgentState {
    pub(super) catalog: Arc<Catalog>,
    pub(super) contact: Arc<Contact>,
    pub(super) settings: Settings,
    pub(super) worker: Arc<Worker>,
    pub(super) peers: Mutex<Peers>,
    /// Numbers regions, handles and transfers.
    count: AtomicU64,
}

/// A transfer, as the user gives it.
pub(crate) struct Operation<'a> {
    pub writes: bool,
    pub pieces: Option<&'a [Piece]>,
    pub note: Option<&'a [u8]>,
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::InvalidUsage, "the agent has been closed")
}

/// A port on a new interface.
pub(super) fn reserve_port(settings: &Settings, binding: Option<Binding>, key: Key) -> Result<Port> {
    let is_local = transport::required(settings)?.is_none_or(|it| it.needs_shared_memory());
    let agent = Some(u128::from_le_bytes(random()));
    let options = InterfaceOptions { thread: 0, is_local, binding, is_encrypted: settings.encrypt, agent };
    // Requests and notes go over TCP even where the bytes go over RDMA.
    let for_links = if is_local { settings.clone() } else { settings.with("IGNIS_TRANSPORT", "tcp") };
    Port::reserve(options, &for_links, USUAL_PEERS, key)
}

impl AgentState {
    pub fn new(name: &str, settings: Settings) -> Result<Arc<Self>> {
        if name.len() > LONGEST_NAME {
            return Err(invalid(format!(
                "an agent's name has at most {LONGEST_NAME} bytes, not {}",
                name.len()
            )));
        }
        let required = transport::required(&settings)?;
        let binding = match &settings.interface {
            _ if required.is_some_and(|it| it.needs_shared_memory()) => None,
            Some(interface) => Some(Binding::requested(interface)?),
            None => Some(Binding::everywhere(&[])?),
        };
        let one_sided =
            OneSided::open(&settings, binding.as_ref().map_or(&[], |binding| &binding.advertised))?;
        let rdma = match one_sided.map(|it| (it.is_required, Rdma::new(it))) {
            Some((true, Err(error))) => return Err(unreadable("IGNIS_TRANSPORT", "rdma", error)),
            Some((_, rdma)) => {
                rdma.inspect_err(|it| log!(WARN, "using TCP between hosts, because RDMA failed: {it}")).ok()
            }
            None => None,
        };
        let exposure = Exposure::read(&settings)?;
        let (key, host) =
            (random(), host_hint().map_err(|error| Error::system("identify this host", error))?);
        let port = reserve_port(&settings, binding.map(|binding| binding.exposed(exposure)), Key::new(&key))?;
        let profile = Profile {
            name: name.into(),
            host: blake3::hash(host.as_bytes()).as_bytes().as_chunks().0[0],
            peer_timeout: settings.peer_timeout,
            encrypts: settings.encrypt,
            has_rdma: rdma.is_some(),
        };
        let agent = Arc::new(Self {
            catalog: Arc::new(Catalog::new(rdma.map(Arc::new))?),
            contact: Arc::new(Contact { address: port.address().clone(), port: port.number, key, profile }),
            settings,
            worker: Worker::start().map_err(|error| Error::system("start the agent's thread", error))?,
            peers: Mutex::default(),
            count: AtomicU64::new(1),
        });
        crate::runtime::say_goodbye_at_exit();
        port.listen(Box::new(Arc::downgrade(&agent)));
        lock(&agent.peers).port = Some(port);
        Ok(agent)
    }

    pub fn name(&self) -> &str {
        &self.contact.profile.name
    }

    pub fn notes(&self) -> &Notes {
        &self.catalog.notes
    }

    /// Whether this is a forked child, which has none of the agent's threads, and shares its memory with the parent.
    pub fn is_inherited(&self) -> bool {
        self.catalog.gates.generation.is_inherited()
    }

    pub fn check_process(&self) -> Result<()> {
        let message = "a forked child cannot use its parent's agent; make one after the fork";
        if self.is_inherited() { Err(Error::new(ErrorKind::InvalidUsage, message)) } else { Ok(()) }
    }

    fn next_number(&self) -> u64 {
        self.count.fetch_add(1, Relaxed)
    }

    pub fn register(&self, place: Place, access: Access) -> Result<Arc<RegionState>> {
        self.check_process()?;
        lock(&self.peers).port.as_ref().ok_or_else(closed)?;
        self.catalog.register(self.next_number(), place, access)
    }

    pub fn ticket(&self, region: &RegionState) -> Vec<u8> {
        let (grant, secret) = self.catalog.grant(region);
        Ticket { contact: Arc::clone(&self.contact), grant, secret }.to_bytes()
    }

    pub fn revoke(&self, region: &RegionState) -> Result<()> {
        self.check_process()?;
        self.catalog.revoke(region)
    }

    /// Begins to open a ticket. The completion gives the path.
    pub fn open(self: &Arc<Self>, ticket: &[u8]) -> Result<(Arc<RemoteState>, Arc<Completion>)> {
        self.check_process()?;
        let ticket = Ticket::from_bytes(ticket)?;
        let attachment = self.attach(&ticket.contact)?;
        let remote = RemoteState::new(Arc::downgrade(self), ticket, self.next_number(), attachment);
        let session = remote.session()?;
        let completion = Completion::new(Arc::clone(&session), self.next_number());
        session.change(|initiator| initiator.open(Arc::clone(&remote), Arc::clone(&completion)));
        Ok((remote, completion))
    }

    pub fn start(
        &self,
        mine: &Arc<RegionState>,
        remote: &Arc<RemoteState>,
        operation: Operation<'_>,
    ) -> Result<Arc<Completion>> {
        self.check_process()?;
        let Operation { writes, pieces, note } = operation;
        if !Arc::ptr_eq(&mine.gate.gates, &self.catalog.gates) || !remote.belongs_to(self) {
            return Err(invalid(
                "the region or the remote region is another agent's; use one agent for both",
            ));
        } else if let Some(note) = note.filter(|note| note.len() > LONGEST_NOTE) {
            return Err(invalid(format!("a note has at most {LONGEST_NOTE} bytes, not {}", note.len())));
        } else if !remote.access().allows(writes) {
            let (verb, owner) = (if writes { "write" } else { "read" }, remote.owner());
            let message = format!(
                "the ticket gives no right to {verb}; have {owner} register the region with that access"
            );
            return Err(Error::new(ErrorKind::AccessDenied, message));
        }
        let (pieces, session) = (check(pieces, [mine.size(), remote.size()])?, remote.session()?);
        let completion = Completion::new(Arc::clone(&session), self.next_number());
        let usage =
            mine.begin(pieces, !writes, Some(Arc::clone(&completion))).map_err(|refusal| match refusal {
                Refusal::Revoked => {
                    Error::new(ErrorKind::Revoked, "this agent's own region has been revoked")
                }
                Refusal::AccessDenied => {
                    Error::new(ErrorKind::AccessDenied, "this agent's own region is read-only memory")
                }
                _ => Error::new(
                    ErrorKind::InUse,
                    "some of this agent's own bytes are taken back or viewed; expose them first",
                ),
            })?;
        let transfer = TransferState::new(
            Arc::clone(remote),
            Arc::clone(&completion),
            usage,
            writes,
            note.map(Vec::from),
        );
        session.change(|initiator| initiator.start(transfer));
        Ok(completion)
    }
}

fn check(pieces: Option<&[Piece]>, sizes @ [local, remote]: [usize; 2]) -> Result<Pieces> {
    let whole = [Piece::new(0, 0, remote)];
    let pieces = match pieces {
        Some(pieces) if pieces.len() > MOST_PIECES => {
            return Err(invalid(format!(
                "a transfer has at most {MOST_PIECES} pieces, not {}; split it",
                pieces.len()
            )));
        }
        Some(pieces) => pieces,
        None if local == remote => &whole,
        None => {
            let message = format!(
                "this agent's region has {local} bytes and the peer's {remote}; say which pieces to copy"
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
    };
    Pieces::new(pieces, sizes).map_err(|Misfit(index)| {
        let Piece { local: here, remote: there, len } = pieces[index];
        let message = format!(
            "piece {index} has {len} bytes at local offset {here} and remote offset {there}, but the regions have \
             {local} and {remote} bytes; offsets and lengths count bytes"
        );
        Error::new(ErrorKind::OutOfBounds, message)
    })
}
