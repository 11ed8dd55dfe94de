//! What a few calls write to their output once their plan has run.

use std::slice;

use ignis_reduce::Op;

use crate::Result;
use crate::model::call::{Checked, Region};
use crate::model::element::ElementType;
use crate::model::signature::Collective;
use crate::runtime::State;
use crate::runtime::engine::scratch::lack_of_memory;

pub struct Epilogue {
    output: Region,
    /// One element with which to fill the output.
    identity: Option<Vec<u8>>,
    /// The plan writes here instead of to an output of Rust's `bool`. A failed call may leave any bytes where it
    /// was writing, and a peer in another language may send any.
    booleans: Vec<u8>,
}

impl Epilogue {
    #[inline]
    pub fn is_needed(call: &Checked, rank: usize) -> bool {
        (call.element.is_rust_bool() || takes_identity(call, rank)) && !call.output.is_empty()
    }

    /// Also returns the start of the memory that the plan is to use as its output.
    ///
    /// # Safety
    /// The call's output is valid.
    #[cold]
    pub unsafe fn new(call: &Checked, state: &State) -> Result<(Box<Self>, *mut u8)> {
        let (request, output) = (&call.request, call.output);
        let identity = takes_identity(call, state.rank).then(|| match call.element == ElementType::BOOL {
            true => vec![u8::from(request.op == Op::Min)],
            false => ignis_reduce::identity(request.data_type, request.pair, request.op),
        });
        let mut this = Box::new(Self { output, identity, booleans: Vec::new() });
        if this.identity.is_some() || !call.element.is_rust_bool() {
            return Ok((this, output.start));
        }
        ignis_os::limits::reserve(&mut this.booleans, output.bytes)
            .map_err(|error| lack_of_memory(output.bytes, "a copy of its booleans", error, state))?;
        // An in-place plan expects to find its input there.
        // SAFETY: the output is valid, and is a slice of `bool`, so its bytes are initialised.
        this.booleans.extend_from_slice(unsafe { slice::from_raw_parts(output.start, output.bytes) });
        let start = this.booleans.as_mut_ptr();
        Ok((this, start))
    }

    /// # Safety
    /// The call's output is valid, and nothing else uses it.
    #[cold]
    pub unsafe fn run(mut self) {
        let Region { start, bytes } = self.output;
        let pattern = match &self.identity {
            Some(identity) => identity.repeat(bytes.min(4096) / identity.len()),
            None => {
                self.booleans.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
                self.booleans
            }
        };
        for at in (0..bytes).step_by(pattern.len()) {
            // SAFETY: the range lies within the output, which is not the pattern's memory.
            unsafe {
                start.add(at).copy_from_nonoverlapping(pattern.as_ptr(), pattern.len().min(bytes - at))
            };
        }
    }
}

#[inline]
fn takes_identity(call: &Checked, rank: usize) -> bool {
    call.request.collective == Collective::ExclusiveScan && rank == 0
}
