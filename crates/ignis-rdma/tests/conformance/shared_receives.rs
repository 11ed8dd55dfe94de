//! One receive queue for several queue pairs.

use ignis_rdma::{
    Access, Buffers, ErrorKind, Provider, QueuePair, QueuePairOptions, Request, SharedReceiveQueue, Status,
};

use crate::support::*;

const DEPTH: usize = 8;

struct Server {
    end: End,
    shared: SharedReceiveQueue,
}

impl Server {
    fn new(provider: Provider) -> Self {
        let end = End::new(provider);
        Self { shared: end.adapter.create_shared_receive_queue(&end.cq, DEPTH, 2).unwrap(), end }
    }

    /// A new client, and the server's end of its connection.
    fn connect(&self) -> (End, QueuePair) {
        let client = End::new(self.end.adapter.provider());
        let qp = self.shared.create_queue_pair(&self.end.cq, QueuePairOptions::default()).unwrap();
        join((&client.adapter, &client.qp), (&self.end.adapter, &qp));
        (client, qp)
    }

    /// Posts `count` receives of `size` bytes, numbered from 0.
    fn post(&self, count: usize, size: usize) -> Region {
        let region = self.end.region(vec![0; count * size], Access::LOCAL);
        for at in 0..count {
            self.shared.receive(region.buffer(at * size..(at + 1) * size).unwrap(), at as u64).unwrap();
        }
        region
    }

    #[track_caller]
    fn expect(&self, id: u64, qp: &QueuePair, message: &[u8]) {
        let done = self.end.done(id);
        assert_eq!((done.queue_pair(), done.result().unwrap()), (Some(qp.id()), message.len()));
        assert!(done.into_buffer().unwrap().starts_with(message));
    }
}

fn send(client: &End, message: &[u8]) {
    client.qp.post(Request::send_inline(message).id(50)).unwrap();
    assert_eq!(client.done(50).queue_pair(), Some(client.qp.id()));
}

pub fn each_message_takes_a_shared_receive_and_names_its_queue_pair(provider: Provider) {
    let server = Server::new(provider);
    let connections = [(); 3].map(|()| server.connect());
    // The second round shows that a completion frees its place in the queue.
    for _ in 0..2 {
        server.post(DEPTH, 4);
        for id in 0..DEPTH {
            let (client, qp) = &connections[id * 2 % 3];
            send(client, &[id as u8; 3]);
            server.expect(id as u64, qp, &[id as u8; 3]);
        }
    }
    let (client, qp) = &connections[1];
    client.qp.receive(client.buffer(&[0; 2]), 1).unwrap();
    qp.post(Request::send_inline(b"ok").id(2)).unwrap();
    assert_eq!(*client.done(1).into_buffer().unwrap(), *b"ok");
    assert_eq!(server.end.done(2).queue_pair(), Some(qp.id()));
}

pub fn a_message_waits_while_the_shared_queue_is_empty(provider: Provider) {
    let server = Server::new(provider);
    let (client, qp) = server.connect();
    let _other = server.connect();
    for is_polling in [false, true] {
        client.qp.post(Request::send_inline(b"late").id(1)).unwrap();
        assert_eq!(client.cq.wait(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
        assert!(server.end.cq.poll().unwrap().is_none());
        server.post(1, 4);
        let polled = || std::iter::repeat_with(|| server.end.cq.poll().unwrap()).flatten().next().unwrap();
        let done = if is_polling { polled() } else { server.end.next() };
        assert_eq!(done.queue_pair(), Some(qp.id()));
        assert_eq!(*done.into_buffer().unwrap(), *b"late");
        drop(client.done(1));
    }
}

pub fn a_queue_pair_that_ends_leaves_the_other_receives_posted(provider: Provider) {
    let server = Server::new(provider);
    let [(first, dropped), (second, failing), (third, lasting)] = [(); 3].map(|()| server.connect());
    let region = server.post(4, 4);

    // What has arrived outlives its queue pair.
    send(&first, b"one");
    let id = dropped.id();
    drop(dropped);
    assert_eq!(server.end.done(0).queue_pair(), Some(id));

    second.qp.post(Request::send_inline(b"too long")).unwrap();
    let failed = server.end.next();
    assert_eq!((failed.id(), failed.status()), (1, Status::ReceiveTooSmall));
    assert_eq!(failed.queue_pair(), Some(failing.id()));
    assert_eq!(failed.into_buffer().unwrap().len(), 4);
    failing.wait_disconnected(TIMEOUT).unwrap();
    failing.flush().unwrap();

    assert!(server.end.cq.poll().unwrap().is_none());
    assert_eq!(region.buffer(8..12).unwrap_err().kind(), ErrorKind::InUse);
    for id in 2..4 {
        send(&third, b"more");
        server.expect(id, &lasting, b"more");
    }
    region.deregister().unwrap();
}

pub fn a_queue_pair_that_ends_within_a_message_strands_no_buffer(provider: Provider) {
    const SIZE: usize = 2 << 20;
    let server = Server::new(provider);
    let [(client, qp), (other, lasting)] = [(); 2].map(|()| server.connect());
    let region = server.post(2, SIZE);
    client.qp.send(client.buffer(&pattern(SIZE, 1)), 1).unwrap();
    qp.flush().unwrap();
    // The message may have arrived whole, in part or not at all.
    let taken = server.end.cq.poll().unwrap().inspect(|done| assert_eq!(done.queue_pair(), Some(qp.id())));
    send(&other, b"next");
    let next = server.end.next();
    assert_eq!((next.queue_pair(), next.status()), (Some(lasting.id()), Status::Success));
    assert_eq!(next.id(), u64::from(taken.is_some()));
    drop((taken, next));
    server.shared.flush().unwrap();
    while server.end.cq.poll().unwrap().is_some() {}
    region.deregister().unwrap();
}

pub fn every_way_to_end_a_shared_queue_returns_its_buffers(provider: Provider) {
    for way in ["flush", "close", "drop"] {
        let server = Server::new(provider);
        let ((client, qp), region) = (server.connect(), server.post(3, 4));
        let Server { end, shared } = server;
        if way == "drop" {
            // Its queue pairs keep it open.
            drop(shared);
            send(&client, b"on");
            drop((end.done(0), qp));
        } else {
            if way == "flush" { shared.flush() } else { end.adapter.close() }.unwrap();
            assert!(!qp.is_connected());
            assert_eq!(shared.receive(Buffers::new(), 0).unwrap_err().kind(), ErrorKind::Closed);
            let refused = shared.create_queue_pair(&end.cq, QueuePairOptions::default());
            assert_eq!(refused.unwrap_err().kind(), ErrorKind::Closed);
        }
        for id in u64::from(way == "drop")..3 {
            let flushed = end.cq.poll().unwrap().unwrap();
            assert_eq!((flushed.id(), flushed.status(), flushed.queue_pair()), (id, Status::Flushed, None));
            assert_eq!(flushed.into_buffer().unwrap().len(), 4);
        }
        region.deregister().unwrap();
        client.qp.wait_disconnected(TIMEOUT).unwrap();
    }
}

pub fn a_bad_use_of_a_shared_queue_is_refused(provider: Provider) {
    let (server, stranger) = (Server::new(provider), End::new(provider));
    let (Server { end, shared }, invalid) = (&server, ErrorKind::InvalidInput);
    let deepest = end.adapter.capabilities().max_shared_receive_depth;
    for (cq, depth, sges) in
        [(&end.cq, 0, 1), (&end.cq, deepest + 1, 1), (&end.cq, 1, 0), (&stranger.cq, 1, 1)]
    {
        assert_eq!(end.adapter.create_shared_receive_queue(cq, depth, sges).unwrap_err().kind(), invalid);
    }
    assert_eq!(shared.create_queue_pair(&stranger.cq, Default::default()).unwrap_err().kind(), invalid);
    let qp = shared.create_queue_pair(&end.cq, Default::default()).unwrap();
    let mut refusals = vec![
        (qp.receive(end.buffer(&[0; 3]), 0), invalid),
        (shared.receive(stranger.buffer(&[0; 3]), 0), invalid),
        (shared.receive([(); 3].map(|()| end.buffer(&[0])), 0), invalid),
    ];
    server.post(DEPTH, 1);
    refusals.push((shared.receive(end.buffer(&[0; 3]), 0), ErrorKind::QueueFull));
    for (refused, kind) in refusals {
        let refused = refused.unwrap_err();
        assert_eq!((refused.kind(), refused.value.total_len()), (kind, 3));
    }
}
