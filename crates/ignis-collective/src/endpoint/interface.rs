//! The listeners and transports that a process offers to its peers.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use ignis_os::liveness::LivenessEvent;
use ignis_os::local;
use serde::{Deserialize, Serialize};

use crate::base::naming::Location;
use crate::base::settings::Settings;
use crate::base::{lock, random};
use crate::net::{Acceptor, Binding, Listeners};
use crate::transport::{self, Sleeper, Transport};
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
        let advertised = options.binding.as_ref().map_or(&[][..], |binding| &binding.advertised);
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
