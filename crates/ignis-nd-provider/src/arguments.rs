//! Reading and writing through the application's pointers.

use std::net::SocketAddr;
use std::{ptr, slice};

use ignis_iwarp as iwarp;
use ignis_nd_sys::{Object, Sge, Sockaddr, Status};
use windows_core::{ComObject, ComObjectInner, ComObjectInterface, GUID, IUnknown, IUnknownImpl, Interface};

use crate::status::{Result, answer, require};

/// Makes an object and hands out its interface `iid`.
///
/// # Safety
/// `iid` and `out` are null or valid.
pub unsafe fn create<T>(iid: *const GUID, out: *mut Object, make: impl FnOnce() -> Result<T>) -> Status
where
    T: ComObjectInner,
    T::Outer: ComObjectInterface<IUnknown>,
{
    answer(|| {
        require(!iid.is_null(), Status::INVALID_PARAMETER_1)?;
        // SAFETY: `out` is null or valid.
        unsafe { put(out, ptr::null_mut()) }?;
        let object: IUnknown = ComObject::new(make()?).into_interface();
        // SAFETY: both pointers are valid, as checked above.
        require(unsafe { object.query(iid, out) }.is_ok(), Status::NOINTERFACE)
    })
}

/// The object behind an interface, if it is a `T` of this library.
///
/// # Safety
/// `object` is null or a live COM object.
pub unsafe fn ours<T>(object: Object) -> Option<ComObject<T>>
where
    T: ComObjectInner,
    T::Outer: IUnknownImpl<Impl = T> + 'static,
{
    // SAFETY: `object` is null or a live COM object.
    unsafe { IUnknown::from_raw_borrowed(&object) }?.cast_object().ok()
}

/// # Safety
/// `out` is null or writable.
pub unsafe fn put<T>(out: *mut T, value: T) -> Result {
    require(!out.is_null(), Status::INVALID_PARAMETER)?;
    // SAFETY: the caller passes a writable `out`, and it is not null.
    unsafe { out.write_unaligned(value) };
    Ok(())
}

/// Answers a size query: sets `*size` to `needed`, and succeeds if `out` had that much room.
///
/// # Safety
/// `size` is null or valid.
pub unsafe fn claim<T>(out: *mut T, size: *mut u32, needed: usize) -> Result {
    // SAFETY: `size` is null or valid.
    let size = unsafe { size.as_mut() }.ok_or(Status::INVALID_PARAMETER_2)?;
    let room = std::mem::replace(size, needed as u32) as usize;
    require(needed == 0 || !out.is_null() && room >= needed, Status::BUFFER_OVERFLOW)
}

/// # Safety
/// `size` is null or valid, and `out` is null or has that many writable bytes.
pub unsafe fn put_address(out: *mut Sockaddr, size: *mut u32, address: SocketAddr) -> Result {
    let address = Sockaddr::from(address);
    let bytes = address.bytes();
    // SAFETY: `out` has `*size` writable bytes, and `claim` checks that the address fits in them.
    unsafe { claim(out, size, bytes.len()).map(|()| out.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len())) }
}

/// # Safety
/// `data` is null or has `size` bytes that are readable for `'a`.
pub unsafe fn private_data<'a>(data: *const u8, size: u32) -> Result<&'a [u8]> {
    require(size as usize <= iwarp::MAX_PRIVATE_DATA, Status::INVALID_BUFFER_SIZE)?;
    // SAFETY: `data` is null or has `size` readable bytes.
    unsafe { array(data, size) }.ok_or(Status::ACCESS_VIOLATION)
}

/// # Safety
/// `sges` is null or has `count` entries that are readable for `'a`.
pub unsafe fn list<'a>(sges: *const Sge, count: u32) -> Result<&'a [iwarp::Sge]> {
    const { assert!(size_of::<Sge>() == size_of::<iwarp::Sge>()) };
    // SAFETY: `sges` is null or has `count` readable entries, which have the layout of `iwarp::Sge`.
    unsafe { array(sges.cast(), count) }.ok_or(Status::INVALID_PARAMETER_2)
}

/// # Safety
/// `start` is null or has `count` items that are readable for `'a`.
unsafe fn array<'a, T>(start: *const T, count: u32) -> Option<&'a [T]> {
    if count == 0 {
        return Some(&[]);
    }
    // SAFETY: `start` is aligned and not null, so the caller has given `count` readable items.
    (!start.is_null() && start.is_aligned()).then(|| unsafe { slice::from_raw_parts(start, count as usize) })
}
