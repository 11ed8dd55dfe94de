//! Where to listen, and which addresses to tell the other ranks.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use ignis_os::socket::Socket;

use super::exposure::{Exposure, PORTS};
use super::interfaces::{best_first, interfaces, parse_address, select};
use crate::base::error::list;
use crate::base::log::log;
use crate::base::settings::{Assignment, unreadable};
use crate::{Error, ErrorKind, Result};

/// How often to go through `IGNIS_PORTS`. A process that is ending frees its port soon, and two ranks that
/// try one port at the same moment can both be refused.
const SWEEPS: u32 = 20;
const PAUSE: Duration = Duration::from_millis(50);

/// The sockets, and the addresses at which peers reach them.
type Listening = (Vec<Socket>, Vec<SocketAddr>);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Binding {
    /// Whether to listen on every address, rather than on those advertised.
    everywhere: bool,
    /// This host's own addresses. Peers are told others if the exposure forwards.
    pub advertised: Vec<IpAddr>,
    exposure: Exposure,
}

impl Binding {
    pub fn exactly(address: IpAddr) -> Self {
        Self { advertised: vec![address], ..Self::default() }
    }

    pub fn loopback() -> Self {
        Self::exactly(Ipv4Addr::LOCALHOST.into())
    }

    /// The interfaces or addresses that the user asked for.
    pub fn requested(wanted: &Assignment) -> Result<Self> {
        let text = wanted.value.trim();
        match parse_address(text) {
            Some(address) if address.is_unspecified() => return Self::everywhere(&[]),
            Some(address) if address.is_loopback() => return Ok(Self::exactly(address)),
            _ => {}
        }
        let all = interfaces()?;
        let advertised = select(text, &all);
        if advertised.is_empty() {
            let known = list(all.iter().map(|(name, ip)| format!("{name} ({ip})")));
            let remedy = format!("no interface has that name or address; this host has {known}");
            return Err(unreadable(wanted.variable, text, remedy));
        }
        Ok(Self { advertised, ..Self::default() })
    }

    /// Advertises the `proven` addresses first, then the others of their interfaces, then the rest.
    pub fn everywhere(proven: &[IpAddr]) -> Result<Self> {
        let advertised = best_first(proven, interfaces()?);
        Ok(match advertised.is_empty() {
            true => Self::loopback(),
            false => Self { everywhere: true, advertised, ..Self::default() },
        })
    }

    /// Takes its port from `IGNIS_PORTS`, and gives the addresses of `IGNIS_ADVERTISE`.
    pub fn exposed(self, exposure: Exposure) -> Self {
        Self { exposure, ..self }
    }

    /// Takes its port from `IGNIS_PORTS`, for a listener whose address the peers know already.
    pub fn within(self, exposure: Exposure) -> Self {
        self.exposed(exposure.without_forwarding())
    }

    pub fn is_loopback(&self) -> bool {
        self.advertised.iter().all(IpAddr::is_loopback)
    }

    /// Listens on `port`. For 0 it takes a free one of `IGNIS_PORTS`, or else one that the system picks.
    pub fn listen(&self, port: u16) -> Result<Listening> {
        let Some(ports) = self.exposure.ports.as_ref().filter(|_| port == 0) else {
            return self.announce(self.bind(port)?);
        };
        for _ in 0..SWEEPS {
            match self.bind_in_range()? {
                Some(listening) => return self.announce(listening),
                None => std::thread::sleep(PAUSE),
            }
        }
        let range = match ports.start() == ports.end() {
            true => ports.start().to_string(),
            false => format!("{}-{}", ports.start(), ports.end()),
        };
        let remedy =
            "every port is taken; give a range with a free port for each rank on this host, and each agent";
        Err(unreadable(PORTS, &range, remedy))
    }

    /// As [`listen`](Self::listen), but a rendezvous may do without `IGNIS_PORTS` if earlier communicators hold them all.
    pub fn listen_for_rendezvous(&self, port: u16) -> Result<Listening> {
        if port != 0 || self.exposure.ports.is_none() || self.exposure.translates_ports() {
            return self.listen(port);
        }
        let listening = self.bind_in_range()?.map(Ok).unwrap_or_else(|| {
            log!(WARN, "every port of {PORTS} is taken, so the rendezvous listens on another");
            self.bind(0)
        });
        self.announce(listening?)
    }

    fn announce(&self, (sockets, own): Listening) -> Result<Listening> {
        match self.exposure.is_forwarded() {
            true => Ok((sockets, self.exposure.addresses(own[0].port())?)),
            false => Ok((sockets, own)),
        }
    }

    fn bind_in_range(&self) -> Result<Option<Listening>> {
        let mut attempts = self.exposure.ports.clone().into_iter().flatten().map(|port| self.bind(port));
        attempts.find(|attempt| !is_taken(attempt)).transpose()
    }

    fn bind(&self, port: u16) -> Result<Listening> {
        if !self.everywhere {
            // The port that the system picks for the first address may be taken on another.
            let retries = if port == 0 { SWEEPS } else { 0 };
            let mut attempts = (0..retries).map(|_| self.bind_each(port));
            return attempts.find(|attempt| !is_taken(attempt)).unwrap_or_else(|| self.bind_each(port));
        }
        let socket = match Socket::listen((Ipv6Addr::UNSPECIFIED, port).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                Socket::listen((Ipv4Addr::UNSPECIFIED, port).into())
            }
            other => other,
        };
        let socket = socket.map_err(|error| cannot_listen("every address", port, error))?;
        let port = socket.local_address().map_or(port, |address| address.port());
        Ok((vec![socket], self.advertised.iter().map(|&ip| SocketAddr::new(ip, port)).collect()))
    }

    /// All addresses get the same port, since it is not known which of them a forwarded address leads to.
    fn bind_each(&self, mut port: u16) -> Result<Listening> {
        let (mut sockets, mut addresses, mut unusable) = (Vec::new(), Vec::new(), None);
        for &ip in &self.advertised {
            match Socket::listen((ip, port).into()) {
                Ok(socket) => {
                    port = socket.local_address().map_or(port, |address| address.port());
                    addresses.push(SocketAddr::new(ip, port));
                    sockets.push(socket);
                }
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    return Err(cannot_listen(ip, port, error));
                }
                Err(error) => unusable = Some(cannot_listen(ip, port, error)),
            }
        }
        unusable.filter(|_| sockets.is_empty()).map_or(Ok((sockets, addresses)), Err)
    }
}

fn is_taken(attempt: &Result<Listening>) -> bool {
    attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::Connection)
}

fn cannot_listen(place: impl std::fmt::Display, port: u16, error: io::Error) -> Error {
    if error.kind() == io::ErrorKind::AddrInUse {
        return Error::new(
            ErrorKind::Connection,
            format!("port {port} is taken on {place}; set MASTER_PORT to a free one"),
        );
    }
    Error::system(format_args!("listen on {place}, port {port}"), error)
}
