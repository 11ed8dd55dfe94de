//! An agent's regions, and the check of a ticket against them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::MOST_REGIONS;
use super::copier::Copier;
use super::gate::Gates;
use super::notes::Notes;
use super::place::Place;
use super::rdma::Rdma;
use super::region::{Access, RegionState};
use super::ticket::proof_key;
use super::wire::{Grant, Refusal};
use crate::base::log::log;
use crate::base::settings::unreadable;
use crate::base::{lock, random};
use crate::model::call::invalid;
use crate::net::Key;
use crate::{Error, ErrorKind, Result};

/// What an agent's sessions serve from.
pub(super) struct Catalog {
    /// Signs grants, so that a ticket is known to be genuine even after its region has gone.
    key: Key,
    regions: Mutex<BTreeMap<u64, Arc<RegionState>>>,
    pub notes: Notes,
    pub gates: Arc<Gates>,
    pub copier: Arc<Copier>,
    pub rdma: Option<Arc<Rdma>>,
}

impl Catalog {
    pub fn new(rdma: Option<Arc<Rdma>>) -> Result<Self> {
        let gates = Gates::new().map_err(|error| Error::system("make shared memory", error))?;
        Ok(Self {
            key: Key::new(&random::<32>()),
            regions: Mutex::default(),
            notes: Notes::default(),
            copier: Arc::default(),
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
