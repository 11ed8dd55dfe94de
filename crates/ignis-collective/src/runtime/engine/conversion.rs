//! Runs the conversions of a compressed all-reduce, a piece at a time, so that the links are served meanwhile.

use ignis_reduce::{BLOCK, Dequantise, Op, Operand, Quantise, Quantiser, quantised_bytes};

use crate::algorithm::{Area, Conversion, Span};
use crate::model::request::Request;

/// The elements of a piece, over all its operands.
const PIECE: usize = 64 << 10;

/// How far a fragment's conversions have got. They run one after another.
#[derive(Clone, Copy, Default)]
pub struct Converter {
    /// The first that has not finished, and its elements that have.
    pub next: usize,
    done: usize,
}

impl Converter {
    /// Runs one piece of the next conversion. `start_of` gives the address of a span.
    ///
    /// # Safety
    /// The conversion's spans are valid, and nothing else uses what it writes. That includes `residual`, which has an
    /// f32 for each element of the call.
    pub unsafe fn step(
        &mut self,
        conversions: &[Conversion],
        request: &Request,
        ranks: usize,
        residual: Option<*mut f32>,
        start_of: impl Fn(Span) -> *mut u8,
    ) {
        let quantiser =
            Quantiser::new(request.data_type).expect("the compression was checked against the type");
        let (conversion, at) = (conversions[self.next], self.done);
        let (len, operands) = match conversion {
            Conversion::Quantise { own, others, .. } => (own.len, others + 1),
            Conversion::Dequantise { into, .. } => (into.len, 1),
        };
        let count = PIECE.div_ceil(operands).next_multiple_of(BLOCK).min(len - at);
        let elements = |span: Span| start_of(span.part(at..len));
        let blocks = |span: Span| start_of(span).wrapping_add(quantised_bytes(at));
        // SAFETY: `at` is a multiple of the block and `at + count` is within the spans, which plans keep apart.
        unsafe {
            match conversion {
                Conversion::Quantise { into, own, first_other, others, stride, position } => quantiser
                    .quantise(Quantise {
                        into: blocks(into),
                        own: Operand { start: elements(own), partial: own.area == Area::Partial },
                        others: blocks(first_other),
                        other_count: others,
                        stride: stride * request.data_type.size(),
                        residual: residual.map(|start| start.wrapping_add(position + at)),
                        count,
                    }),
                Conversion::Dequantise { into, from } => {
                    let divisor = if request.op == Op::Avg { ranks as u32 } else { 1 };
                    quantiser.dequantise(Dequantise {
                        into: elements(into),
                        from: blocks(from),
                        divisor,
                        count,
                    })
                }
            }
        }
        *self = if at + count == len {
            Self { next: self.next + 1, done: 0 }
        } else {
            Self { done: at + count, ..*self }
        };
    }
}
