//! Starts the endpoint thread with the process's first port, and ends it with the last.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, Weak, mpsc};
use std::time::Duration;

use ignis_os::fork::Generation;
use ignis_os::poller::Poller;

use super::event_loop::{Command, EventLoop};
use super::interface::{Interface, InterfaceOptions};
use super::port::LINGER;
use crate::base::lock;
use crate::base::settings::Settings;
use crate::{Error, Result, transport};

static CURRENT: Mutex<Weak<Endpoint>> = Mutex::new(Weak::new());

/// What other threads share with the endpoint thread.
pub struct Endpoint {
    pub poller: Poller,
    generation: Generation,
    queue: Mutex<Queue>,
    interfaces: Mutex<Vec<Weak<Interface>>>,
    ports: AtomicU32,
}

#[derive(Default)]
struct Queue {
    commands: Vec<Command>,
    /// The thread ends when this falls to 0, and a later lease starts a new endpoint.
    leases: usize,
}

impl Endpoint {
    pub fn send(&self, command: Command) {
        lock(&self.queue).commands.push(command);
        self.poller.notify();
    }

    /// `None` once the thread should end.
    pub fn take_commands(&self) -> Option<Vec<Command>> {
        let mut queue = lock(&self.queue);
        let (commands, is_leased) = (std::mem::take(&mut queue.commands), queue.leases > 0);
        drop(queue);
        is_leased.then_some(commands)
    }

    /// Numbers are not used again, so no frame of an old communicator can reach a new one.
    pub fn next_port(&self) -> u32 {
        self.ports.fetch_add(1, Relaxed)
    }

    /// The interface with these options, which is opened if there is none.
    pub fn interface(
        &self,
        options: InterfaceOptions,
        settings: &Settings,
        ranks: usize,
    ) -> Result<Arc<Interface>> {
        let transport_settings = transport::describe(settings)?;
        // Opening and closing an interface may log, so neither happens under the lock.
        let open: Vec<_> = lock(&self.interfaces).iter().filter_map(Weak::upgrade).collect();
        if let Some(found) =
            open.into_iter().find(|it| it.options == options && it.transport_settings == transport_settings)
        {
            return Ok(found);
        }
        let opened = Arc::new(Interface::open(options, settings, ranks)?);
        let mut interfaces = lock(&self.interfaces);
        interfaces.retain(|interface| interface.strong_count() > 0);
        interfaces.push(Arc::downgrade(&opened));
        Ok(opened)
    }
}

/// Keeps the endpoint thread running.
pub struct Lease {
    pub endpoint: Arc<Endpoint>,
}

impl Lease {
    pub fn new() -> Result<Self> {
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| ignis_os::process::at_exit(say_goodbye));
        let mut current = lock(&CURRENT);
        if let Some(endpoint) = current.upgrade().filter(|endpoint| !endpoint.generation.is_inherited()) {
            let mut queue = lock(&endpoint.queue);
            if queue.leases > 0 {
                queue.leases += 1;
                drop(queue);
                return Ok(Self { endpoint });
            }
        }
        let start = || {
            let endpoint = Arc::new(Endpoint {
                poller: Poller::new()?,
                generation: Generation::current(),
                queue: Mutex::new(Queue { commands: Vec::new(), leases: 1 }),
                interfaces: Mutex::default(),
                ports: AtomicU32::new(0),
            });
            let shared = Arc::clone(&endpoint);
            let thread = std::thread::Builder::new().name("ignis-endpoint".into());
            thread.spawn(move || EventLoop::new(shared).run()).map(|_| endpoint)
        };
        let endpoint = start().map_err(|error| Error::system("start the endpoint thread", error))?;
        *current = Arc::downgrade(&endpoint);
        Ok(Self { endpoint })
    }
}

impl Clone for Lease {
    fn clone(&self) -> Self {
        lock(&self.endpoint.queue).leases += 1;
        Self { endpoint: Arc::clone(&self.endpoint) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.endpoint.queue).leases -= 1;
        self.endpoint.poller.notify();
    }
}

/// Closes every port. A process that exits with communicators open has not died, and its peers may still finish
/// its last call.
pub extern "C" fn say_goodbye() {
    transport::deliver_before_exit();
    // Other threads may have been ended while they held these locks.
    let endpoint = CURRENT.try_lock().ok().and_then(|current| current.upgrade());
    let Some(endpoint) = endpoint.filter(|endpoint| !endpoint.generation.is_inherited()) else { return };
    let (sender, closed) = mpsc::channel();
    let pause = |_: &_| std::thread::sleep(Duration::from_millis(1));
    let queue = (0..50).find_map(|_| endpoint.queue.try_lock().inspect_err(pause).ok());
    if let Some(mut queue) = queue.filter(|queue| queue.leases > 0) {
        queue.commands.push(Command::CloseAll(sender));
        drop(queue);
        endpoint.poller.notify();
        let _ = closed.recv_timeout(LINGER * 2);
    }
}
