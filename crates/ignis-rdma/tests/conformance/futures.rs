//! Connecting and accepting without blocking.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use ignis_rdma::{ConnectionRequest, ErrorKind, Listener, Provider, QueuePairOptions, Result, Status};

use crate::support::*;

type Connecting = Pin<Box<dyn Future<Output = Result<Vec<u8>>> + Send>>;

/// Polls a connect that has no timeout until its request has arrived.
fn unanswered(client: &End, listener: &Listener) -> (Connecting, ConnectionRequest) {
    let connector = client.adapter.create_connector().unwrap().timeout(None);
    let mut connecting: Connecting =
        Box::pin(connector.connect_async(&client.qp, listener.local_addr(), &[]));
    let mut next = std::pin::pin!(listener.next());
    let request = block_on(std::future::poll_fn(|context| {
        assert!(connecting.as_mut().poll(context).is_pending());
        next.as_mut().poll(context)
    }));
    (connecting, request.unwrap())
}

pub fn one_thread_makes_many_connections_at_once(provider: Provider) {
    let (adapter, options) = (open(provider), QueuePairOptions::default().send_depth(1).recv_depth(1));
    let (cq, listener) = (adapter.create_completion_queue(64).unwrap(), adapter.listen(0).unwrap());
    let [clients, servers] =
        [(); 2].map(|()| [(); 12].map(|()| adapter.create_queue_pair(&cq, &cq, options).unwrap()));
    let connector = adapter.create_connector().unwrap().timeout(TIMEOUT);
    let connects = (1u8..).zip(&clients).map(|(number, qp)| {
        let connecting = connector.connect_async(qp, listener.local_addr(), &[number]);
        async move { assert_private_data(&connecting.await.unwrap(), &[number, 7]) }
    });
    let serve = async {
        // No request is answered until all have come, so the connects must be under way together.
        let mut accepts = Vec::new();
        for qp in &servers {
            let request = listener.next().await.unwrap().timeout(TIMEOUT);
            let answer = [request.private_data()[0], 7];
            accepts.push(request.accept_async(qp, &answer));
        }
        all(accepts).await.into_iter().for_each(Result::unwrap);
    };
    block_on(both(all(connects), serve));
    assert!(clients.iter().chain(&servers).all(|qp| qp.is_connected()));
}

pub fn a_future_is_rejected_or_times_out_as_the_blocking_call_does(provider: Provider) {
    let (client, server) = (End::new(provider), open(provider));
    let listener = server.listen(0).unwrap();
    let (connecting, request) = unanswered(&client, &listener);
    let connector = client.adapter.create_connector().unwrap().timeout(MOMENT);
    let connect = || block_on(connector.connect_async(&client.qp, listener.local_addr(), &[])).unwrap_err();
    // A second attempt is refused, and leaves the first alone.
    assert_eq!(connect().kind(), ErrorKind::InvalidInput);
    request.reject(b"busy").unwrap();
    assert_private_data(block_on(connecting).unwrap_err().private_data(), b"busy");
    assert_eq!(connect().kind(), ErrorKind::TimedOut);
}

pub fn an_accept_times_out_if_the_peer_never_confirms(provider: Provider) {
    let (client, server) = (End::new(provider), End::new(provider));
    let (_unpolled, request) = unanswered(&client, &server.adapter.listen(0).unwrap());
    match block_on(request.timeout(MOMENT).accept_async(&server.qp, &[])) {
        // An iWARP card confirms by itself.
        Ok(()) => assert!(server.adapter.info().is_hardware),
        Err(error) => assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}"),
    }
}

pub fn the_polling_thread_may_end_an_attempt_between_polls(provider: Provider) {
    let listener = open(provider).listen(0).unwrap();
    let endings: [(fn(&End), _); 3] = [
        (|end| end.qp.disconnect(), ErrorKind::Disconnected),
        (|end| end.qp.flush().unwrap(), ErrorKind::Disconnected),
        (|end| end.adapter.close().unwrap(), ErrorKind::Closed),
    ];
    for (end_it, kind) in endings {
        let client = End::new(provider);
        client.qp.receive(client.buffer(b"kept"), 1).unwrap();
        let (connecting, _request) = unanswered(&client, &listener);
        end_it(&client);
        assert_eq!(block_on(connecting).unwrap_err().kind(), kind);
        assert_eq!(*client.next().into_buffer().unwrap(), *b"kept");
    }
}

pub fn dropping_a_future_abandons_its_attempt(provider: Provider) {
    let (client, server) = (End::new(provider), End::new(provider));
    let listener = server.adapter.listen(0).unwrap();
    // A future that was never polled has done nothing.
    drop(client.adapter.create_connector().unwrap().connect_async(&client.qp, listener.local_addr(), &[]));
    client.qp.receive(client.buffer(&[0]), 1).unwrap();
    let (connecting, request) = unanswered(&client, &listener);
    drop(connecting);
    assert_eq!(client.next().status(), Status::Flushed);
    drop(request);

    let client = End::new(provider);
    let (connecting, request) = unanswered(&client, &listener);
    let mut accepting = Box::pin(request.timeout(None).accept_async(&server.qp, &[]));
    if let Poll::Ready(accepted) = accepting.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
        accepted.unwrap();
        server.qp.disconnect();
    }
    drop(accepting);
    server.qp.wait_disconnected(TIMEOUT).unwrap();
    // The answer may have been on its way, but the peer is not left connected to nobody.
    if block_on(connecting).is_ok() {
        client.qp.wait_disconnected(TIMEOUT).unwrap();
    }
}
