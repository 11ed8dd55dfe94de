//! The statuses of Microsoft's `ndstatus.h`.

use ignis_nd_sys::Status;

use crate::Result;
use crate::provider::networkdirect::status::check;

macro_rules! constants {
    ($($name:ident = $status:ident,)*) => {
        $(
            #[doc = concat!("`", stringify!($name), "` of `ndstatus.h`.")]
            pub const $name: u32 = Status::$status.0;
        )*
        #[cfg(test)]
        const CONSTANTS: &[(Status, &str)] = &[$((Status($name), stringify!($name))),*];
    };
}

constants! {
    ND_SUCCESS = SUCCESS,
    ND_TIMEOUT = TIMEOUT,
    ND_PENDING = PENDING,
    ND_BUFFER_OVERFLOW = BUFFER_OVERFLOW,
    ND_DEVICE_BUSY = DEVICE_BUSY,
    ND_NO_MORE_ENTRIES = NO_MORE_ENTRIES,
    ND_UNSUCCESSFUL = UNSUCCESSFUL,
    ND_ACCESS_VIOLATION = ACCESS_VIOLATION,
    ND_INVALID_HANDLE = INVALID_HANDLE,
    ND_INVALID_PARAMETER = INVALID_PARAMETER,
    ND_INVALID_DEVICE_REQUEST = INVALID_DEVICE_REQUEST,
    ND_NO_MEMORY = NO_MEMORY,
    ND_INVALID_PARAMETER_MIX = INVALID_PARAMETER_MIX,
    ND_DATA_OVERRUN = DATA_OVERRUN,
    ND_SHARING_VIOLATION = SHARING_VIOLATION,
    ND_INSUFFICIENT_RESOURCES = INSUFFICIENT_RESOURCES,
    ND_DEVICE_NOT_READY = DEVICE_NOT_READY,
    ND_IO_TIMEOUT = IO_TIMEOUT,
    ND_NOT_SUPPORTED = NOT_SUPPORTED,
    ND_INTERNAL_ERROR = INTERNAL_ERROR,
    ND_INVALID_PARAMETER_1 = INVALID_PARAMETER_1,
    ND_INVALID_PARAMETER_2 = INVALID_PARAMETER_2,
    ND_INVALID_PARAMETER_3 = INVALID_PARAMETER_3,
    ND_INVALID_PARAMETER_4 = INVALID_PARAMETER_4,
    ND_INVALID_PARAMETER_5 = INVALID_PARAMETER_5,
    ND_INVALID_PARAMETER_6 = INVALID_PARAMETER_6,
    ND_INVALID_PARAMETER_7 = INVALID_PARAMETER_7,
    ND_INVALID_PARAMETER_8 = INVALID_PARAMETER_8,
    ND_INVALID_PARAMETER_9 = INVALID_PARAMETER_9,
    ND_INVALID_PARAMETER_10 = INVALID_PARAMETER_10,
    ND_CANCELED = CANCELED,
    ND_REMOTE_ERROR = REMOTE_ERROR,
    ND_INVALID_ADDRESS = INVALID_ADDRESS,
    ND_INVALID_DEVICE_STATE = INVALID_DEVICE_STATE,
    ND_INVALID_BUFFER_SIZE = INVALID_BUFFER_SIZE,
    ND_TOO_MANY_ADDRESSES = TOO_MANY_ADDRESSES,
    ND_ADDRESS_ALREADY_EXISTS = ADDRESS_ALREADY_EXISTS,
    ND_CONNECTION_REFUSED = CONNECTION_REFUSED,
    ND_CONNECTION_INVALID = CONNECTION_INVALID,
    ND_CONNECTION_ACTIVE = CONNECTION_ACTIVE,
    ND_NETWORK_UNREACHABLE = NETWORK_UNREACHABLE,
    ND_HOST_UNREACHABLE = HOST_UNREACHABLE,
    ND_CONNECTION_ABORTED = CONNECTION_ABORTED,
    ND_DEVICE_REMOVED = DEVICE_REMOVED,
}

/// Gives back [`ND_SUCCESS`], or [`ND_PENDING`], which says that an overlapped call is under way.
///
/// Any other status is an error that begins with `context` and has the status as its
/// [`native_code`](crate::Error::native_code). That includes [`ND_TIMEOUT`], which passes Windows' `SUCCEEDED`.
/// Pass an `HRESULT` with `as u32`.
pub fn check_status(status: u32, context: &str) -> Result<u32> {
    match status {
        ND_PENDING => Ok(status),
        _ => check(context, Status(status)).map(|()| status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_status_of_the_header_has_a_constant_of_its_name() {
        assert!(Status::ALL.iter().filter(|(_, name)| name.starts_with("ND_")).eq(CONSTANTS));
    }
}
