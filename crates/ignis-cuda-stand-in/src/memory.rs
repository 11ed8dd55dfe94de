//! Copies, fills and questions about pointers.

use std::ffi::c_void;

use ignis_cuda::sys::*;

use crate::space::{self, Kind, View};
use crate::stream::Stream;
use crate::{Out, Outcome, device, valid};

/// One end of a copy.
#[derive(Clone, Copy)]
enum End {
    Device(u64),
    Pinned(u64),
    Pageable(u64),
}

impl End {
    fn on_host(address: u64, bytes: usize) -> Outcome<Self> {
        match space::find(address, bytes as u64) {
            Some(range) => valid(range.physical.is_none()).map(|()| Self::Pinned(address)),
            None => Ok(Self::Pageable(address)),
        }
    }

    fn on_device(address: u64, bytes: usize) -> Outcome<Self> {
        valid(space::find(address, bytes as u64).is_some()).map(|()| Self::Device(address))
    }

    fn reach(self, view: &mut View, bytes: usize, write: bool) -> Outcome<*mut u8> {
        let address = match self {
            Self::Pageable(address) => return Ok(address as *mut u8),
            Self::Device(address) => address,
            // The range is looked up again, to catch memory that was unpinned while the copy waited.
            Self::Pinned(address) => match space::find(address, bytes as u64).map(|it| (it.kind, it.start)) {
                Some((Kind::Registered { alias }, start)) => alias + address - start,
                _ => address,
            },
        };
        view.reach(address, bytes as u64, write)
    }
}

fn copy(to: End, from: End, bytes: usize, stream: u64) -> Outcome {
    let stream = Stream::find(stream)?;
    stream.push(move |view| {
        let (to, from) = (to.reach(view, bytes, true)?, from.reach(view, bytes, false)?);
        // SAFETY: both ends were checked, or are pageable memory whose owner is waiting below.
        unsafe { to.copy_from(from, bytes) };
        Ok(())
    })?;
    match (to, from) {
        (End::Pageable(_), _) | (_, End::Pageable(_)) => stream.synchronize(),
        _ => Ok(()),
    }
}

exports! {
    fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: u64) {
        copy(End::on_device(to, bytes)?, End::on_host(from, bytes)?, bytes, stream)
    }

    fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, bytes: usize, stream: u64) {
        copy(End::on_host(to, bytes)?, End::on_device(from, bytes)?, bytes, stream)
    }

    fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: u64) {
        copy(End::on_device(to, bytes)?, End::on_device(from, bytes)?, bytes, stream)
    }

    fn cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: u64) {
        let to = End::on_device(to, bytes)?;
        Stream::find(stream)?.push(move |view| {
            // SAFETY: `reach` checked the range.
            unsafe { to.reach(view, bytes, true)?.write_bytes(value, bytes) };
            Ok(())
        })
    }

    fn cuPointerGetAttribute(value: Out<u32>, attribute: u32, address: u64) {
        crate::probe::count_pointer_query();
        valid(attribute == CU_POINTER_ATTRIBUTE_ACCESS_FLAGS)?;
        value.set(space::find(address, 1).ok_or(CUDA_ERROR_INVALID_VALUE)?.rights(device::current()?))
    }

    fn cuPointerGetAttributes(count: u32, attributes: *const u32, values: *const *mut c_void, address: u64) {
        crate::probe::count_pointer_query();
        device::index(0)?;
        let range = space::find(address, 1);
        let owner = range.as_ref().map(|range| range.physical.as_ref().map(|physical| physical.device()));
        for index in 0..count as usize {
            // SAFETY: both arrays hold `count` items.
            let (attribute, value) = unsafe { (*attributes.add(index), *values.add(index)) };
            match attribute {
                CU_POINTER_ATTRIBUTE_MEMORY_TYPE => Out(value.cast()).set(match owner {
                    None => 0,
                    Some(None) => CU_MEMORYTYPE_HOST,
                    Some(Some(_)) => CU_MEMORYTYPE_DEVICE,
                }),
                CU_POINTER_ATTRIBUTE_IS_MANAGED => Out(value.cast()).set(false),
                CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL => {
                    Out(value.cast()).set(owner.map_or(-2, |owner| owner.unwrap_or(0) as i32))
                }
                _ => Err(CUDA_ERROR_INVALID_VALUE),
            }?;
        }
        Ok(())
    }
}
