//! An agent: its regions, its listening port, and its sessions.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak, mpsc};

use ignis_os::fork::Generation;
use ignis_os::process::host_hint;

use super::completion::Completion;
use super::gate::Gates;
use super::initiator::{Initiator, TransferState};
use super::mailbox::Mailbox;
use super::meeting::{Meeting, Member, describe};
use super::notes::Notes;
use super::owner::Owner;
use super::pieces::{Misfit, Piece, Pieces};
use super::place::Place;
use super::rdma::Rdma;
use super::region::{Access, RegionState};
use super::session::Session;
use super::ticket::{Contact, Ticket, proof_key};
use super::wire::{Grant, Introduction, Message, Profile, Refusal, Route};
use super::worker::Worker;
use super::{LONGEST_NOTE, MOST_PEERS, MOST_PIECES, MOST_REGIONS};
use crate::base::log::{self, log};
use crate::base::settings::{Settings, unreadable};
use crate::base::{lock, random};
use crate::endpoint::{Admission, InterfaceAddress, InterfaceOptions, Opening, Port, PortWaker};
use crate::model::call::invalid;
use crate::net::{Binding, Exposure, Key, encode};
use crate::transport::{self, OneSided};
use crate::{Error, ErrorKind, Result};

const LONGEST_NAME: usize = 255;
/// Transports size their buffers as for a job of this many ranks.
const USUAL_PEERS: usize = 16;

pub(crate) struct AgentState {
    pub(super) catalog: Arc<Catalog>,
    contact: Arc<Contact>,
    address: Arc<InterfaceAddress>,
    settings: Settings,
    worker: Arc<Worker>,
    peers: Mutex<Peers>,
    /// Numbers regions, handles and transfers.
    count: AtomicU64,
}

#[derive(Default)]
struct Peers {
    /// The listening port, until the agent is closed.
    port: Option<Port>,
    served: Vec<Arc<Session<Owner>>>,
    /// By the ids of their owners.
    used: BTreeMap<u128, Attachment>,
}

/// A session that stays open for as long as a remote region has a clone of this.
type Attachment = Arc<Arc<Session<Initiator>>>;

/// What an agent's sessions serve from.
pub(super) struct Catalog {
    /// Signs grants, so that a ticket is known to be genuine even after its region has gone.
    key: Key,
    regions: Mutex<BTreeMap<u64, Arc<RegionState>>>,
    pub notes: Notes,
    pub gates: Arc<Gates>,
    pub rdma: Option<Arc<Rdma>>,
}

/// A ticket that this agent has opened.
pub(crate) struct RemoteState {
    agent: Weak<AgentState>,
    generation: Generation,
    pub(super) ticket: Ticket,
    pub(super) handle: u64,
    attachment: Mutex<Attachment>,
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

impl Catalog {
    pub fn new(rdma: Option<Arc<Rdma>>) -> Result<Self> {
        let gates = Gates::new().map_err(|error| Error::system("make shared memory", error))?;
        Ok(Self {
            key: Key::new(&random::<32>()),
            regions: Mutex::default(),
            notes: Notes::default(),
            gates,
            rdma,
        })
    }

    pub fn register(&self, id: u64, place: Place, access: Access) -> Result<Arc<RegionState>> {
        if access.allows(true) && !place.is_writable {
            return Err(invalid("the memory is read-only, so peers can only be allowed to read it"));
        } else if lock(&self.regions).len() >= MOST_REGIONS {
            let message = format!(
                "an agent has at most {MOST_REGIONS} regions; revoke some, or register fewer and larger ones"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        let gate = self.gates.take().map_err(|error| Error::system("register a region", error))?;
        let rdma = self.rdma.as_ref().filter(|_| place.size > 0);
        // SAFETY: a region closes its registration when it is revoked.
        let registration = rdma
            .map(|rdma| rdma.rights(&place, access))
            .map(|(on, rights)| unsafe { place.register(on, rights) });
        match (&registration, rdma) {
            (Some(Err(why)), Some(rdma)) if rdma.is_required() => {
                return Err(unreadable("IGNIS_TRANSPORT", "rdma", why));
            }
            (Some(Err(why)), _) => log!(WARN, "a region will use TCP between hosts: {why}"),
            _ => {}
        }
        let region =
            Arc::new(RegionState::new((id, access), place, gate, registration.unwrap_or(Err(String::new()))));
        lock(&self.regions).insert(id, Arc::clone(&region));
        Ok(region)
    }

    /// What a ticket for `region` grants, and its secret.
    pub fn grant(&self, region: &RegionState) -> (Grant, [u8; 32]) {
        let grant = Grant { region: region.id, size: region.size(), access: region.access };
        (grant, self.key.sign(&grant))
    }

    /// The region of a grant, for the initiator with this id and handle.
    pub fn find(
        &self,
        grant: Grant,
        (id, handle): (u128, u64),
        proof: [u8; 32],
    ) -> Result<Arc<RegionState>, Refusal> {
        if !proof_key(&self.key.sign(&grant), id).verify(&handle, proof) {
            return Err(Refusal::InvalidTicket);
        }
        lock(&self.regions).get(&grant.region).cloned().ok_or(Refusal::Revoked)
    }

    pub fn revoke(&self, region: &RegionState) -> Result<()> {
        lock(&self.regions).remove(&region.id);
        region.revoke()
    }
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
        let options = InterfaceOptions {
            thread: 0,
            is_local: required.is_none_or(|it| it.needs_shared_memory()),
            binding: binding.map(|binding| binding.exposed(exposure)),
            is_encrypted: settings.encrypt,
            agent: Some(u128::from_le_bytes(random())),
        };
        // Requests and notes go over TCP even where the bytes go over RDMA.
        let for_links =
            if options.is_local { settings.clone() } else { settings.with("IGNIS_TRANSPORT", "tcp") };
        let (key, host) =
            (random(), host_hint().map_err(|error| Error::system("identify this host", error))?);
        let port = Port::reserve(options, &for_links, USUAL_PEERS, Key::new(&key))?;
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
            address: Arc::new(port.address().clone()),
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
        if ticket.contact.address.id == self.address.id {
            return Err(invalid(
                "the ticket is this agent's own; open it with another, which may be in this process",
            ));
        }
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
        if !Arc::ptr_eq(&mine.gate.gates, &self.catalog.gates) || !std::ptr::eq(remote.agent.as_ptr(), self) {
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

    fn route(&self, owner: &Contact) -> Result<Route> {
        let both = |is_local| self.address.has_transport(is_local) && owner.address.has_transport(is_local);
        let apart = |why: &str| {
            let message = format!(
                "cannot reach {}: {why}; use auto at both ends",
                describe(&owner.profile, &owner.address)
            );
            Err(Error::new(ErrorKind::InvalidSetting, message))
        };
        match &self.catalog.rdma {
            _ if both(true)
                && owner.profile.host == self.contact.profile.host
                && owner.address.is_visible() =>
            {
                Ok(Route::Local)
            }
            _ if !both(false) => {
                apart("one of the two has IGNIS_TRANSPORT=shm, and they cannot share memory")
            }
            Some(_) if owner.profile.has_rdma => Ok(Route::Rdma),
            Some(rdma) if rdma.is_required() => {
                apart("this agent has IGNIS_TRANSPORT=rdma, and that one has no adapter")
            }
            _ => Ok(Route::Tcp),
        }
    }

    /// The session with an owner, which is begun if there is none.
    fn attach(self: &Arc<Self>, owner: &Contact) -> Result<Attachment> {
        let Peers { port, used, .. } = &mut *lock(&self.peers);
        let port = port.as_ref().ok_or_else(closed)?;
        if let Some(known) = used.get(&owner.address.id).filter(|it| !it.mailbox.has_ended()) {
            return Ok(Arc::clone(known));
        }
        used.retain(|_, session| !session.has_finished());
        if used.len() >= MOST_PEERS {
            let message = format!(
                "an agent has the regions of at most {MOST_PEERS} peers open; drop some remote regions"
            );
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        let (route, gate) =
            (self.route(owner)?, self.catalog.gates.take().map_err(|it| Error::system("open a ticket", it))?);
        let rdma = self
            .catalog
            .rdma
            .clone()
            .filter(|_| route == Route::Rdma)
            .map(|it| (it, self.settings.peer_timeout));
        let introduction = encode(&Introduction { profile: self.contact.profile.clone(), route });
        let mut begun = None;
        port.connect(Key::new(&owner.key), introduction, |port| {
            let (own, peer) = (self.member(port.port), describe(&owner.profile, &owner.address));
            let other = Member {
                profile: &owner.profile,
                address: Arc::new(owner.address.clone()),
                port: owner.port,
            };
            let new = |mailbox| Initiator::new(mailbox, self.address.id, gate, rdma);
            let session = begun.insert(Session::new(&self.worker, port, peer, new));
            Meeting::open(&session.mailbox, Some(Arc::downgrade(self)), [own, other], route, &self.settings)
        });
        let attachment = Arc::new(begun.expect("the port has been opened"));
        used.insert(owner.address.id, Arc::clone(&attachment));
        Ok(attachment)
    }

    fn member(&self, port: u32) -> Member<'_> {
        Member { profile: &self.contact.profile, address: Arc::clone(&self.address), port }
    }

    pub(super) fn end_if_unused(&self, owner: u128, mailbox: &Mailbox) {
        let peers = lock(&self.peers);
        if peers.used.get(&owner).is_some_and(|attachment| Arc::strong_count(attachment) == 1) {
            mailbox.end(closed());
        }
    }

    /// Ends all sessions, and returns once their peers have been told.
    pub fn close(&self) {
        if self.is_inherited() {
            return;
        }
        let Peers { port, served, used } = std::mem::take(&mut *lock(&self.peers));
        let (cause, (sender, all_closed)) = (closed(), mpsc::channel());
        used.values().for_each(|session| session.close(&cause, sender.clone()));
        served.iter().for_each(|session| session.close(&cause, sender.clone()));
        self.catalog.notes.close();
        self.worker.stop();
        drop(sender);
        log::flush();
        if port.as_ref().is_some_and(|port| !port.lease().endpoint.is_this_thread()) {
            let _ = all_closed.recv();
        }
    }
}

impl Admission for Weak<AgentState> {
    fn admit(
        &self,
        port: PortWaker,
        (address, far): (Arc<InterfaceAddress>, u32),
        introduction: &[u8],
    ) -> Option<Opening> {
        let agent = self.upgrade()?;
        let Introduction { profile, route } = postcard::from_bytes(introduction).ok()?;
        let mut peers = lock(&agent.peers);
        peers.port.as_ref().filter(|_| profile.name.len() <= LONGEST_NAME)?;
        peers.served.retain(|session| !session.has_finished());
        let (own, peer) = (agent.member(port.port), (address.id, profile.name[..].into()));
        let new = |mailbox| Owner::new(Arc::clone(&agent.catalog), mailbox, peer, route);
        let session = Session::new(&agent.worker, port, describe(&profile, &address), new);
        if peers.served.len() >= MOST_PEERS {
            session.mailbox.send(&Message::Full);
            session.mailbox.end(closed());
        }
        let other = Member { profile: &profile, address, port: far };
        let opening = Meeting::open(&session.mailbox, None, [own, other], route, &agent.settings);
        peers.served.push(session);
        Some(opening)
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

impl RemoteState {
    pub(super) fn new(
        agent: Weak<AgentState>,
        ticket: Ticket,
        handle: u64,
        attachment: Attachment,
    ) -> Arc<Self> {
        Arc::new(Self {
            agent,
            generation: Generation::current(),
            ticket,
            handle,
            attachment: Mutex::new(attachment),
        })
    }

    pub fn size(&self) -> usize {
        self.ticket.grant.size
    }

    pub fn access(&self) -> Access {
        self.ticket.grant.access
    }

    /// The owner's name, its process and its host.
    pub fn owner(&self) -> String {
        describe(&self.ticket.contact.profile, &self.ticket.contact.address)
    }

    /// A session that has ended is replaced, since the owner may only have been out of reach for a while.
    fn session(&self) -> Result<Arc<Session<Initiator>>> {
        let mut attachment = lock(&self.attachment);
        if attachment.mailbox.has_ended() {
            *attachment = self.agent.upgrade().ok_or_else(closed)?.attach(&self.ticket.contact)?;
        }
        Ok(Arc::clone(&attachment))
    }
}

impl Drop for RemoteState {
    fn drop(&mut self) {
        if !self.generation.is_inherited() {
            lock(&self.attachment).mailbox.deliver(|mail| mail.dropped.push(self.handle));
        }
    }
}
