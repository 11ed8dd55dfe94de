//! Each misuse has its status, changes no byte that was not granted, and hands every buffer back.

use std::process::{Command, Stdio};

use ignis_rdma::{Access, Buffers, ErrorKind, Provider, QueuePairOptions, RemoteRegion, Request, Status};

use crate::support::*;

const PEER: &str = "IGNIS_TEST_RDMA_PEER";

/// Tries a write and a read of 16 bytes at the place that `aim` picks, each behind a good write.
fn assert_refused(
    provider: Provider,
    precise: Status,
    rights: [Access; 2],
    aim: impl Fn(&End, RemoteRegion) -> RemoteRegion,
) {
    for (is_read, access) in [false, true].into_iter().zip(rights) {
        let (client, server) = pair(provider);
        // Only the middle of the allocation is registered, so a stray byte would show.
        let mut arena = pattern(192, 1);
        // SAFETY: `arena` is left alone until the region has been deregistered.
        let middle = unsafe { ignis_rdma::RawMemory::new(arena.as_mut_ptr().add(64), 64) };
        let region = server.adapter.register_memory(middle, access).unwrap();
        let allowed = server.region(vec![0; 4], Access::REMOTE_WRITE);
        let remote = aim(&server, region.remote().unwrap());

        let (buffer, behind) = (client.buffer(&[0xaa; 16]), client.buffer(b"late"));
        client.qp.write(client.buffer(b"good"), allowed.remote().unwrap(), 1).unwrap();
        let request = if is_read { Request::read(buffer, remote) } else { Request::write(buffer, remote) };
        client.qp.post(request.id(2)).unwrap();
        let posted_behind = client.qp.write(behind, allowed.remote().unwrap(), 3);

        drop(client.done(1));
        let failed = client.next();
        // Cards do not say why.
        let expected = if provider == Provider::Soft { precise } else { Status::RemoteAccessError };
        assert_eq!((failed.id(), failed.status()), (2, expected), "read: {is_read}");
        assert!(failed.status().is_remote_access_error());
        assert_eq!(failed.result().unwrap_err().kind(), ErrorKind::Failed(expected));
        assert_eq!(*failed.into_buffer().unwrap(), [0xaa; 16]);
        let behind = posted_behind.map_or_else(
            |refused| refused.value,
            |()| {
                let flushed = client.next();
                assert_eq!((flushed.id(), flushed.status()), (3, Status::Flushed));
                flushed.into_list()
            },
        );
        assert_eq!(behind.total_len(), 4);

        server.qp.wait_disconnected(TIMEOUT).unwrap();
        region.deregister().unwrap();
        assert_eq!((arena, contents(&allowed)), (pattern(192, 1), b"good".to_vec()));
    }
}

const RIGHTS: [Access; 2] = [Access::REMOTE_WRITE, Access::REMOTE_READ];

pub fn a_wrong_token_is_refused(provider: Provider) {
    assert_refused(provider, Status::InvalidToken, RIGHTS, |_, it| {
        RemoteRegion::new(it.address(), it.token() ^ 0x55, 64)
    });
}

pub fn a_range_outside_the_region_is_refused(provider: Provider) {
    for shift in [-1, 49] {
        let aim = |_: &End, it: RemoteRegion| {
            RemoteRegion::new(it.address().wrapping_add_signed(shift), it.token(), 64)
        };
        assert_refused(provider, Status::OutOfBounds, RIGHTS, aim);
    }
}

pub fn a_missing_right_is_refused(provider: Provider) {
    assert_refused(provider, Status::AccessDenied, [Access::REMOTE_READ, Access::REMOTE_WRITE], |_, it| it);
}

pub fn a_deregistered_region_is_refused(provider: Provider) {
    let kept = std::cell::RefCell::new(Vec::new());
    assert_refused(provider, Status::Deregistered, RIGHTS, |server, _| {
        let region = server.region(vec![9; 64], Access::REMOTE_READ | Access::REMOTE_WRITE);
        let remote = region.remote().unwrap();
        kept.borrow_mut().push(region.deregister().unwrap());
        remote
    });
    assert_eq!(kept.take(), [[9; 64]; 2]);
}

pub fn a_peer_may_write_during_a_local_read_but_not_after_deregistering(provider: Provider) {
    let (client, server) = pair(provider);
    let region = server.region(vec![1; 200_000], Access::REMOTE_WRITE);
    let remote = region.remote().unwrap();
    let sources = [2, 3].map(|byte| client.region(vec![byte; 200_000], Access::LOCAL));
    let (memory, snapshot, status) = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let write = |source: &Region| {
                client.qp.write(source.buffer(..).unwrap(), remote, 0).unwrap();
                client.next().status()
            };
            sources.iter().cycle().map(write).find(|&status| status != Status::Success).unwrap()
        });
        while !writer.is_finished() && !contents(&region).contains(&3) {}
        let memory = region.deregister().unwrap();
        let snapshot = memory.clone();
        (memory, snapshot, writer.join().unwrap())
    });
    assert!(status.is_remote_access_error(), "{status:?}");
    assert!(memory == snapshot && memory.iter().all(|byte| [2, 3].contains(byte)));
}

pub fn a_send_with_no_receive_fails(provider: Provider) {
    let (client, server) = pair(provider);
    client.qp.post(Request::send(client.buffer(b"lost")).unsignalled().id(1)).unwrap();
    let failed = client.next();
    assert_eq!((failed.id(), failed.status()), (1, Status::ReceiverNotReady));
    assert_eq!(*failed.into_buffer().unwrap(), *b"lost");
    server.qp.wait_disconnected(TIMEOUT).unwrap();
    let refused = client.qp.send(client.buffer(b"more"), 2).unwrap_err();
    assert_eq!((refused.kind(), refused.value.total_len()), (ErrorKind::Disconnected, 4));
}

pub fn a_short_receive_fails_at_both_ends(provider: Provider) {
    let (client, server) = pair(provider);
    let region = server.region(vec![0; 32], Access::LOCAL);
    server.qp.receive(region.buffer(8..12).unwrap(), 1).unwrap();
    server.qp.receive(region.buffer(16..).unwrap(), 2).unwrap();
    client.qp.send(client.buffer(&[1; 8]), 3).unwrap();
    let sent = client.next();
    // Other providers need not tell the sender why.
    let vague = provider != Provider::Soft && sent.status() == Status::RemoteError;
    assert!(sent.status() == Status::ReceiveTooSmall || vague, "{sent:?}");
    assert!(sent.into_buffer().is_some());
    let statuses = [(); 2].map(|()| server.next()).map(|done| (done.id(), done.status()));
    assert_eq!(statuses, [(1, Status::ReceiveTooSmall), (2, Status::Flushed)]);
    let bytes = region.deregister().unwrap();
    assert!(bytes[..8] == [0; 8] && bytes[12..] == [0; 20]);
}

pub fn a_full_queue_refuses_and_stays_usable(provider: Provider) {
    let small = || End::with(provider, 16, QueuePairOptions::default().send_depth(2).recv_depth(3));
    let (client, server) = joined(small(), small());
    for id in 0..3 {
        server.qp.receive(server.buffer(&[0]), id).unwrap();
    }
    let refused = server.qp.receive(server.buffer(&[0; 5]), 9).unwrap_err();
    assert_eq!((refused.kind(), refused.value.total_len()), (ErrorKind::QueueFull, 5));

    for id in 0..2 {
        client.qp.send(client.buffer(&[id as u8]), id).unwrap();
    }
    let refused = client.qp.send(client.buffer(&[2]), 2).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::QueueFull);
    drop(client.done(0));
    client.qp.send(refused.value, 2).unwrap();
    for id in 0..3 {
        assert_eq!(*server.done(id).into_buffer().unwrap(), [id as u8]);
    }
}

pub fn a_completion_queue_cannot_overrun(provider: Provider) {
    let (client, server) = joined(End::new(provider), End::with(provider, 2, QueuePairOptions::default()));
    let other =
        server.adapter.create_queue_pair(&server.cq, &server.cq, QueuePairOptions::default()).unwrap();
    server.qp.receive(Buffers::new(), 1).unwrap();
    other.receive(Buffers::new(), 2).unwrap();
    client.qp.send(Buffers::new(), 3).unwrap();
    drop(client.done(3));
    // The place is held until the completion is taken.
    assert_eq!(other.receive(Buffers::new(), 4).unwrap_err().kind(), ErrorKind::CompletionQueueFull);
    drop(server.done(1));
    other.receive(Buffers::new(), 4).unwrap();
    other.flush().unwrap();
    assert_eq!([server.next().id(), server.next().id()], [2, 4]);
}

pub fn a_vanished_peer_is_noticed(provider: Provider) {
    let server = End::new(provider);
    let listener = server.adapter.listen(0).unwrap();
    let mut peer = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "faults::peer_process", "--ignored"])
        .env(PEER, format!("{provider} {}", listener.local_addr()))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    for id in 1..=2 {
        server.qp.receive(server.buffer(&[0; 24]), id).unwrap();
    }
    listener.next_request(TIMEOUT).unwrap().accept(&server.qp, &[]).unwrap();
    let remote = RemoteRegion::from_bytes(&server.done(1).into_buffer().unwrap()).unwrap();
    #[cfg(windows)]
    freeze(&peer);
    // Far more than can finish before the peer is gone.
    let sink = server.region(vec![0; remote.size() as usize], Access::REMOTE_WRITE);
    for id in 10..74 {
        server.qp.read(sink.span(..).unwrap(), remote, id).unwrap();
    }
    peer.kill().unwrap();
    peer.wait().unwrap();

    server.qp.wait_disconnected(TIMEOUT).unwrap();
    let (mut reads, mut receives) = (Vec::new(), Vec::new());
    for done in (0..65).map(|_| server.next()) {
        let list = if done.id() == 2 { &mut receives } else { &mut reads };
        list.push((done.status(), done.into_list().total_len() as u64));
    }
    assert_eq!(receives, [(Status::Flushed, 24)]);
    assert!(reads.iter().all(|&(_, len)| len == remote.size()));
    let mut failures =
        reads.iter().map(|&(status, _)| status).skip_while(|&status| status == Status::Success);
    let first = failures.next();
    assert!(first.is_none_or(|it| it == Status::TransportError), "{first:?}");
    assert!(failures.all(|status| status == Status::Flushed));
    assert_eq!(server.qp.send(Buffers::new(), 0).unwrap_err().kind(), ErrorKind::Disconnected);
}

/// Wine 8 never closes the sockets of a process that is killed inside a send or a receive.
#[cfg(windows)]
fn freeze(peer: &std::process::Child) {
    use std::os::windows::io::{AsRawHandle, RawHandle};
    #[link(name = "ntdll")]
    unsafe extern "system" {
        fn NtSuspendProcess(process: RawHandle) -> i32;
    }
    std::thread::sleep(30 * MOMENT);
    // SAFETY: the handle is open.
    assert_eq!(unsafe { NtSuspendProcess(peer.as_raw_handle()) }, 0);
}

#[test]
#[ignore = "not a test: the process that a_vanished_peer_is_noticed ends"]
fn peer_process() {
    let Ok(setting) = std::env::var(PEER) else { return };
    let (provider, address) = setting.split_once(' ').unwrap();
    let end = End::new(provider.parse().unwrap());
    let region = end.region(vec![0; 4 << 20], Access::REMOTE_READ);
    end.adapter.create_connector().unwrap().connect(&end.qp, address.parse().unwrap(), &[]).unwrap();
    end.qp.send(end.buffer(&region.remote().unwrap().to_bytes()), 0).unwrap();
    end.qp.wait_disconnected(TIMEOUT).unwrap();
}
