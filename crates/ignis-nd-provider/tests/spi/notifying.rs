//! Overlapped requests, through events and completion ports.

use std::os::windows::io::AsRawHandle;
use std::ptr::{null, null_mut};

use windows_sys::Win32::System::IO::{CreateIoCompletionPort, GetQueuedCompletionStatus};
use windows_sys::Win32::System::Threading::WaitForSingleObject;

use crate::support::*;

const LONG: u32 = TIMEOUT.as_millis() as u32;

#[test]
fn a_completion_port_hears_of_pending_requests_in_the_order_that_they_end() {
    let (client, server) = connected();
    unsafe {
        let port = ignis_os::win32::own(CreateIoCompletionPort(server.file(), null_mut(), 42, 1)).unwrap();
        let packet = |timeout| {
            let (mut key, mut overlapped) = (0, null_mut());
            let succeeded =
                GetQueuedCompletionStatus(port.as_raw_handle(), &mut 0, &mut key, &mut overlapped, timeout);
            (!overlapped.is_null()).then_some((overlapped, key, succeeded != 0))
        };
        let mut requests = [OVERLAPPED::default(); 4];
        let [errors, gone, any, at_once] = requests.each_mut().map(|it| &raw mut *it);
        assert_eq!(server.queue.Notify(ND_CQ_NOTIFY_ERRORS, errors), Status::PENDING);
        assert_eq!(server.connector.NotifyDisconnect(gone), Status::PENDING);
        assert_eq!(server.queue.Notify(ND_CQ_NOTIFY_ANY, any), Status::PENDING);
        assert_eq!(server.queue.Notify(3, at_once), Status::INVALID_PARAMETER_1);
        assert_eq!(server.region.Deregister(at_once), OK);
        assert_eq!((packet(0), server.queue.GetOverlappedResult(any, 0)), (None, Status::PENDING));

        assert_eq!([server.pair.Receive(1, null(), 0), client.pair.Send(2, null(), 0, 0)], [OK; 2]);
        assert_eq!((packet(LONG), server.queue.GetOverlappedResult(any, 0)), (Some((any, 42, true)), OK));
        drop(client);
        assert_eq!(
            (packet(LONG), server.connector.GetOverlappedResult(gone, 0)),
            (Some((gone, 42, true)), OK)
        );
        // Microsoft's `ndmpic` waits for this packet even after an immediate success.
        assert_eq!(server.connector.Disconnect(gone), Status::PENDING);
        assert_eq!(packet(LONG), Some((gone, 42, true)));
        assert_eq!(server.queue.CancelOverlappedRequests(), OK);
        assert_eq!(packet(LONG), Some((errors, 42, false)));
        assert_eq!((server.queue.GetOverlappedResult(errors, 0), packet(0)), (Status::CANCELED, None));
    }
}

/// Microsoft's `ndmpic` goes by the packet alone to tell a refusal from a connection.
#[test]
fn a_failed_request_is_a_failed_packet() {
    let client = End::new();
    unsafe {
        let port = ignis_os::win32::own(CreateIoCompletionPort(client.file(), null_mut(), 0, 1)).unwrap();
        assert_eq!(client.connector.Bind(&loopback(0), 16), OK);
        for status in [Status::CONNECTION_REFUSED, Status::CONNECTION_REFUSED, OK] {
            let (server, mut ended) = (End::new(), null_mut());
            let connecting = client.start_connect(&server, &[]);
            if status == OK {
                server.answer(&client, connecting);
            } else {
                assert_eq!(server.connector.Reject(null(), 0), OK);
            }
            let succeeded = GetQueuedCompletionStatus(port.as_raw_handle(), &mut 0, &mut 0, &mut ended, LONG);
            assert_eq!((ended, succeeded != 0), (connecting, status == OK));
            assert_eq!(client.connector.GetOverlappedResult(connecting, 0), status);
        }
    }
}

#[test]
fn an_event_is_set_though_the_thread_and_the_file_are_gone() {
    let End { queue, file, pair, .. } = End::new();
    let notice = overlapped();
    drop(file);
    unsafe {
        let address = notice.expose_provenance();
        let notify = || queue.Notify(ND_CQ_NOTIFY_ANY, std::ptr::with_exposed_provenance_mut(address));
        assert_eq!(std::thread::scope(|scope| scope.spawn(notify).join().unwrap()), Status::PENDING);
        assert_ne!(WaitForSingleObject((*notice).hEvent, 0), 0);
        assert_eq!([pair.Receive(1, null(), 0), pair.Flush()], [OK; 2]);
        assert_eq!(
            (WaitForSingleObject((*notice).hEvent, LONG), queue.GetOverlappedResult(notice, 0)),
            (0, OK)
        );
    }
}

#[test]
fn a_solicited_notice_waits_for_a_solicited_send() {
    let ((client, server), notice) = (connected(), overlapped());
    unsafe {
        assert_eq!([1, 2].map(|context| server.pair.Receive(context, null(), 0)), [OK; 2]);
        assert_eq!(server.queue.Notify(ND_CQ_NOTIFY_SOLICITED, notice), Status::PENDING);
        assert_eq!(client.pair.Send(3, null(), 0, 0), OK);
        server.expect(1, RequestType::RECEIVE, OK);
        assert_eq!(server.queue.GetOverlappedResult(notice, 0), Status::PENDING);
        assert_eq!(client.pair.Send(4, null(), 0, ND_OP_FLAG_SEND_AND_SOLICIT_EVENT), OK);
        assert_eq!(server.queue.GetOverlappedResult(notice, 1), OK);
    }
}

#[test]
fn an_overrun_is_reported_and_a_resize_keeps_what_is_waiting() {
    let (end, notice) = (End::new(), overlapped());
    unsafe {
        assert_eq!(end.queue.Notify(ND_CQ_NOTIFY_ERRORS, notice), Status::PENDING);
        assert_eq!(
            [end.pair.Receive(1, null(), 0), end.pair.Receive(2, null(), 0), end.pair.Flush()],
            [OK; 3]
        );
        let resized = [1, u32::MAX, 2].map(|depth| end.queue.Resize(depth));
        assert_eq!(resized, [Status::BUFFER_OVERFLOW, Status::INVALID_PARAMETER, OK]);
        assert_eq!(end.pair.Receive(3, null(), 0), OK);
        assert_eq!(end.queue.GetOverlappedResult(notice, 1), Status::BUFFER_OVERFLOW);
        end.expect(1, RequestType::RECEIVE, Status::CANCELED);
    }
}
