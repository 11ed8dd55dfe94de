//! Reading a region of another process on this host, with no help from that process.

use std::task::Poll;

use ignis_memory::cuda::{Device, DeviceMemory, MemoryHandle, Stream};
use ignis_os::Handle;
use ignis_os::process::{MOST_PARTS, Part};
use ignis_os::segment::Mapping;
use smallvec::SmallVec;

use super::STEP;
use super::completion::Path;
use super::gate::GateView;
use super::pieces::{Piece, Position};
use super::place::{Source, packed};
use super::region::{RegionState, Use};
use super::streaming::LEAST_STREAMED;
use super::wire::{Mappable, Offer, Refusal};
use crate::base::log::log_later;
use crate::transport::ShmLink;

/// A GPU copies this much in about the time that the host takes for a step.
const GPU_STEP: usize = 64 * STEP;

/// Describes this agent's regions to the peer of one session.
#[derive(Default)]
pub struct Exporter {
    has_given_gates: bool,
}

impl Exporter {
    /// Passes the handles that the peer needs to read `region`. It `maps` only if the peer has no mapping yet.
    ///
    /// # Safety
    /// The region is not revoked meanwhile.
    pub unsafe fn offer(&mut self, region: &RegionState, link: &ShmLink, maps: bool) -> Option<Offer> {
        let has_gates = !self.has_given_gates;
        self.has_given_gates = self.has_given_gates || link.give_handle(&region.gate.gates.handle);
        if !self.has_given_gates {
            return None;
        }
        let place = &region.place;
        let of_segment = || {
            let segment = place.segment()?;
            let (size, offset) =
                (segment.mapping().size(), place.host()?.addr() - segment.mapping().start().addr());
            link.give_handle(segment.handle()).then_some(Mappable::Segment { size, offset })
        };
        let of_gpu = || {
            // SAFETY: the caller keeps the region from being revoked.
            let memory = unsafe { place.allocation() }?;
            let (handle, gpu) = (memory.export().ok()?, memory.device().info().ok()?.uuid);
            link.give_handle(handle.os_handle())
                .then_some(Mappable::Vmm { allocated: handle.allocated(), gpu })
        };
        let mapping = maps.then(|| of_segment().or_else(of_gpu)).flatten();
        let address = place.host().map(|start| start.addr() as u64);
        Some(Offer { region: region.id, size: place.size, address, has_gates, mapping })
    }
}

/// What one session's peer has let this process see.
#[derive(Default)]
pub struct Importer {
    pub gates: Option<GateView>,
    /// Whether the kernel copies from the peer, once that has been tried.
    is_readable: Option<bool>,
    /// For bytes on their way from the peer's host memory to a GPU.
    staging: Vec<u8>,
}

pub enum Import {
    /// With the region's offset in it.
    Mapped(Mapping, usize),
    /// The region's address in the peer.
    Kernel(u64),
    /// It is mapped for each GPU that copies from it. The first of those copies to the host.
    Vmm(MemoryHandle, Vec<(DeviceMemory, Stream)>),
}

impl Import {
    pub fn path(&self) -> Path {
        match self {
            Self::Mapped(..) => Path::Mapped,
            Self::Kernel(_) => Path::Kernel,
            Self::Vmm(..) => Path::Vmm,
        }
    }

    fn map(handle: Handle, mappable: Mappable, bytes: usize) -> Result<Self, String> {
        match mappable {
            Mappable::Segment { size, offset }
                if offset.checked_add(bytes).is_some_and(|end| end <= size) =>
            {
                Ok(Self::Mapped(Mapping::read_only(&handle, size).map_err(|it| it.to_string())?, offset))
            }
            Mappable::Segment { .. } => Err("it does not lie in its segment".into()),
            Mappable::Vmm { allocated, gpu } => {
                let open = || {
                    let (handle, all) = (MemoryHandle::from_parts(handle, allocated, bytes)?, Device::all()?);
                    let same = all.iter().find(|device| device.info().is_ok_and(|info| info.uuid == gpu));
                    let mapping = map_for(same.copied().map_or_else(|| Device::new(0), Ok)?, &handle)?;
                    Ok(Self::Vmm(handle, vec![mapping]))
                };
                open().map_err(|error: ignis_memory::Error| error.to_string())
            }
        }
    }
}

fn map_for(device: Device, handle: &MemoryHandle) -> ignis_memory::Result<(DeviceMemory, Stream)> {
    Ok((DeviceMemory::import(device, handle, false)?, Stream::new(device)?))
}

fn declined(error: impl std::fmt::Display) -> Refusal {
    log_later!(
        INFO,
        "cannot copy straight from a peer's memory ({error}), so the bytes go through a ring buffer"
    );
    Refusal::Declined
}

impl Importer {
    pub fn is_readable(&mut self, link: &ShmLink) -> bool {
        *self.is_readable.get_or_insert_with(|| {
            let (process, fingerprint) = link.process();
            process
                .read(fingerprint.address, &mut [std::mem::MaybeUninit::uninit()], fingerprint)
                .map_err(declined)
                .is_ok()
        })
    }

    /// Takes the handles of an offer, once they have arrived, and makes what it can of them.
    pub fn accept(&mut self, offer: &Offer, link: &ShmLink) -> Poll<Option<Import>> {
        let mut handles = std::task::ready!(link.take_handles(offer.handles())).into_iter();
        if offer.has_gates {
            self.gates = handles.next().and_then(|handle| GateView::open(&handle).map_err(declined).ok());
        }
        let mapped = handles.next().zip(offer.mapping).and_then(|(handle, mappable)| {
            let not_mapped = |error| log_later!(INFO, "cannot map a peer's region: {error}");
            Import::map(handle, mappable, offer.size).map_err(not_mapped).ok()
        });
        let import = mapped.or_else(|| offer.address.filter(|_| self.is_readable(link)).map(Import::Kernel));
        Poll::Ready(import.filter(|_| self.gates.is_some()))
    }

    /// Copies the next step of a transfer.
    ///
    /// # Safety
    /// The pieces' remote ranges lie within the size that `from` was offered with.
    pub unsafe fn pull(
        &mut self,
        (from, link): (&mut Import, &ShmLink),
        into: &Use,
        position: &mut Position,
    ) -> Result<(), Refusal> {
        let (pieces, place, _guard) = (into.pieces(), &into.region.place, into.enter()?);
        let (source, step) = match from {
            Import::Mapped(mapping, offset) => (Source::Host(mapping.start().wrapping_add(*offset)), STEP),
            Import::Vmm(handle, mappings) => {
                let device = place.stream().unwrap_or(&mappings[0].1).device();
                let index = mappings.iter().position(|(memory, _)| memory.device() == device);
                if index.is_none() {
                    mappings.push(map_for(device, handle).map_err(declined)?);
                }
                let (memory, stream) = &mappings[index.unwrap_or(mappings.len() - 1)];
                (Source::Gpu(memory.address(), stream), if place.host().is_some() { STEP } else { GPU_STEP })
            }
            &mut Import::Kernel(address) => {
                let step: SmallVec<[Piece; 2]> = pieces.take(position, STEP).take(MOST_PARTS).collect();
                // SAFETY: the use's pieces lie in its region, and the guard lets it write them.
                return unsafe { self.read(address, link, &step, into) };
            }
        };
        // SAFETY: the caller vouches for the source, and the guard lets the use write its pieces.
        let filled = unsafe {
            place.fill(source, pieces.take(position, step).take(MOST_PARTS), pieces.bytes >= LEAST_STREAMED)
        };
        filled.map_err(declined)
    }

    /// # Safety
    /// The pieces are the use's, have at most a step's bytes, and may be written.
    unsafe fn read(
        &mut self,
        address: u64,
        link: &ShmLink,
        pieces: &[Piece],
        into: &Use,
    ) -> Result<(), Refusal> {
        let (place, (process, fingerprint)) = (&into.region.place, link.process());
        let staged = || packed(pieces.iter().copied());
        let part =
            |piece: &Piece, to| Part { from: address.wrapping_add(piece.remote as u64), to, len: piece.len };
        let parts: SmallVec<[Part; 2]> = match place.host() {
            Some(start) => pieces.iter().map(|piece| part(piece, start.wrapping_add(piece.local))).collect(),
            None => {
                self.staging.resize(STEP, 0);
                let start = self.staging.as_mut_ptr();
                pieces
                    .iter()
                    .zip(staged())
                    .map(|(piece, it)| part(piece, start.wrapping_add(it.remote)))
                    .collect()
            }
        };
        // SAFETY: each destination is one of the pieces, or lies in the staging buffer, which holds a whole step.
        unsafe {
            process.read_parts(&parts, fingerprint).map_err(declined)?;
            match place.host() {
                Some(_) => Ok(()),
                None => place.fill(Source::Host(self.staging.as_ptr()), staged(), false).map_err(declined),
            }
        }
    }

    pub fn shrink(&mut self) {
        self.staging = Vec::new();
    }
}
