//! Sends a counter back and forth between two queue pairs.
//!
//!     cargo run -p ignis-rdma --example ping_pong
//!
//! It runs on loopback, or on the adapter at `IGNIS_RDMA_ADDR`.
#![forbid(unsafe_code)]

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use ignis_rdma::{
    Access, Adapter, CompletionQueue, MemoryRegion, Operation, PinnedMemory, QueuePair, QueuePairOptions,
    Request, Result,
};

const ROUNDS: u64 = 1000;
const TIMEOUT: Duration = Duration::from_secs(30);

struct Player {
    cq: CompletionQueue,
    qp: QueuePair,
    inbox: MemoryRegion,
}

impl Player {
    fn new(adapter: &Adapter) -> Result<Self> {
        let cq = adapter.create_completion_queue(CompletionQueue::DEFAULT_DEPTH)?;
        let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default())?;
        let inbox = adapter.register_memory(PinnedMemory::new(8)?, Access::LOCAL)?;
        // A send that finds no receive is fatal, so one is always posted before the peer may send.
        qp.receive(inbox.buffer(..)?, 0)?;
        Ok(Self { cq, qp, inbox })
    }

    fn hit(&self, count: u64) -> Result<()> {
        Ok(self.qp.post(Request::send_inline(&count.to_le_bytes()).unsignalled())?)
    }

    fn catch(&self) -> Result<u64> {
        let completion = self.cq.wait(TIMEOUT)?;
        completion.result()?;
        assert_eq!(completion.operation(), Operation::Receive);
        // Dropping the completion returns its buffer to the region.
        drop(completion);
        let mut count = [0; 8];
        self.inbox.read(&mut count, 0)?;
        self.qp.receive(self.inbox.buffer(..)?, 0)?;
        Ok(u64::from_le_bytes(count))
    }
}

fn main() -> Result<()> {
    let adapter = match std::env::var_os("IGNIS_RDMA_ADDR") {
        Some(_) => Adapter::builder().open()?,
        None => Adapter::open(Ipv4Addr::LOCALHOST.into())?,
    };
    let (client, server, listener) = (Player::new(&adapter)?, Player::new(&adapter)?, adapter.listen(0)?);
    std::thread::scope(|scope| {
        let serving = scope.spawn(|| {
            listener.next_request(TIMEOUT)?.accept(&server.qp, b"")?;
            (0..ROUNDS).try_for_each(|_| server.hit(server.catch()? + 1))
        });
        adapter.create_connector()?.connect(&client.qp, listener.local_addr(), b"")?;
        let (start, mut count) = (Instant::now(), 0);
        for _ in 0..ROUNDS {
            client.hit(count + 1)?;
            count = client.catch()?;
        }
        println!("counted to {count} on {adapter}, {:.1?} a round trip", start.elapsed() / ROUNDS as u32);
        serving.join().expect("the server does not panic")
    })
}
