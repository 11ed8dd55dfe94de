//! A waker is the user's code: it may panic, call back into the library, or drop what woke it.

use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, RawWaker, RawWakerVTable, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use ignis_rdma::{Access, Adapter, Buffers, ErrorKind, Provider, Status};

use crate::support::*;

struct OnWake(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl Wake for OnWake {
    fn wake(self: Arc<Self>) {
        let action = self.0.lock().unwrap().take();
        if let Some(action) = action {
            action();
        }
    }
}

/// Leaves `future` waiting with a waker that runs `action`, and then sends what `action` returned.
fn on_wake<T: Send + 'static>(
    future: impl Future,
    action: impl FnOnce() -> T + Send + 'static,
) -> mpsc::Receiver<T> {
    let (sender, receiver) = mpsc::channel();
    let waker = Arc::new(OnWake(Mutex::new(Some(Box::new(move || drop(sender.send(action())))))));
    assert!(pin!(future).poll(&mut Context::from_waker(&waker.into())).is_pending());
    receiver
}

/// Runs `action` on another thread, so that a deadlock fails the test instead of hanging it.
fn without_deadlock<T: Send + 'static>(action: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || drop(sender.send(action())));
    receiver.recv_timeout(TIMEOUT).expect("the call returns")
}

pub fn a_waker_that_panics_stops_neither_the_adapter_nor_other_wakers(provider: Provider) {
    let (client, server) = (End::new(provider), End::new(provider));
    let listener = server.adapter.listen(0).unwrap();
    let panic = || panic!("this waker always panics");
    let wakes = [
        (on_wake(listener.next(), panic), on_wake(listener.next(), || ())),
        (on_wake(server.cq.next(), panic), on_wake(server.cq.next(), || ())),
        (on_wake(server.qp.disconnected(), panic), on_wake(server.qp.disconnected(), || ())),
    ];
    let [request, completion, disconnect] = wakes.map(|(_, second)| second);
    server.qp.receive(Buffers::new(), 1).unwrap();
    thread::scope(|scope| {
        let connector = client.adapter.create_connector().unwrap().timeout(TIMEOUT);
        let (qp, address) = (&client.qp, listener.local_addr());
        scope.spawn(move || connector.connect(qp, address, &[]).unwrap());
        request.recv_timeout(TIMEOUT).unwrap();
        listener.next_request(TIMEOUT).unwrap().accept(&server.qp, &[]).unwrap();
    });
    client.qp.send(Buffers::new(), 2).unwrap();
    completion.recv_timeout(TIMEOUT).unwrap();
    drop(client.done(2));

    // The server does not poll, so only its adapter can carry out this write.
    let target = server.region(vec![0; 4], Access::REMOTE_WRITE);
    client.qp.write(client.buffer(b"live"), target.remote().unwrap(), 3).unwrap();
    drop(client.done(3));
    client.qp.disconnect();
    disconnect.recv_timeout(TIMEOUT).unwrap();
    assert_eq!(contents(&target), b"live");
}

pub fn a_waker_may_call_the_objects_that_woke_it(provider: Provider) {
    let (_client, server) = pair(provider);
    let server = Arc::new(server);
    server.qp.receive(Buffers::new(), 1).unwrap();
    let [first, second] = [server.clone(), server.clone()];
    let flushed = on_wake(server.cq.next(), move || {
        first.qp.flush().unwrap();
        first.next().status()
    });
    let closed = on_wake(server.qp.disconnected(), move || second.adapter.close());
    without_deadlock(move || server.adapter.close()).unwrap();
    assert_eq!(flushed.recv_timeout(TIMEOUT).unwrap(), Status::Flushed);
    closed.recv_timeout(TIMEOUT).unwrap().unwrap();
}

pub fn a_waker_may_drop_the_objects_that_woke_it(provider: Provider) {
    let (client, server) = pair(provider);
    server.qp.receive(server.buffer(&[0]), 1).unwrap();
    let server = Arc::new(server);
    let task = (server.clone(), server.adapter.listen(0).unwrap());
    let dropped = on_wake(server.cq.next(), move || {
        let (start, references) = (Instant::now(), Arc::strong_count(&task.0));
        drop(task);
        (references, start.elapsed())
    });
    drop(server);
    client.qp.send(Buffers::new(), 2).unwrap();
    let (references, time) = dropped.recv_timeout(TIMEOUT).unwrap();
    assert_eq!(references, 1);
    // A provider's thread that waited for itself would sit through several timeouts of 5 s.
    assert!(time < Duration::from_secs(10), "{time:?}");
    client.qp.wait_disconnected(TIMEOUT).unwrap();
}

pub fn cloning_a_waker_may_close_the_adapter(provider: Provider) {
    const VTABLE: RawWakerVTable = RawWakerVTable::new(clone, |_| {}, |_| {}, |_| {});
    fn clone(adapter: *const ()) -> RawWaker {
        // SAFETY: the pointer is to an adapter that has been leaked.
        unsafe { &*adapter.cast::<Adapter>() }.close().unwrap();
        RawWaker::new(adapter, &VTABLE)
    }
    let error = without_deadlock(move || {
        let adapter: &Adapter = Box::leak(Box::new(open(provider)));
        let listener = adapter.listen(0).unwrap();
        // SAFETY: the functions only share the adapter, which is `Sync` and is never freed.
        let waker = unsafe { Waker::new(std::ptr::from_ref(adapter).cast(), &VTABLE) };
        pin!(listener.next()).poll(&mut Context::from_waker(&waker)).map(|it| it.unwrap_err().kind())
    });
    assert_eq!(error, ErrorKind::Closed.into());
}
