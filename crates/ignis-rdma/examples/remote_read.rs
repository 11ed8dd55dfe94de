//! Reads a peer's memory while the peer does nothing.
//!
//!     cargo run -p ignis-rdma --example remote_read
//!
//! It runs on loopback, or on the adapter at `IGNIS_RDMA_ADDR`.
#![forbid(unsafe_code)]

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use ignis_rdma::{Access, Adapter, Listener, QueuePairOptions, RemoteRegion, Result};

const TIMEOUT: Duration = Duration::from_secs(30);

fn open() -> Result<Adapter> {
    match std::env::var_os("IGNIS_RDMA_ADDR") {
        Some(_) => Adapter::builder().open(),
        None => Adapter::open(Ipv4Addr::LOCALHOST.into()),
    }
}

fn offer(adapter: &Adapter, listener: &Listener) -> Result<()> {
    let cq = adapter.create_completion_queue(1)?;
    let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default())?;
    let region = adapter.register_memory(b"read while its owner slept".to_vec(), Access::REMOTE_READ)?;
    listener.next_request(TIMEOUT)?.accept(&qp, &region.remote()?.to_bytes())?;
    qp.wait_disconnected(TIMEOUT)
}

fn fetch(adapter: &Adapter, owner: SocketAddr) -> Result<String> {
    let cq = adapter.create_completion_queue(1)?;
    let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default())?;
    let remote = RemoteRegion::from_bytes(&adapter.create_connector()?.connect(&qp, owner, b"")?)?;

    let region = adapter.register_memory(vec![0u8; remote.size() as usize], Access::LOCAL)?;
    qp.read(region.buffer(..)?, remote, 0)?;
    cq.wait(TIMEOUT)?.result()?;
    Ok(String::from_utf8_lossy(&region.deregister()?).into_owned())
}

fn main() -> Result<()> {
    let (owner, reader) = (open()?, open()?);
    let listener = owner.listen(0)?;
    std::thread::scope(|scope| {
        let offering = scope.spawn(|| offer(&owner, &listener));
        println!("{:?}, through {reader}", fetch(&reader, listener.local_addr())?);
        offering.join().expect("the owner does not panic")
    })
}
