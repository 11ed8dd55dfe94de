//! A forwarded port, as NAT would give, that shows what passes through it.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

pub struct Relay {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    seen: Mutex<Vec<u8>>,
    is_closed: AtomicBool,
}

impl Relay {
    pub fn to(host: &str, port: u16) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), (host.to_owned(), port));
        let relay = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = Arc::clone(&relay.shared);
        std::thread::spawn(move || {
            for near in listener.incoming().flatten().take_while(|_| !shared.is_closed.load(SeqCst)) {
                let Ok(far) = TcpStream::connect(&target) else { continue };
                for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                    let shared = Arc::clone(&shared);
                    std::thread::spawn(move || shared.pass_on(from, to));
                }
            }
        });
        relay
    }

    /// What has passed so far, in both directions.
    pub fn seen(&self) -> Vec<u8> {
        self.shared.seen.lock().unwrap().clone()
    }
}

impl Shared {
    fn pass_on(&self, mut from: TcpStream, mut to: TcpStream) {
        let (mut buffer, _) = (vec![0; 1 << 16], to.set_nodelay(true));
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            self.seen.lock().unwrap().extend(&buffer[..count]);
            if to.write_all(&buffer[..count]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}
