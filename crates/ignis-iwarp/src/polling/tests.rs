use std::cell::Cell;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use crate::{
    CompletionQueue, Device, Flags, Listener, Params, Port, QueuePair, QueuePairConfig, ReadLimits, Receives,
    Status,
};

// Each visit of a connection reads its socket.
thread_local!(pub static VISITS: Cell<usize> = const { Cell::new(0) });

const TIMEOUT: Duration = Duration::from_secs(120);

fn port() -> Port {
    Port::bind(([127, 0, 0, 1], 0).into()).unwrap()
}

fn callback<T: Send + 'static>() -> (crate::Callback<T>, impl FnOnce() -> T) {
    let (sender, receiver) = mpsc::channel::<crate::Result<T>>();
    (Box::new(move |outcome| drop(sender.send(outcome))), move || {
        receiver.recv_timeout(TIMEOUT).unwrap().unwrap()
    })
}

fn connect(device: &Device, listener: &Listener, queue: &CompletionQueue) -> [QueuePair; 2] {
    let config = QueuePairConfig {
        send_queue: queue,
        receive_queue: queue,
        send_depth: 1,
        send_sge: 1,
        max_inline: 0,
        receives: Receives::Own { depth: 1, sge: 1 },
        context: 0,
    };
    let read_limits = ReadLimits::default();
    let params = Params { private_data: &[], read_limits, crc: false, timeout: None, is_patient: false };
    let [client, server] = [(); 2].map(|()| device.create_queue_pair(&config).unwrap());
    let ((on_request, request), (on_answer, answer), (on_accept, accept)) =
        (callback(), callback(), callback());
    listener.next_request(on_request);
    client.connect(port(), listener.local_addr(), &params, on_answer).unwrap();
    server.accept(&mut request(), &params, on_accept).unwrap();
    answer();
    client.complete_connect().unwrap();
    accept();
    [client, server]
}

fn poll_until(queue: &CompletionQueue, mut is_done: impl FnMut(usize, usize) -> bool) {
    let (start, mut completions) = (Instant::now(), 0);
    loop {
        VISITS.set(0);
        completions += queue.poll(usize::MAX, |done| assert_eq!(done.status, Status::Success));
        if is_done(completions, VISITS.get()) {
            return;
        }
        assert!(start.elapsed() < TIMEOUT, "{completions} completions, {} visits", VISITS.get());
    }
}

#[test]
fn an_empty_poll_visits_no_idle_connection_and_a_message_on_any_is_found() {
    let (device, queue) = (Device::open().unwrap(), CompletionQueue::new(1024).unwrap());
    let listener = device.listen(port(), 1).unwrap();
    let pairs: Vec<_> =
        (0..if cfg!(windows) { 40 } else { 200 }).map(|_| connect(&device, &listener, &queue)).collect();
    for [client, server] in &pairs {
        // SAFETY: neither request names any memory.
        unsafe { server.receive(0, &[]).and_then(|()| client.send(0, &[], Flags::default())).unwrap() };
    }
    poll_until(&queue, |completions, visits| completions == 2 * pairs.len() && visits == 0);
    for _ in 0..100 {
        assert_eq!(queue.poll(usize::MAX, drop), 0);
    }
    assert_eq!(VISITS.get(), 0);

    // With the progress thread held in a callback, only the polls can carry a message and its ack.
    let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    listener.next_request(Box::new(move |_| _ = (entered.send(()), released.recv())));
    let mut stranger = std::net::TcpStream::connect(listener.local_addr()).unwrap();
    let request = crate::wire::Setup::default().encode(crate::wire::Role::Request);
    std::io::Write::write_all(&mut stranger, &request).unwrap();
    has_entered.recv_timeout(TIMEOUT).unwrap();
    for [client, server] in pairs.iter().step_by(13) {
        // SAFETY: neither request names any memory.
        unsafe { client.receive(0, &[]).and_then(|()| server.send(0, &[], Flags::default())).unwrap() };
        poll_until(&queue, |completions, visits| {
            assert!(visits <= 4, "{visits} visits");
            completions == 2
        });
    }
    drop(release);
}
