//! What the cases share.

use std::net::{IpAddr, Ipv4Addr};
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use ignis_rdma::{
    Access, Adapter, Buffer, Completion, CompletionQueue, MemoryRegion, Provider, QueuePair,
    QueuePairOptions, Request, Status,
};

/// Only a failing case waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(120);
pub const MOMENT: Duration = Duration::from_millis(30);

pub type Region = MemoryRegion<Vec<u8>>;

pub fn open(provider: Provider) -> Adapter {
    let address = std::env::var("IGNIS_RDMA_ADDR").map(|text| text.parse().unwrap());
    let address = address.unwrap_or(IpAddr::V4(Ipv4Addr::LOCALHOST));
    Adapter::builder().provider(provider).address(address).open().unwrap()
}

/// Bytes that differ with their place and with `seed`.
pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..251u8).map(|at| at.wrapping_mul(7).wrapping_add(seed)).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.size()];
    region.read(&mut bytes, 0).unwrap();
    bytes
}

/// One side of a connection, on an adapter of its own.
pub struct End {
    pub adapter: Adapter,
    pub cq: CompletionQueue,
    pub qp: QueuePair,
}

impl End {
    pub fn new(provider: Provider) -> Self {
        Self::with(provider, 256, QueuePairOptions::default().sge_count(3))
    }

    pub fn with(provider: Provider, cq_depth: usize, options: QueuePairOptions) -> Self {
        let adapter = open(provider);
        let cq = adapter.create_completion_queue(cq_depth).unwrap();
        let qp = adapter.create_queue_pair(&cq, &cq, options).unwrap();
        Self { adapter, cq, qp }
    }

    pub fn region(&self, bytes: Vec<u8>, access: Access) -> Region {
        self.adapter.register_memory(bytes, access).unwrap()
    }

    /// A buffer that is all of a new region.
    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let region = self.region([bytes, &[0]].concat(), Access::LOCAL);
        region.buffer(..bytes.len()).unwrap()
    }

    pub fn next(&self) -> Completion {
        self.cq.wait(TIMEOUT).unwrap()
    }

    /// The next completion, which must be the success of request `id`.
    #[track_caller]
    pub fn done(&self, id: u64) -> Completion {
        let completion = self.next();
        assert_eq!((completion.id(), completion.status()), (id, Status::Success), "{completion:?}");
        completion
    }

    /// Sends an empty message to `peer`, after which `peer` sees all earlier writes.
    pub fn tell(&self, peer: &Self) {
        peer.qp.receive(peer.buffer(&[0]), 900).unwrap();
        self.qp.post(Request::send_inline(&[]).id(901)).unwrap();
        drop((self.done(901), peer.done(900)));
    }
}

pub fn join(client: (&Adapter, &QueuePair), server: (&Adapter, &QueuePair)) {
    let listener = server.0.listen(0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            listener.next_request(TIMEOUT).unwrap().timeout(TIMEOUT).accept(server.1, &[]).unwrap()
        });
        let connector = client.0.create_connector().unwrap().timeout(TIMEOUT);
        connector.connect(client.1, listener.local_addr(), &[]).unwrap();
    });
}

pub fn joined(client: End, server: End) -> (End, End) {
    join((&client.adapter, &client.qp), (&server.adapter, &server.qp));
    (client, server)
}

/// A client and a server. On iWARP cards the client must send first.
pub fn pair(provider: Provider) -> (End, End) {
    joined(End::new(provider), End::new(provider))
}

/// Runs a future on this thread, which sleeps until it is woken.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Notify(std::sync::mpsc::Sender<()>);
    impl std::task::Wake for Notify {
        fn wake(self: std::sync::Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (sender, wakes) = std::sync::mpsc::channel();
    let waker = std::sync::Arc::new(Notify(sender)).into();
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut std::task::Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => wakes.recv_timeout(TIMEOUT).expect("a wake-up"),
        }
    }
}

/// Runs futures together, and gives their outputs in order.
pub async fn all<F: Future>(futures: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut tasks: Vec<_> = futures.into_iter().map(|future| (Box::pin(future), None)).collect();
    let finished = std::future::poll_fn(|context| {
        for (future, output) in tasks.iter_mut().filter(|(_, output)| output.is_none()) {
            if let Poll::Ready(value) = future.as_mut().poll(context) {
                *output = Some(value);
            }
        }
        if tasks.iter().all(|(_, output)| output.is_some()) { Poll::Ready(()) } else { Poll::Pending }
    });
    finished.await;
    tasks.into_iter().filter_map(|(_, output)| output).collect()
}

/// Runs two futures together.
pub async fn both(one: impl Future, other: impl Future) {
    let (one, other) = (pin!(async { _ = one.await }), pin!(async { _ = other.await }));
    all([one as Pin<&mut dyn Future<Output = ()>>, other]).await;
}

/// Private data may be padded with zeros.
#[track_caller]
pub fn assert_private_data(got: &[u8], sent: &[u8]) {
    assert!(got.starts_with(sent) && got[sent.len()..].iter().all(|&byte| byte == 0), "{got:?}");
}
