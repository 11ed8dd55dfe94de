//! The numbers that programs see: NetworkDirect's statuses, completion codes and types of queue pair.

use ignis_rdma::networkdirect::*;
use ignis_rdma::{ErrorKind, QueuePairType, Status};

#[test]
fn only_success_and_pending_pass_the_check() {
    assert_eq!([ND_SUCCESS, ND_PENDING].map(|status| check_status(status, "Register").unwrap()), [0, 0x103]);
    for (status, value, name, kind) in [
        (ND_TIMEOUT, 0x102, "ND_TIMEOUT", ErrorKind::TimedOut),
        (ND_BUFFER_OVERFLOW, 0x8000_0005, "ND_BUFFER_OVERFLOW", ErrorKind::Provider),
        (ND_NO_MEMORY, 0xC000_0017, "ND_NO_MEMORY", ErrorKind::Provider),
        (ND_DEVICE_NOT_READY, 0xC000_00A3, "ND_DEVICE_NOT_READY", ErrorKind::Unavailable),
        (ND_NOT_SUPPORTED, 0xC000_00BB, "ND_NOT_SUPPORTED", ErrorKind::Unsupported),
        (ND_CONNECTION_REFUSED, 0xC000_0236, "ND_CONNECTION_REFUSED", ErrorKind::Unreachable),
        (ND_CONNECTION_INVALID, 0xC000_023A, "ND_CONNECTION_INVALID", ErrorKind::Disconnected),
        (ND_CONNECTION_ABORTED, 0xC000_0241, "ND_CONNECTION_ABORTED", ErrorKind::Disconnected),
        (1, 1, "unknown status", ErrorKind::Provider),
    ] {
        let error = check_status(status, "Register").unwrap_err();
        let native = error.native_code().unwrap();
        assert_eq!((native.value, native.name, error.kind()), (value, name, kind));
        assert!(error.to_string().starts_with("Register: ") && error.to_string().contains(name), "{error}");
    }
}

#[test]
fn each_status_has_its_class_and_each_type_its_number() {
    use Status::*;
    let own_class = [Success, Flushed, LocalError, TransportError, ReceiverNotReady];
    assert_eq!(own_class.map(|status| status.code() as u32), [0, 1, 2, 3, 4]);
    let others = [
        ReceiveTooSmall,
        RemoteAccessError,
        InvalidToken,
        Deregistered,
        OutOfBounds,
        AccessDenied,
        RemoteError,
    ];
    assert_eq!(others.map(|status| status.code() as u32), [3; 7]);
    assert_eq!([QueuePairType::SendReceive as u32, QueuePairType::Rdma as u32], [0, 1]);
}

#[cfg(not(windows))]
#[test]
fn other_systems_say_that_networkdirect_needs_windows() {
    assert!(!available() && load_error().unwrap().contains("only on Windows"));
    for error in [
        startup().unwrap_err(),
        startup_with("provider.dll").unwrap_err(),
        query_address_list().unwrap_err(),
        open_adapter([127, 0, 0, 1].into()).unwrap_err(),
        cleanup().unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("only on Windows"), "{error}");
    }
}
