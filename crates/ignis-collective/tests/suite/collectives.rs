use std::ops::Range;

use ignis::memory::SharedMemory;
use ignis::raw::{Call, Collective, Region, Regions};
use ignis::{Communicator, DataType, Op, bf16, f16};
use ignis_reduce::{Fold, Kernel, Operand, Store};

use crate::support::{builders, on_ranks, run_each};

/// Inline, one chunk, many chunks, zero-copy payloads, and several fragments.
const COUNTS: [usize; 7] = [0, 1, 7, 300, 5_001, 40_003, 300_007];

/// Sums of these depend on their order.
fn value(rank: usize, index: usize) -> f32 {
    ((index * 31 + rank * 977) % 1009) as f32 * [1e-3, 1.0, -7e3][(index + rank) % 3]
}

fn values(rank: usize, indices: Range<usize>) -> Vec<f32> {
    indices.map(|index| value(rank, index)).collect()
}

fn sums(size: usize, indices: Range<usize>) -> Vec<f32> {
    indices.map(|index| (1..size).fold(value(0, index), |sum, rank| sum + value(rank, index))).collect()
}

#[test]
fn all_reduce_and_reduce_match_a_serial_loop() {
    on_ranks(&[1, 2, 3, 5], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        for count in COUNTS {
            let (input, expected, root) = (values(rank, 0..count), sums(size, 0..count), count % size);
            let (mut output, mut buffer) = (vec![0.0; count], input.clone());
            comm.all_reduce((&input, &mut output), Op::Sum).unwrap();
            comm.all_reduce(&mut buffer, Op::Sum).unwrap();
            assert!(output == expected && buffer == expected, "all_reduce of {count} on {size}");

            let (mut output, mut buffer) = (vec![0.0; if rank == root { count } else { 0 }], input.clone());
            comm.reduce((&input, &mut output), Op::Sum, root).unwrap();
            comm.reduce(&mut buffer, Op::Sum, root).unwrap();
            assert!(
                if rank == root { output == expected && buffer == expected } else { buffer == input },
                "reduce of {count} on {size}"
            );
        }
    });
}

#[test]
fn scans_match_a_serial_loop() {
    on_ranks(&[1, 2, 3, 5], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        // The repeats take the fast path.
        for count in COUNTS.into_iter().chain([7; 3]) {
            let (input, inclusive) = (values(rank, 0..count), sums(rank + 1, 0..count));
            let (mut output, mut buffer) = (vec![9.0; count], input.clone());
            comm.scan((&input, &mut output), Op::Sum).unwrap();
            comm.scan(&mut buffer, Op::Sum).unwrap();
            assert!(output == inclusive && buffer == inclusive, "scan of {count} on {size}");

            let exclusive = if rank == 0 { vec![0.0; count] } else { sums(rank, 0..count) };
            comm.exclusive_scan((&input, &mut output), Op::Sum).unwrap();
            let buffer = comm.start_exclusive_scan(input, Op::Sum).unwrap().wait().unwrap();
            assert!(output == exclusive && buffer == exclusive, "exclusive_scan of {count} on {size}");
        }
    });
}

/// bf16 does not hold 257 or 259, so a scan that rounded its partial sums would stay at 256.
#[test]
fn scans_round_each_result_once() {
    on_ranks(&[5], |comm| {
        for count in [1, 100_000] {
            let mut buffer = vec![bf16::from_f32(if comm.rank() == 0 { 256.0 } else { 1.0 }); count];
            comm.scan(&mut buffer, Op::Sum).unwrap();
            assert!(buffer == vec![bf16::from_f32(256.0 + comm.rank() as f32); count]);
        }
    });
}

#[test]
fn broadcast_reaches_every_rank() {
    on_ranks(&[1, 2, 5], |comm| {
        for count in COUNTS {
            let root = count % comm.size();
            let (mut buffer, mut output) = (values(comm.rank(), 0..count), vec![0.0; count]);
            comm.broadcast((&buffer, &mut output), root).unwrap();
            comm.broadcast(&mut buffer, root).unwrap();
            assert!(buffer == values(root, 0..count) && output == buffer, "{count} elements");
        }
    });
}

/// Checks the four collectives with one block per rank, in place and out of place.
fn check_blocks(comm: &mut Communicator, counts: &[usize], even: bool) {
    let (rank, size, total) = (comm.rank(), comm.size(), counts.iter().sum());
    let root = total % size;
    let block = |rank: usize| counts[..rank].iter().sum::<usize>()..counts[..=rank].iter().sum();
    let (whole, own) = (values(rank, 0..total), values(rank, block(rank)));
    let gathered: Vec<f32> = (0..size).flat_map(|rank| values(rank, block(rank))).collect();
    let only_at_root = if rank == root { counts } else { &[] };
    macro_rules! both {
        ($even:ident, $uneven:ident, $input:expr, $len:expr, $counts:expr $(, $argument:expr)*) => {{
            let (mut output, mut buffer) = (vec![0.0; $len], whole.clone());
            if even {
                comm.$even((&$input, &mut output) $(, $argument)*).unwrap();
                comm.$even(&mut buffer $(, $argument)*).unwrap();
            } else {
                comm.$uneven((&$input, &mut output), $counts $(, $argument)*).unwrap();
                comm.$uneven(&mut buffer, counts $(, $argument)*).unwrap();
            }
            (output, buffer)
        }};
    }
    let with_own = |own: &[f32]| [&whole[..block(rank).start], own, &whole[block(rank).end..]].concat();

    let (output, buffer) = both!(all_gather, all_gather_uneven, own, total, counts);
    assert!(output == gathered && buffer == gathered, "all_gather of {counts:?}");
    let (output, buffer) = both!(gather, gather_uneven, own, total, only_at_root, root);
    assert!(
        if rank == root { output == gathered && buffer == gathered } else { buffer == whole },
        "gather of {counts:?}"
    );
    let (output, buffer) = both!(scatter, scatter_uneven, whole, own.len(), only_at_root, root);
    assert!(output == values(root, block(rank)) && buffer == with_own(&output), "scatter of {counts:?}");
    let (output, buffer) = both!(reduce_scatter, reduce_scatter_uneven, whole, own.len(), counts, Op::Sum);
    assert!(output == sums(size, block(rank)) && buffer == with_own(&output), "reduce_scatter of {counts:?}");
}

#[test]
fn gathers_and_scatters_move_even_and_uneven_blocks() {
    on_ranks(&[1, 2, 3, 5], |comm| {
        for count in &COUNTS[..6] {
            check_blocks(comm, &vec![*count; comm.size()], true);
        }
        for start in 0..3 {
            let counts: Vec<usize> = (0..comm.size()).map(|rank| COUNTS[(start + 5 * rank) % 6]).collect();
            check_blocks(comm, &counts, false);
        }
    });
}

#[test]
fn all_to_all_moves_even_and_uneven_blocks() {
    on_ranks(&[1, 2, 3], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let sent = |count: &dyn Fn(usize, usize) -> usize| {
            (0..size).flat_map(|to| values(rank * size + to, 0..count(rank, to))).collect::<Vec<_>>()
        };
        let due = |count: &dyn Fn(usize, usize) -> usize| {
            (0..size).flat_map(|from| values(from * size + rank, 0..count(from, rank))).collect::<Vec<_>>()
        };
        for count in COUNTS {
            let (mut buffer, mut output) = (sent(&|_, _| count), vec![0.0; count * size]);
            comm.all_to_all((&buffer, &mut output)).unwrap();
            comm.all_to_all(&mut buffer).unwrap();
            assert!(output == due(&|_, _| count) && buffer == output, "{count} elements");
        }
        let lopsided = |from: usize, to: usize| COUNTS[(from * 5 + to * 3) % 7];
        let (to, from): (Vec<_>, Vec<_>) =
            (0..size).map(|peer| (lopsided(rank, peer), lopsided(peer, rank))).unzip();
        let mut output = vec![0.0; from.iter().sum()];
        comm.all_to_all_uneven((&sent(&lopsided), &mut output), &to, &from).unwrap();
        assert!(output == due(&lopsided));

        let symmetric = |from: usize, to: usize| COUNTS[(from + to + 4) % 7];
        let (counts, mut buffer): (Vec<_>, _) =
            ((0..size).map(|peer| symmetric(rank, peer)).collect(), sent(&symmetric));
        comm.all_to_all_uneven(&mut buffer, &counts, &counts).unwrap();
        assert!(buffer == due(&symmetric));
    });
}

/// The kernels have their own tests against scalar arithmetic. Here one fold of all the inputs is the reference.
#[test]
fn every_type_and_operator_works_at_odd_addresses() {
    on_ranks(&[3], |comm| {
        let types = DataType::ALL.into_iter().chain(DataType::FLOAT8);
        let pairs = types.flat_map(|data_type| Op::ALL.map(|op| (data_type, op)));
        for (data_type, op) in pairs.filter(|(data_type, op)| op.supports(*data_type)) {
            for count in [3, 20_001] {
                let bytes = count * data_type.size();
                let random = |rank| {
                    let mut input = vec![0u8; bytes + 1];
                    fastrand::Rng::with_seed(rank).fill(&mut input);
                    input
                };
                let (inputs, mut expected, mut output) =
                    ([0, 1, 2].map(random), vec![0u8; bytes], vec![0u8; bytes + 3]);
                let operands =
                    &inputs.each_ref().map(|input| Operand { start: input[1..].as_ptr(), partial: false });
                let fold =
                    Fold { into: expected.as_mut_ptr(), operands, count, ranks: 3, store: Store::Result };
                let regions = Regions::Apart(
                    Region::new(operands[comm.rank()].start, bytes),
                    Region::new(output[3..].as_mut_ptr(), bytes),
                );
                // SAFETY: every range holds `bytes`.
                unsafe {
                    Kernel::new(data_type, op).unwrap().run(fold);
                    comm.raw()
                        .run(&Call { op, ..Call::new(Collective::AllReduce, data_type, regions) }, None)
                        .unwrap();
                }
                assert!(output[3..] == expected, "{op} of {count} {data_type}");
            }
        }
    });
}

#[test]
fn halves_accumulate_in_f32_and_round_once() {
    on_ranks(&[5], |comm| {
        for (holder, count) in (0..5).zip([1, 1, 1, 1, 100_000]) {
            let mut buffer = vec![bf16::from_f32(if comm.rank() == holder { 256.0 } else { 1.0 }); count];
            comm.all_reduce(&mut buffer, Op::Sum).unwrap();
            assert!(buffer.iter().all(|sum| sum.to_f32() == 260.0));
        }
        let mut buffer = [f16::from_f32(60000.0)];
        comm.all_reduce(&mut buffer, Op::Avg).unwrap();
        assert_eq!(buffer[0].to_f32(), 60000.0);
    });
}

/// Neither format holds 17, so 16 and four ones make 20 only if no partial sum is rounded.
#[test]
fn the_8_bit_floats_accumulate_in_f32_and_round_once() {
    on_ranks(&[5], |comm| {
        let collectives = [Collective::AllReduce, Collective::Reduce, Collective::ReduceScatter];
        for (data_type, collective) in
            DataType::FLOAT8.into_iter().flat_map(|it| collectives.map(|to| (it, to)))
        {
            let [one, four, sixteen, twenty] =
                [1.0, 4.0, 16.0, 20.0].map(|it| data_type.round_to_float8(it).unwrap());
            for (op, count, expected) in
                [(Op::Sum, 5, twenty), (Op::Avg, 5_005, four), (Op::Sum, 2_000_005, twenty)]
            {
                let mut period = [one; 5];
                period[comm.rank()] = sixteen;
                let input = period.repeat(count / 5);
                let mut output = vec![0; count / collective.blocks(5)[0]];
                let regions = Regions::Apart(
                    Region::new(input.as_ptr(), count),
                    Region::new(output.as_mut_ptr(), output.len()),
                );
                // SAFETY: both regions are whole vectors, which nothing else uses during the call.
                unsafe {
                    comm.raw().run(&Call { op, ..Call::new(collective, data_type, regions) }, None).unwrap()
                };
                let expected = if collective.writes(comm.rank() == 0, false) { expected } else { 0 };
                assert!(output == vec![expected; output.len()], "{collective}, {op} of {count} {data_type}");
            }
        }
    });
}

/// Repeats take a shorter path, which a late peer, a full link or a shared buffer makes them leave halfway.
#[test]
fn repeated_calls_stay_right_whoever_is_late() {
    on_ranks(&[2, 3], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let mut shared = SharedMemory::new(6000).unwrap();
        for round in 0..150 {
            if round % 50 == 7 * rank + 5 {
                std::thread::sleep(std::time::Duration::from_millis(5));
            }
            for count in [1, 7, 300, 6000] {
                let mut buffer = values(rank, round..round + count);
                shared[..count].copy_from_slice(&buffer);
                let buffer = if round % size == rank { &mut shared[..count] } else { &mut buffer[..] };
                comm.all_reduce(&mut *buffer, Op::Sum).unwrap();
                assert!(*buffer == sums(size, round..round + count), "{count} elements in round {round}");
            }
        }
        for round in 0..300 {
            if round == 3 && rank == 1 {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            let mut buffer = values(rank, round..round + 900);
            comm.broadcast(&mut buffer, 0).unwrap();
            assert!(buffer == values(0, round..round + 900));
        }
        for _ in 0..3 {
            check_blocks(comm, &vec![5; size], true);
        }
    });
}

#[test]
fn each_rank_may_scale_its_input() {
    on_ranks(&[3], |comm| {
        let mut buffer = vec![10i64; 5000];
        let regions = Regions::InPlace(Region::new(buffer.as_mut_ptr().cast(), 40_000));
        let call = Call {
            factor: Some((comm.rank() as i64 + 1).to_ne_bytes()),
            ..Call::new(Collective::AllReduce, DataType::I64, regions)
        };
        // SAFETY: the region is the buffer.
        unsafe { comm.raw().run(&call, None) }.unwrap();
        assert_eq!(buffer, [60; 5000]);
    });
}

#[test]
fn shared_buffers_give_the_same_results_and_mix_with_ordinary_ones() {
    on_ranks(&[2, 3], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let mut kept = Vec::new();
        // More buffers than a link remembers.
        for (round, count) in [200_003, 20_000].into_iter().chain([6_500; 70]).enumerate() {
            let (mut input, mut output) =
                (SharedMemory::new(count + 1).unwrap(), SharedMemory::new(count).unwrap());
            input[1..].copy_from_slice(&values(rank, 0..count));
            match round % 2 * rank {
                0 => comm.all_reduce((&input[1..], &mut output), Op::Sum).unwrap(),
                _ => comm.all_reduce((&values(rank, 0..count), &mut output), Op::Sum).unwrap(),
            }
            comm.all_reduce(&mut input[1..], Op::Sum).unwrap();
            assert!(output[..] == sums(size, 0..count) && input[1..] == output[..], "round {round}");
            kept.push(input);
        }
    });
}

#[test]
fn a_barrier_holds_every_rank_until_the_last_comes() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    for builder in builders() {
        let arrivals = AtomicUsize::new(0);
        run_each(&mut builder.local(7).unwrap(), |comm| {
            for round in 1..=30 {
                arrivals.fetch_add(1, SeqCst);
                comm.barrier().unwrap();
                assert!(arrivals.load(SeqCst) >= round * 7);
            }
        });
    }
}

#[test]
fn many_ranks_agree() {
    on_ranks(&[13], |comm| {
        for count in [2, 300_000] {
            let (mut floats, mut integers) = (values(comm.rank(), 0..count), vec![comm.rank() as i32; count]);
            comm.all_reduce(&mut floats, Op::Sum).unwrap();
            comm.all_reduce(&mut integers, Op::Avg).unwrap();
            assert!(floats == sums(13, 0..count) && integers == vec![6; count]);
        }
        check_blocks(comm, &[3; 13], true);
        check_blocks(comm, &[9000; 13], true);
    });
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn counts_go_beyond_32_bits() {
    const COUNT: usize = (1 << 32) + 4099;
    on_ranks(&[2], |comm| {
        let mut buffer = vec![comm.rank() as u8 + 1; COUNT];
        buffer[COUNT - 1] = 50;
        comm.all_reduce(&mut buffer, Op::Sum).unwrap();
        assert!(
            buffer[..COUNT - 1].chunks(1 << 20).all(|chunk| *chunk == vec![3; chunk.len()])
                && buffer[COUNT - 1] == 100
        );
        buffer[COUNT - 2] = comm.rank() as u8 + 7;
        match comm.rank() {
            0 => comm.send(&buffer, 1, 0).unwrap(),
            _ => _ = comm.receive(&mut buffer, 0, 0).unwrap(),
        }
        assert_eq!(buffer[COUNT - 3..], [3, 7, 100]);
    });
}
