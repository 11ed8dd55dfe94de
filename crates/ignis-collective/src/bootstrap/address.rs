//! Where the ranks of a launched job meet. Rank 0 opens the rendezvous.

#![forbid(unsafe_code)]

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use ignis_os::local;

use super::rendezvous::Rendezvous;
use super::torch_store::{Publisher, TorchStore};
use super::{Launch, Stop};
use crate::base::hex;
use crate::base::settings::{Settings, unreadable};
use crate::net::{Address, Key, Listeners};
use crate::net::{Binding, parse_address};
use crate::{Error, ErrorKind, Result};

pub(crate) struct RendezvousAddress {
    pub(super) addresses: Vec<Address>,
    pub(super) key: Key,
    /// Whether the rendezvous was listening before any rank could call, so that a refusal is final.
    pub(super) is_open: bool,
    /// What to check if the rendezvous cannot be reached.
    pub(super) advice: &'static str,
    /// Tells the other ranks the port while rank 0 joins, under torchrun.
    pub(super) _publisher: Option<Publisher>,
}

/// Who holds a rendezvous.
pub(super) enum Role {
    /// A process that need not be a rank. It gives up when no rank has come for this long.
    Independent(Option<Duration>),
    RankZero,
}

impl RendezvousAddress {
    pub fn of_launch(launch: &Launch, settings: &Settings, stop: Stop<'_>) -> Result<Self> {
        let secret = settings.token.as_ref().map(|token| &token.0).or(launch.secret.as_ref());
        let key = Key::new(secret.map_or(&[], |secret| secret.as_bytes()));
        let job = hex(&Key::new(&[]).sign(&(&launch.job, launch.port, launch.size))[..12]);
        let open = |listeners| Rendezvous::start(listeners, key, secret.is_none(), Role::RankZero);

        let Some(master) = &launch.master else {
            let name = format!("ignis-meet-{job}");
            if launch.rank == 0 {
                let listener = local::Listener::bind(&name).map_err(|error| match error.kind() {
                    std::io::ErrorKind::AddrInUse => {
                        let message = format!("another job with port {} is starting on this host; give each its own MASTER_PORT", launch.port);
                        Error::new(ErrorKind::Connection, message)
                    }
                    _ => Error::system("open a local socket", error),
                })?;
                open(Listeners { local: Some(listener), tcp: Vec::new() })?;
            }
            let advice = "if it runs on another host, set MASTER_ADDR";
            return Ok(Self {
                addresses: vec![Address::Local(name)],
                key,
                is_open: launch.rank == 0,
                advice,
                _publisher: None,
            });
        };

        let mut addresses = resolve(master, launch.port)?;
        let (mut store, mut publisher) = (None, None);
        if launch.store_holds_port {
            // A process may make several communicators, and the store keeps the earlier ones' keys.
            static MADE: AtomicU64 = AtomicU64::new(0);
            let (connection, address) = TorchStore::connect(&addresses)?;
            addresses.sort_by_key(|other| *other != address);
            store = Some((connection, format!("/ignis/{job}/{}", MADE.fetch_add(1, Ordering::Relaxed))));
        }
        if launch.rank == 0 {
            let binding = match parse_address(master) {
                Some(address) if !address.is_unspecified() => Binding::exactly(address),
                _ if master.eq_ignore_ascii_case("localhost") => Binding::loopback(),
                // A host's own name often resolves to loopback there, and to its real address elsewhere.
                _ => settings
                    .interface
                    .as_deref()
                    .map_or_else(|| Binding::everywhere(&[]), Binding::requested)?,
            };
            let (tcp, bound) = binding.listen(if store.is_some() { 0 } else { launch.port })?;
            if secret.is_none() && !binding.is_loopback() {
                warn_of_no_secret(bound[0]);
            }
            open(Listeners { local: None, tcp })?;
            publisher = store.map(|(store, name)| store.publish(name, bound[0].port())).transpose()?;
            addresses = bound;
        } else if let Some((store, name)) = &mut store {
            let port = store.wait_for(name, settings.timeout, stop)?;
            addresses.iter_mut().for_each(|address| address.set_port(port));
        }
        let advice = match launch.store_holds_port {
            true => "rank 0 has just failed, or a firewall blocks its port",
            false => "check MASTER_ADDR and MASTER_PORT",
        };
        Ok(Self {
            addresses: addresses.into_iter().map(Address::Tcp).collect(),
            key,
            is_open: launch.rank == 0 || launch.store_holds_port,
            advice,
            _publisher: publisher,
        })
    }
}

fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    match parse_address(host) {
        Some(address) => Ok(vec![(address, port).into()]),
        None if host.eq_ignore_ascii_case("localhost") => {
            Ok(vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()])
        }
        None => (host, port).to_socket_addrs().map(Iterator::collect).map_err(|error| {
            unreadable(
                "MASTER_ADDR",
                host,
                format!("{error}; give rank 0's address, or a name that resolves, with no port"),
            )
        }),
    }
}

fn warn_of_no_secret(address: SocketAddr) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        eprintln!("ignis: warning: this job listens on {address} with no secret, so anyone who reaches it can join; set IGNIS_TOKEN on all ranks");
    });
}
