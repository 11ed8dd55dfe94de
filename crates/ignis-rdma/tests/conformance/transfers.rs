//! Moving bytes.

use ignis_rdma::{
    Access, Buffers, ErrorKind, Operation, PinnedMemory, Provider, QueuePairOptions, RemoteRegion, Request,
};

use crate::support::*;

/// Around the edges of padding, staging, one frame and one batch of frames.
const SIZES: [usize; 12] = [0, 1, 3, 8, 4095, 4096, 4097, 64703, 64704, 64705, 200_001, 1_200_000];

fn exchange_all_sizes(client: &End, server: &End) {
    for (seed, size) in SIZES.into_iter().enumerate() {
        let message = pattern(size, seed as u8);
        for (from, to) in [(client, server), (server, client)] {
            to.qp.receive(to.buffer(&vec![0xee; size + 9]), 1).unwrap();
            from.qp.send(from.buffer(&message), 2).unwrap();
            let (sent, received) = (from.done(2), to.done(1));
            assert_eq!((sent.operation(), sent.result().unwrap()), (Operation::Send, size));
            assert_eq!((received.operation(), received.result().unwrap()), (Operation::Receive, size));
            assert!(*received.into_buffer().unwrap() == [&message[..], &[0xee; 9]].concat(), "{size}");
            assert!(*sent.into_buffer().unwrap() == message);
        }
    }
}

pub fn sends_of_every_size_arrive_in_both_directions(provider: Provider) {
    let (client, server) = pair(provider);
    exchange_all_sizes(&client, &server);
}

pub fn one_end_may_ask_for_crcs(provider: Provider) {
    let server = End::with(provider, 16, QueuePairOptions::default().crc(true));
    let (client, server) = joined(End::new(provider), server);
    exchange_all_sizes(&client, &server);
}

pub fn writes_and_reads_complete_while_the_target_does_nothing(provider: Provider) {
    let (client, server) = pair(provider);
    // The server has been polling, and then stops without notice.
    assert!(server.cq.poll().unwrap().is_none());
    for (seed, size) in SIZES.into_iter().enumerate() {
        let region = server.region(vec![0xee; size + 12], Access::REMOTE_READ | Access::REMOTE_WRITE);
        let remote = RemoteRegion::from_bytes(&region.remote().unwrap().to_bytes()).unwrap();
        let data = pattern(size, seed as u8);
        client.qp.write(client.buffer(&data), remote.slice(5..).unwrap(), 1).unwrap();
        client.qp.read(client.buffer(&vec![0; size + 12]), remote, 2).unwrap();
        assert_eq!(client.done(1).operation(), Operation::Write);
        let expected = [&[0xee; 5], &data[..], &[0xee; 7]].concat();
        let read = client.done(2);
        assert_eq!((read.operation(), read.result().unwrap()), (Operation::Read, size + 12));
        assert!(*read.into_buffer().unwrap() == expected && contents(&region) == expected, "{size}");
    }
    assert!(server.cq.poll().unwrap().is_none());
}

pub fn lists_gather_and_scatter(provider: Provider) {
    let (client, server) = pair(provider);
    let data = pattern(100_000, 1);
    let source = client.region(data.clone(), Access::LOCAL);
    let sink = server.region(vec![0; 100_000], Access::LOCAL);
    let expected = [&data[70_000..], &data[..3], &data[3..70_000]].concat();
    let parts = |region: &Region, ranges: [_; 3]| {
        ranges.map(|range: std::ops::Range<usize>| region.buffer(range).unwrap())
    };
    let flatten = |list: Buffers| list.into_buffers().flat_map(|buffer| buffer.to_vec()).collect::<Vec<_>>();

    server.qp.receive(parts(&sink, [90_000..100_000, 0..0, 0..90_000]), 1).unwrap();
    client.qp.send(parts(&source, [70_000..100_000, 0..3, 3..70_000]), 2).unwrap();
    assert!(flatten(server.done(1).into_list()) == expected);

    let target = server.region(vec![0; 100_000], Access::REMOTE_READ | Access::REMOTE_WRITE);
    client.qp.write(client.done(2).into_list(), target.remote().unwrap(), 3).unwrap();
    let list = client.done(3).into_list();
    client.tell(&server);
    assert!(contents(&target) == expected);

    target.write(&data, 0).unwrap();
    match client.qp.read(list, target.remote().unwrap(), 4) {
        Ok(()) => assert!(flatten(client.done(4).into_list()) == data),
        Err(refused) => assert!(client.adapter.capabilities().max_read_sge < 3, "{refused}"),
    }
}

pub fn parts_of_one_region_are_separate_requests(provider: Provider) {
    let (client, server) = pair(provider);
    let inbox = server.adapter.register_memory(PinnedMemory::new(32 * 100).unwrap(), Access::LOCAL).unwrap();
    let data = pattern(32 * 100, 2);
    let outbox = client.region(data.clone(), Access::LOCAL);
    for part in 0..32 {
        let range = part * 100..part * 100 + 100;
        server.qp.receive(inbox.buffer(range.clone()).unwrap(), part as u64).unwrap();
        client.qp.send(outbox.buffer(range).unwrap(), part as u64).unwrap();
    }
    for part in 0..32 {
        assert_eq!(server.done(part).into_buffer().unwrap().offset(), part as usize * 100);
        drop(client.done(part));
    }
    assert!(*inbox.deregister().unwrap() == data);
}

pub fn a_region_that_peers_can_reach_is_posted_as_spans(provider: Provider) {
    let (client, server) = pair(provider);
    let here = client.region(pattern(64, 3), Access::REMOTE_WRITE);
    let there = server.region(vec![0; 64], Access::REMOTE_READ);
    server.qp.receive(there.span(8..).unwrap(), 1).unwrap();
    client.qp.send(here.span(..8).unwrap(), 2).unwrap();
    assert!(server.done(1).into_buffer().is_none() && client.done(2).into_buffer().is_none());
    client.qp.read(here.span(48..).unwrap(), there.remote().unwrap(), 3).unwrap();
    drop(client.done(3));
    assert_eq!(contents(&here)[48..], [vec![0; 8], pattern(8, 3)].concat());
}

pub fn inline_bytes_are_copied_during_the_post(provider: Provider) {
    let (client, server) = pair(provider);
    let size = client.qp.inline_bytes();
    let target = server.region(vec![0; size + 1], Access::REMOTE_WRITE);
    server.qp.receive(server.buffer(&vec![0; size]), 1).unwrap();
    let mut bytes = pattern(size, 4);
    client.qp.post(Request::write_inline(&bytes, target.remote().unwrap()).id(2)).unwrap();
    client.qp.post(Request::send_inline(&bytes).id(3)).unwrap();
    bytes.fill(0);
    assert_eq!(*server.done(1).into_buffer().unwrap(), pattern(size, 4));
    assert_eq!(contents(&target)[..size], pattern(size, 4));
    drop((client.done(2), client.done(3)));

    let refused = client.qp.post(Request::send_inline(&vec![0; size + 1])).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::InvalidInput);
}

pub fn unsignalled_requests_never_clog_the_queue_and_give_their_buffers_back(provider: Provider) {
    let client = End::with(provider, 8, QueuePairOptions::default().send_depth(8));
    let (client, server) = joined(client, End::new(provider));
    let data = pattern(200, 5);
    let (source, target) =
        (client.region(data.clone(), Access::LOCAL), server.region(vec![0; 200], Access::REMOTE_WRITE));
    let start = std::time::Instant::now();
    for at in 0..200 {
        let mut list = Buffers::from(source.buffer(at..=at).unwrap());
        let to = target.remote().unwrap().slice(at..).unwrap();
        while let Err(refused) = client.qp.post(Request::write(list, to).unsignalled()) {
            assert!(matches!(refused.kind(), ErrorKind::QueueFull | ErrorKind::CompletionQueueFull));
            assert!(client.cq.poll().unwrap().is_none() && start.elapsed() < TIMEOUT);
            list = refused.value;
            std::thread::yield_now();
        }
    }
    server.qp.receive(Buffers::new(), 1).unwrap();
    while client.qp.send(Buffers::new(), 2).is_err() {
        assert!(client.cq.poll().unwrap().is_none() && start.elapsed() < TIMEOUT);
    }
    drop((client.done(2), server.done(1)));
    assert_eq!(contents(&target), data);
    let back = std::iter::from_fn(|| client.qp.reclaim()).flat_map(Buffers::into_buffers);
    assert!(back.map(|buffer| buffer.offset()).eq(0..200));
}

pub fn more_reads_than_the_limit_wait_their_turn(provider: Provider) {
    let server = End::with(provider, 16, QueuePairOptions::default().read_limit(2));
    let (client, server) = joined(End::new(provider), server);
    let data = pattern(40 * 5000, 6);
    let (source, sink) =
        (server.region(data.clone(), Access::REMOTE_READ), client.region(vec![0; data.len()], Access::LOCAL));
    for part in 0..40 {
        let range = part * 5000..part * 5000 + 5000;
        let from = source.remote().unwrap().slice(range.clone()).unwrap();
        client.qp.read(sink.buffer(range).unwrap(), from, part as u64).unwrap();
    }
    for part in 0..40 {
        drop(client.done(part));
    }
    assert!(contents(&sink) == data);
}

pub fn a_fenced_write_waits_for_earlier_reads(provider: Provider) {
    let (client, server) = pair(provider);
    let old = pattern(2 << 20, 7);
    let region = server.region(old.clone(), Access::REMOTE_READ | Access::REMOTE_WRITE);
    let (remote, new) = (region.remote().unwrap(), client.buffer(&[0; 100]));
    client.qp.read(client.buffer(&vec![0; old.len()]), remote, 1).unwrap();
    client.qp.post(Request::write(new, remote.slice(old.len() - 100..).unwrap()).fenced().id(2)).unwrap();
    assert!(*client.done(1).into_buffer().unwrap() == old);
    drop(client.done(2));
}

/// More than the sockets hold, in both directions at once.
pub fn both_ends_may_flood_each_other(provider: Provider) {
    const SIZE: usize = 1_000_003;
    let (client, server) = pair(provider);
    client.tell(&server);
    let both = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let regions =
        [&client, &server].map(|end| end.region([pattern(SIZE, 8), vec![0; 4 * SIZE]].concat(), both));
    std::thread::scope(|scope| {
        for (end, mine, theirs) in [(&client, &regions[0], &regions[1]), (&server, &regions[1], &regions[0])]
        {
            scope.spawn(move || {
                let remote = theirs.remote().unwrap();
                for slot in [1, 3] {
                    let to = remote.slice(slot * SIZE..).unwrap();
                    end.qp.write(mine.span(..SIZE).unwrap(), to, slot as u64).unwrap();
                    let into = mine.span((slot + 1) * SIZE..(slot + 2) * SIZE).unwrap();
                    end.qp.read(into, remote, slot as u64 + 1).unwrap();
                }
                for id in 1..=4 {
                    drop(end.done(id));
                }
            });
        }
    });
    assert!(regions.iter().all(|region| contents(region) == pattern(SIZE, 8).repeat(5)));
}

pub fn write_with_immediate_works_or_is_refused(provider: Provider) {
    let (client, server) = pair(provider);
    let target = server.region(vec![0; 4], Access::REMOTE_WRITE);
    server.qp.receive(server.buffer(b"keep"), 1).unwrap();
    let write = Request::write(client.buffer(b"data"), target.remote().unwrap());
    let posted = client.qp.post(write.immediate(0x0102_0304));
    if !client.adapter.capabilities().write_with_immediate {
        return assert_eq!(posted.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    posted.unwrap();
    let notice = server.done(1);
    assert_eq!((notice.operation(), notice.immediate()), (Operation::ReceiveImmediate, Some(0x0102_0304)));
    assert_eq!((&*notice.into_buffer().unwrap(), &*contents(&target)), (&b"keep"[..], &b"data"[..]));
}

pub fn atomics_work_or_are_refused(provider: Provider) {
    let (client, server) = pair(provider);
    let counter = server.adapter.register_memory(vec![40u64], Access::REMOTE_ATOMIC);
    if !client.adapter.capabilities().atomics {
        assert_eq!(counter.unwrap_err().kind(), ErrorKind::Unsupported);
        let request = Request::fetch_add(client.buffer(&[0; 8]), RemoteRegion::new(8, 1, 8), 1);
        return assert_eq!(client.qp.post(request).unwrap_err().kind(), ErrorKind::Unsupported);
    }
    let counter = counter.unwrap();
    let (at, old) = (counter.remote().unwrap(), || client.buffer(&[0; 8]));
    for (request, before) in [
        (Request::fetch_add(old(), at, 2), 40u64),
        (Request::compare_swap(old(), at, 41, 0), 42),
        (Request::compare_swap(old(), at, 42, 7), 42),
    ] {
        client.qp.post(request).unwrap();
        assert_eq!(*client.done(0).into_buffer().unwrap(), before.to_ne_bytes());
    }
    let misaligned = Request::fetch_add(old(), RemoteRegion::new(at.address() + 1, at.token(), 8), 1);
    assert_eq!(client.qp.post(misaligned).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(counter.deregister().unwrap(), [7]);
}
