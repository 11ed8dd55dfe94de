//! Unique ids.

#![forbid(unsafe_code)]

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

use ignis_os::local;
use serde::{Deserialize, Serialize};

use super::address::{RendezvousAddress, Role, firewall, shared_ports};
use super::holder::Holder;
use super::rendezvous::Rendezvous;
use crate::base::settings::Settings;
use crate::base::{hex, random};
use crate::model::call::invalid;
use crate::net::{Address, Binding, Exposure, Key, Listeners, PROTOCOL};
use crate::{Error, ErrorKind, Result};

const BYTES: usize = 128;
/// `MAGIC`, the protocol, a checksum, then the contents.
const MAGIC: &[u8; 4] = b"IGID";
const CONTENTS_AT: usize = 10;

/// Where the ranks of one new communicator meet, and its secret.
///
/// One process makes it and hands it to every rank, as bytes or as text. That process must live until
/// they have joined, but need not be one of them. An id is good once. Keep it as you would a password.
#[derive(Clone, PartialEq, Eq)]
pub struct UniqueId(Contents);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Contents {
    secret: [u8; 16],
    addresses: Vec<SocketAddr>,
}

impl UniqueId {
    pub(crate) fn open(settings: &Settings, beyond_this_host: bool) -> Result<Self> {
        let mut id = Self(Contents { secret: random(), addresses: Vec::new() });
        let mut listeners =
            Listeners { local: local::Listener::bind(&id.local_name()).ok(), tcp: Vec::new() };
        let mut ports = None;
        if beyond_this_host || listeners.local.is_none() {
            let binding = match &settings.interface {
                Some(interface) => Binding::requested(interface)?,
                None if beyond_this_host => Binding::everywhere(&[])?,
                None => Binding::loopback(),
            };
            let exposure = Exposure::read(settings)?;
            (listeners.tcp, id.0.addresses) = binding.exposed(exposure.clone()).listen_for_rendezvous(0)?;
            ports = shared_ports(&listeners, &exposure);
            while postcard::to_slice(&id.0, &mut [0; BYTES - CONTENTS_AT]).is_err() {
                id.0.addresses.pop();
            }
        }
        let mut rendezvous = Rendezvous::new(listeners, id.key(), false, Role::Independent(settings.timeout));
        rendezvous.shared_ports = ports;
        rendezvous.advice = id.firewall().map(|it| format!("check that they have started, and that {it}"));
        Holder::start(rendezvous).register(id.local_name())?;
        Ok(id)
    }

    /// The advice on firewalls, unless the id is for one host.
    fn firewall(&self) -> Option<String> {
        self.0
            .addresses
            .iter()
            .find(|address| !address.ip().is_loopback())
            .map(|address| firewall(address.port()))
    }

    fn key(&self) -> Key {
        Key::new(&self.0.secret)
    }

    fn local_name(&self) -> String {
        format!("ignis-meet-{}", hex(&self.key().sign(&"name")[..12]))
    }

    pub(crate) fn rendezvous_address(&self) -> RendezvousAddress {
        let tcp = self.0.addresses.iter().copied().map(Address::Tcp);
        let advice =
            "an id is good once, while its maker lives, and on the IGNIS_INTERFACE that it was made with";
        let firewall = self.firewall().map(|it| {
            format!(
                "; check that {it}; the maker's IGNIS_PORTS and IGNIS_ADVERTISE set that port and address"
            )
        });
        RendezvousAddress {
            addresses: [Address::Local(self.local_name())].into_iter().chain(tcp).collect(),
            name: None,
            key: self.key(),
            is_open: true,
            advice: format!("{advice}{}", firewall.unwrap_or_default()),
            kind: "a unique id",
            holder: Holder::find(&self.local_name()),
            _publisher: None,
        }
    }

    /// The id as bytes, as many as NCCL's.
    pub fn to_bytes(&self) -> [u8; BYTES] {
        Self::seal(&postcard::to_stdvec(&self.0).expect("an id is plain data"))
    }

    /// The addresses were cut so that the contents fit.
    pub(super) fn seal(contents: &[u8]) -> [u8; BYTES] {
        let mut bytes = [0; BYTES];
        bytes[CONTENTS_AT..].iter_mut().zip(contents).for_each(|(to, from)| *to = *from);
        let prefix = [&MAGIC[..], &PROTOCOL.to_le_bytes(), &checksum(&bytes)].concat();
        bytes[..CONTENTS_AT].copy_from_slice(&prefix);
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if bytes.len() != BYTES || !bytes.starts_with(MAGIC) {
            return Err(invalid(format!(
                "these {} bytes are not a unique id; pass on all {BYTES} that Ignis made",
                bytes.len()
            )));
        }
        let protocol = u16::from_le_bytes([bytes[4], bytes[5]]);
        if protocol != PROTOCOL {
            let message = format!(
                "the unique id is of protocol {protocol}, but this Ignis speaks {PROTOCOL}; use one version for all ranks"
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let contents = postcard::from_bytes(&bytes[CONTENTS_AT..])
            .ok()
            .filter(|_| bytes[6..CONTENTS_AT] == checksum(bytes));
        contents
            .map(Self)
            .ok_or_else(|| invalid("the unique id was damaged on its way here; pass it on unchanged"))
    }
}

fn checksum(id: &[u8]) -> [u8; 4] {
    blake3::hash(&id[CONTENTS_AT..]).as_bytes().as_chunks().0[0]
}

/// As 256 hexadecimal digits, secret included.
impl fmt::Display for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex(&self.to_bytes()))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text
            .chars()
            .filter(|letter| !letter.is_whitespace() && *letter != '\u{feff}')
            .map(|letter| letter.to_digit(16));
        let digits: Option<Vec<u32>> = digits.take(2 * BYTES + 1).collect();
        let digits = digits.filter(|digits| digits.len() == 2 * BYTES);
        let digits = digits.ok_or_else(|| {
            invalid(format!("a unique id is {} hexadecimal digits; pass it on whole", 2 * BYTES))
        })?;
        Self::from_bytes(&digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect::<Vec<u8>>())
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("UniqueId").field("addresses", &self.0.addresses).finish_non_exhaustive()
    }
}
