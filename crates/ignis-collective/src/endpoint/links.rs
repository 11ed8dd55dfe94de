//! A peer's data connections, and the links that are being opened on them.
//!
//! Either end may ask for a link. Each end makes ready for it and sends `Open`, and a link exists once both have.
//! A connection that has broken is replaced when the next link needs it, and its id tells the two apart.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use ignis_os::descriptors::StandardError;
use ignis_os::doorbell::Watch;

use super::dialing::{PATH, yields_to};
use super::event_loop::{Command, LoopState};
use super::frame::{Frame, PortFrame};
use super::paths::{MOST_PATHS, PathDials};
use super::peer::Peer;
use super::{Event, PeerEvent};
use crate::base::log::log;
use crate::base::random;
use crate::net::{Channel, Dial, Hello, Incoming};
use crate::transport::{
    Connected, Connection, Control, Lane, LinkSlot, LinkSpec, Opening, Setup, TRANSPORTS, share,
};

/// How soon to call an [`Opening`] again that may be waiting for room rather than for the peer.
const RETRY: Duration = Duration::from_millis(20);

/// A connection that the peer has not used by then gives way to the next that it dials.
const AGREE_WITHIN: Duration = Duration::from_secs(1);
/// How often in a row a set-up is begun again because the network has broken it off.
const MOST_SET_UPS: u32 = 20;

#[derive(Default)]
enum Slot {
    #[default]
    Idle,
    /// With the local port that it is dialled for, whose remote port's key it proves.
    Dialing(Box<Dial>, u32),
    Open(Data),
}

struct Data {
    id: u64,
    /// It is `None` while its transport sets it up.
    connection: Option<Arc<dyn Connection>>,
    opened: Duration,
    /// Whether the peer has named it. A reset in mid-handshake can leave the two ends with different connections.
    is_agreed: bool,
    dials: PathDials,
}

pub struct Links {
    /// For each of [`TRANSPORTS`].
    connections: Vec<Slot>,
    /// By their local ports and lanes.
    pending: BTreeMap<(u32, Lane), PendingLink>,
    /// Tells the transports, which may work on other threads, that the peer is still there.
    alive: Arc<()>,
    broken_set_ups: u32,
}

#[derive(Default)]
struct PendingLink {
    /// The connection on which this end is ready, and how to finish the link.
    own: Option<(u64, Opening)>,
    /// The connection on which the peer is ready.
    theirs: Option<u64>,
}

/// A link's id at the end that has this port, where `rank` is at the other end.
fn link_id(port: u32, rank: usize, lane: Lane) -> u64 {
    u64::from(port) << 17 | (rank as u64) << 1 | lane as u64
}

impl Links {
    pub fn new(transports: usize) -> Self {
        Self {
            connections: (0..transports).map(|_| Slot::Idle).collect(),
            pending: BTreeMap::new(),
            alive: Arc::default(),
            broken_set_ups: 0,
        }
    }

    /// Notes that a link is wanted: by this end, or by the peer if it names the connection that it is ready on.
    pub fn request(&mut self, port: u32, lane: Lane, theirs: Option<u64>) {
        let pending = self.pending.entry((port, lane)).or_default();
        pending.theirs = theirs.or(pending.theirs);
        if let Some(data) = theirs.and_then(|id| self.data(id)) {
            data.is_agreed = true;
        }
    }

    pub fn forget(&mut self, port: u32) {
        for lane in [Lane::Collectives, Lane::Messages] {
            self.pending.remove(&(port, lane));
        }
    }

    fn index_of(&self, id: u64) -> Option<usize> {
        self.connections.iter().position(|slot| matches!(slot, Slot::Open(data) if data.id == id))
    }

    fn data(&mut self, id: u64) -> Option<&mut Data> {
        let index = self.index_of(id)?;
        if let Slot::Open(data) = &mut self.connections[index] { Some(data) } else { None }
    }

    pub fn receive(&mut self, id: u64, message: &[u8]) {
        if let Some(connection) = self.data(id).and_then(|data| data.connection.as_ref()) {
            connection.receive(message);
        }
    }

    /// Drops a connection. The links that are open on it keep it until they end.
    pub fn reset(&mut self, id: u64) {
        if let Some(index) = self.index_of(id) {
            self.connections[index] = Slot::Idle;
        }
        self.pending.values_mut().for_each(|pending| _ = pending.theirs.take_if(|theirs| *theirs == id));
    }

    pub fn disconnect(&mut self) {
        self.connections.fill_with(Slot::default);
        self.alive = Arc::default();
    }

    /// Lets each connection work. Returns how soon to do so again.
    fn poll(&self) -> Duration {
        self.open().map(|connection| connection.poll()).min().unwrap_or(Duration::MAX)
    }

    fn open(&self) -> impl Iterator<Item = &Arc<dyn Connection>> {
        self.connections
            .iter()
            .filter_map(|slot| if let Slot::Open(data) = slot { data.connection.as_ref() } else { None })
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        let dials = self.connections.iter().flat_map(|slot| match slot {
            Slot::Idle => Vec::new(),
            Slot::Dialing(dial, _) => dial.watches().collect(),
            Slot::Open(data) => data.dials.watches().collect(),
        });
        dials.chain(self.open().filter_map(|connection| connection.watch()))
    }
}

impl Peer {
    /// Returns when to call it again.
    pub(super) fn advance_links(&mut self, context: &mut LoopState) -> Duration {
        let mut wake = context.now.saturating_add(self.links.poll());
        for slot in &mut self.links.connections {
            // The key of a port that has closed opens nothing, so the next one dials for itself.
            if matches!(slot, Slot::Dialing(dial, port) if !dial.has_answered() && !self.contacts.contains_key(port))
            {
                *slot = Slot::Idle;
            }
        }
        for (port, lane) in self.links.pending.keys().copied().collect::<Vec<_>>() {
            if self.is_answered(port) && self.advance_link(port, lane, context) {
                wake = wake.min(context.now + RETRY);
            }
        }
        for index in 0..self.links.connections.len() {
            wake = wake.min(self.advance_paths(index, context));
            let Slot::Dialing(dial, port) = &mut self.links.connections[index] else { continue };
            match (dial.poll(context.now), dial.hello, *port) {
                (Poll::Pending, ..) => wake = wake.min(dial.next_wake()),
                (Poll::Ready(Ok((channel, _))), hello, port) => self.set_up(channel, hello, port, context),
                // The peer may have closed only that port, so the next one dials for itself.
                (Poll::Ready(Err(error)), _, port) => {
                    (self.links.connections[index], wake) = (Slot::Idle, context.now);
                    self.fail_links(port, &Arc::new(error.into()), context);
                }
            }
        }
        wake
    }

    /// Dials the paths that a connection lacks. Returns when to call it again.
    fn advance_paths(&mut self, index: usize, context: &mut LoopState) -> Duration {
        let Slot::Open(Data { id, connection: Some(connection), dials, .. }) =
            &mut self.links.connections[index]
        else {
            return Duration::MAX;
        };
        let Some(demand) = connection.demand() else { return Duration::MAX };
        let (id, connection, mut dials) = (*id, Arc::clone(connection), std::mem::take(dials));
        let (channels, wake) = dials.advance(self, id, &demand, context);
        let wake = if channels.is_empty() { wake } else { context.now };
        channels.into_iter().for_each(|channel| self.add_path(&*connection, channel, context));
        if let Some(data) = self.links.data(id) {
            data.dials = dials;
        }
        wake
    }

    fn add_path(&self, connection: &dyn Connection, channel: Channel, context: &mut LoopState) {
        channel.socket.unwatch();
        let Some(cause) = connection.add_path(channel) else { return };
        // The job goes on far slower, so this is printed whether or not logging is on.
        let (own, theirs) = (std::process::id(), self.process);
        StandardError::print_line(&format!(
            "ignis: warning: process {own} uses TCP to process {theirs} from now on, because RDMA failed: {cause}"
        ));
        for (&port, contact) in &self.contacts {
            context.report(port, Event::Peer(contact.rank, PeerEvent::Fallback(connection.transport())));
        }
    }

    fn dial_data(&mut self, port: u32, lane: Lane, index: usize, context: &LoopState) {
        let (id, addresses) = (u64::from_le_bytes(random()), self.addresses(port, context));
        // The control connection tells whether the peer is still there, so a refusal is not final.
        let dial =
            self.dial(port, (index as u8, id), addresses, context).persisting(context.now, Duration::MAX);
        self.links.connections[index] = Slot::Dialing(Box::new(dial), port);
        if !self.dialer.has_dialled && !TRANSPORTS[index].needs_shared_memory() {
            self.send_to_port(port, PortFrame::Want(lane));
        }
    }

    /// Gives a data connection up, and tells the peer.
    fn reset(&mut self, id: u64) {
        self.links.reset(id);
        self.send(Frame::Reset(id));
    }

    /// Returns whether both ends are ready, and the link waits only for its transport.
    fn advance_link(&mut self, port: u32, lane: Lane, context: &mut LoopState) -> bool {
        let (Some(contact), Some(open)) = (self.contacts.get(&port), &context.ports[&port].open) else {
            return false;
        };
        let Some(index) = open.roster.transport([open.roster.rank, contact.rank]) else {
            self.finish_link(
                port,
                lane,
                "none",
                Err(io::Error::other("the two have no transport in common")),
                context,
            );
            return false;
        };
        let (own, theirs) = self
            .links
            .pending
            .get(&(port, lane))
            .map_or((None, None), |it| (it.own.as_ref().map(|own| own.0), it.theirs));
        let (id, connection) = match &self.links.connections[index] {
            Slot::Idle => {
                self.dial_data(port, lane, index, context);
                return false;
            }
            &Slot::Open(Data { id, is_agreed: false, .. })
                if own == Some(id) && theirs.is_some_and(|it| it != id) =>
            {
                self.reset(id);
                self.links.reset(theirs.unwrap_or(id));
                self.dial_data(port, lane, index, context);
                return false;
            }
            // A link that both ends are ready for still gets what was sent before the connection ended.
            &Slot::Open(Data { id, connection: Some(ref connection), .. })
                if connection.is_broken() && (own, theirs) != (Some(id), Some(id)) =>
            {
                self.reset(id);
                self.dial_data(port, lane, index, context);
                return false;
            }
            Slot::Open(Data { id, connection: Some(connection), .. }) => (*id, Arc::clone(connection)),
            _ => return false,
        };
        if own != Some(id) {
            let node_of = |rank: usize| open.roster.topology.places[rank].node;
            let spec = LinkSpec {
                peer_node: node_of(contact.rank).filter(|&node| Some(node) != node_of(open.roster.rank)),
                id: link_id(port, contact.rank, lane),
                peer_id: link_id(contact.port, open.roster.rank, lane),
                topology: Arc::clone(&open.roster.topology),
                waker: open.waker.clone(),
            };
            self.links.pending.entry((port, lane)).or_default().own =
                Some((id, Arc::clone(&connection).open(spec)));
            self.send_to_port(port, PortFrame::Open(lane, id));
        }
        theirs == Some(id) && !self.try_finish(port, lane, connection.transport(), context)
    }

    /// Returns whether the link has been handed to its port.
    fn try_finish(
        &mut self,
        port: u32,
        lane: Lane,
        transport: &'static str,
        context: &mut LoopState,
    ) -> bool {
        let own = self.links.pending.get_mut(&(port, lane)).and_then(|pending| pending.own.as_mut());
        let Some(link) = own.and_then(|(_, opening)| opening().transpose()) else { return false };
        self.finish_link(port, lane, transport, link, context);
        true
    }

    fn finish_link(
        &mut self,
        port: u32,
        lane: Lane,
        transport: &'static str,
        link: io::Result<LinkSlot>,
        context: &mut LoopState,
    ) {
        if let Some((_, contact)) = self.links.pending.remove(&(port, lane)).zip(self.contacts.get(&port)) {
            context.report(port, Event::Peer(contact.rank, PeerEvent::Link(lane, transport, link)));
        }
    }

    fn fail_links(&mut self, port: u32, error: &Arc<io::Error>, context: &mut LoopState) {
        let open = context.ports.get(&port).and_then(|state| state.open.as_ref());
        let Some(transport) = open
            .zip(self.contacts.get(&port))
            .map(|(open, contact)| open.roster.transport_name(contact.rank))
        else {
            return;
        };
        for lane in [Lane::Collectives, Lane::Messages] {
            self.finish_link(port, lane, transport, Err(share(error)), context);
        }
    }

    /// A contact is ending. The peer may have opened a link and sent on it just before, so that is finished first.
    pub(super) fn end_links(&mut self, port: u32, context: &mut LoopState) {
        for lane in [Lane::Collectives, Lane::Messages] {
            if self
                .links
                .pending
                .get(&(port, lane))
                .is_some_and(|pending| pending.own.is_some() && pending.theirs.is_some())
            {
                self.links.poll();
                self.advance_link(port, lane, context);
            }
        }
        self.fail_links(
            port,
            &Arc::new(io::Error::other("it has closed its communicator, or cannot be reached")),
            context,
        );
    }

    pub(super) fn accept_data(&mut self, incoming: Incoming, context: &mut LoopState) {
        let hello = incoming.hello;
        // A first dial comes again if its reply was lost, and is then one more path too.
        let known = self.links.data(hello.connection).and_then(|data| data.connection.clone());
        if let Some((demand, connection)) = known.and_then(|it| Some((it.demand()?, it))) {
            return match demand.paths.len() < MOST_PATHS {
                true => self.add_path(&*connection, incoming.accept(), context),
                false => incoming.deny(),
            };
        }
        let slot = self.links.connections.get(usize::from(hello.purpose));
        let is_free = match slot
            .filter(|_| hello.purpose != PATH && self.contacts.contains_key(&hello.key_id))
        {
            None => return incoming.deny(),
            Some(Slot::Idle) => true,
            Some(Slot::Dialing(dial, _)) => yields_to(dial, &hello),
            Some(Slot::Open(data)) => {
                !data.is_agreed && data.id != hello.connection && context.now >= data.opened + AGREE_WITHIN
            }
        };
        match slot {
            _ if !is_free => return incoming.defer(),
            Some(&Slot::Open(Data { id, .. })) => self.reset(id),
            _ => {}
        }
        self.set_up(incoming.accept(), hello, hello.key_id, context);
    }

    /// Gives an authenticated socket to its transport. `port` is the local port that it was made for.
    fn set_up(&mut self, channel: Channel, hello: Hello, port: u32, context: &mut LoopState) {
        let (index, id, key) = (usize::from(hello.purpose), hello.connection, self.key);
        // If that port has closed since, any other contact knows the same address.
        let address = [port].into_iter().chain(self.contacts.keys().copied()).find_map(|port| {
            let roster = &context.ports.get(&port)?.open.as_ref()?.roster;
            roster.members[self.contacts.get(&port)?.rank].0.transports.get(index)?.clone()
        });
        let (Some(transport), Some(peer_address)) = (self.interface.transports[index].clone(), address)
        else {
            return self.links.connections[index] = Slot::Idle;
        };
        let is_agreed = self.links.pending.values().any(|pending| pending.theirs == Some(id));
        self.links.connections[index] = Slot::Open(Data {
            id,
            connection: None,
            opened: context.now,
            is_agreed,
            dials: PathDials::default(),
        });
        channel.socket.unwatch();
        let endpoint = Arc::downgrade(&context.endpoint);
        let command = move |command| {
            if let Some(endpoint) = endpoint.upgrade() {
                endpoint.send(command);
            }
        };
        let (send, wake) = (command.clone(), command.clone());
        let control = Control {
            send: Arc::new(move |message| send(Command::Send(key, Frame::Connection(id, message)))),
            wake: Arc::new(move || wake(Command::Serve(key))),
            peer: Arc::downgrade(&self.links.alive),
        };
        let is_listener = self.interface.address.id < self.id;
        let setup = Setup { channel, peer_process: self.process, peer_address, is_listener, control };
        transport.connect(setup, Box::new(move |outcome| command(Command::Connected(key, id, outcome))));
    }

    pub fn connected(&mut self, id: u64, outcome: Connected, context: &mut LoopState) {
        let Some(index) = self.links.index_of(id) else { return };
        match outcome {
            Ok(connection) => {
                log!(DEBUG, "connected to process {} over {}", self.process, connection.transport());
                self.links.broken_set_ups = 0;
                if let Some(data) = self.links.data(id) {
                    data.connection = Some(connection);
                }
            }
            Err(error) => {
                self.reset(id);
                log!(
                    DEBUG,
                    "cannot connect to process {} over {}: {error}",
                    self.process,
                    TRANSPORTS[index].name()
                );
                use io::ErrorKind::{ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
                self.links.broken_set_ups += 1;
                if matches!(error.kind(), ConnectionAborted | ConnectionReset | TimedOut | UnexpectedEof)
                    && !TRANSPORTS[index].needs_shared_memory()
                    && self.links.broken_set_ups < MOST_SET_UPS
                {
                    return;
                }
                let error = Arc::new(error);
                for (port, _) in self.links.pending.keys().copied().collect::<Vec<_>>() {
                    self.fail_links(port, &error, context);
                }
            }
        }
    }
}
