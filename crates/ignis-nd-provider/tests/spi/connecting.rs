//! Connectors and listeners.

use std::ptr::{null, null_mut};

use crate::support::*;

#[test]
fn private_data_addresses_and_read_limits_are_exchanged() {
    let (client, server) = (End::new(), End::new());
    let limits = |end: &End| {
        let (mut inbound, mut outbound) = (0, 0);
        (unsafe { end.connector.GetReadLimits(&mut inbound, &mut outbound) }, inbound, outbound)
    };
    unsafe {
        assert_eq!(limits(&server).0, Status::CONNECTION_INVALID);
        assert_eq!(
            [(); 2].map(|()| client.connector.Bind(&loopback(0), 16)),
            [OK, Status::ADDRESS_ALREADY_ASSOCIATED]
        );
        let connecting = client.start_connect(&server, b"hello");
        let (mut data, mut size) = ([0; 8], 0);
        assert_eq!(
            (server.connector.GetPrivateData(null_mut(), &mut size), size),
            (Status::BUFFER_OVERFLOW, 5)
        );
        assert_eq!(server.connector.GetPrivateData(data.as_mut_ptr(), &mut 2), Status::BUFFER_OVERFLOW);
        assert_eq!(&data, b"he\0\0\0\0\0\0");
        assert_eq!(limits(&server), (OK, 128, 3));

        let too_long = server.connector.Accept(server.pair.as_raw(), 0, 0, server.memory, 253, overlapped());
        assert_eq!(too_long, Status::INVALID_BUFFER_SIZE);
        let accepting = server.answer(&client, connecting);
        assert_eq!(server.connector.GetOverlappedResult(accepting, 0), Status::PENDING);
        assert_eq!(client.pair.Send(0, null(), 0, 0), Status::CONNECTION_INVALID);
        let complete = || finish(&client.connector, |it| client.connector.CompleteConnect(it));
        assert_eq!([complete(), complete()], [OK, Status::CONNECTION_INVALID]);
        assert_eq!(server.connector.GetOverlappedResult(accepting, 1), OK);
        assert_eq!([limits(&client), limits(&server)], [(OK, 3, 5), (OK, 5, 3)]);

        let [mut local, mut peer] = [Sockaddr::default(); 2];
        assert_eq!(client.connector.GetLocalAddress(&mut local, &mut 15), Status::BUFFER_OVERFLOW);
        assert_eq!(
            [
                client.connector.GetLocalAddress(&mut local, &mut 28),
                server.connector.GetPeerAddress(&mut peer, &mut 16)
            ],
            [OK; 2]
        );
        assert_eq!(local.get().unwrap(), peer.get().unwrap());
        let again = client.connector.Connect(client.pair.as_raw(), &local, 16, 0, 0, null(), 0, overlapped());
        assert_eq!(again, Status::CONNECTION_ACTIVE);
    }
}

#[test]
fn a_rejected_connector_reads_why_and_may_try_again() {
    let (client, first, second) = (End::new(), End::new(), End::new());
    unsafe {
        assert_eq!(client.connector.Bind(&loopback(0), 16), OK);
        let connecting = client.start_connect(&first, &[]);
        assert_eq!(
            [(); 2].map(|()| first.connector.Reject(b"no".as_ptr(), 2)),
            [OK, Status::CONNECTION_INVALID]
        );
        assert_eq!(client.connector.GetOverlappedResult(connecting, 1), Status::CONNECTION_REFUSED);
        let (mut data, mut size) = ([0; 4], 4);
        assert_eq!(
            (client.connector.GetPrivateData(data.as_mut_ptr(), &mut size), size, &data),
            (OK, 2, b"no\0\0")
        );

        let accepting = second.answer(&client, client.start_connect(&second, &[]));
        assert_eq!(client.connector.Reject(null(), 0), OK);
        assert_eq!(second.connector.GetOverlappedResult(accepting, 1), Status::CONNECTION_REFUSED);
    }
}

#[test]
fn pending_requests_end_with_a_cancel_or_a_release() {
    let (client, server, waiting) = (End::new(), End::new(), overlapped());
    unsafe {
        let (listener, _) = server.listen();
        assert_eq!(listener.GetConnectionRequest(server.connector.as_raw(), waiting), Status::PENDING);
        drop(listener);
        assert_eq!(server.connector.GetOverlappedResult(waiting, 1), Status::CANCELED);

        assert_eq!(client.connector.Bind(&loopback(0), 16), OK);
        let connecting = client.start_connect(&server, &[]);
        assert_eq!(client.connector.CancelOverlappedRequests(), OK);
        assert_eq!(client.connector.GetOverlappedResult(connecting, 1), Status::CANCELED);

        let (End { connector, pair: _pair, .. }, server) = connected();
        assert_eq!(
            [connector.NotifyDisconnect(waiting), server.pair.Receive(1, null(), 0)],
            [Status::PENDING, OK]
        );
        drop(connector);
        assert_eq!(server.connector.GetOverlappedResult(waiting, 1), Status::CANCELED);
        server.expect(1, RequestType::RECEIVE, Status::CANCELED);
    }
}

#[test]
fn calls_out_of_turn_are_refused() {
    let end = End::new();
    unsafe {
        let (_first, address) = end.listen();
        let second: IND2Listener = create(|iid, out| end.adapter.CreateListener(iid, end.file(), out));
        assert_eq!(second.Bind(&address, 16), Status::SHARING_VIOLATION);
        let unbound = [
            second.Listen(0),
            second.GetLocalAddress(&mut Sockaddr::default(), &mut 28),
            second.GetConnectionRequest(end.connector.as_raw(), overlapped()),
        ];
        assert_eq!(unbound, [Status::INVALID_DEVICE_STATE; 3]);
        let unconnected = [
            end.connector.Accept(end.pair.as_raw(), 0, 0, null(), 0, overlapped()),
            end.connector.NotifyDisconnect(overlapped()),
            end.connector.Disconnect(overlapped()),
            end.connector.GetPeerAddress(&mut Sockaddr::default(), &mut 28),
        ];
        assert_eq!(unconnected, [Status::CONNECTION_INVALID; 4]);
    }
}
