//! What both ends of a test have: a queue pair, and a region that is a source followed by a sink.

use std::time::{Duration, Instant};

use ignis::rdma::{
    self, Access, Adapter, CompletionQueue, MemoryRegion, QueuePair, QueuePairOptions, Request, Span,
};

use super::params::TestParams;
use crate::Result;

/// How long a peer may be silent.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(60);
/// Requests in flight in a bandwidth test.
pub const WINDOW: u64 = 16;
/// The server returns one credit message for this many sends.
pub const CREDIT: u64 = WINDOW / 2;
/// Sleeping is not what is being measured, so a wait polls for this long first.
const POLL_FOR: Duration = Duration::from_millis(2);

pub struct Connection {
    pub params: TestParams,
    pub qp: QueuePair,
    pub region: MemoryRegion<Vec<u8>>,
    cq: CompletionQueue,
    /// The numbers of completed requests and of received messages, and the last message's length.
    pub finished: u64,
    pub received: u64,
    pub last_len: usize,
}

impl Connection {
    pub fn new(adapter: &Adapter, params: TestParams) -> Result<Self> {
        let cq = adapter.create_completion_queue(CompletionQueue::DEFAULT_DEPTH)?;
        let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default())?;
        let mut memory = params.pattern();
        memory.resize(2 * params.bytes, 0);
        let region = adapter.register_memory(memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        Ok(Self { params, qp, region, cq, finished: 0, received: 0, last_len: 0 })
    }

    pub fn source(&self) -> Result<Span> {
        Ok(self.region.span(..self.params.bytes)?)
    }

    pub fn sink(&self) -> Result<Span> {
        Ok(self.region.span(self.params.bytes..)?)
    }

    pub fn sink_holds(&self, expected: &[u8]) -> Result<bool> {
        let mut bytes = vec![0; expected.len()];
        self.region.read(&mut bytes, self.params.bytes)?;
        Ok(bytes == expected)
    }

    /// Sends a message from `offset`, inline if it fits. Only a failure makes a completion.
    pub fn send_unsignalled(&self, offset: usize) -> Result<()> {
        let (len, mut small) = (self.params.bytes, [0; 64]);
        let request = match small.get_mut(..len).filter(|_| len <= self.qp.inline_bytes()) {
            Some(bytes) => {
                self.region.read(bytes, offset)?;
                Request::send_inline(bytes)
            }
            None => Request::send(self.region.span(offset..offset + len)?),
        };
        Ok(self.qp.post(request.unsignalled())?)
    }

    /// Counts the next completion, polling for it.
    pub fn step(&mut self) -> Result<()> {
        let start = Instant::now();
        for polls in 1u32.. {
            if let Some(completion) = self.cq.poll()? {
                return self.count(completion);
            }
            if polls % 64 == 0 {
                if start.elapsed() > POLL_FOR {
                    break;
                }
                std::thread::yield_now();
            }
        }
        self.sleep(Some(PEER_TIMEOUT))
    }

    /// Counts the next completion, leaving the processor to others.
    pub fn sleep(&mut self, timeout: Option<Duration>) -> Result<()> {
        self.count(self.cq.wait(timeout)?)
    }

    fn count(&mut self, completion: rdma::Completion) -> Result<()> {
        let len = completion.result()?;
        match completion.operation() {
            rdma::Operation::Receive => (self.received, self.last_len) = (self.received + 1, len),
            _ => self.finished += 1,
        }
        Ok(())
    }

    pub fn await_message(&mut self, number: u64) -> Result<()> {
        while self.received < number {
            self.step()?;
        }
        Ok(())
    }
}
