//! Users' shared buffers, as the peer knows them. Each is passed once, and then named by its slot.

use std::io;
use std::sync::{Arc, Weak};

use ignis_os::local;
use ignis_os::process::Process;
use ignis_os::segment::Mapping;
use ignis_os::shared::Region;
use ignis_os::socket::Socket;

use crate::transport::garbled;

const SLOTS: usize = 64;

/// What the peer has been given.
#[derive(Default)]
pub struct Given {
    slots: Vec<Weak<Region>>,
    parcels: u64,
}

impl Given {
    /// Makes sure that the peer can map `region`. Returns its slot, and how many parcels the peer must have read.
    pub fn share(&mut self, region: &Arc<Region>, socket: &Socket, peer: &Process) -> io::Result<[u64; 2]> {
        if let Some(slot) = self.slots.iter().position(|given| given.as_ptr() == Arc::as_ptr(region)) {
            return Ok([slot as u64, self.parcels]);
        }
        // Freed buffers first, so that the peer lets go of them.
        let freed = self.slots.iter().position(|given| given.strong_count() == 0);
        let slot = freed.unwrap_or(if self.slots.len() < SLOTS {
            self.slots.len()
        } else {
            self.parcels as usize % SLOTS
        });
        local::send_parcel(socket, peer, [slot as u64, region.mapping().size() as u64], &[region.handle()])?;
        self.slots.resize(self.slots.len().max(slot + 1), Weak::new());
        self.slots[slot] = Arc::downgrade(region);
        self.parcels += 1;
        Ok([slot as u64, self.parcels])
    }
}

/// What the peer has given.
#[derive(Default)]
pub struct Taken {
    slots: Vec<Option<Mapping>>,
    parcels: u64,
}

impl Taken {
    /// Maps what has been sent. Returns whether `parcels` have now been read.
    pub fn catch_up(&mut self, parcels: u64, socket: &Socket) -> io::Result<bool> {
        while self.parcels < parcels {
            let Some(parcel) = local::receive_parcel(socket)? else { return Ok(false) };
            self.slots.resize_with(SLOTS, || None);
            let slot = self
                .slots
                .get_mut(parcel.words[0] as usize)
                .ok_or_else(|| garbled("a slot that does not exist"))?;
            *slot = parcel
                .handles
                .first()
                .and_then(|handle| Mapping::read_only(handle, parcel.words[1] as usize).ok());
            self.parcels += 1;
        }
        Ok(true)
    }

    /// Where a range of a slot lies here, unless it could not be mapped.
    pub fn find(&self, slot: u64, offset: u64, len: u64) -> Option<*const u8> {
        let mapping = self.slots.get(slot as usize)?.as_ref()?;
        (offset.checked_add(len)? <= mapping.size() as u64)
            .then(|| mapping.start().wrapping_add(offset as usize).cast_const())
    }
}
