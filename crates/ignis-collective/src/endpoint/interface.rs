//! The listeners and transports that a process offers to its peers.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ignis_os::liveness::{LivenessEvent, LivenessWatch};
use ignis_os::local;
use serde::{Deserialize, Serialize};

use crate::base::naming::Location;
use crate::base::settings::Settings;
use crate::base::{lock, random};
use crate::net::{Acceptor, Binding, Listeners};
use crate::transport::{self, Sleeper, TRANSPORTS, Transport};
use crate::{Error, Result};

/// What a rank needs of an interface. Ranks with equal options and equal transport settings share one.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct InterfaceOptions {
    /// How many lower ranks of the job are threads of this process. Each has an interface of its own.
    pub thread: usize,
    /// Whether any peer shares memory with the rank.
    pub is_local: bool,
    /// Where to listen for TCP, if any peer does not.
    pub binding: Option<Binding>,
    /// Whether its TCP connections are encrypted.
    pub is_encrypted: bool,
    /// The random number of the agent that it is for. Whoever has a ticket can dial that one, so it is never shared.
    pub agent: Option<u128>,
}

/// How peers reach an interface.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct InterfaceAddress {
    /// Random. It also names the local socket.
    pub id: u128,
    pub location: Location,
    pub tcp: Vec<SocketAddr>,
    /// For each of `TRANSPORTS` that is open, what it says of itself.
    pub transports: Vec<Option<Vec<u8>>>,
}

impl InterfaceAddress {
    pub fn local_name(&self) -> String {
        format!("ignis-rank-{:032x}", self.id)
    }

    /// Whether this process can open its local socket, given that it is on this host.
    pub fn is_visible(&self) -> bool {
        // On Windows, the names of other users and sessions are hidden.
        cfg!(unix) || LivenessWatch::of_event(self.local_name()).is_some()
    }

    /// Whether it has a transport that needs shared memory, or one that does not.
    pub fn has_transport(&self, needs_shared_memory: bool) -> bool {
        let mut open = TRANSPORTS.iter().zip(&self.transports).filter(|(_, address)| address.is_some());
        open.any(|(factory, _)| factory.needs_shared_memory() == needs_shared_memory)
    }
}

pub struct Interface {
    pub options: InterfaceOptions,
    pub transport_settings: String,
    pub address: Arc<InterfaceAddress>,
    /// For each of `TRANSPORTS`.
    pub transports: Vec<Option<Arc<dyn Transport>>>,
    /// Only the endpoint thread uses it.
    pub acceptor: Mutex<Acceptor>,
    pub sleepers: Arc<SleeperPool>,
    _liveness: Option<LivenessEvent>,
}

impl Interface {
    pub fn open(options: InterfaceOptions, settings: &Settings, ranks: usize) -> Result<Self> {
        let (mut address, mut listeners) = (
            InterfaceAddress {
                id: u128::from_le_bytes(random()),
                location: Location::here(),
                ..InterfaceAddress::default()
            },
            Listeners::default(),
        );
        // An agent has queue pairs of its own, and RDMA is not opened without an address.
        let binding = options.binding.as_ref().filter(|_| options.agent.is_none());
        let advertised = binding.map_or(&[][..], |binding| &binding.advertised);
        let transports = transport::open(settings, advertised, ranks)?;
        address.transports = transports.iter().map(|it| it.as_ref().map(|it| it.address())).collect();
        if options.is_local {
            let listener = local::Listener::bind(&address.local_name());
            listeners.local = Some(listener.map_err(|error| Error::system("open a local socket", error))?);
        }
        if let Some(binding) = &options.binding {
            (listeners.tcp, address.tcp) = binding.listen(0)?;
        }
        Ok(Self {
            options,
            transport_settings: transport::describe(settings)?,
            _liveness: LivenessEvent::create(&address.local_name()),
            address: Arc::new(address),
            transports,
            acceptor: Mutex::new(Acceptor::new(listeners, false)),
            sleepers: Arc::default(),
        })
    }
}

/// Doorbells for callers' threads. There are as many as have slept at once, however many communicators there are.
#[derive(Default)]
pub(crate) struct SleeperPool(Mutex<Vec<Arc<Sleeper>>>);

impl SleeperPool {
    pub fn take(&self) -> std::io::Result<Arc<Sleeper>> {
        let idle = lock(&self.0).pop();
        idle.map_or_else(Sleeper::new, Ok)
    }

    pub fn give_back(&self, sleeper: Arc<Sleeper>) {
        lock(&self.0).push(sleeper);
    }
}
