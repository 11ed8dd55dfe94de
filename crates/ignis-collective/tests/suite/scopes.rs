//! Non-blocking calls on borrowed memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ignis::{ErrorKind, Op, Tag, wait_any};

use crate::support::{assert_error, on_ranks};

#[test]
fn calls_on_parts_of_one_slice_overlap() {
    on_ranks(&[1, 3], |comm| {
        let (rank, size) = (comm.rank(), comm.size());
        let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
        let (mut row, mut total, mut ranks) = (vec![rank as u64; 30_000], [1u64], vec![0u64; size]);
        let (halo, inner) = row.split_at_mut(15_000);
        let own = [rank as u64];
        let first = comm.scope(|scope| {
            scope.send(inner, right, 0)?;
            let (arriving, summing) =
                (scope.receive_up_to(halo, left, Tag::Any)?, scope.all_reduce(&mut total, Op::Sum)?);
            scope.all_gather((&own, &mut ranks))?;
            assert_eq!(wait_any(&[&arriving]), Some(0));
            let (halo, received) = arriving.wait()?;
            assert_eq!((received.source, received.count), (left, 15_000));
            summing.wait()?[0] += 100;
            scope.barrier()?;
            Ok(halo[0])
        });
        assert_eq!((first.unwrap(), total), (left as u64, [size as u64 + 100]));
        assert!(row[..15_000].iter().all(|&it| it == left as u64) && ranks.into_iter().eq(0..size as u64));
    });
}

#[test]
fn a_scope_waits_for_a_call_that_was_forgotten() {
    on_ranks(&[2], |comm| {
        if comm.rank() == 0 {
            comm.barrier().unwrap();
            std::thread::sleep(Duration::from_millis(30));
            return comm.send(&vec![1u8; 1 << 20], 1, 0).unwrap();
        }
        let mut buffer = vec![0u8; 1 << 20];
        comm.scope(|scope| {
            std::mem::forget(scope.receive(&mut buffer, 0, 0)?);
            scope.barrier().map(drop)
        })
        .unwrap();
        assert!(buffer.iter().all(|&byte| byte == 1));
    });
}

#[test]
fn a_scope_reports_each_error_once_and_cancels_receives_when_it_fails() {
    on_ranks(&[2], |comm| {
        let (peer, mut buffer) = (1 - comm.rank(), [0u8]);
        let refused =
            comm.scope(|scope| scope.receive(&mut buffer, peer, 0).and(scope.send(&[0u8], 2, 0)).map(drop));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert!(comm.scope(|scope| Ok(scope.receive(&mut buffer, peer, 0)?.cancel())).unwrap());
        comm.set_timeout(Duration::from_millis(10));
        assert!(comm.scope(|scope| Ok(scope.receive(&mut buffer, peer, 0)?.wait().is_err())).unwrap());
        let unseen = comm.scope(|scope| scope.receive(&mut buffer, peer, 0).map(drop));
        assert_eq!(unseen.unwrap_err().kind(), ErrorKind::Timeout);
        assert!(comm.error().is_none());
    });
}

#[test]
fn a_scope_that_fails_does_not_wait_for_sends_that_nobody_will_receive() {
    on_ranks(&[2], |comm| {
        let (peer, large) = (1 - comm.rank(), vec![0u8; 1 << 20]);
        let refused = comm.scope(|scope| scope.send(&large, peer, 0).and(scope.send(&large, 2, 0)).map(drop));
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(comm.error().unwrap().kind(), ErrorKind::Aborted);
    });
}

#[test]
fn a_panic_ends_every_call_before_the_memory_is_freed_and_tells_the_peers() {
    on_ranks(&[2], |comm| {
        if comm.rank() == 0 {
            return assert_error(
                &comm.receive(&mut [0u8], 1, 5).unwrap_err(),
                ErrorKind::Aborted,
                &["rank 1"],
            );
        }
        let panicked = catch_unwind(AssertUnwindSafe(|| {
            let (mut incoming, outgoing, mut sum) =
                (vec![0u8; 1 << 20], vec![0u8; 1 << 20], vec![0u8; 1 << 20]);
            comm.scope(|scope| -> ignis::Result<()> {
                std::mem::forget((scope.receive(&mut incoming, 0, 0)?, scope.send(&outgoing, 0, 0)?));
                scope.all_reduce(&mut sum, Op::Sum)?;
                std::panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(panicked.is_err() && comm.dynamic().finish(None).is_err());
    });
}
