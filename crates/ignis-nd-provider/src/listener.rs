//! `IND2Listener`.

use std::sync::{Arc, Mutex};

use ignis_iwarp::{self as iwarp, Port};
use ignis_nd_sys::*;
use windows_core::implement;

use crate::adapter::Domain;
use crate::arguments::{ours, put_address};
use crate::connector::Connector;
use crate::overlapped::{self, Notifier};
use crate::status::{answer, of_error, require};
use crate::{addresses, lock};

#[implement(IND2Listener, IND2Overlapped)]
pub struct Listener {
    phase: Mutex<Phase>,
    notifier: Arc<Notifier>,
    domain: Arc<Domain>,
}

enum Phase {
    New,
    Bound(Port),
    Listening(iwarp::Listener),
}

impl Listener {
    pub fn new(domain: Arc<Domain>, notifier: Arc<Notifier>) -> Self {
        Self { phase: Mutex::new(Phase::New), notifier, domain }
    }
}

impl IND2Overlapped_Impl for Listener_Impl {
    unsafe fn CancelOverlappedRequests(&self) -> Status {
        if let Phase::Listening(listener) = &*lock(&self.phase) {
            listener.cancel();
        }
        Status::SUCCESS
    }

    unsafe fn GetOverlappedResult(&self, overlapped: *mut OVERLAPPED, wait: i32) -> Status {
        // SAFETY: the application passes an `overlapped` that is null or valid.
        unsafe { overlapped::result(overlapped, wait != 0) }
    }
}

impl IND2Listener_Impl for Listener_Impl {
    unsafe fn Bind(&self, address: *const Sockaddr, size: u32) -> Status {
        answer(|| {
            let mut phase = lock(&self.phase);
            require(matches!(*phase, Phase::New), Status::ADDRESS_ALREADY_ASSOCIATED)?;
            // SAFETY: the application passes an `address` that is null or has `size` readable bytes.
            *phase = Phase::Bound(unsafe { addresses::bind(address, size) }?);
            Ok(())
        })
    }

    unsafe fn Listen(&self, backlog: u32) -> Status {
        let backlog = if backlog == 0 { usize::MAX } else { backlog as usize };
        let mut phase = lock(&self.phase);
        match std::mem::replace(&mut *phase, Phase::New) {
            Phase::Bound(port) => answer(|| {
                *phase = Phase::Listening(self.domain.device.listen(port, backlog).map_err(of_error)?);
                Ok(())
            }),
            other => {
                *phase = other;
                Status::INVALID_DEVICE_STATE
            }
        }
    }

    unsafe fn GetLocalAddress(&self, address: *mut Sockaddr, size: *mut u32) -> Status {
        let Phase::Listening(listener) = &*lock(&self.phase) else { return Status::INVALID_DEVICE_STATE };
        // SAFETY: `size` is null or valid, and `address` is null or has that many writable bytes.
        answer(|| unsafe { put_address(address, size, listener.local_addr()) })
    }

    unsafe fn GetConnectionRequest(&self, connector: Object, overlapped: *mut OVERLAPPED) -> Status {
        // SAFETY: the application passes a `connector` that is null or a live COM object.
        let connector = unsafe { ours::<Connector>(connector) }.filter(|it| it.domain.is(&self.domain));
        let start = |pending| {
            let Phase::Listening(listener) = &*lock(&self.phase) else {
                return Err(Status::INVALID_DEVICE_STATE);
            };
            listener.next_request(connector.ok_or(Status::INVALID_PARAMETER_1)?.await_request(pending)?);
            Ok(())
        };
        // SAFETY: `overlapped` is null, or the application keeps it valid until the request completes.
        unsafe { self.notifier.begin(overlapped, start) }
    }
}
