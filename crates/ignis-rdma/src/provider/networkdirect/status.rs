//! NetworkDirect's statuses, as this crate's errors and completions.
#![forbid(unsafe_code)]

use std::io;

use ignis_nd_sys::{RequestResult, RequestType, Status as Nd};
use ignis_os::limits::Limit;

use crate::provider::WorkCompletion;
use crate::{Error, ErrorKind, NativeCode, Result, Status};

pub fn native(status: Nd) -> Option<NativeCode> {
    (status != Nd::SUCCESS).then(|| NativeCode { name: status.name(), value: status.0 })
}

/// Only `ND_SUCCESS` is success: `ND_PENDING` and `ND_TIMEOUT` are positive too.
pub fn check(call: &str, status: Nd) -> Result<()> {
    let (kind, why) = match status {
        Nd::SUCCESS => return Ok(()),
        Nd::TIMEOUT | Nd::IO_TIMEOUT => (ErrorKind::TimedOut, "the peer did not answer in time"),
        Nd::CONNECTION_REFUSED => {
            (ErrorKind::Unreachable, "nothing listens there, or it refused without a word")
        }
        Nd::HOST_UNREACHABLE | Nd::NETWORK_UNREACHABLE | Nd::BAD_NETWORK_NAME => {
            (ErrorKind::Unreachable, "the adapter has no route there")
        }
        Nd::CANCELED | Nd::CONNECTION_ABORTED | Nd::CONNECTION_INVALID => {
            (ErrorKind::Disconnected, "the connection has ended")
        }
        Nd::SHARING_VIOLATION | Nd::ADDRESS_ALREADY_EXISTS => (ErrorKind::AddressInUse, "the port is taken"),
        Nd::NO_MORE_ENTRIES => (ErrorKind::QueueFull, "the adapter's queue is full"),
        Nd::NOT_SUPPORTED => (ErrorKind::Unsupported, "the provider does not support it"),
        Nd::DEVICE_REMOVED | Nd::DEVICE_NOT_READY => {
            (ErrorKind::Unavailable, "the adapter is gone or disabled")
        }
        Nd::TOO_MANY_ADDRESSES => (ErrorKind::Provider, "the adapter has no free port"),
        Nd::NO_MEMORY | Nd::INSUFFICIENT_RESOURCES => {
            (ErrorKind::Provider, "the adapter is out of resources; use fewer or smaller objects")
        }
        _ => (ErrorKind::Provider, "the provider refused"),
    };
    let error = Error::new(kind, format!("{call}: {why}")).with_native(native(status));
    let limit = match status {
        Nd::TOO_MANY_ADDRESSES => Limit::Ports,
        Nd::NO_MEMORY => Limit::Memory,
        Nd::INSUFFICIENT_RESOURCES => Limit::LockedMemory,
        _ => return Err(error),
    };
    Err(error.with_source(limit.caused(io::Error::other(status.name()))))
}

/// Local memory has been checked before the post, so an access fault is the peer's doing.
pub fn outcome(result: &RequestResult) -> WorkCompletion {
    let one_sided = matches!(result.request_type, RequestType::READ | RequestType::WRITE);
    let status = match (result.status, result.request_type) {
        (Nd::SUCCESS, _) => Status::Success,
        (Nd::CANCELED, _) => Status::Flushed,
        // In these two arms, the documentation gives one status and Microsoft's tests the other.
        (Nd::BUFFER_OVERFLOW | Nd::DATA_OVERRUN, RequestType::RECEIVE) => Status::ReceiveTooSmall,
        (Nd::REMOTE_ERROR | Nd::ACCESS_VIOLATION, _) if one_sided => Status::RemoteAccessError,
        (Nd::REMOTE_ERROR | Nd::DATA_ERROR, _) => Status::RemoteError,
        // A peer that stops answering during a Send gives the same status.
        (Nd::IO_TIMEOUT, RequestType::SEND) => Status::ReceiverNotReady,
        (Nd::IO_TIMEOUT | Nd::CONNECTION_ABORTED | Nd::CONNECTION_INVALID, _) => Status::TransportError,
        _ => Status::LocalError,
    };
    let bytes = if status == Status::Success { result.bytes_transferred } else { 0 };
    WorkCompletion {
        pair: result.queue_pair_context as u32,
        native: native(result.status),
        ..WorkCompletion::bare(result.request_context as u64, status, bytes)
    }
}

/// A token is four bytes in the order of the wire, which this crate reads as a big-endian number.
pub fn token_to_number(token: u32) -> u32 {
    u32::from_be_bytes(token.to_ne_bytes())
}

pub fn number_to_token(number: u32) -> u32 {
    u32::from_ne_bytes(number.to_be_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RemoteRegion;

    #[test]
    fn only_success_succeeds_and_errors_name_their_status() {
        for &(status, name) in &Nd::ALL[1..] {
            let text = check("Call", status).unwrap_err().to_string();
            assert!(text.contains(&format!("{name}, {:#010x}", status.0)), "{text}");
        }
        assert!(check("Call", Nd(0)).is_ok());
        assert_eq!(check("Call", Nd(0x102)).unwrap_err().kind(), ErrorKind::TimedOut);
        assert_eq!(check("Call", Nd(0xC000_0236)).unwrap_err().kind(), ErrorKind::Unreachable);
        assert!(check("Call", Nd::INSUFFICIENT_RESOURCES).unwrap_err().exhaustion().is_some());
        assert_eq!(check("Call", Nd(1)).unwrap_err().native_code().unwrap().value, 1);
    }

    #[test]
    fn a_completions_meaning_depends_on_its_request() {
        for (status, request_type, expected) in [
            (0xC000_0120, RequestType::RECEIVE, Status::Flushed),
            (0x8000_0005, RequestType::RECEIVE, Status::ReceiveTooSmall),
            (0xC000_003C, RequestType::RECEIVE, Status::ReceiveTooSmall),
            (0xC000_003C, RequestType::SEND, Status::LocalError),
            (0xC000_0005, RequestType::WRITE, Status::RemoteAccessError),
            (0xC000_013D, RequestType::READ, Status::RemoteAccessError),
            (0xC000_0005, RequestType::SEND, Status::LocalError),
            (0xC000_013D, RequestType::SEND, Status::RemoteError),
            (0xC000_00B5, RequestType::SEND, Status::ReceiverNotReady),
            (0xC000_00B5, RequestType::READ, Status::TransportError),
            (0x0000_0102, RequestType::SEND, Status::LocalError),
        ] {
            let result = RequestResult {
                status: Nd(status),
                request_type,
                bytes_transferred: 9,
                ..Default::default()
            };
            let WorkCompletion { status: got, native, bytes, .. } = outcome(&result);
            assert_eq!((got, native.unwrap().value, bytes), (expected, status, 0));
        }
    }

    #[test]
    fn a_token_keeps_its_wire_bytes_between_networkdirect_and_verbs() {
        let token = u32::from_ne_bytes([0x12, 0x34, 0x56, 0x78]);
        let sent = RemoteRegion::new(64, token_to_number(token), 8).to_bytes();
        // Verbs takes a key as a number, which the card sends big-endian.
        let key = RemoteRegion::from_bytes(&sent).unwrap().token();
        assert_eq!((key, number_to_token(key)), (0x1234_5678, token));
    }
}
