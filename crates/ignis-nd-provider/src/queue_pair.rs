//! `IND2QueuePair`.

use std::ffi::c_void;
use std::sync::Arc;

use ignis_iwarp::{self as iwarp, Access, Flags, Remote};
use ignis_nd_sys::*;
use windows_core::implement;

use crate::adapter::Domain;
use crate::arguments::{list, ours};
use crate::lock;
use crate::memory::{Region, Window};
use crate::status::{Result, answer, of_error, require};

#[implement(IND2QueuePair)]
pub struct QueuePair {
    /// The connector that connects this queue pair also holds it.
    pub pair: Arc<iwarp::QueuePair>,
    pub domain: Arc<Domain>,
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.pair.disconnect();
    }
}

/// Converts a request's flags. `own` lists those that only this kind of request allows.
fn parse(flags: u32, own: u32, otherwise: Status) -> Result<Flags> {
    require(flags & !(own | ND_OP_FLAG_SILENT_SUCCESS | ND_OP_FLAG_READ_FENCE) == 0, otherwise)?;
    Ok(Flags {
        silent: flags & ND_OP_FLAG_SILENT_SUCCESS != 0,
        read_fence: flags & ND_OP_FLAG_READ_FENCE != 0,
        solicited: flags & ND_OP_FLAG_SEND_AND_SOLICIT_EVENT != 0,
        inline: flags & ND_OP_FLAG_INLINE != 0,
    })
}

impl IND2QueuePair_Impl for QueuePair_Impl {
    /// As on a card, a flushed queue pair is finished.
    unsafe fn Flush(&self) -> Status {
        self.pair.disconnect();
        Status::SUCCESS
    }

    unsafe fn Send(&self, context: usize, sges: *const Sge, count: u32, flags: u32) -> Status {
        answer(|| {
            let own = ND_OP_FLAG_INLINE | ND_OP_FLAG_SEND_AND_SOLICIT_EVENT;
            let flags = parse(flags, own, Status::INVALID_PARAMETER_4)?;
            // SAFETY: the application passes `count` entries, and keeps their memory until completion.
            unsafe { self.pair.send(context as u64, list(sges, count)?, flags) }.map_err(of_error)
        })
    }

    unsafe fn Receive(&self, context: usize, sges: *const Sge, count: u32) -> Status {
        // SAFETY: the application passes `count` entries, and leaves their memory alone until completion.
        answer(|| unsafe { self.pair.receive(context as u64, list(sges, count)?) }.map_err(of_error))
    }

    unsafe fn Bind(
        &self,
        context: usize,
        region: Object,
        window: Object,
        start: *const c_void,
        size: usize,
        flags: u32,
    ) -> Status {
        answer(|| {
            // SAFETY: the application passes a region and a window that are null or live COM objects.
            let (region, window) = unsafe { (ours::<Region>(region), ours::<Window>(window)) };
            let region = region.filter(|it| it.domain.is(&self.domain)).ok_or(Status::INVALID_PARAMETER_2)?;
            let window = window.filter(|it| it.domain.is(&self.domain)).ok_or(Status::INVALID_PARAMETER_3)?;
            let range = start.addr()..start.addr().checked_add(size).ok_or(Status::INVALID_PARAMETER_5)?;
            let right = |flag, access| if flags & flag != 0 { access } else { Access::empty() };
            let access = right(ND_OP_FLAG_ALLOW_READ, Access::REMOTE_READ)
                | right(ND_OP_FLAG_ALLOW_WRITE, Access::REMOTE_WRITE);
            let need = right(ND_OP_FLAG_ALLOW_WRITE, Access::LOCAL_WRITE);
            let flags =
                parse(flags, ND_OP_FLAG_ALLOW_READ | ND_OP_FLAG_ALLOW_WRITE, Status::INVALID_PARAMETER_6)?;
            let registration = lock(&region.registration);
            let allowed = registration.as_ref().filter(|(_, access)| access.contains(need));
            let (region, _) = allowed.ok_or(Status::ACCESS_VIOLATION)?;
            // SAFETY: `bind` checks that the range is registered, and the application keeps such memory
            // valid.
            unsafe { self.pair.bind(context as u64, &window.window, region, range, access, flags) }
                .map_err(of_error)
        })
    }

    unsafe fn Invalidate(&self, context: usize, window: Object, flags: u32) -> Status {
        answer(|| {
            // SAFETY: the application passes a `window` that is null or a live COM object.
            let window = unsafe { ours::<Window>(window) }.filter(|it| it.domain.is(&self.domain));
            let window = window.ok_or(Status::INVALID_PARAMETER_2)?;
            let flags = parse(flags, 0, Status::INVALID_PARAMETER_3)?;
            self.pair.invalidate(context as u64, &window.window, flags).map_err(of_error)
        })
    }

    unsafe fn Read(
        &self,
        context: usize,
        sges: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> Status {
        answer(|| {
            let flags = parse(flags, 0, Status::INVALID_PARAMETER_6)?;
            let from = Remote { address, token: u32::from_be(token) };
            // SAFETY: the application passes `count` entries, and leaves their memory alone until completion.
            unsafe { self.pair.read(context as u64, list(sges, count)?, from, flags) }.map_err(of_error)
        })
    }

    unsafe fn Write(
        &self,
        context: usize,
        sges: *const Sge,
        count: u32,
        address: u64,
        token: u32,
        flags: u32,
    ) -> Status {
        answer(|| {
            let flags = parse(flags, ND_OP_FLAG_INLINE, Status::INVALID_PARAMETER_6)?;
            let to = Remote { address, token: u32::from_be(token) };
            // SAFETY: the application passes `count` entries, and keeps their memory until completion.
            unsafe { self.pair.write(context as u64, list(sges, count)?, to, flags) }.map_err(of_error)
        })
    }
}
