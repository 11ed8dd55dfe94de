#![forbid(unsafe_code)]

use std::ffi::c_void;
use std::fmt;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, RwLock, Weak};

use ignis_os::fork::Generation;

use crate::provider::Device;
use crate::{AdapterBuilder, AdapterInfo, Capabilities, Error, ErrorKind, Guard, Provider, Result, lock};

/// An open RDMA adapter. Objects from different adapters cannot be used together.
///
/// Clones share the adapter. Its children keep it open, so they may be dropped in any order.
/// In a forked child they all give errors, and dropping them leaves the parent's alone.
#[derive(Clone)]
pub struct Adapter(Arc<Core>);

struct Core {
    info: AdapterInfo,
    address: IpAddr,
    generation: Generation,
    device: RwLock<Option<Box<dyn Device>>>,
    children: Mutex<Vec<(Stage, Weak<dyn Child>)>>,
    closing: Mutex<()>,
}

/// The order in which children are closed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    Listener,
    QueuePair,
    SharedReceiveQueue,
    CompletionQueue,
    Region,
}

pub(crate) trait Child: Send + Sync {
    /// Releases the provider's object. Calling it again does nothing.
    fn close(&self) -> Result<()>;
}

impl Adapter {
    /// Opens the best adapter that has this local address: a card if there is one, or else `soft`.
    /// `IGNIS_RDMA_PROVIDER` overrides the choice.
    pub fn open(address: IpAddr) -> Result<Self> {
        Self::builder().address(address).open()
    }

    /// Chooses an adapter by provider, address or device name.
    pub fn builder() -> AdapterBuilder {
        AdapterBuilder::default()
    }

    pub(crate) fn new(info: AdapterInfo, address: IpAddr, device: Box<dyn Device>) -> Self {
        let (device, generation) = (RwLock::new(Some(device)), Generation::current());
        let (children, closing) = Default::default();
        Self(Arc::new(Core { info, address, generation, device, children, closing }))
    }

    /// The adapter's name, addresses and the like, as they were when it was opened.
    pub fn info(&self) -> &AdapterInfo {
        &self.0.info
    }

    /// The provider that supplies the adapter.
    pub fn provider(&self) -> Provider {
        self.0.info.provider
    }

    /// The provider's number for the adapter.
    pub fn id(&self) -> u64 {
        self.0.info.id
    }

    /// The local address that the adapter listens on and connects from.
    pub fn address(&self) -> IpAddr {
        self.0.address
    }

    /// The adapter's limits and optional operations.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.info.capabilities
    }

    /// The `ibv_context` or `IND2Adapter`. Null for `soft`, and once closed.
    pub fn raw_handle(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.with_device(|device| Ok(device.handle())).unwrap_or(0))
    }

    /// Closes listeners, queue pairs, the other queues, regions and then the adapter. It may be repeated.
    ///
    /// Outstanding requests complete as flushed, and can still be polled to get their buffers back.
    /// Memory stays valid. Any other use of a child gives [`Closed`](crate::ErrorKind::Closed).
    /// If a provider will not let go of some memory, that memory is leaked and this reports why.
    pub fn close(&self) -> Result<()> {
        self.check_process()?;
        // Dropping the device joins its thread, where a waker may be in `close`. So the lock drops first.
        let _device;
        let _one_at_a_time = lock(&self.0.closing);
        _device = Guard::new(self.0.device.write()).take();
        let mut children = std::mem::take(&mut *lock(&self.0.children));
        children.sort_by_key(|(stage, _)| *stage);
        let closed: Vec<_> =
            children.iter().filter_map(|(_, child)| child.upgrade()).map(|it| it.close()).collect();
        closed.into_iter().collect()
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.with_device(|_| Ok(())).is_err()
    }

    /// Fails in a forked child, which has none of the providers' threads and may find their locks held.
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.0.generation.is_inherited() {
            let message = match cfg!(windows) {
                true => "the process is exiting, and the provider's threads have ended",
                false => "a forked child cannot use its parent's adapter; open one after the fork",
            };
            return Err(Error::new(ErrorKind::Closed, message));
        }
        Ok(())
    }

    /// In a forked child, keeps `shared` from ever being dropped.
    pub(crate) fn leak_if_inherited<T>(&self, shared: &Arc<T>) -> bool {
        let is_inherited = self.0.generation.is_inherited();
        if is_inherited {
            std::mem::forget(shared.clone());
        }
        is_inherited
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn with_device<T>(&self, action: impl FnOnce(&dyn Device) -> Result<T>) -> Result<T> {
        self.check_process()?;
        let device = Guard::new(self.0.device.read());
        action(device.as_deref().ok_or_else(Error::closed)?)
    }

    /// Creates a child that `close` will find.
    pub(crate) fn adopt<T: Child + 'static>(
        &self,
        stage: Stage,
        create: impl FnOnce(&dyn Device) -> Result<Arc<T>>,
    ) -> Result<Arc<T>> {
        self.with_device(|device| {
            let child = create(device)?;
            let mut children = lock(&self.0.children);
            if children.len() == children.capacity() {
                children.retain(|(_, child)| child.strong_count() > 0);
            }
            children.push((stage, Arc::downgrade(&child) as _));
            Ok(child)
        })
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.leak_if_inherited(&self.0);
    }
}

impl fmt::Display for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ({}, {})", self.0.info.name, self.provider(), self.address())
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Adapter({self})")
    }
}
