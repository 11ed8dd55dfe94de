//! Scalars, the types beyond integers and floats, and the kinds of memory that hold them.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use ignis::dynamic::{Call, Collective, ElementType, Message, Region, Regions, Route, Work};
use ignis::memory::{PinnedPool, SharedMemory, TypedMemory};
use ignis::{
    Buffer, BufferMut, Buffers, Communicator, Complex, DataType, Element, ErrorKind, Located, Op,
    OwnedBuffer, OwnedBuffers, Result, f16,
};

use crate::support::{assert_error, on_ranks};

/// Its size is no power of two.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Particle {
    position: [f32; 2],
    id: u32,
}

fn particles(ids: impl Iterator<Item = usize>) -> Vec<Particle> {
    ids.map(|id| Particle { position: [id as f32, -1.0], id: id as u32 }).collect()
}

#[test]
fn scalars_come_back_as_results() {
    on_ranks(&[3], |comm| {
        let rank = comm.rank();
        assert_eq!(comm.all_reduce_scalar(rank as f64 + 0.5, Op::Max).unwrap(), 2.5);
        assert_eq!(comm.reduce_scalar(-(rank as isize), Op::Min, 1).unwrap(), (rank == 1).then_some(-2));
        assert_eq!(comm.scan_scalar(rank + 2, Op::Product).unwrap(), [2, 6, 24][rank]);
        assert_eq!(comm.exclusive_scan_scalar(rank + 2, Op::Sum).unwrap(), [0, 2, 5][rank]);
        assert_eq!(comm.broadcast_scalar([rank as u128; 2], 2).unwrap(), [2; 2]);
        assert_eq!(comm.all_gather_scalar(rank == 1).unwrap(), [false, true, false]);
        assert_eq!(comm.gather_scalar(rank, 2).unwrap(), (rank == 2).then(|| vec![0, 1, 2]));
        assert_eq!(comm.scatter_scalar(if rank == 1 { &[7, 8, 9] } else { &[] }, 1).unwrap(), 7 + rank);
    });
}

#[test]
fn rank_0_of_an_exclusive_scan_gets_the_identity() {
    on_ranks(&[1, 2], |comm| {
        macro_rules! check {
            ($($op:ident of $value:expr => $identity:expr;)*) => {$(
                // The repeat would take the fast path.
                for _ in 0..2 {
                    assert_eq!(comm.exclusive_scan_scalar($value, Op::$op).unwrap(), [$identity, $value][comm.rank()]);
                }
            )*};
        }
        check! {
            Product of 7u8 => 1;
            And of 7i16 => -1;
            Xor of 7u32 => 0;
            Min of 7i8 => i8::MAX;
            Max of 7i64 => i64::MIN;
            Min of 7usize => usize::MAX;
            Max of 7u16 => 0;
            Min of f16::ONE => f16::INFINITY;
            Max of 7.0 => f64::NEG_INFINITY;
            And of false => true;
            Or of true => false;
            Sum of Complex::new(2f32, 3.0) => Complex::ZERO;
            Product of Complex::new(2f64, 3.0) => Complex::ONE;
            Min of Located::new(7i16, 3) => Located::new(i16::MAX, usize::MAX);
        }
    });
}

#[test]
fn booleans_have_the_logical_operators() {
    on_ranks(&[3], |comm| {
        for count in [8, 100_000] {
            let input = Vec::from_iter((0..count).map(|index| index >> comm.rank() & 1 == 1));
            for (op, true_counts) in [(Op::And, [3; 3]), (Op::Or, [1, 2, 3]), (Op::Xor, [1, 3, 3])] {
                let is_true = |index: usize| true_counts.contains(&(index % 8).count_ones());
                let mut output = vec![false; count];
                comm.all_reduce((&input, &mut output), op).unwrap();
                let buffer = comm.start_all_reduce(input.clone(), op).unwrap().wait().unwrap();
                assert!(output == Vec::from_iter((0..count).map(is_true)) && buffer == output, "{op}");
            }
        }
        let mut exchanged = [0, 1, 2].map(|to| comm.rank() < to);
        comm.all_to_all(&mut exchanged).unwrap();
        assert_eq!(exchanged, [0, 1, 2].map(|from| from < comm.rank()));
    });
}

#[test]
fn no_peer_can_make_an_invalid_bool() {
    /// Another language's booleans may hold any byte.
    fn broadcast_twos(comm: &Communicator, element: ElementType, count: usize) -> Result<()> {
        let mut bytes = vec![2u8; count];
        let regions = Regions::InPlace(Region::new(bytes.as_mut_ptr(), count));
        // SAFETY: the region is the vector, which nothing else uses during the call.
        unsafe { comm.dynamic().run(&Call::new(Collective::Broadcast, element, regions), None) }
    }
    on_ranks(&[2], |comm| {
        let cases = [1, 1, 1, 300_000].map(|count| (ElementType::BOOL, count, 1));
        for (element, count, expected) in cases.into_iter().chain([(DataType::U8.into(), 5, 0)]) {
            if comm.rank() == 0 {
                let outcome = broadcast_twos(comm, element, count).and_then(|()| comm.barrier());
                assert_eq!(outcome.is_ok(), expected == 1);
                continue;
            }
            let mut booleans = vec![false; count];
            let outcome = comm.broadcast(&mut booleans, 0).and_then(|()| comm.barrier());
            assert_eq!(outcome.is_ok(), expected == 1);
            assert!(bytemuck::cast_slice::<bool, u8>(&booleans) == vec![expected; count]);
        }
    });
}

#[test]
fn complex_numbers_add_and_multiply() {
    on_ranks(&[2, 3], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        macro_rules! check {
            ($part:ty, $count:expr) => {
                let value = |rank: usize, index| Complex::new(index as $part * 0.3, rank as $part - 0.7);
                let input = Vec::from_iter((0..$count).map(|index| value(rank, index)));
                for op in [Op::Sum, Op::Product, Op::Avg] {
                    let combine = |left, right| if op == Op::Product { left * right } else { left + right };
                    let total = |index| (1..size).map(|it| value(it, index)).fold(value(0, index), combine);
                    let divisor = if op == Op::Avg { size as $part } else { 1.0 };
                    let mut buffer = input.clone();
                    comm.all_reduce(&mut buffer, op).unwrap();
                    assert!(
                        buffer == Vec::from_iter((0..$count).map(|index| total(index) / divisor)),
                        "{op}"
                    );
                }
            };
        }
        check!(f32, 5);
        check!(f64, 20_001);
    });
}

#[test]
fn an_operator_that_a_type_lacks_is_refused() {
    on_ranks(&[2], |comm| {
        let refusals = [
            (comm.all_reduce(&mut [true], Op::Sum), "bool has no sum; use and, or or xor"),
            (comm.all_reduce(&mut [Complex::new(1f32, 0.0)], Op::Max), "complex64 has no max; use sum"),
            (comm.scan(&mut [Located::new(1.0, 0)], Op::Sum), "located f64 has no sum; use min or max"),
            (comm.all_reduce(&mut particles(0..1), Op::Xor), "has no xor; use your own operator"),
            (comm.all_reduce(&mut [1u128], Op::Sum), "has no sum"),
            (comm.scan(&mut [1.0], Op::Avg), "scan has no avg"),
        ];
        for (outcome, words) in refusals {
            assert_error(&outcome.unwrap_err(), ErrorKind::InvalidArgument, &[words]);
        }
        comm.barrier().unwrap();
    });
}

#[test]
fn structs_move_in_every_collective() {
    on_ranks(&[3], |comm| {
        let rank = comm.rank();
        for count in [1, 3_001] {
            let (all, own) = (particles(0..3 * count), particles(rank * count..(rank + 1) * count));
            let blank = |len| vec![Particle::zeroed(); len];
            let [mut broadcast, mut gathered, mut everywhere] = [0; 3].map(|_| blank(3 * count));
            comm.broadcast((&all, &mut broadcast), 1).unwrap();
            comm.gather((&own, &mut gathered), 2).unwrap();
            comm.all_gather_uneven((&own, &mut everywhere), &[count; 3]).unwrap();
            assert!(broadcast == all && everywhere == all && (gathered == all) == (rank == 2));
            let (_, scattered) = comm.start_scatter((all.clone(), blank(count)), 0).unwrap().wait().unwrap();
            comm.scope(|scope| scope.all_to_all(&mut everywhere).map(drop)).unwrap();
            assert!(scattered == own && everywhere == own.repeat(3));
        }
    });
}

#[test]
fn sends_and_receives_take_any_plain_type() {
    on_ranks(&[2], |comm| {
        let peer = 1 - comm.rank();
        for count in [2, 9_001] {
            let sent = particles(0..count);
            let sends = [0, 1].map(|tag| comm.start_send(Box::<[_]>::from(&sent[..]), peer, tag).unwrap());
            let mut room = vec![Particle::zeroed(); count + 1];
            assert_eq!(comm.receive_up_to(&mut room, peer, 0).unwrap().count, count);
            assert!(room[..count] == sent && comm.receive_vec::<Particle>(peer, 1).unwrap().0 == sent);
            sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }

        // Another language's booleans may hold any byte.
        let bytes = [0u8, 2, 255];
        let message = Message::new(Route::To(peer), 2, ElementType::BOOL, Region::new(bytes.as_ptr(), 3));
        for _ in 0..2 {
            // SAFETY: the bytes outlive the wait.
            unsafe { comm.dynamic().queue(Work::message(message)) }.unwrap().wait(None).unwrap();
        }
        let mut booleans = [false; 3];
        comm.receive(&mut booleans, peer, 2).unwrap();
        let both = [&booleans[..], &comm.receive_vec::<bool>(peer, 2).unwrap().0].concat();
        assert_eq!(bytemuck::cast_slice::<bool, u8>(&both), [0, 1, 1, 0, 1, 1]);
    });
}

#[test]
fn structs_are_told_apart_by_name_but_not_by_module() {
    mod elsewhere {
        #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub struct Particle(pub [u32; 3]);
    }
    on_ranks(&[2], |comm| {
        let [same, other] = match comm.rank() {
            0 => [(); 2].map(|()| comm.all_gather(&mut particles(0..2))),
            _ => {
                [comm.all_gather(&mut [elsewhere::Particle([0; 3]); 2]), comm.all_gather(&mut [[0u32; 3]; 2])]
            }
        };
        same.unwrap();
        assert_error(
            &other.unwrap_err(),
            ErrorKind::Mismatch,
            &["type of call 2", "count 1, 12-byte struct"],
        );
    });
}

#[test]
fn started_calls_own_boxed_pooled_and_static_memory() {
    fn sum<B: OwnedBuffers>(comm: &mut Communicator, buffers: B) -> B {
        comm.start_all_reduce(buffers, Op::Sum).unwrap().wait().unwrap()
    }
    let pool = PinnedPool::new(1 << 16);
    on_ranks(&[2], |comm| {
        assert_eq!(*sum(comm, vec![1u8, 2].into_boxed_slice()), [2, 4]);
        assert_eq!(*sum(comm, (Arc::new(vec![3i32]), Box::new([0]))).1, [6]);
        assert_eq!(sum(comm, (&[4usize][..], SharedMemory::new(1).unwrap())).1[..], [8]);
        let mut pooled = pool.take(8).unwrap();
        pooled.fill(5);
        let mut floats = TypedMemory::<f32, _>::new(sum(comm, pooled)).unwrap();
        assert_eq!(floats[1].to_bits(), 0x0a0a_0a0a);
        floats.fill(0.25);
        assert_eq!(sum(comm, floats)[..], [0.5; 2]);
    });
    let refused = TypedMemory::<f64, _>::new(pool.take(12).unwrap()).unwrap_err();
    assert_error(&refused.error, ErrorKind::InvalidArgument, &["12 bytes", "multiple of 8 bytes"]);
    assert_eq!(refused.buffers.len(), 12);
}

/// These are written against the traits for numbers alone, and rely on what those let the compiler infer.
#[test]
fn programs_that_are_generic_over_numbers_infer_their_types() {
    fn from_slices<T: Element>(comm: &mut Communicator, input: &[T]) -> Result<Vec<T>> {
        let mut output = vec![T::default(); input.len()];
        from_buffers(comm, input, &mut output).map(|data_type| assert_eq!(data_type, T::DATA_TYPE))?;
        Ok(started(comm, output))
    }
    fn from_buffers<I, O>(comm: &mut Communicator, input: &I, output: &mut O) -> Result<DataType>
    where
        I: Buffer + ?Sized,
        O: BufferMut<Element = I::Element>,
    {
        from_either(comm, (input, output)).map(|()| <I::Element as Element>::DATA_TYPE)
    }
    fn from_either(comm: &mut Communicator, buffers: impl Buffers) -> Result<()> {
        comm.all_reduce(buffers, Op::Sum)
    }
    fn started<B: OwnedBuffer + BufferMut + Clone>(comm: &mut Communicator, buffer: B) -> B {
        comm.start_all_reduce((buffer.clone(), buffer), Op::Sum).unwrap().wait().unwrap().1
    }
    fn of_f32(_: &impl Buffer<Element = f32>) {}

    on_ranks(&[2], |comm| {
        assert_eq!(from_slices(comm, &[1, 2]).unwrap(), [4, 8]);
        assert_eq!(from_buffers(comm, &[1], &mut [0]).unwrap(), DataType::I32);
        assert_eq!(from_buffers(comm, &[], &mut Vec::<u16>::new()).unwrap(), DataType::U16);
        comm.all_reduce((&[0f32; 0], &mut Vec::new()), Op::Sum).unwrap();
        of_f32(&vec![Default::default()]);
    });
}
