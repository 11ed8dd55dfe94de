//! All-reduce in int8. Over TCP and RDMA each rank is a domain, so its data is compressed.

use ignis::raw::{Call, Collective, Region, Regions};
use ignis::{Communicator, Compression::Int8, DataType, ErrorKind, LinkKind, Op, Transport, f16};

use crate::error_bound::{assert_same_bits, check, input};
use crate::support::{assert_error, builders, on_ranks, run_each};

fn compresses(comm: &Communicator) -> bool {
    (0..comm.size()).filter_map(|peer| comm.link_kind(peer)).any(|kind| kind != LinkKind::SharedMemory)
}

fn over_tcp() -> ignis::Builder {
    builders().remove(0).transport(Transport::Tcp)
}

#[test]
fn results_are_within_the_bound_and_exact_over_shared_memory() {
    on_ranks(&[1, 2, 5], |comm| {
        for data_type in [DataType::F32, DataType::F16, DataType::Bf16] {
            for (count, op) in [(0, Op::Sum), (1, Op::Avg), (255, Op::Sum), (257, Op::Avg), (3001, Op::Sum)] {
                let is_lossy = check(comm, data_type, op, count).unwrap();
                assert_eq!(is_lossy, compresses(comm) && count > 1, "{count} of {data_type}");
            }
        }
    });
}

#[test]
fn a_pipeline_of_chunks_is_within_the_bound_whatever_the_settings() {
    for (builder, data_type) in
        [(over_tcp().algorithm("ring"), DataType::F32), (over_tcp().reproducible(true), DataType::Bf16)]
    {
        run_each(&mut builder.local(3).unwrap(), |comm| {
            assert!(check(comm, data_type, Op::Avg, 400_001).unwrap())
        });
    }
}

#[test]
fn blocks_keep_their_places_across_fragments() {
    // Quantising keeps these values, as long as each block holds one period.
    let period = |block: usize| Vec::from_iter((0..256).map(|at| ((at % 255 - 127) << block) as f32));
    let pattern = [period(0), period(9), period(4)].concat();
    run_each(&mut over_tcp().local(2).unwrap(), |comm| {
        let mut values = pattern.repeat(11_001);
        comm.all_reduce_compressed(&mut values, Op::Avg, Int8).unwrap();
        let bytes = bytemuck::cast_slice::<f32, u8>;
        assert!(values.chunks(pattern.len()).all(|chunk| bytes(chunk) == bytes(&pattern)));
    });
}

#[test]
fn infinities_nan_and_overflow_come_out_as_they_do_uncompressed() {
    const INFINITY: f32 = f32::INFINITY;
    let cases = [
        ([INFINITY, 1.0, 1.0], INFINITY),
        ([1.0, -INFINITY, -INFINITY], -INFINITY),
        ([INFINITY, 1.0, -INFINITY], f32::NAN),
        ([1.0, -f32::NAN, INFINITY], f32::NAN),
        ([f32::MAX, f32::MAX, 0.0], INFINITY),
        ([f32::from_bits(1); 3], f32::from_bits(3)),
    ];
    on_ranks(&[3], |comm| {
        for (inputs, expected) in cases {
            // Each rank owns one of the blocks.
            let block = |first: f32| [&[first][..], &[0.0; 255]].concat().repeat(3);
            let mut values = block(inputs[comm.rank()]);
            comm.all_reduce_compressed(&mut values, Op::Sum, Int8).unwrap();
            assert!(
                values.iter().zip(block(expected)).all(|(found, it)| found.to_bits() == it.to_bits()),
                "{inputs:?}"
            );
        }
        let mut values = [30_000.0, 20_000.0].map(f16::from_f32);
        comm.all_reduce_compressed(&mut values, Op::Sum, Int8).unwrap();
        assert!(values[0] == f16::INFINITY && (values[1].to_f32() - 60_000.0).abs() < 720.0, "{values:?}");
    });
}

#[test]
fn the_residuals_add_up_to_what_was_lost() {
    run_each(&mut over_tcp().local(3).unwrap(), |comm| {
        let count = 300_001;
        let (mut values, mut residual) = (input(comm.rank(), count), vec![0f32; count]);
        let region = |values: &mut [f32]| Region::new(values.as_mut_ptr().cast(), size_of_val(values));
        let mut exact = values.clone();
        let call = Call::new(Collective::AllReduce, DataType::F32, Regions::InPlace(region(&mut values)));
        let call = Call { op: Op::Avg, compression: Some(Int8), residual: region(&mut residual), ..call };
        // SAFETY: both vectors outlive the call.
        unsafe { comm.dynamic().run(&call, None).unwrap() };
        assert_same_bits(comm, &values).unwrap();
        comm.all_reduce(&mut exact, Op::Avg).unwrap();
        comm.all_reduce(&mut residual, Op::Avg).unwrap();
        assert!(residual.iter().any(|lost| lost.abs() > 1.0));
        assert!((0..count).all(|at| (values[at] + residual[at] - exact[at]).abs() < 1e-3));
    });
}

#[test]
fn ranks_that_disagree_get_a_mismatch() {
    for count in [0, 3, 200_000] {
        on_ranks(&[3], |comm| {
            let mut values = vec![1f32; count];
            // This leaves a cached plan, which the compressed call must not take.
            comm.all_reduce(&mut values, Op::Sum).unwrap();
            let outcome = match comm.rank() {
                1 => comm.all_reduce_compressed(&mut values, Op::Sum, Int8),
                _ => comm.all_reduce(&mut values, Op::Sum),
            };
            assert_error(
                &outcome.unwrap_err(),
                ErrorKind::Mismatch,
                &["compression of call 2", "compressed to int8"],
            );
        });
    }
}

#[test]
fn other_types_and_operators_are_refused() {
    on_ranks(&[2], |comm| {
        for (outcome, words) in [
            (comm.all_reduce_compressed(&mut [1f64], Op::Sum, Int8), "not the sum of f64"),
            (comm.all_reduce_compressed(&mut [1i8], Op::Avg, Int8), "not the avg of i8"),
            (comm.all_reduce_compressed(&mut [1f32], Op::Max, Int8), "not the max of f32"),
        ] {
            assert_error(&outcome.unwrap_err(), ErrorKind::InvalidArgument, &["int8 compression", words]);
        }
        comm.barrier().unwrap();
    });
}
