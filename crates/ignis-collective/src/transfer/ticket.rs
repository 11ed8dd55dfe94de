//! The bytes that let another process reach one region.

#![forbid(unsafe_code)]

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::wire::{Grant, Profile};
use crate::endpoint::InterfaceAddress;
use crate::net::{Key, PROTOCOL, encode};
use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 4] = b"IGNT";
const CHECKSUM_BYTES: usize = 8;
/// Far more than a host with every address in use needs.
const LONGEST: usize = 64 << 10;

/// How to reach an agent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contact {
    pub address: InterfaceAddress,
    pub port: u32,
    /// Lets its holder connect, which gives no right to any region.
    pub key: [u8; 32],
    pub profile: Profile,
}

pub struct Ticket {
    pub contact: Arc<Contact>,
    pub grant: Grant,
    /// The owner's signature of the grant, which never crosses a connection.
    pub secret: [u8; 32],
}

/// What shows an owner that the agent with this id holds `secret`.
pub fn proof_key(secret: &[u8; 32], initiator: u128) -> Key {
    Key::new(secret).derive(&initiator)
}

/// It never ends in a zero, so tickets can be padded to one length.
fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    (u64::from_be_bytes(blake3::hash(bytes).as_bytes().as_chunks().0[0]) | 1).to_be_bytes()
}

impl Ticket {
    pub fn to_bytes(&self) -> Vec<u8> {
        Self::seal(&encode(&(&*self.contact, self.grant, self.secret)))
    }

    pub fn seal(body: &[u8]) -> Vec<u8> {
        let bytes = [MAGIC, &PROTOCOL.to_le_bytes()[..], body].concat();
        [&bytes[..], &checksum(&bytes)].concat()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |why: &str| {
            let message =
                format!("these {} bytes {why}; pass what `ticket` returned, unchanged", bytes.len());
            Error::new(ErrorKind::InvalidTicket, message)
        };
        let padding = bytes.iter().rev().take(LONGEST).take_while(|&&byte| byte == 0).count();
        let bytes = &bytes[..bytes.len() - padding];
        let rest = bytes.strip_prefix(MAGIC).filter(|_| bytes.len() <= LONGEST);
        let rest = rest.ok_or_else(|| invalid("are not a ticket"))?;
        let damaged = || invalid("are a ticket that has been cut short or changed");
        let (signed, _) =
            bytes.split_last_chunk().filter(|it| checksum(it.0) == *it.1).ok_or_else(damaged)?;
        let (protocol, body) =
            rest.split_first_chunk().filter(|_| signed.len() > MAGIC.len()).ok_or_else(damaged)?;
        let protocol = u16::from_le_bytes(*protocol);
        if protocol != PROTOCOL {
            let message = format!(
                "the ticket is of protocol {protocol}, but this Ignis speaks {PROTOCOL}; use one version for all agents"
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let (contact, grant, secret) = postcard::from_bytes(body).map_err(|_| damaged())?;
        Ok(Self { contact: Arc::new(contact), grant, secret })
    }
}
