//! Memory regions and the windows bound to them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::error::require;
use crate::grants::{Grant, Grants, Holder};
use crate::{Access, Device, Error, Result, Status, lock};

/// Registered memory. Dropping it withdraws its tokens and those of its windows.
pub struct Region {
    grants: Arc<Grants>,
    local: u32,
    remote: u32,
    registered: AtomicBool,
}

impl Device {
    /// Registers `len` bytes. A peer names them by their address in this process.
    ///
    /// # Safety
    /// Until the region is deregistered or dropped, the memory stays valid for what `access` allows
    /// peers, and no Rust reference to it conflicts with that.
    pub unsafe fn register(&self, start: *mut u8, len: usize, access: Access) -> Result<Region> {
        require(!start.is_null(), "address")?;
        require(len > 0 && start.addr().checked_add(len).is_some(), "length")?;
        let grant =
            |holder| Grant { start: start.expose_provenance() as u64, len: len as u64, access, holder };
        let mut table = self.grants().write();
        let local = table.add(grant(Holder::Local))?;
        let remote = table.add(grant(Holder::AnyPeer)).inspect_err(|_| table.remove(local))?;
        Ok(Region { grants: self.grants().clone(), local, remote, registered: AtomicBool::new(true) })
    }

    /// Makes an unbound window.
    pub fn create_window(&self) -> Window {
        Window { grants: self.grants().clone(), binding: Mutex::default() }
    }
}

impl Region {
    /// The token for scatter/gather lists. It is of no use to a peer.
    pub fn local_token(&self) -> u32 {
        self.local
    }

    /// The token for peers, as the number that iWARP sends big-endian.
    pub fn remote_token(&self) -> u32 {
        self.remote
    }

    /// Withdraws the tokens; afterwards no peer touches the memory. `Busy` while a window is bound.
    pub fn deregister(&self) -> Result<()> {
        self.withdraw(false)
    }

    fn withdraw(&self, with_windows: bool) -> Result<()> {
        let mut table = self.grants.write();
        if self.registered.load(Relaxed) {
            let windows = table.windows_on(self.local);
            if !with_windows && !windows.is_empty() {
                return Err(Error::Busy);
            }
            for token in windows.into_iter().chain([self.local, self.remote]) {
                table.remove(token);
            }
            self.registered.store(false, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.withdraw(true);
    }
}

/// Access to part of a region for the peer of one queue pair. Dropping it withdraws that access.
pub struct Window {
    grants: Arc<Grants>,
    binding: Mutex<Binding>,
}

#[derive(Default)]
struct Binding {
    token: u32,
    /// This is cleared as soon as an Invalidate is posted, so that a Bind may be posted behind it.
    bound: bool,
}

impl Window {
    /// The token of the latest Bind, which is valid once that has been posted. It is 0 before the first.
    pub fn remote_token(&self) -> u32 {
        lock(&self.binding).token
    }

    pub(crate) fn belongs_to(&self, device: &Device) -> bool {
        Arc::ptr_eq(&self.grants, device.grants())
    }

    /// Grants access at once: nobody can know the new token before the Bind has been posted.
    pub(crate) fn bind(
        &self,
        pair: u64,
        region: &Region,
        start: u64,
        len: usize,
        access: Access,
    ) -> Result<u32, Status> {
        let mut binding = lock(&self.binding);
        let mut table = self.grants.write();
        if binding.bound && table.window_pair(binding.token).is_some() {
            return Err(Status::InvalidRequest);
        }
        let need = if access.contains(Access::REMOTE_WRITE) { Access::LOCAL_WRITE } else { Access::empty() };
        if !Arc::ptr_eq(&self.grants, &region.grants) || !table.allows_locally(region.local, start, len, need)
        {
            return Err(Status::LocalAccess);
        }
        let holder = Holder::Window { pair, region: region.local };
        let token = table.add(Grant { start, len: len as u64, access, holder });
        *binding = Binding { token: token.map_err(|_| Status::InvalidRequest)?, bound: true };
        Ok(binding.token)
    }

    /// Gives up the token, for an Invalidate to withdraw when its turn comes.
    pub(crate) fn unbind(&self, pair: u64) -> Result<u32, Status> {
        let mut binding = lock(&self.binding);
        if !binding.bound || self.grants.read().window_pair(binding.token) != Some(pair) {
            return Err(Status::InvalidRequest);
        }
        binding.bound = false;
        Ok(binding.token)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let token = lock(&self.binding).token;
        let mut table = self.grants.write();
        if table.window_pair(token).is_some() {
            table.remove(token);
        }
    }
}
