use ignis::raw::{Call, Collective, Region, Regions};
use ignis::{Communicator, DataType, ErrorKind, Op, Result};

use crate::support::{assert_error, on_ranks};

fn raw(comm: &Communicator, input: Region, output: Region) -> Result<()> {
    // SAFETY: every call made here is refused before its memory is used.
    unsafe {
        comm.raw().run(&Call::new(Collective::AllReduce, DataType::U16, Regions::Apart(input, output)), None)
    }
}

#[test]
fn a_mistake_that_all_ranks_make_leaves_the_communicator_usable() {
    on_ranks(&[2], |comm| {
        let mut memory = [0u8; 16];
        let at = memory.as_mut_ptr();
        let refusals = [
            (comm.all_reduce(&mut [1f32], Op::And), "and is for integers, not f32"),
            (comm.broadcast(&mut [1u8], 2), "the root is 2, but the ranks are 0 to 1"),
            (comm.all_reduce((&[1u8; 3], &mut [0; 4]), Op::Sum), "has 4 elements, but needs 3"),
            (comm.all_gather((&[1u8; 3], &mut [0; 5])), "has 5 elements, but needs 6"),
            (comm.all_to_all(&mut [1u8; 3]), "do not divide among 2 ranks"),
            (comm.all_gather_uneven(&mut [1u8; 3], &[3]), "one for each of 2 ranks"),
            (comm.all_gather_uneven(&mut [1u8; 3], &[usize::MAX, 4]), "more than any buffer holds"),
            (
                comm.all_to_all_uneven((&[1u8; 2], &mut [0; 4]), &[1, 1], &[2, 2]),
                "sends itself 1 elements, but expects 2",
            ),
            (comm.send(&[1u8], 2, 0), "the peer is 2"),
            (comm.group().send(&[1u8], 0, 0).receive(&mut [0u8], 7, 0).run().map(drop), "the peer is 7"),
            (raw(comm, Region::new(at, 8), Region::new(at.wrapping_add(2), 8)), "overlap"),
            (raw(comm, Region::new(std::ptr::null(), 8), Region::new(at, 8)), "null pointer"),
            (raw(comm, Region::new(at, 7), Region::new(at, 7)), "not a whole number of u16"),
        ];
        for (result, words) in refusals {
            assert_error(&result.unwrap_err(), ErrorKind::InvalidArgument, &[words]);
        }
        assert_eq!(comm.start_broadcast(vec![8u8], 9).unwrap_err().buffers, [8]);
        let mut sum = [1];
        comm.all_reduce(&mut sum, Op::Sum).unwrap();
        assert_eq!(sum, [2]);
    });
}

#[test]
fn sizes_past_the_limits_are_refused() {
    for size in [0, usize::MAX] {
        assert_error(
            &Communicator::local(size).unwrap_err(),
            ErrorKind::InvalidArgument,
            &["1 to 65536 ranks"],
        );
    }
}
