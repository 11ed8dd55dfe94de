//! Copies, through the cache or past it.

use std::ptr::copy_nonoverlapping;

use crate::instructions::{InstructionSet, Instructions, finish_streaming, prefetch_far};
use crate::kernel::LINE;

/// Below this many bytes, the fence that follows non-temporal stores costs more than they save.
const WORTH_STREAMING: usize = 4 << 10;
/// How far ahead to prefetch. Processors do not prefetch past the end of a page by themselves.
const AHEAD: usize = 4 << 10;

/// Copies bytes, past the cache if `streamed`. Otherwise it is `memcpy`, whose string instructions overwrite whole lines
/// without first fetching them from another core.
///
/// # Safety
/// `from` is readable and `into` is writable for `bytes` bytes, and the two do not overlap.
#[inline]
pub unsafe fn copy(from: *const u8, into: *mut u8, bytes: usize, streamed: bool) {
    // SAFETY: both ranges are valid and disjoint, and the processor has its best instruction set.
    unsafe {
        if !streamed || bytes < WORTH_STREAMING {
            copy_nonoverlapping(from, into, bytes);
        } else {
            InstructionSet::best().streamer()(from, into, bytes);
        }
    }
}

/// # Safety
/// Both ranges are valid and disjoint, `bytes` is at least a line, and the processor has `I`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) unsafe fn stream_by_lines<I: Instructions>(from: *const u8, into: *mut u8, bytes: usize) {
    let mut at = into.addr().wrapping_neg() % LINE;
    // SAFETY: both ranges are valid for `0..bytes`, which the steps cover, and whole lines are aligned.
    unsafe {
        copy_nonoverlapping(from, into, at);
        while bytes - at >= LINE {
            // Prefetching stops at the source's end, since a peer may be writing what lies beyond.
            if at + AHEAD < bytes {
                prefetch_far(from.add(at + AHEAD));
            }
            let (to, line) = (
                into.add(at).cast::<[f32; LINE / 4]>(),
                from.add(at).cast::<[f32; LINE / 4]>().read_unaligned(),
            );
            I::stream(to, line);
            at += LINE;
        }
        copy_nonoverlapping(from.add(at), into.add(at), bytes - at);
    }
    finish_streaming();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_loop_copies_exactly_its_range_at_any_alignment() {
        let source: Vec<u8> = (0..WORTH_STREAMING + 3 * LINE).map(|index| (index % 251) as u8).collect();
        for set in InstructionSet::ALL.iter().filter(|set| set.is_available()) {
            for offset in 0..LINE {
                let (from, bytes) = (offset * 7 % LINE, WORTH_STREAMING + offset * 3 % LINE);
                let (mut got, mut expected) = (vec![255; source.len()], vec![255; source.len()]);
                expected[offset..][..bytes].copy_from_slice(&source[from..][..bytes]);
                // SAFETY: both ranges lie inside their vectors.
                unsafe { set.streamer()(source[from..].as_ptr(), got[offset..].as_mut_ptr(), bytes) };
                assert!(got == expected, "{set}, {bytes} bytes from {from} to {offset}");
            }
        }
    }
}
