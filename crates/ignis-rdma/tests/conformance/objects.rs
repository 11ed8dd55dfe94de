//! Adapters, regions and their lifetimes.

use ignis_rdma::{Access, Adapter, Buffers, ErrorKind, Provider, QueuePairOptions, RemoteRegion, Status};

use crate::support::*;

pub fn an_adapter_is_listed_and_opens_by_name(provider: Provider) {
    let adapter = open(provider);
    assert!(provider.is_available() && provider.adapters().unwrap().contains(adapter.info()));
    let by_name = Adapter::builder().provider(provider).device(&adapter.info().name).open().unwrap();
    assert_eq!((by_name.id(), by_name.capabilities()), (adapter.id(), adapter.capabilities()));
    assert_eq!(adapter.raw_handle().is_null(), provider == Provider::Soft);

    let missing = Adapter::builder().provider(provider).device("no such card").open().unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::Unavailable);
    assert!(missing.to_string().contains(&adapter.info().name), "{missing}");
}

pub fn the_stated_limits_can_be_reached_and_not_passed(provider: Provider) {
    let End { adapter, cq, .. } = End::new(provider);
    let (limits, options) = (adapter.capabilities(), QueuePairOptions::default());
    let widest = options.sge_count(limits.max_sge).inline_bytes(usize::MAX).read_limit(usize::MAX);
    assert_eq!(adapter.create_queue_pair(&cq, &cq, widest).unwrap().inline_bytes(), limits.max_inline_bytes);
    for options in [
        options.send_depth(0),
        options.send_depth(limits.max_send_depth + 1),
        options.recv_depth(limits.max_receive_depth + 1),
        options.sge_count(limits.max_sge + 1),
    ] {
        assert_eq!(adapter.create_queue_pair(&cq, &cq, options).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    for depth in [0, limits.max_completion_depth + 1, usize::MAX] {
        assert_eq!(adapter.create_completion_queue(depth).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let empty = adapter.register_memory(Vec::<u8>::with_capacity(7), Access::LOCAL).unwrap_err();
    assert_eq!((empty.kind(), empty.value.capacity()), (ErrorKind::InvalidInput, 7));
}

pub fn a_bad_post_is_refused_with_its_buffers(provider: Provider) {
    let (client, server) = pair(provider);
    let four = [(); 4].map(|()| client.buffer(&[0; 2]));
    for refused in [
        client.qp.send(four, 0),
        client.qp.receive(server.buffer(&[0; 8]), 0),
        client.qp.write(client.buffer(&[0; 8]), RemoteRegion::new(64, 1, 7), 0),
    ] {
        let refused = refused.unwrap_err();
        assert_eq!((refused.kind(), refused.value.total_len()), (ErrorKind::InvalidInput, 8));
    }
    let mixed = client.adapter.create_queue_pair(&client.cq, &server.cq, QueuePairOptions::default());
    assert_eq!(mixed.unwrap_err().kind(), ErrorKind::InvalidInput);
    client.tell(&server);
}

pub fn a_region_lends_each_byte_once_and_registers_again(provider: Provider) {
    let adapter = open(provider);
    let region = adapter.register_memory(vec![1.5f32; 4], Access::LOCAL).unwrap();
    assert_eq!((region.size(), region.access()), (16, Access::LOCAL));
    assert!(region.remote().unwrap_err().to_string().contains("Access::REMOTE_READ"));
    assert!(region.span(..).is_err() && region.buffer(8..17).is_err());
    let mut buffer = region.buffer(4..12).unwrap();
    assert!(buffer.set_len(9).is_err());
    buffer.set_len(4).unwrap();
    buffer.copy_from_slice(&2f32.to_ne_bytes());
    assert_eq!(region.buffer(11..).unwrap_err().kind(), ErrorKind::InUse);
    assert_eq!(region.write(&[0], 4).unwrap_err().kind(), ErrorKind::InUse);
    let region = region.deregister().unwrap_err().value;
    drop(buffer);

    let region = adapter.register_memory(region.deregister().unwrap(), Access::REMOTE_READ).unwrap();
    assert!(region.buffer(..).is_err() && region.read(&mut [0; 2], usize::MAX).is_err());
    let remote = region.remote().unwrap();
    assert_eq!((remote.address(), remote.size()), (region.as_ptr() as u64, 16));
    assert_eq!(region.deregister().unwrap(), [1.5, 2.0, 1.5, 1.5]);
}

pub fn children_work_on_after_their_parents_are_dropped(provider: Provider) {
    let (client, server) = pair(provider);
    server.qp.receive(server.buffer(&[0; 5]), 1).unwrap();
    let message = client.buffer(b"still");
    let End { qp, cq, adapter } = client;
    drop((adapter, cq));
    qp.send(message, 2).unwrap();
    let received = server.done(1);
    drop((server, qp));
    assert_eq!(*received.into_buffer().unwrap(), *b"still");
}

pub fn closing_ends_everything_and_loses_nothing(provider: Provider) {
    let (client, server) = pair(provider);
    let End { adapter, cq, qp } = &server;
    let (local, exposed) =
        (server.region(vec![3; 8], Access::LOCAL), server.region(vec![4; 8], Access::REMOTE_WRITE));
    let (listener, connector) = (adapter.listen(0).unwrap(), adapter.create_connector().unwrap());
    let idle = adapter.create_completion_queue(1).unwrap();
    qp.receive(local.buffer(..).unwrap(), 1).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(idle.wait(TIMEOUT).unwrap_err().kind(), ErrorKind::Closed));
        scope.spawn(|| assert_eq!(listener.next_request(TIMEOUT).unwrap_err().kind(), ErrorKind::Closed));
        std::thread::sleep(MOMENT);
        adapter.close().unwrap();
    });
    adapter.close().unwrap();
    client.qp.wait_disconnected(TIMEOUT).unwrap();

    assert_eq!(server.next().status(), Status::Flushed);
    for error in [
        cq.poll().unwrap_err(),
        qp.receive(Buffers::new(), 0).unwrap_err().error,
        exposed.remote().unwrap_err(),
        connector.connect(qp, listener.local_addr(), &[]).unwrap_err(),
        adapter.create_completion_queue(1).unwrap_err(),
        adapter.register_memory(vec![0u8], Access::LOCAL).unwrap_err().error,
        adapter.listen(0).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Closed, "{error}");
    }
    assert!(adapter.is_closed() && adapter.raw_handle().is_null());
    assert_eq!([local.deregister().unwrap(), exposed.deregister().unwrap()], [[3; 8], [4; 8]]);
}

pub fn shared_pooled_and_half_precision_memory_is_registered_and_comes_back(provider: Provider) {
    let (client, server) = pair(provider);
    /// Has the client write `bytes` to the start of the server's `memory`.
    fn written<M: ignis_rdma::Memory>(client: &End, server: &End, memory: M, bytes: &[u8]) -> M {
        let region = server.adapter.register_memory(memory, Access::REMOTE_WRITE).unwrap();
        assert_eq!(region.size(), 8);
        client.qp.write(client.buffer(bytes), region.remote().unwrap(), 1).unwrap();
        drop(client.done(1));
        client.tell(server);
        region.deregister().unwrap()
    }
    let (one, two) = (half::f16::ONE, half::bf16::from_f32(2.0));
    assert_eq!(written(&client, &server, vec![half::f16::ZERO; 4], &one.to_ne_bytes())[0], one);
    assert_eq!(
        written(&client, &server, Box::<[_]>::from([half::bf16::ZERO; 4]), &two.to_ne_bytes())[0],
        two
    );
    let shared = ignis_memory::SharedMemory::<f32>::new(2).unwrap();
    assert_eq!(*written(&client, &server, shared, &3f32.to_ne_bytes()), [3.0, 0.0]);
    let pool = ignis_memory::PinnedPool::new(1 << 20);
    assert_eq!(*written(&client, &server, pool.take(8).unwrap(), b"12345678"), *b"12345678");

    // A block goes back to its pool only when the adapter has finished with it.
    let region = server.adapter.register_memory(pool.take(8).unwrap(), Access::LOCAL).unwrap();
    server.qp.receive(region.buffer(..).unwrap(), 2).unwrap();
    drop(region);
    assert_eq!(pool.idle_bytes(), 0);
    server.qp.flush().unwrap();
    drop(server.next());
    assert_eq!(pool.idle_bytes(), 4096);
}
