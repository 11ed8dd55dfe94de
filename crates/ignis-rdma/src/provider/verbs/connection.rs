//! Taking a queue pair through the connection manager's steps, and down again.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use socket2::SockAddr;

use super::abi::{self, ConnParam, Qp, QpAttr};
use super::cm::Id;
use super::events::{Event, Events, Subscription};
use super::library::{Library, Owned, check, opening};
use super::listener::VerbsRequest;
use crate::provider::alarms::Alarm;
use crate::provider::{self, Setup};
use crate::request_table::Liveness;
use crate::{Error, ErrorKind, NativeCode, Result, lock};

/// How long the kernel may take to resolve an address or a route, in milliseconds.
const RESOLVE_TIME: i32 = 10_000;
/// The receiver-not-ready retry count that means no limit.
const RETRY_FOR_EVER: u8 = 7;
/// The code for a pause of 0.64 ms before such a retry. The connection manager's default is 655 ms.
const RETRY_PAUSE: u8 = 12;
/// InfiniBand's reason for a rejection that the application made.
const CONSUMER_REJECT: i32 = 28;

/// The part of a queue pair that the event thread can end.
pub struct Connection {
    pub lib: &'static Library,
    pub qp: Mutex<Owned<Qp>>,
    pub id: Mutex<Option<(Id, Subscription)>>,
    pub liveness: Arc<Liveness>,
    pub qp_num: u32,
    pub read_limit: u8,
    pub has_shared_receives: bool,
    pub network: crate::options::NetworkOptions,
}

/// One attempt to connect or accept.
struct Attempt {
    connection: Arc<Connection>,
    /// This goes to the connection when the attempt succeeds.
    id: Option<(Id, Subscription)>,
    events: Arc<Mutex<VecDeque<Event>>>,
    deadline: Option<Alarm>,
    awaited: Awaited,
    private_data: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaited {
    Address,
    Route,
    Reply,
    /// This end has accepted, and the peer has yet to confirm.
    Confirmation,
}

impl Connection {
    pub fn modify(&self, attributes: &mut QpAttr, mask: i32) -> Result<()> {
        let qp = lock(&self.qp);
        if qp.get().is_null() {
            return Ok(());
        }
        // SAFETY: the queue pair is live while it is locked.
        check("ibv_modify_qp", unsafe { (self.lib.ibv_modify_qp)(qp.get(), attributes, mask) })
    }

    pub fn end(&self) {
        // Errors are ignored here, since either step fails if it has been done already.
        if let Some((id, _)) = &*lock(&self.id) {
            // SAFETY: the identifier is live while it is locked.
            unsafe { (self.lib.rdma_disconnect)(id.raw()) };
        }
        let _ =
            self.modify(&mut QpAttr { qp_state: abi::IBV_QPS_ERR, ..QpAttr::default() }, abi::IBV_QP_STATE);
        self.liveness.end();
    }

    pub fn connect(
        self: &Arc<Self>,
        events: &Arc<Events>,
        ends: [SocketAddr; 2],
        setup: Setup,
    ) -> Result<Box<dyn provider::Attempt>> {
        let subscription = events.subscription();
        let id = (events.channel.create_id(subscription.key)?, subscription);
        self.network.traffic_class.map_or(Ok(()), |class| id.0.set_traffic_class(class))?;
        let attempt = self.begin(events, id, Awaited::Address, setup);
        let (lib, id, [local, peer]) = (self.lib, attempt.id(), ends.map(SockAddr::from));
        let (local, peer) = (local.as_ptr().cast(), peer.as_ptr().cast());
        // SAFETY: the identifier is live, and the addresses outlive the call.
        let resolve = || unsafe { (lib.rdma_resolve_addr)(id, local, peer, RESOLVE_TIME) };
        opening(|| check("rdma_resolve_addr", resolve()))?;
        Ok(Box::new(attempt))
    }

    pub fn accept(
        self: &Arc<Self>,
        events: &Events,
        mut request: VerbsRequest,
        setup: Setup,
    ) -> Result<Box<dyn provider::Attempt>> {
        let id = request.id.take().expect("a request is accepted once");
        let attempt = self.begin(events, id, Awaited::Confirmation, setup);
        let accept = || {
            attempt.make_ready()?;
            let mut parameters = self.parameters(setup.private_data, request.reads);
            // SAFETY: the identifier is live, and the private data outlives the call.
            check("rdma_accept", unsafe { (self.lib.rdma_accept)(attempt.id(), &mut parameters) })
        };
        accept().inspect_err(|_| self.end())?;
        Ok(Box::new(attempt))
    }

    fn begin(
        self: &Arc<Self>,
        thread: &Events,
        id: (Id, Subscription),
        awaited: Awaited,
        setup: Setup,
    ) -> Attempt {
        let events = Arc::<Mutex<VecDeque<Event>>>::default();
        let (inbox, weak) = (events.clone(), Arc::downgrade(self));
        id.1.handle(move |event| {
            let Some(connection) = weak.upgrade() else { return };
            match event.kind {
                abi::RDMA_CM_EVENT_DISCONNECTED | abi::RDMA_CM_EVENT_DEVICE_REMOVAL => connection.end(),
                // Events with higher numbers need no action.
                kind if kind > abi::RDMA_CM_EVENT_DEVICE_REMOVAL => {}
                _ if lock(&connection.id).is_some() => connection.end(),
                _ => {
                    lock(&inbox).push_back(event);
                    connection.liveness.waiters.wake_all();
                }
            }
        });
        let deadline = setup.deadline().map(|at| thread.alarm(at, &self.liveness));
        let private_data = setup.private_data.to_vec();
        Attempt { connection: self.clone(), id: Some(id), events, deadline, awaited, private_data }
    }

    /// The receiver-not-ready retry count is the peer's. As on other providers, a send fails if it finds no
    /// receive, unless the queue is a shared one.
    fn parameters(&self, private_data: &[u8], (inbound, outbound): (u8, u8)) -> ConnParam {
        ConnParam {
            private_data: crate::provider::start_or_null(private_data),
            private_data_len: private_data.len() as u8,
            responder_resources: self.read_limit.min(inbound),
            initiator_depth: self.read_limit.min(outbound),
            retry_count: 7,
            rnr_retry_count: if self.has_shared_receives { RETRY_FOR_EVER } else { 0 },
            srq: self.has_shared_receives.into(),
            qp_num: self.qp_num,
            ..ConnParam::default()
        }
    }
}

impl provider::Attempt for Attempt {
    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        let outcome = self.take_events();
        // An accept has made the queue pair ready, so it cannot be used again.
        if outcome.is_err() && self.awaited == Awaited::Confirmation {
            self.connection.end();
        }
        outcome
    }
}

impl Attempt {
    fn id(&self) -> *mut abi::CmId {
        self.id.as_ref().expect("an attempt is not used after its outcome").0.raw()
    }

    fn take_events(&mut self) -> Result<Option<Vec<u8>>> {
        let (lib, id) = (self.connection.lib, self.id());
        while let Some(event) = self.next_event()? {
            match (self.awaited, event.kind) {
                (Awaited::Address, abi::RDMA_CM_EVENT_ADDR_RESOLVED) => {
                    // SAFETY: the identifier is live.
                    check("rdma_resolve_route", unsafe { (lib.rdma_resolve_route)(id, RESOLVE_TIME) })?;
                    self.awaited = Awaited::Route;
                }
                (Awaited::Route, abi::RDMA_CM_EVENT_ROUTE_RESOLVED) => {
                    let mut parameters = self.connection.parameters(&self.private_data, (255, 255));
                    // SAFETY: the identifier is live, and the private data outlives the call.
                    check("rdma_connect", unsafe { (lib.rdma_connect)(id, &mut parameters) })?;
                    self.awaited = Awaited::Reply;
                }
                (Awaited::Reply, abi::RDMA_CM_EVENT_CONNECT_RESPONSE) => {
                    // SAFETY: the identifier is live.
                    let establish = |()| check("rdma_establish", unsafe { (lib.rdma_establish)(id) });
                    self.make_ready().and_then(establish).inspect_err(|_| self.connection.end())?;
                    return Ok(Some(self.succeed(event)));
                }
                // On iWARP the kernel has made a connecting queue pair ready, and sends this instead of a response.
                (Awaited::Reply | Awaited::Confirmation, abi::RDMA_CM_EVENT_ESTABLISHED) => {
                    return Ok(Some(self.succeed(event)));
                }
                _ => return Err(failure(event)),
            }
        }
        Ok(None)
    }

    /// The next event, or why none will be waited for.
    fn next_event(&self) -> Result<Option<Event>> {
        let has_ended = self.connection.liveness.has_ended();
        match lock(&self.events).pop_front() {
            // A connection that was made counts as made, however soon it has ended.
            Some(event) if !has_ended || event.kind == abi::RDMA_CM_EVENT_ESTABLISHED => Ok(Some(event)),
            _ if has_ended => Err(Error::new(ErrorKind::Disconnected, "the connection ended during setup")),
            _ if self.deadline.as_ref().is_some_and(Alarm::is_due) => Err(Error::unanswered()),
            _ => Ok(None),
        }
    }

    /// Gives the queue pair the path that the connection manager has found.
    fn make_ready(&self) -> Result<()> {
        let Connection { lib, read_limit, network, .. } = *self.connection;
        for qp_state in [abi::IBV_QPS_INIT, abi::IBV_QPS_RTR, abi::IBV_QPS_RTS] {
            let (mut attributes, mut mask) = (QpAttr { qp_state, ..QpAttr::default() }, 0);
            // SAFETY: the identifier is live, and the outputs are ours.
            check("rdma_init_qp_attr", unsafe {
                (lib.rdma_init_qp_attr)(self.id(), &mut attributes, &mut mask)
            })?;
            attributes.max_rd_atomic = attributes.max_rd_atomic.min(read_limit);
            attributes.max_dest_rd_atomic = attributes.max_dest_rd_atomic.min(read_limit);
            if attributes.timeout != 0 {
                attributes.timeout = attributes.timeout.max(network.ack_timeout);
            }
            attributes.min_rnr_timer = RETRY_PAUSE;
            // The end that accepts would otherwise take the other's.
            attributes.traffic_class = network.traffic_class.unwrap_or(attributes.traffic_class);
            self.connection.modify(&mut attributes, mask)?;
        }
        Ok(())
    }

    /// Hands the identifier to the connection, and returns the private data of the `last` event.
    fn succeed(&mut self, last: Event) -> Vec<u8> {
        *lock(&self.connection.id) = self.id.take();
        // The connection may have ended before `end` could find the identifier.
        if self.connection.liveness.has_ended() || !lock(&self.events).is_empty() {
            self.connection.end();
        }
        last.private_data
    }
}

fn failure(event: Event) -> Error {
    // InfiniBand's status is a reason code, and iWARP's is a negated error number.
    let cause = (event.status < 0).then(|| io::Error::from_raw_os_error(-event.status));
    let was_reset = cause.as_ref().is_some_and(|cause| cause.kind() == io::ErrorKind::ConnectionReset);
    let (name, kind, message) = match event.kind {
        abi::RDMA_CM_EVENT_REJECTED if event.status == CONSUMER_REJECT || was_reset => {
            return Error::rejected(event.private_data);
        }
        abi::RDMA_CM_EVENT_REJECTED => {
            ("RDMA_CM_EVENT_REJECTED", ErrorKind::Unreachable, "nothing listens there")
        }
        abi::RDMA_CM_EVENT_ADDR_ERROR => {
            ("RDMA_CM_EVENT_ADDR_ERROR", ErrorKind::Unreachable, "the address does not resolve")
        }
        abi::RDMA_CM_EVENT_ROUTE_ERROR => {
            ("RDMA_CM_EVENT_ROUTE_ERROR", ErrorKind::Unreachable, "there is no RDMA route")
        }
        abi::RDMA_CM_EVENT_UNREACHABLE => {
            ("RDMA_CM_EVENT_UNREACHABLE", ErrorKind::Unreachable, "the peer does not answer")
        }
        abi::RDMA_CM_EVENT_CONNECT_ERROR => {
            ("RDMA_CM_EVENT_CONNECT_ERROR", ErrorKind::Disconnected, "setup failed")
        }
        _ => ("rdma_cm_event_type", ErrorKind::Provider, "the connection manager sent an unexpected event"),
    };
    let error = Error::new(kind, format!("{message}, status {}", event.status));
    let error = error.with_native(Some(NativeCode { name, value: event.kind }));
    if let Some(cause) = cause { error.with_source(cause) } else { error }
}
