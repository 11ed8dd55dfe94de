//! Users' shared buffers, as the peer knows them. Each is passed to it once, and then named by its slot.

#![forbid(unsafe_code)]

use std::io;
use std::sync::{Arc, Weak};

use ignis_os::segment::Mapping;
use ignis_os::shared::SharedRegion;

use super::connection::{Inbox, ShmConnection};
use crate::base::error::garbled;
use crate::base::lock;

const SLOTS: usize = 64;

/// The buffers that this end has passed to the peer.
#[derive(Default)]
pub struct Exported {
    slots: Vec<Weak<SharedRegion>>,
    sent: u64,
}

impl Exported {
    /// Makes sure that the peer can map `region`. Returns its slot, and how many handles the peer must have taken.
    pub fn export(
        &mut self,
        region: &Arc<SharedRegion>,
        connection: &ShmConnection,
        link: u64,
    ) -> io::Result<[u64; 2]> {
        if let Some(slot) = self.slots.iter().position(|given| given.as_ptr() == Arc::as_ptr(region)) {
            return Ok([slot as u64, self.sent]);
        }
        // The slots of freed buffers are reused first, which makes the peer unmap those.
        let freed = self.slots.iter().position(|given| given.strong_count() == 0);
        let slot = freed.unwrap_or(if self.slots.len() < SLOTS {
            self.slots.len()
        } else {
            self.sent as usize % SLOTS
        });
        connection.send_region(link, slot, region.mapping().size(), region.handle())?;
        self.slots.resize(self.slots.len().max(slot + 1), Weak::new());
        self.slots[slot] = Arc::downgrade(region);
        self.sent += 1;
        Ok([slot as u64, self.sent])
    }
}

/// The buffers that the peer has passed to this end.
#[derive(Default)]
pub struct Imported {
    slots: Vec<Option<Mapping>>,
    taken: u64,
}

impl Imported {
    /// Takes mappings from the inbox until `count` have been taken in all. Returns whether that many had arrived.
    pub fn catch_up(&mut self, count: u64, inbox: &Inbox) -> io::Result<bool> {
        if self.taken < count {
            self.slots.resize_with(SLOTS, || None);
            let mut arrived = lock(&inbox.regions);
            let wanted = arrived.len().min((count - self.taken) as usize);
            for (slot, mapping) in arrived.drain(..wanted) {
                *self.slots.get_mut(slot).ok_or_else(|| garbled("a slot that does not exist"))? = mapping;
                self.taken += 1;
            }
        }
        Ok(self.taken >= count)
    }

    /// Where a range of a slot lies here, unless it could not be mapped.
    pub fn find(&self, slot: u64, offset: u64, len: u64) -> Option<*const u8> {
        let mapping = self.slots.get(slot as usize)?.as_ref()?;
        (offset.checked_add(len)? <= mapping.size() as u64)
            .then(|| mapping.start().wrapping_add(offset as usize).cast_const())
    }
}
