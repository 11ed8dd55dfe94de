//! The collectives: blocking, non-blocking, in a scope and on a GPU.

use ignis_reduce::Op;

use super::buffer::sealed::Sides;
use crate::cuda::{DeviceBuffers, DeviceCommunicator, Stream};
use crate::dynamic::{Call, Collective, Counts, ElementType, Work};
use crate::{Buffers, Communicator, Compression, Failed, OwnedBuffers, Pending, Result, Scope, Scoped};

/// Each collective is described once, and gets all four forms. Its arguments are set on the [`Call`].
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        $collective:ident: $blocking:ident, $starting:ident($($argument:ident: $type:ty),*) { $($field:ident: $value:expr),* }
    )*) => {
        impl Communicator {$(
            $(#[$doc])*
            #[inline]
            pub fn $blocking(&mut self, mut buffers: impl Buffers, $($argument: $type),*) -> Result<()> {
                let call = Call { $($field: $value,)* ..describe(Collective::$collective, &mut buffers) };
                // SAFETY: the buffers are borrowed until the call has ended.
                unsafe { self.inner.run(&call, None) }
            }

            #[doc = concat!("Starts [`", stringify!($blocking), "`](Self::", stringify!($blocking), "), and returns at once.")]
            pub fn $starting<B: OwnedBuffers>(&mut self, buffers: B, $($argument: $type),*) -> Result<Pending<B>, Failed<B>> {
                let work = |buffers: &mut B| Work::Collective(Call { $($field: $value,)* ..describe(Collective::$collective, buffers) });
                // SAFETY: the call's memory is that of `buffers`, whose elements stay put when it moves.
                unsafe { self.start(buffers, work, |buffers, _| buffers) }
            }
        )*}

        impl<'scope> Scope<'scope, '_> {$(
            #[doc = concat!("Starts [`Communicator::", stringify!($blocking), "`], and returns at once.")]
            pub fn $blocking<B: Buffers + 'scope>(&'scope self, buffers: B, $($argument: $type),*) -> Result<Scoped<'scope, B>> {
                let work = |buffers: &mut B| Work::Collective(Call { $($field: $value,)* ..describe(Collective::$collective, buffers) });
                // SAFETY: the call's memory is what `buffers` borrows.
                unsafe { self.start(buffers, work, |buffers, _| buffers) }
            }
        )*}

        impl DeviceCommunicator {$(
            #[doc = concat!("Queues [`Communicator::", stringify!($blocking), "`] on `stream`.")]
            pub fn $blocking<B: DeviceBuffers>(&mut self, buffers: B, $($argument: $type,)* stream: &Stream) -> Result<()> {
                let call = Call { $($field: $value,)* ..Call::new(Collective::$collective, B::DATA_TYPE, buffers.regions()) };
                self.queue(Work::Collective(call), buffers.owners(), stream)
            }
        )*}
    };
}

#[inline]
fn describe<H, B: Sides<H>>(collective: Collective, buffers: &mut B) -> Call {
    Call::new(collective, ElementType::of::<B::Plain>(), buffers.regions())
}

fn uneven(counts: &[usize], receive_counts: &[usize]) -> Option<Box<Counts>> {
    Some(Box::new(Counts { counts: counts.to_vec(), receive_counts: receive_counts.to_vec() }))
}

collectives! {
    /// Reduces all ranks' inputs, element by element, into every rank's output.
    AllReduce: all_reduce, start_all_reduce(op: Op) { op: op }

    /// Reduces all ranks' inputs into the root's output. The other ranks' outputs are not used.
    Reduce: reduce, start_reduce(op: Op, root: usize) { op: op, root: root }

    /// Reduces the inputs of ranks 0 to `r`, element by element, into rank `r`'s output. It takes any operator but
    /// [`Op::Avg`].
    Scan: scan, start_scan(op: Op) { op: op }

    /// A [`scan`](Self::scan) that leaves out each rank's own input.
    ///
    /// Rank 0 gets the operator's identity: 0 for `Sum`, `Or` and `Xor`, 1 for `Product`, all ones for `And`, and the
    /// type's highest value for `Min` and its lowest for `Max`. For floats, those are the infinities.
    ExclusiveScan: exclusive_scan, start_exclusive_scan(op: Op) { op: op }

    /// Copies the root's input to every rank's output. The other ranks' inputs are not used.
    Broadcast: broadcast, start_broadcast(root: usize) { root: root }

    /// Copies each rank's input to its block of every rank's output.
    ///
    /// In place, the buffer has a block for every rank, and this rank's is the input.
    AllGather: all_gather, start_all_gather() {}

    /// [`all_gather`](Self::all_gather) with `counts[r]` elements from rank `r`.
    AllGather: all_gather_uneven, start_all_gather_uneven(counts: &[usize]) { uneven: uneven(counts, &[]) }

    /// Reduces block `r` of all ranks' inputs into rank `r`'s output.
    ///
    /// In place, this rank's block is the output, and the others are unchanged.
    ReduceScatter: reduce_scatter, start_reduce_scatter(op: Op) { op: op }

    /// [`reduce_scatter`](Self::reduce_scatter) with `counts[r]` elements for rank `r`.
    ReduceScatter: reduce_scatter_uneven, start_reduce_scatter_uneven(counts: &[usize], op: Op) { uneven: uneven(counts, &[]), op: op }

    /// Copies each rank's input to its block of the root's output. The other ranks' outputs are not used.
    ///
    /// In place, every rank's buffer has a block for every rank, and its own is the input.
    Gather: gather, start_gather(root: usize) { root: root }

    /// [`gather`](Self::gather) with `counts[r]` elements from rank `r`. Out of place, only the root need give counts.
    Gather: gather_uneven, start_gather_uneven(counts: &[usize], root: usize) { uneven: uneven(counts, &[]), root: root }

    /// Copies block `r` of the root's input to rank `r`'s output. The other ranks' inputs are not used.
    ///
    /// In place, every rank's buffer has a block for every rank, and its own is the output.
    Scatter: scatter, start_scatter(root: usize) { root: root }

    /// [`scatter`](Self::scatter) with `counts[r]` elements for rank `r`. Out of place, only the root need give counts.
    Scatter: scatter_uneven, start_scatter_uneven(counts: &[usize], root: usize) { uneven: uneven(counts, &[]), root: root }

    /// Copies block `r` of this rank's input to this rank's block of rank `r`'s output.
    AllToAll: all_to_all, start_all_to_all() {}

    /// [`all_to_all`](Self::all_to_all) with `send_counts[r]` elements to rank `r` and `receive_counts[r]` from it.
    /// In place, the two must be equal.
    AllToAll: all_to_all_uneven, start_all_to_all_uneven(send_counts: &[usize], receive_counts: &[usize]) {
        uneven: uneven(send_counts, receive_counts)
    }
}

fn compressed<H>(buffers: &mut impl Sides<H>, op: Op, compression: Compression) -> Call {
    Call { op, compression: Some(compression), ..describe(Collective::AllReduce, buffers) }
}

impl Communicator {
    /// An [`all_reduce`](Self::all_reduce) that sends less data between hosts, and loses precision there.
    ///
    /// It takes the sum or average of `f32`, `f16` or `bf16`. All ranks get the same bits. Ranks that share memory
    /// reduce exactly, so on one host this is `all_reduce`. [`Compression`] gives the error bound.
    pub fn all_reduce_compressed(
        &mut self,
        mut buffers: impl Buffers,
        op: Op,
        compression: Compression,
    ) -> Result<()> {
        // SAFETY: the buffers are borrowed until the call has ended.
        unsafe { self.inner.run(&compressed(&mut buffers, op, compression), None) }
    }

    /// Starts [`all_reduce_compressed`](Self::all_reduce_compressed), and returns at once.
    pub fn start_all_reduce_compressed<B: OwnedBuffers>(
        &mut self,
        buffers: B,
        op: Op,
        compression: Compression,
    ) -> Result<Pending<B>, Failed<B>> {
        let work = |buffers: &mut B| Work::Collective(compressed(buffers, op, compression));
        // SAFETY: the call's memory is that of `buffers`, whose elements stay put when it moves.
        unsafe { self.start(buffers, work, |buffers, _| buffers) }
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self) -> Result<()> {
        // SAFETY: a barrier has no memory.
        unsafe { self.inner.run(&Call::barrier(), None) }
    }

    /// Starts [`barrier`](Self::barrier), and returns at once.
    pub fn start_barrier(&mut self) -> Result<Pending<()>, Failed<()>> {
        // SAFETY: a barrier has no memory.
        unsafe { self.start((), |()| Work::Collective(Call::barrier()), |(), _| ()) }
    }
}
