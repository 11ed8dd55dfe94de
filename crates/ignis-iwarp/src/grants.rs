//! The table that says which memory each token reaches.

#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::Result;

/// How many withdrawn tokens are remembered, to keep them from reuse and to explain a late access.
const REMEMBERED: usize = 1024;

bitflags::bitflags! {
    /// What a token allows. With no flag, the memory may only be the source of a Send or a Write.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Receives and Reads may land in the memory.
        const LOCAL_WRITE = 1;
        /// A peer may read the memory.
        const REMOTE_READ = 2;
        /// A peer may write the memory.
        const REMOTE_WRITE = 4;
    }
}

/// Who may present a token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// This process presents the token, in scatter/gather lists.
    Local,
    /// Any connected peer may present the token.
    AnyPeer,
    /// One queue pair's peer may present it. It names a window on the region with this local token.
    Window { pair: u64, region: u32 },
}

#[derive(Clone, Copy)]
pub(crate) struct Grant {
    /// The address of memory whose provenance has been exposed.
    pub start: u64,
    pub len: u64,
    pub access: Access,
    pub holder: Holder,
}

impl Grant {
    fn reach(&self, address: u64, len: usize, need: Access) -> Result<*mut u8, Denial> {
        if !self.access.contains(need) {
            return Err(Denial::Rights);
        }
        match address.checked_sub(self.start).and_then(|offset| self.len.checked_sub(offset)) {
            Some(room) if len as u64 <= room => Ok(std::ptr::with_exposed_provenance_mut(address as usize)),
            _ => Err(Denial::Bounds),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Denial {
    Token,
    Revoked,
    Bounds,
    Rights,
}

/// Memory is touched for a peer only under the read lock, and never by a call that blocks.
/// So once a token has been removed, its memory is left alone.
#[derive(Default)]
pub(crate) struct Grants(RwLock<Table>);

impl Grants {
    pub fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub(crate) struct Table {
    live: HashMap<u32, Grant>,
    revoked: VecDeque<u32>,
}

impl Table {
    /// Stores `grant` under a new, unpredictable token.
    pub fn add(&mut self, grant: Grant) -> Result<u32> {
        loop {
            let token = getrandom::u32().map_err(std::io::Error::from)?;
            // Cards give the smallest tokens special meanings.
            if token > 0xff && !self.live.contains_key(&token) && !self.revoked.contains(&token) {
                self.insert(token, grant);
                return Ok(token);
            }
        }
    }

    pub fn insert(&mut self, token: u32, grant: Grant) {
        self.live.insert(token, grant);
    }

    pub fn remove(&mut self, token: u32) {
        if self.live.remove(&token).is_some_and(|grant| grant.holder != Holder::Local) {
            if self.revoked.len() == REMEMBERED {
                self.revoked.pop_front();
            }
            self.revoked.push_back(token);
        }
    }

    /// The tokens of the windows bound to the region with this local token.
    pub fn windows_on(&self, local_token: u32) -> Vec<u32> {
        let on_it =
            |grant: &Grant| matches!(grant.holder, Holder::Window { region, .. } if region == local_token);
        self.live.iter().filter(|(_, grant)| on_it(grant)).map(|(&token, _)| token).collect()
    }

    /// The queue pair that a window's token is tied to.
    pub fn window_pair(&self, token: u32) -> Option<u64> {
        match self.live.get(&token)?.holder {
            Holder::Window { pair, .. } => Some(pair),
            _ => None,
        }
    }

    pub fn allows_locally(&self, token: u32, address: u64, len: usize, need: Access) -> bool {
        self.live
            .get(&token)
            .is_some_and(|it| it.holder == Holder::Local && it.reach(address, len, need).is_ok())
    }

    /// Finds the memory that `pair`'s peer names. The pointer is valid while the table is locked.
    pub fn reach(
        &self,
        pair: u64,
        token: u32,
        address: u64,
        len: usize,
        need: Access,
    ) -> Result<*mut u8, Denial> {
        match self.live.get(&token) {
            Some(grant) if grant.holder == Holder::AnyPeer || self.window_pair(token) == Some(pair) => {
                grant.reach(address, len, need)
            }
            None if self.revoked.contains(&token) => Err(Denial::Revoked),
            _ => Err(Denial::Token),
        }
    }
}
