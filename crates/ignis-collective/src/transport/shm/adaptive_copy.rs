//! Copies into a ring, through the cache or past it.
//!
//! Between cores that share no cache, taking cache lines back from the reader can cost several times as much as
//! going through memory. Ranks move between cores, so both ways are timed again now and then.

use ignis_os::cpu::settled_ticks;

const SAMPLE_BYTES: usize = 4 << 10;
const TRIAL_EVERY: usize = 512 << 10;
/// Streaming also costs the reader a fetch from memory, so it must be this many times as fast.
const HANDICAP: f32 = 1.25;
/// Keeps one interrupted trial from deciding.
const GREATEST_LEAD: f32 = 2.4;

#[derive(Default)]
pub struct AdaptiveCopy {
    /// How much faster than a cached copy streaming has been lately, as a factor.
    lead: f32,
    until_trial: usize,
}

impl AdaptiveCopy {
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`.
    #[inline]
    pub unsafe fn copy(&mut self, from: *const u8, into: *mut u8, bytes: usize) {
        // SAFETY: this function's caller gives two ranges of `bytes` that are valid and do not overlap.
        unsafe {
            if bytes < 2 * SAMPLE_BYTES {
                into.copy_from_nonoverlapping(from, bytes);
            } else {
                self.copy_large(from, into, bytes);
            }
        }
    }

    /// # Safety
    /// As for `copy`, and `bytes` is at least two samples.
    unsafe fn copy_large(&mut self, from: *const u8, into: *mut u8, bytes: usize) {
        let mut done = 0;
        // SAFETY: both ranges are valid for `bytes`. The samples and the rest together are `0..bytes`.
        let mut copy = |part: usize, streamed: bool| unsafe {
            let part = part.min(bytes - done);
            ignis_reduce::copy(from.add(done), into.add(done), part, streamed);
            done += part;
        };
        if self.until_trial == 0 {
            // Fetching the source would otherwise count towards both.
            // SAFETY: `from` is valid for `bytes`, which holds both samples.
            (0..2 * SAMPLE_BYTES).step_by(64).for_each(|at| _ = unsafe { from.add(at).read_volatile() });
            let [cached, streamed] = [false, true].map(|streamed| {
                let begun = settled_ticks();
                copy(SAMPLE_BYTES, streamed);
                settled_ticks().wrapping_sub(begun)
            });
            let lead = (cached as f32 / streamed.max(1) as f32).min(GREATEST_LEAD);
            *self = Self { lead: self.lead.midpoint(lead), until_trial: TRIAL_EVERY };
        }
        copy(bytes, self.lead > HANDICAP);
        self.until_trial = self.until_trial.saturating_sub(bytes);
    }
}
