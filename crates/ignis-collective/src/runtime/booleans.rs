//! Keeps received memory valid as Rust's `bool`. A peer in another language may send any bytes, and a receive that
//! fails may leave any.

use std::slice;

use crate::model::call::Region;

pub(super) struct Booleans(Region);

impl Booleans {
    /// # Safety
    /// When `repair` is called, the memory is valid and initialised, and nothing else uses it.
    pub unsafe fn new(region: Region) -> Self {
        Self(region)
    }

    /// Makes every byte 0 or 1.
    pub fn repair(self) {
        if !self.0.is_empty() {
            // SAFETY: `new`'s caller promised that the memory is valid, initialised and unshared now.
            let bytes = unsafe { slice::from_raw_parts_mut(self.0.start, self.0.bytes) };
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
    }
}
