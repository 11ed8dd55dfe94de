//! Posts, windows and shared receive queues.

use std::ptr::null;
use std::sync::atomic::{AtomicU8, Ordering::Acquire};
use std::time::Instant;

use crate::support::*;

#[test]
fn a_refused_post_leaves_the_queue_pair_usable() {
    let (client, server) = connected();
    let sges = [client.sge(0, 9); 3];
    unsafe {
        assert_eq!(client.pair.Send(0, sges.as_ptr(), 3, 0), Status::DATA_OVERRUN);
        assert_eq!(client.pair.Send(0, sges.as_ptr(), 1, ND_OP_FLAG_INLINE), Status::BUFFER_OVERFLOW);
        assert_eq!(client.pair.Send(0, sges.as_ptr(), 1, ND_OP_FLAG_ALLOW_READ), Status::INVALID_PARAMETER_4);
        assert_eq!(
            client.pair.Read(0, sges.as_ptr(), 1, 0, 0, ND_OP_FLAG_INLINE),
            Status::INVALID_PARAMETER_6
        );
        let posted = [1, 2, 3, 4, 5].map(|context| server.pair.Receive(context, &server.sge(0, 18), 1));
        assert_eq!(posted, [OK, OK, OK, OK, Status::NO_MORE_ENTRIES]);
        assert_eq!(client.pair.Send(6, sges.as_ptr(), 2, 0), OK);
    }
    let received = server.next();
    assert_eq!((received.status, received.bytes_transferred, received.queue_pair_context), (OK, 18, 77));
}

#[test]
fn an_inline_list_needs_no_tokens_and_may_be_of_any_length() {
    let ((client, server), mut byte) = (connected(), 7u8);
    let mut sges = [Sge::default(); 20];
    sges[15..].fill(Sge { buffer: (&raw mut byte).cast(), buffer_length: 1, memory_region_token: 0 });
    unsafe {
        assert_eq!(server.pair.Receive(1, &server.sge(0, 8), 1), OK);
        assert_eq!(client.pair.Send(2, sges.as_ptr(), 20, ND_OP_FLAG_INLINE), OK);
        server.expect(1, RequestType::RECEIVE, OK);
        assert_eq!(*server.at(0).cast::<[u8; 6]>(), [7, 7, 7, 7, 7, 0]);
    }
}

#[test]
fn a_failed_send_has_the_status_that_cards_give() {
    for (room, token_change, sent, received) in [
        (None, 0, Status::IO_TIMEOUT, None),
        (Some(4), 0, Status::DATA_ERROR, Some(Status::BUFFER_OVERFLOW)),
        (Some(8), 1, Status::ACCESS_VIOLATION, Some(Status::CANCELED)),
    ] {
        let (client, server) = connected();
        let mut sge = client.sge(0, 8);
        sge.memory_region_token ^= token_change;
        room.inspect(|&room| assert_eq!(unsafe { server.pair.Receive(1, &server.sge(0, room), 1) }, OK));
        assert_eq!(unsafe { client.pair.Send(2, &sge, 1, ND_OP_FLAG_SILENT_SUCCESS) }, OK);
        client.expect(2, RequestType::SEND, sent);
        received.inspect(|&status| server.expect(1, RequestType::RECEIVE, status));
    }
}

#[test]
fn a_window_grants_its_range_and_rights_until_it_is_invalidated() {
    for (offset, is_read, invalidate) in [(17, false, false), (16, true, false), (16, false, true)] {
        let (client, server) = connected();
        let (window, token) = server.window(16, 8, ND_OP_FLAG_ALLOW_WRITE);
        unsafe {
            client.memory.write_bytes(1, 8);
            assert_eq!(client.pair.Write(1, &client.sge(0, 8), 1, server.at(16) as u64, token, 0), OK);
            client.expect(1, RequestType::WRITE, OK);
            assert_eq!(server.region.Deregister(overlapped()), Status::DEVICE_BUSY);
            if invalidate {
                assert_eq!(server.pair.Invalidate(2, window.as_raw(), 0), OK);
                server.expect(2, RequestType::INVALIDATE, OK);
            }

            client.memory.write_bytes(2, 8);
            let (post, kind): (unsafe fn(_, _, _, _, _, _, _) -> _, _) = if is_read {
                (IND2QueuePair::Read, RequestType::READ)
            } else {
                (IND2QueuePair::Write, RequestType::WRITE)
            };
            assert_eq!(server.pair.Receive(3, null(), 0), OK);
            assert_eq!(post(&client.pair, 4, &client.sge(0, 8), 1, server.at(offset) as u64, token, 0), OK);
            client.expect(4, kind, Status::ACCESS_VIOLATION);
            server.expect(3, RequestType::RECEIVE, Status::CANCELED);
            assert_eq!(*server.at(8).cast::<[[u8; 8]; 3]>(), [[0; 8], [1; 8], [0; 8]]);
        }
    }
}

#[test]
fn a_window_cannot_give_more_than_its_region_has() {
    let (end, _peer) = connected();
    unsafe {
        assert_eq!(
            [end.region.Deregister(overlapped()), end.region.Register(end.at(0), 8, 0, overlapped())],
            [OK; 2]
        );
        let window: IND2MemoryWindow = create(|iid, out| end.adapter.CreateMemoryWindow(iid, out));
        let bound =
            end.pair.Bind(1, end.region.as_raw(), window.as_raw(), end.at(0), 8, ND_OP_FLAG_ALLOW_WRITE);
        assert_eq!((bound, end.pair.Invalidate(2, window.as_raw(), 0)), (Status::ACCESS_VIOLATION, OK));
        end.expect(2, RequestType::INVALIDATE, Status::INVALID_DEVICE_REQUEST);
    }
}

/// Microsoft's `ndrping` and `ndrpingpong` refuse an adapter without this.
#[test]
fn a_write_lands_in_order_so_its_last_byte_may_be_watched() {
    let (client, server) = connected();
    let (_window, token) = server.window(0, SIZE, ND_OP_FLAG_ALLOW_WRITE);
    unsafe {
        let mut info = AdapterInfo { info_version: ND_VERSION_2, ..Default::default() };
        assert_eq!(server.adapter.Query(&mut info, &mut 96), OK);
        assert_ne!(info.adapter_flags & ND_ADAPTER_FLAG_IN_ORDER_DMA_SUPPORTED, 0);
        for (round, len) in [(1, 3), (2, 4099), (3, SIZE - 5)] {
            client.memory.write_bytes(round, len);
            assert_eq!(client.pair.Write(1, &client.sge(0, len), 1, server.at(3) as u64, token, 0), OK);
            let (start, byte) =
                (Instant::now(), |at| AtomicU8::from_ptr(server.memory.add(3 + at)).load(Acquire));
            while byte(len - 1) != round {
                assert!(start.elapsed() < TIMEOUT);
                std::thread::yield_now();
            }
            assert!((0..len).rev().all(|at| byte(at) == round) && byte(len) == 0);
            client.expect(1, RequestType::WRITE, OK);
        }
    }
}

#[test]
fn a_shared_receive_queue_holds_senders_while_empty_and_tells_when_it_runs_low() {
    let (mut server, low) = (End::new(), overlapped());
    unsafe {
        let shared: IND2SharedReceiveQueue = create(|iid, out| {
            server.adapter.CreateSharedReceiveQueue(iid, server.file(), 2, 1, 0, 0, 0, out)
        });
        let queue = server.queue.as_raw();
        server.pair = create(|iid, out| {
            server.adapter.CreateQueuePairWithSrq(iid, queue, queue, shared.as_raw(), 5, 4, 1, 0, out)
        });
        let (client, server) = End::new().join(server);
        assert_eq!(client.pair.Send(1, &client.sge(0, 3), 1, 0), OK);
        std::thread::sleep(std::time::Duration::from_millis(30));
        assert_eq!(client.queue.GetResults(&mut RequestResult::default(), 1), 0);
        assert_eq!(shared.Receive(2, &server.sge(0, 8), 1), OK);
        let received = server.next();
        assert_eq!(
            (received.request_context, received.queue_pair_context, received.bytes_transferred),
            (2, 5, 3)
        );

        assert_eq!(
            [3, 4, 5].map(|context| shared.Receive(context, null(), 0)),
            [OK, OK, Status::NO_MORE_ENTRIES]
        );
        assert_eq!(
            [shared.Modify(1, 0), shared.Modify(0, 2), shared.Notify(low)],
            [Status::BUFFER_OVERFLOW, OK, Status::PENDING]
        );
        assert_eq!(shared.GetOverlappedResult(low, 0), Status::PENDING);
        assert_eq!(client.pair.Send(6, null(), 0, 0), OK);
        assert_eq!(shared.GetOverlappedResult(low, 1), OK);
    }
}
