//! A device that completes only when told, to test what real ones do rarely: finish late, or not stop.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ignis_memory::cuda::{self, Allocation, DeviceBuffer, Stream};

use super::{
    Attempt, ConnectRequest, Device, Listener, Pair, Queue, Registration, Sge, SharedQueue, WorkCompletion,
    WorkRequest,
};
use crate::memory::Backing;
use crate::waiters::Waiters;
use crate::{
    Access, Adapter, CompletionQueue, Error, ErrorKind, MemoryRegion, Provider, QueuePair, QueuePairOptions,
    Result, Status, lock,
};

#[derive(Default)]
struct State {
    /// The tag, address and length of each receive.
    posted: Vec<(u64, usize, usize)>,
    completed: Vec<WorkCompletion>,
    log: Vec<&'static str>,
    /// Whether posting a receive, destroying and deregistering fail.
    stuck: bool,
    /// Whether a fork separates heap memory from the device, as on an old kernel.
    is_old_kernel: bool,
}

#[derive(Clone, Default)]
struct Mock(Arc<Mutex<State>>);

/// Logs its own drop.
struct Logged(Mock, &'static str);

impl Drop for Logged {
    fn drop(&mut self) {
        lock(&self.0.0).log.push(self.1);
    }
}

impl Logged {
    fn stop(&self) -> Result<()> {
        if lock(&self.0.0).stuck { Err(Error::new(ErrorKind::Provider, "stuck")) } else { Ok(()) }
    }
}

impl Device for Logged {
    fn handle(&self) -> usize {
        1
    }

    unsafe fn register(&self, _: *mut u8, _: usize, _: Access) -> Result<Box<dyn Registration>> {
        Ok(Box::new(Logged(self.0.clone(), "region")))
    }

    fn survives_fork(&self, backing: Backing) -> bool {
        !lock(&self.0.0).is_old_kernel || backing == Backing::Unforked
    }

    fn create_queue(&self, _: usize, _: Arc<Waiters>) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(Logged(self.0.clone(), "queue")))
    }

    fn create_shared_queue(&self, _: usize, _: usize) -> Result<Arc<dyn SharedQueue>> {
        Ok(Arc::new(Logged(self.0.clone(), "shared queue")))
    }

    fn create_pair(&self, _: super::PairConfig) -> Result<Box<dyn Pair>> {
        Ok(Box::new(Logged(self.0.clone(), "pair")))
    }

    fn listen(&self, _: u16, _: Arc<Waiters>) -> Result<Box<dyn Listener>> {
        Err(Error::closed())
    }
}

impl Registration for Logged {
    fn handle(&self) -> usize {
        1
    }

    fn local_token(&self) -> u32 {
        1
    }

    fn remote_token(&self) -> u32 {
        2
    }

    fn deregister(&mut self) -> Result<()> {
        self.stop()
    }
}

impl Queue for Logged {
    fn poll(&self, out: &mut Vec<WorkCompletion>) -> Result<()> {
        out.append(&mut lock(&self.0.0).completed);
        Ok(())
    }

    fn arm(&self) -> Result<()> {
        Ok(())
    }
}

impl Attempt for Mock {
    fn advance(&mut self) -> Result<Option<Vec<u8>>> {
        Ok(Some(Vec::new()))
    }
}

impl SharedQueue for Logged {
    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()> {
        // SAFETY: both traits ask the same of their callers.
        unsafe { Pair::receive(self, tag, sges) }
    }

    fn destroy(self: Arc<Self>) -> Result<()> {
        self.stop()
    }
}

impl Pair for Logged {
    fn number(&self) -> u32 {
        0
    }

    fn connect(&self, _: SocketAddr, _: super::Setup) -> Result<Box<dyn Attempt>> {
        Ok(Box::new(self.0.clone()))
    }

    fn accept(&self, _: Box<dyn ConnectRequest>, _: super::Setup) -> Result<Box<dyn Attempt>> {
        Err(Error::closed())
    }

    unsafe fn post(&self, work: &WorkRequest) -> Result<()> {
        lock(&self.0.0).completed.push(WorkCompletion::bare(work.tag, Status::Success, 0));
        Ok(())
    }

    unsafe fn receive(&self, tag: u64, sges: &[Sge]) -> Result<()> {
        self.stop()?;
        lock(&self.0.0).posted.push((tag, sges[0].start.expose_provenance(), sges[0].len as usize));
        Ok(())
    }

    fn disconnect(&self) {}

    fn destroy(self: Box<Self>, _: bool) -> Result<()> {
        self.stop()
    }
}

impl Mock {
    /// An adapter with one receive of 8 bytes posted.
    fn start() -> (Self, Adapter, CompletionQueue, QueuePair, MemoryRegion<Vec<u8>>) {
        let (mock, address) = (Self::default(), [127, 0, 0, 1].into());
        let info = Provider::Soft.backend().find(address).unwrap().unwrap();
        let adapter = Adapter::new(info, address, Box::new(Logged(mock.clone(), "adapter")));
        let region = adapter.register_memory(vec![0; 16], Access::LOCAL).unwrap();
        let cq = adapter.create_completion_queue(4).unwrap();
        let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default()).unwrap();
        qp.receive(region.buffer(..8).unwrap(), 7).unwrap();
        (mock, adapter, cq, qp, region)
    }

    /// Fills the receive with ones, as a device would.
    fn complete(&self) {
        let mut state = lock(&self.0);
        assert!(!state.log.contains(&"region"), "the memory was released under the device");
        let (tag, start, len) = state.posted.remove(0);
        // SAFETY: the receive is outstanding and its region is registered.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(1, len) };
        state.completed.push(WorkCompletion::bare(tag, Status::Success, len as u32));
    }

    fn log(&self) -> Vec<&'static str> {
        lock(&self.0).log.clone()
    }
}

#[test]
fn a_timeout_returns_no_memory_and_the_late_completion_does() {
    let (mock, _adapter, cq, _qp, region) = Mock::start();
    assert_eq!(cq.wait(Duration::from_millis(1)).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(region.buffer(..8).unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(region.read(&mut [0], 7).unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(region.deregister().unwrap_err().kind(), ErrorKind::InUse);
    mock.complete();
    assert_eq!(*cq.wait(None).unwrap().into_buffer().unwrap(), [1; 8]);
    assert_eq!(mock.log(), ["region"]);
}

#[test]
fn forgetting_the_queue_pair_keeps_its_memory() {
    let (mock, adapter, cq, qp, region) = Mock::start();
    std::mem::forget(qp);
    drop((region, cq, adapter));
    mock.complete();
    assert!(mock.log().is_empty());
}

#[test]
fn any_drop_order_and_a_panic_stop_the_device_before_freeing() {
    for order in 0..24 {
        let (mock, adapter, cq, qp, region) = Mock::start();
        let mut left: Vec<Box<dyn Send>> =
            vec![Box::new(adapter), Box::new(cq), Box::new(qp), Box::new(region)];
        let shuffled = [order % 4, order / 4 % 3, order / 12, 0].map(|index| left.remove(index));
        let unwind = move || {
            let _dropped_in_order = shuffled;
            std::panic::resume_unwind(Box::new(()));
        };
        std::thread::spawn(unwind).join().unwrap_err();
        let log = mock.log();
        assert_eq!((log.len(), log[0], log[3]), (4, "pair", "adapter"), "{log:?}");
    }
}

#[test]
fn close_goes_from_queue_pairs_to_the_adapter() {
    let (mock, adapter, cq, _qp, _region) = Mock::start();
    adapter.close().unwrap();
    assert_eq!(mock.log(), ["pair", "queue", "region", "adapter"]);
    assert_eq!(cq.poll().unwrap().unwrap().into_buffer().unwrap().len(), 8);
}

#[test]
fn a_device_that_will_not_stop_keeps_the_memory() {
    let (mock, adapter, cq, qp, region) = Mock::start();
    lock(&mock.0).stuck = true;
    assert!(qp.flush().unwrap_err().to_string().contains("leaking"));
    lock(&mock.0).stuck = false;
    let flushed = cq.poll().unwrap().unwrap();
    assert_eq!((flushed.id(), flushed.status()), (7, Status::Flushed));
    assert!(flushed.into_buffer().is_none());
    assert_eq!(region.buffer(..8).unwrap_err().kind(), ErrorKind::InUse);
    drop((qp, region, adapter));
    mock.complete();
    assert!(cq.poll().unwrap().is_none());
}

#[test]
fn a_queue_pair_that_will_not_stop_keeps_the_memory_of_its_shared_queue() {
    let (mock, adapter, cq, _qp, region) = Mock::start();
    let shared = adapter.create_shared_receive_queue(&cq, 1, 1).unwrap();
    let sharer = shared.create_queue_pair(&cq, QueuePairOptions::default()).unwrap();
    shared.receive(region.buffer(8..).unwrap(), 8).unwrap();
    lock(&mock.0).stuck = true;
    sharer.flush().unwrap_err();
    lock(&mock.0).stuck = false;
    drop(sharer);
    assert!(shared.flush().unwrap_err().to_string().contains("leaking"));
    let flushed = cq.poll().unwrap().unwrap();
    assert_eq!((flushed.id(), flushed.status()), (8, Status::Flushed));
    assert!(flushed.into_buffer().is_none());
    assert_eq!(region.buffer(8..).unwrap_err().kind(), ErrorKind::InUse);
}

#[test]
fn a_subscriber_may_poll_and_panic_while_a_completion_releases_memory() {
    let (mock, adapter, cq, qp, _region) = Mock::start();
    adapter.create_connector().unwrap().connect(&qp, ([127, 0, 0, 1], 1).into(), &[]).unwrap();
    let span = adapter.register_memory(vec![0u8; 8], Access::REMOTE_READ).unwrap().span(..).unwrap();
    qp.post(crate::Request::send(span).unsignalled()).unwrap();
    // The completion drops the region's last span, and the failure to deregister it is logged.
    lock(&mock.0).stuck = true;
    let (cq, (sender, polls)) = (Arc::new(cq), std::sync::mpsc::channel());
    let (polled_by_subscriber, sent_by_subscriber) = (cq.clone(), sender.clone());
    let subscriber = tracing_subscriber::fmt().with_writer(move || -> std::io::Sink {
        sent_by_subscriber.send(polled_by_subscriber.poll().is_ok()).unwrap();
        panic!("this subscriber always panics")
    });
    // In a deadlock, dropping the queue pair would hang the test.
    std::mem::forget(qp);
    std::thread::spawn(move || {
        sender.send(tracing::subscriber::with_default(subscriber.finish(), || cq.poll().is_ok()))
    });
    assert_eq!([(); 2].map(|()| polls.recv_timeout(Duration::from_secs(20))), [Ok(true); 2]);
    assert!(mock.log().is_empty(), "a registration that the device still has was dropped");
}

#[test]
fn what_the_provider_refuses_is_handed_back() {
    let (mock, _adapter, cq, qp, region) = Mock::start();
    lock(&mock.0).stuck = true;
    for _ in 0..2 * cq.depth() {
        let refused = qp.receive(region.buffer(8..).unwrap(), 8).unwrap_err();
        assert_eq!((refused.kind(), refused.value.total_len()), (ErrorKind::Provider, 8));
    }
    mock.complete();
    drop(cq.wait(None).unwrap());
    let region = region.deregister().unwrap_err().value;
    lock(&mock.0).stuck = false;
    assert_eq!(region.deregister().unwrap()[..9], [1, 1, 1, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn gpu_memory_is_posted_by_its_device_address_and_never_lent_to_the_cpu() {
    ignis_cuda_stand_in::harness::isolated("", || {
        let (mock, adapter, cq, qp, _region) = Mock::start();
        mock.complete();
        cq.wait(None).unwrap().result().unwrap();
        let stream = Stream::new(cuda::Device::new(0).unwrap()).unwrap();
        let buffer = DeviceBuffer::<u16>::allocate(&stream, 4, Allocation::RdmaCapable).unwrap();
        let address = buffer.device_ptr() as usize;
        let mut region = adapter.register_device_memory(buffer, Access::LOCAL).unwrap();
        region.copy_from(&stream, &DeviceBuffer::from_slice(&stream, &[7]).unwrap(), 3).unwrap();
        assert!(region.remote().is_err() && region.span(..9).is_err());

        qp.receive(region.span(2..6).unwrap(), 8).unwrap();
        let (tag, start, len) = lock(&mock.0).posted.remove(0);
        assert_eq!((start, len), (address + 2, 4));
        let refused = region.deregister().unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InUse);
        lock(&mock.0).completed.push(WorkCompletion::bare(tag, Status::Success, 4));
        assert!(cq.wait(None).unwrap().into_buffer().is_none());
        assert_eq!(refused.value.deregister().unwrap().to_vec(&stream).unwrap(), [0, 0, 0, 7]);
        assert_eq!(mock.log(), ["region"]);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn memory_that_a_fork_may_have_separated_from_the_device_is_refused() {
    let (mock, adapter, cq, qp, trusted) = Mock::start();
    lock(&mock.0).is_old_kernel = true;
    let register = |access| adapter.register_memory(vec![0u8; 16], access).unwrap();
    let (local, exposed) = (register(Access::LOCAL), register(Access::REMOTE_WRITE));
    let unforked = adapter.register_memory(crate::UnforkedMemory::new(8).unwrap(), Access::LOCAL).unwrap();
    qp.receive(local.buffer(..8).unwrap(), 8).unwrap();
    exposed.read(&mut [0], 0).unwrap();

    // SAFETY: the child leaves at once, and the parent waits for it.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(0),
            child => assert_eq!(libc::waitpid(child, &mut 0, 0), child),
        }
    }
    let errors = [
        qp.receive(local.buffer(8..).unwrap(), 0).unwrap_err().error,
        exposed.read(&mut [0], 0).unwrap_err(),
        exposed.write(&[0], 0).unwrap_err(),
        exposed.remote().unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.to_string().contains("has forked")), "{errors:?}");
    qp.receive(unforked.buffer(..).unwrap(), 9).unwrap();
    qp.receive(trusted.buffer(8..).unwrap(), 10).unwrap();
    for expected in [(7, Status::Success), (8, Status::LocalError)] {
        mock.complete();
        let completion = cq.poll().unwrap().unwrap();
        assert_eq!((completion.id(), completion.status()), expected);
    }
    assert_eq!(exposed.deregister().unwrap_err().kind(), ErrorKind::Unsupported);
    let again = adapter.register_memory(local.deregister().unwrap(), Access::REMOTE_WRITE).unwrap();
    again.write(&[1], 0).unwrap();
}
