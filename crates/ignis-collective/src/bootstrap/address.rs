//! Where the ranks of a launched job meet. Rank 0 opens the rendezvous.
//!
//! It is a local socket if all ranks are on one host, and a TCP port if not. Ranks whose variables disagree on
//! that would wait for each other in vain. So a TCP rendezvous has a local socket too, and the ranks of rank 0's
//! host try both kinds. They then meet, and find that they disagree.

#![forbid(unsafe_code)]

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ignis_os::descriptors::StandardError;
use ignis_os::local;

use super::holder::Holder;
use super::launch::{Master, slurm};
use super::lookup::{HostName, Lookup, not_found, resolve, unresolved};
use super::rendezvous::Rendezvous;
use super::torch_store::{Publisher, TorchStore};
use super::{Launch, Stop};
use crate::base::hex;
use crate::base::settings::Settings;
use crate::net::{Address, Binding, Exposure, Key, Listeners, interfaces, parse_address};
use crate::{Error, ErrorKind, Result};

const LOCAL: &str = "all ranks on its host (no MASTER_ADDR, or LOCAL_WORLD_SIZE equal to WORLD_SIZE)";
const OVER_TCP: &str = "ranks on several hosts (MASTER_ADDR, and no LOCAL_WORLD_SIZE equal to WORLD_SIZE)";
/// How long a rank waits for the first lookup of `MASTER_ADDR`. Rank 0 needs none, and the others look again as they dial.
const FIRST_LOOKUP: Duration = Duration::from_secs(1);

pub(crate) struct RendezvousAddress {
    pub(super) addresses: Vec<Address>,
    /// The name that the TCP addresses come from, if it may yet lead to others.
    pub(super) name: Option<HostName>,
    pub(super) key: Key,
    /// Whether the rendezvous was listening before any rank could call, so that a refusal is final.
    pub(super) is_open: bool,
    /// What to check if the rendezvous cannot be reached.
    pub(super) advice: String,
    /// Which kind of rendezvous the launcher's variables imply. All ranks must have the same.
    pub(super) kind: &'static str,
    /// The rendezvous itself, if it runs in this process.
    pub holder: Option<Holder>,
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
    /// Whether rank 0 is known to hold the rendezvous, as it does under a launcher.
    pub(super) fn is_rank_zeros(&self) -> bool {
        [LOCAL, OVER_TCP].contains(&self.kind)
    }

    pub fn of_launch(launch: &Launch, settings: &Settings, stop: Stop<'_>) -> Result<Self> {
        let secret = settings.token.as_ref().map(|token| &token.0).or(launch.secret.as_ref());
        let mut key = Key::new(secret.map_or(&[], |secret| secret.as_bytes()));
        if matches!(&launch.master, Some(Master::Nodes(nodes)) if nodes.len() > 1) {
            // Another job's rank 0 may have the same port on one of these nodes.
            key = key.derive(&launch.job);
        }
        // The size is left out, so that ranks which disagree on it meet.
        let job = hex(&Key::new(&[]).sign(&launch.identity())[..12]);
        let [name, name_beside_tcp] = [format!("ignis-meet-{job}"), format!("ignis-meet-{job}-tcp")];
        // A bad value is reported at the rendezvous, so that every rank hears of it.
        let exposure = Exposure::read(settings).unwrap_or_default();
        let open = |listeners, advice| {
            let shared_ports = shared_ports(&listeners, &exposure);
            let mut rendezvous = Rendezvous::new(listeners, key, secret.is_none(), Role::RankZero);
            (rendezvous.advice, rendezvous.shared_ports) = (advice, shared_ports);
            Holder::start(rendezvous)
        };
        let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
        // A second rank 0 dials the first, which then fails the job on all ranks.
        let as_second = |name, kind| Self {
            addresses: vec![Address::Local(name)],
            name: None,
            key,
            is_open: true,
            advice:
                "another process is rank 0 here; give each its own RANK, and each job its own MASTER_PORT"
                    .into(),
            kind,
            holder: None,
            _publisher: None,
        };

        let mut holder = None;
        let Some(master) = &launch.master else {
            if launch.rank == 0 {
                match local::Listener::bind(&name) {
                    Ok(listener) => {
                        holder = Some(open(Listeners { local: Some(listener), tcp: Vec::new() }, None))
                    }
                    Err(error) if is_taken(&error) => return Ok(as_second(name, LOCAL)),
                    Err(error) => return Err(Error::system("open a local socket", error)),
                }
            }
            return Ok(Self {
                addresses: [name, name_beside_tcp].map(Address::Local).into(),
                name: None,
                key,
                is_open: launch.rank == 0,
                advice:
                    "if it runs on another host, set MASTER_ADDR; if not, give all ranks the same MASTER_PORT"
                        .into(),
                kind: LOCAL,
                holder,
                _publisher: None,
            });
        };

        let (mut addresses, host_name) = locate(master, launch.port, stop)?;
        let is_own = are_own();
        let is_here = addresses.iter().any(|address| is_own(address.ip()));
        let (mut store, mut publisher, mut port) = (None, None, launch.port);
        if launch.store_holds_port {
            // A process may make several communicators, and the store keeps the earlier ones' keys.
            static MADE: AtomicU64 = AtomicU64::new(0);
            let (connection, address) = TorchStore::connect(&addresses, host_name.clone(), settings, stop)?;
            addresses.retain(|other| *other != address);
            addresses.insert(0, address);
            store =
                Some((connection, format!("/ignis/{job}/{}/{}", launch.size, MADE.fetch_add(1, Relaxed))));
        }
        if launch.rank == 0 {
            let binding = choose_binding(master, is_here, settings)?.within(exposure.clone());
            // The job does not need this socket, so it goes on without.
            let beside = store.is_none().then(|| local::Listener::bind(&name_beside_tcp));
            let (tcp, bound) =
                match binding.listen_for_rendezvous(if store.is_some() { 0 } else { launch.port }) {
                    Err(error)
                        if error.kind() == ErrorKind::Connection
                            && matches!(&beside, Some(Err(it)) if is_taken(it)) =>
                    {
                        return Ok(as_second(name_beside_tcp, OVER_TCP));
                    }
                    listening => listening?,
                };
            if secret.is_none() && !binding.is_loopback() {
                warn_of_no_secret(bound[0]);
            }

            // If the master is another host, a rank 0 that is already there should hear of this one.
            addresses.retain(|_| !is_here && store.is_none());
            publisher = store.map(|(store, name)| store.publish(name, bound[0].port(), stop)).transpose()?;
            port = bound[0].port();
            let advice = match master {
                Master::Host(host) if !is_here => format!(
                    "MASTER_ADDR={host} was not an address of rank 0's host, so check that it leads there, and that {}",
                    firewall(port)
                ),
                _ => format!("check that they have started, and that {}", firewall(port)),
            };
            let advice = (!binding.is_loopback()).then_some(advice);
            holder = Some(open(Listeners { local: beside.and_then(Result::ok), tcp }, advice));
            addresses.extend(bound);
        } else if let Some((store, name)) = &mut store {
            port = store.wait_for(name, settings.timeout, stop)?;
            addresses.iter_mut().for_each(|address| address.set_port(port));
        }
        let advice = match launch.store_holds_port {
            true => "check that rank 0 has not just failed",
            false => "check that all ranks have the same MASTER_ADDR, MASTER_PORT and WORLD_SIZE",
        };
        let advice = format!("{advice}, and that {}", firewall(port));
        let is_open = launch.rank == 0 || launch.store_holds_port;
        let other_kind = (is_here && !is_open).then_some(Address::Local(name));
        let addresses = addresses.into_iter().map(Address::Tcp).chain(other_kind).collect();
        let name = host_name.filter(|_| !is_open);
        Ok(Self { addresses, name, key, is_open, advice, kind: OVER_TCP, holder, _publisher: publisher })
    }
}

/// The end of the advice for a TCP rendezvous that cannot be reached.
pub(super) fn firewall(port: u16) -> String {
    format!("no firewall blocks TCP port {port} on the way to the rendezvous")
}

/// How many ports `IGNIS_PORTS` has, if one of them is the rendezvous's.
pub(super) fn shared_ports(listeners: &Listeners, exposure: &Exposure) -> Option<usize> {
    let port = listeners.tcp.first()?.local_address()?.port();
    exposure.ports.clone().filter(|ports| ports.contains(&port)).map(Iterator::count)
}

/// Tells the addresses of this host from others.
pub(super) fn are_own() -> impl Fn(IpAddr) -> bool {
    let own = interfaces().unwrap_or_default();
    move |ip| ip.is_loopback() || ip.is_unspecified() || own.iter().any(|it| it.1 == ip)
}

/// Where rank 0 listens.
fn choose_binding(master: &Master, is_here: bool, settings: &Settings) -> Result<Binding> {
    let requested = || settings.interface.as_deref().map(Binding::requested).transpose();
    let host = match master {
        Master::Host(host) => host.as_str(),
        Master::Nodes(nodes) if nodes.len() == 1 => &nodes[0],
        Master::Nodes(_) => "",
    };
    match parse_address(host) {
        // It may be that of a NAT or a Kubernetes service, which forwards it to any address of this host.
        Some(_) if !is_here => {
            requested()?.filter(|binding| !binding.is_loopback()).map_or_else(|| Binding::everywhere(&[]), Ok)
        }
        Some(address) if !address.is_unspecified() => Ok(Binding::exactly(address)),
        _ if host.eq_ignore_ascii_case("localhost") => Ok(Binding::loopback()),
        // A host's own name often resolves to loopback there, and to its real address elsewhere.
        _ => requested()?.map_or_else(|| Binding::everywhere(&[]), Ok),
    }
}

/// The master's addresses for now, and its name if that is worth looking up again.
fn locate(master: &Master, port: u16, stop: Stop<'_>) -> Result<(Vec<SocketAddr>, Option<HostName>)> {
    match master {
        Master::Nodes(nodes) => Ok((locate_nodes(nodes, port)?, None)),
        Master::Host(host) => match HostName::new(host, port) {
            Some(name) => Ok((Lookup::once(&name, FIRST_LOOKUP, stop)?, Some(name))),
            None => Ok((resolve(host, port).map_err(|error| not_found(host, error))?, None)),
        },
    }
}

fn locate_nodes(nodes: &[String], port: u16) -> Result<Vec<SocketAddr>> {
    let (mut addresses, mut unknown, mut failure) = (Vec::new(), Vec::new(), None);
    for node in nodes {
        match resolve(node, port) {
            Ok(found) => addresses.extend(found),
            Err(error) => {
                unknown.push(node.as_str());
                failure.get_or_insert(error);
            }
        }
    }
    let Some(failure) = failure else { return Ok(addresses) };
    let found: Vec<_> =
        slurm::addresses_of(&unknown).iter().filter_map(|it| resolve(it, port).ok()).collect();
    if found.len() < unknown.len() {
        let remedy = "scontrol gave no address for it either; set MASTER_ADDR to rank 0's address";
        return Err(unresolved("SLURM_STEP_NODELIST", unknown[0], failure, remedy));
    }
    Ok([addresses, found.concat()].concat())
}

fn warn_of_no_secret(address: SocketAddr) {
    static HAS_WARNED: AtomicBool = AtomicBool::new(false);
    if !HAS_WARNED.swap(true, Relaxed) {
        StandardError::print_line(&format!(
            "ignis: warning: this job listens on {address} with no secret, so anyone who reaches it can join; set IGNIS_TOKEN on all ranks"
        ));
    }
}
