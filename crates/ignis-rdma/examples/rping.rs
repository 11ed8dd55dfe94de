//! A peer for rdma-core's `rping`, in either role, on the adapter at `IGNIS_RDMA_ADDR`.
//!
//!     rping server PORT COUNT [crc]     for  rping -c -a ADDRESS -p PORT -C COUNT -V
//!     rping client PORT COUNT [crc]     for  rping -s -a ADDRESS -p PORT -S 65535
//!
//! In each round the client advertises a text, which the server reads, and then a place, which the
//! server writes the text to. The server answers each step with a message of the same size.
#![forbid(unsafe_code)]

use std::error::Error;
use std::time::Duration;

use ignis_rdma::{
    Access, Adapter, CompletionQueue, MemoryRegion, QueuePair, QueuePairOptions, RemoteRegion, Request,
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TEXT: usize = 65535;

struct Peer {
    adapter: Adapter,
    sends: CompletionQueue,
    receives: CompletionQueue,
    qp: QueuePair,
    inbox: MemoryRegion<Vec<u8>>,
}

impl Peer {
    fn new(crc: bool) -> Result<Self> {
        let adapter = Adapter::builder().open()?;
        let (sends, receives) = (adapter.create_completion_queue(4)?, adapter.create_completion_queue(4)?);
        let qp = adapter.create_queue_pair(&sends, &receives, QueuePairOptions::default().crc(crc))?;
        let inbox = adapter.register_memory(vec![0; 16], Access::LOCAL)?;
        qp.receive(inbox.buffer(..)?, 0)?;
        Ok(Self { adapter, sends, receives, qp, inbox })
    }

    fn run(&self, request: Request) -> Result {
        self.qp.post(request)?;
        self.sends.wait(TIMEOUT)?.result()?;
        Ok(())
    }

    /// A message is an address, a token and a size, all big-endian.
    fn say(&self, it: RemoteRegion) -> Result {
        let fields =
            [&it.address().to_be_bytes()[..], &it.token().to_be_bytes(), &(it.size() as u32).to_be_bytes()];
        self.run(Request::send_inline(&fields.concat()))
    }

    fn hear(&self, more_to_come: bool) -> Result<RemoteRegion> {
        self.receives.wait(TIMEOUT)?.result()?;
        let mut bytes = [0; 16];
        self.inbox.read(&mut bytes, 0)?;
        if more_to_come {
            self.qp.receive(self.inbox.buffer(..)?, 0)?;
        }
        let message = u128::from_be_bytes(bytes);
        Ok(RemoteRegion::new((message >> 64) as u64, (message >> 32) as u32, (message as u32).into()))
    }

    fn serve(&self, port: u16, count: usize) -> Result {
        let listener = self.adapter.listen(port)?;
        println!("listening on {}", listener.local_addr());
        listener.next_request(TIMEOUT)?.accept(&self.qp, b"")?;
        let (text, go_ahead) =
            (self.adapter.register_memory(vec![0u8; MAX_TEXT], Access::LOCAL)?, RemoteRegion::new(0, 0, 0));
        for round in 0..count {
            let source = self.hear(true)?;
            let whole = ..source.size() as usize;
            self.run(Request::read(text.buffer(whole)?, source))?;
            if !text.buffer(whole)?.starts_with(format!("rdma-ping-{round}: ").as_bytes()) {
                return Err(format!("round {round} read the wrong text").into());
            }
            self.say(go_ahead)?;
            self.run(Request::write(text.buffer(whole)?, self.hear(true)?))?;
            // The client may hang up before the last answer has been acknowledged.
            self.say(go_ahead).or_else(|error| if round + 1 == count { Ok(()) } else { Err(error) })?;
        }
        Ok(self.qp.wait_disconnected(TIMEOUT)?)
    }

    fn ping(&self, port: u16, count: usize) -> Result {
        self.adapter.create_connector()?.connect(&self.qp, (self.adapter.address(), port).into(), b"")?;
        let source = self.adapter.register_memory(vec![0u8; MAX_TEXT], Access::REMOTE_READ)?;
        let sink = self.adapter.register_memory(vec![0u8; MAX_TEXT], Access::REMOTE_WRITE)?;
        for round in 0..count {
            let mut text = format!("rdma-ping-{round}: ").into_bytes();
            let len = [64, 4097, MAX_TEXT][round % 3];
            text.extend((b'A'..=b'z').cycle().skip(round).take(len - 1 - text.len()).chain([0]));
            source.write(&text, 0)?;
            self.say(source.remote()?.slice(..len)?)?;
            self.hear(true)?;
            self.say(sink.remote()?.slice(..len)?)?;
            self.hear(round + 1 < count)?;
            let mut echo = vec![0; len];
            sink.read(&mut echo, 0)?;
            if echo != text {
                return Err(format!("round {round} came back changed").into());
            }
        }
        Ok(())
    }
}

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [role, port, count, rest @ ..] = &arguments[..] else {
        return Err("usage: rping server|client PORT COUNT [crc]".into());
    };
    let (peer, port, count) = (Peer::new(rest == ["crc"])?, port.parse()?, count.parse()?);
    match role.as_str() {
        "server" => peer.serve(port, count)?,
        "client" => peer.ping(port, count)?,
        _ => return Err("the role is server or client".into()),
    }
    println!("{count} rounds as the {role} on {}", peer.adapter);
    Ok(())
}
