//! Connecting, waiting and ending.

use ignis_rdma::{Access, Buffers, ErrorKind, Provider, QueuePairOptions, Request, Status};

use crate::support::*;

pub fn private_data_travels_both_ways_up_to_the_limit(provider: Provider) {
    let (client, server) = (End::new(provider), End::new(provider));
    let limits = client.adapter.capabilities();
    let (ask, answer) = (pattern(limits.max_connect_data, 1), pattern(limits.max_reply_data, 2));
    let (listener, connector) =
        (server.adapter.listen(0).unwrap(), client.adapter.create_connector().unwrap());
    let too_long = connector.connect(&client.qp, listener.local_addr(), &vec![0; ask.len() + 1]);
    assert_eq!(too_long.unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(client.qp.send(Buffers::new(), 0).unwrap_err().kind(), ErrorKind::NotConnected);

    std::thread::scope(|scope| {
        scope.spawn(|| {
            let request = listener.next_request(TIMEOUT).unwrap();
            assert_private_data(request.private_data(), &ask);
            assert_eq!(request.peer_addr().ip(), client.adapter.address());
            request.accept(&server.qp, &answer).unwrap();
        });
        assert_private_data(&connector.connect(&client.qp, listener.local_addr(), &ask).unwrap(), &answer);
    });
    assert!(client.qp.is_connected() && server.qp.is_connected());
    let again = connector.connect(&client.qp, listener.local_addr(), &[]);
    assert_eq!(again.unwrap_err().kind(), ErrorKind::InvalidInput);
    drop(listener);
    client.tell(&server);
}

pub fn a_refused_queue_pair_keeps_its_receives_and_may_try_again(provider: Provider) {
    let (client, server) = (End::new(provider), End::new(provider));
    client.qp.receive(client.buffer(&[0; 2]), 1).unwrap();
    let connector = client.adapter.create_connector().unwrap();

    let listener = server.adapter.listen(0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            listener.next_request(TIMEOUT).unwrap().reject(b"busy").unwrap();
            drop(listener.next_request(TIMEOUT).unwrap());
        });
        let rejected = connector.connect(&client.qp, listener.local_addr(), &[]).unwrap_err();
        assert_eq!(rejected.kind(), ErrorKind::Rejected, "{rejected}");
        assert_private_data(rejected.private_data(), b"busy");
        // NetworkDirect cannot tell a rejection without data from nobody listening.
        let dropped = connector.connect(&client.qp, listener.local_addr(), &[]).unwrap_err();
        assert!(dropped.kind() == ErrorKind::Rejected || provider == Provider::NetworkDirect, "{dropped}");
    });

    let (client, server) = joined(client, server);
    client.tell(&server);
    server.qp.send(server.buffer(b"hi"), 2).unwrap();
    assert_eq!(*client.done(1).into_buffer().unwrap(), *b"hi");
}

pub fn a_port_is_held_only_while_it_listens(provider: Provider) {
    let end = End::new(provider);
    // These ports lie below the ephemeral range, where another test might be given the freed port.
    let first = 20_000 + (std::process::id() % 10_000) as u16;
    let listener = (first..first + 100).find_map(|port| end.adapter.listen(port).ok()).unwrap();
    let address = listener.local_addr();
    let taken = end.adapter.listen(address.port()).unwrap_err();
    assert_eq!(taken.kind(), ErrorKind::AddressInUse);
    assert!(taken.to_string().contains(&address.port().to_string()));
    assert_eq!(listener.next_request(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);

    drop(listener);
    let nobody = end.adapter.create_connector().unwrap().connect(&end.qp, address, &[]).unwrap_err();
    assert_eq!(nobody.kind(), ErrorKind::Unreachable, "{nobody}");
    end.adapter.listen(address.port()).unwrap();
}

pub fn an_unanswered_connect_times_out_or_is_ended_from_another_thread(provider: Provider) {
    let (hasty, patient, server) = (End::new(provider), End::new(provider), open(provider));
    let listener = server.listen(0).unwrap();
    std::thread::scope(|scope| {
        let connector = patient.adapter.create_connector().unwrap().timeout(None);
        let (qp, address) = (&patient.qp, listener.local_addr());
        let connecting = scope.spawn(move || connector.connect(qp, address, &[]));
        let _unanswered = listener.next_request(TIMEOUT).unwrap();
        patient.qp.disconnect();
        assert_eq!(connecting.join().unwrap().unwrap_err().kind(), ErrorKind::Disconnected);
    });
    let connector = hasty.adapter.create_connector().unwrap().timeout(MOMENT);
    assert_eq!(
        connector.connect(&hasty.qp, listener.local_addr(), &[]).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
}

pub fn a_wait_times_out_without_cancelling_and_wakes_when_asleep(provider: Provider) {
    let (client, server) = pair(provider);
    server.qp.receive(server.buffer(&[0; 4]), 1).unwrap();
    assert_eq!(server.cq.wait(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(server.qp.wait_disconnected(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    std::thread::scope(|scope| {
        let sleeper = scope.spawn(|| server.done(1));
        std::thread::sleep(MOMENT);
        client.qp.send(client.buffer(b"wake"), 2).unwrap();
        assert_eq!(*sleeper.join().unwrap().into_buffer().unwrap(), *b"wake");
    });
}

pub fn futures_are_woken(provider: Provider) {
    let (client, server) = (End::new(provider), End::new(provider));
    let listener = server.adapter.listen(0).unwrap();
    for id in 0..50 {
        server.qp.receive(Buffers::new(), id).unwrap();
    }
    std::thread::scope(|scope| {
        let serve = async {
            listener.next().await.unwrap().accept(&server.qp, &[]).unwrap();
            for id in 0..50 {
                let done = server.cq.next().await.unwrap();
                assert_eq!((done.id(), done.status()), (id, Status::Success));
            }
            server.qp.disconnected().await;
        };
        scope.spawn(|| block_on(serve));
        client.adapter.create_connector().unwrap().connect(&client.qp, listener.local_addr(), &[]).unwrap();
        for id in 0..50 {
            client.qp.send(Buffers::new(), id).unwrap();
            assert_eq!(block_on(client.cq.next()).unwrap().status(), Status::Success);
        }
        client.qp.disconnect();
    });
}

pub fn threads_share_a_completion_queue_across_queue_pairs(provider: Provider) {
    let (adapter, options) = (open(provider), QueuePairOptions::default());
    let [sends, receives] = [(); 2].map(|()| adapter.create_completion_queue(120).unwrap());
    let pairs =
        [(); 3].map(|()| [(); 2].map(|()| adapter.create_queue_pair(&sends, &receives, options).unwrap()));
    let mut seen: Vec<u64> = std::thread::scope(|scope| {
        let takers = [(); 2]
            .map(|()| scope.spawn(|| (0..60).map(|_| receives.wait(TIMEOUT).unwrap()).collect::<Vec<_>>()));
        for (index, [from, to]) in pairs.iter().enumerate() {
            join((&adapter, from), (&adapter, to));
            for id in 0..40 {
                to.receive(Buffers::new(), index as u64 * 40 + id).unwrap();
            }
            for _ in 0..2 {
                scope.spawn(|| {
                    for id in 0..20 {
                        from.send(Buffers::new(), id).unwrap();
                    }
                });
            }
        }
        let taken = takers.into_iter().flat_map(|taker| taker.join().unwrap());
        taken.inspect(|done| assert_eq!(done.status(), Status::Success)).map(|done| done.id()).collect()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..120));
    for _ in 0..120 {
        assert_eq!(sends.wait(TIMEOUT).unwrap().status(), Status::Success);
    }
}

pub fn a_disconnect_flushes_both_ends(provider: Provider) {
    for client_ends_it in [true, false] {
        let (client, server) = pair(provider);
        for end in [&client, &server] {
            for id in 0..3 {
                end.qp.receive(end.buffer(&[id as u8]), id).unwrap();
            }
        }
        (if client_ends_it { &client } else { &server }).qp.disconnect();
        for end in [&client, &server] {
            end.qp.wait_disconnected(TIMEOUT).unwrap();
            assert!(!end.qp.is_connected());
            for id in 0..3 {
                let flushed = end.next();
                assert_eq!((flushed.id(), flushed.status()), (id, Status::Flushed));
                assert_eq!(*flushed.into_buffer().unwrap(), [id as u8]);
            }
        }
    }
}

pub fn a_flush_returns_with_every_buffer(provider: Provider) {
    let (client, server) = pair(provider);
    let target = server.region(vec![0; 10], Access::REMOTE_WRITE);
    let region = client.region(vec![1; 60], Access::LOCAL);
    for part in 0..3 {
        client.qp.receive(region.buffer(part * 20..part * 20 + 10).unwrap(), 0).unwrap();
        let from = region.buffer(part * 20 + 10..part * 20 + 20).unwrap();
        client.qp.post(Request::write(from, target.remote().unwrap()).unsignalled()).unwrap();
    }
    std::thread::sleep(MOMENT);
    client.qp.flush().unwrap();
    client.qp.flush().unwrap();
    let completed = std::iter::from_fn(|| client.cq.poll().unwrap());
    let flushed = completed.inspect(|done| assert_eq!(done.status(), Status::Flushed)).count();
    assert_eq!(flushed + std::iter::from_fn(|| client.qp.reclaim()).count(), 6);
    region.deregister().unwrap();
}

pub fn a_message_that_was_received_succeeds_though_the_receiver_leaves_at_once(provider: Provider) {
    for size in [8, 300_000] {
        let (client, server) = pair(provider);
        server.qp.receive(server.buffer(&vec![0; size]), 1).unwrap();
        client.qp.send(client.buffer(&vec![1; size]), 2).unwrap();
        drop(server.done(1));
        drop(server);
        drop(client.done(2));
    }
}
