use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::time::{Duration, Instant};

use ignis::{ErrorKind, Op};

use crate::support::{TIME_LIMIT, assert_error, builders, on_ranks};

#[test]
fn calls_advance_unwatched_and_are_waited_for_in_any_order() {
    on_ranks(&[3], |comm| {
        let rank = comm.rank() as u32;
        let sum = comm.start_all_reduce(vec![rank; 200_000], Op::Sum).unwrap();
        let gather = comm.start_all_gather((vec![rank], vec![0; 3])).unwrap();
        let barrier = comm.start_barrier().unwrap();
        let begun = Instant::now();
        while !barrier.is_done() {
            assert!(begun.elapsed() < TIME_LIMIT);
            std::thread::sleep(Duration::from_millis(1));
        }
        let broadcast = comm.start_broadcast(vec![rank; 9], 2).unwrap();
        let mut greatest = [rank];
        comm.all_reduce(&mut greatest, Op::Max).unwrap();
        assert_eq!(greatest, [2]);
        assert_eq!(broadcast.wait().unwrap(), [2; 9]);
        assert_eq!(gather.wait().unwrap(), (vec![rank], vec![0, 1, 2]));
        assert!(sum.wait().unwrap() == vec![3; 200_000]);
    });
}

#[test]
fn one_thread_drives_every_rank() {
    for builder in builders() {
        let mut ranks = builder.local(4).unwrap();
        let pending: Vec<_> = ranks
            .iter_mut()
            .map(|comm| comm.start_all_reduce(vec![1.5f64; 100_000], Op::Sum).unwrap())
            .collect();
        assert!(pending.into_iter().all(|pending| pending.wait().unwrap() == vec![6.0; 100_000]));
    }
}

#[test]
fn a_pending_call_is_a_future() {
    struct Unpark(std::thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    on_ranks(&[2], |comm| {
        let waker = Arc::new(Unpark(std::thread::current())).into();
        let (mut future, begun) =
            (std::pin::pin!(comm.start_all_reduce(vec![2i8], Op::Product).unwrap()), Instant::now());
        loop {
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => break assert_eq!(result.unwrap(), [4]),
                Poll::Pending => std::thread::park_timeout(TIME_LIMIT),
            }
            assert!(begun.elapsed() < TIME_LIMIT, "the future was never woken");
        }
    });
}

#[test]
fn a_dropped_call_keeps_its_buffer_until_it_ends() {
    for builder in builders() {
        let (ranks, data) = (builder.local(2).unwrap(), Arc::<[u8]>::from(vec![9; 1 << 20]));
        drop(ranks[0].start_send(Arc::clone(&data), 1, 0).unwrap());
        assert_eq!(Arc::strong_count(&data), 2);
        let (got, received) = ranks[1].start_receive(vec![0u8; 1 << 20], 0, 0).unwrap().wait().unwrap();
        assert!(got == *data && received.source == 0);
        ranks.into_iter().for_each(|comm| comm.close().unwrap());
        assert_eq!(Arc::strong_count(&data), 1);
    }
}

#[test]
fn abort_ends_calls_on_every_rank_and_hands_the_buffers_back() {
    for builder in builders() {
        let mut ranks = builder.timeout(None).local(3).unwrap();
        let pending = ranks[1].start_all_reduce((vec![5u16; 99_999], vec![0; 99_999]), Op::Sum).unwrap();
        let handle = ranks[0].abort_handle();
        let aborter = std::thread::spawn(move || {
            std::thread::sleep(Duration::from_millis(20));
            handle.abort();
        });
        assert_error(
            &ranks[0].all_reduce(&mut vec![0u16; 99_999], Op::Sum).unwrap_err(),
            ErrorKind::Aborted,
            &["rank 0"],
        );
        let failed = pending.wait().unwrap_err();
        assert_error(&failed.error, ErrorKind::Aborted, &["rank 0"]);
        assert_eq!(failed.buffers.0, [5; 99_999]);
        aborter.join().unwrap();
    }
}

#[test]
fn a_lent_buffer_that_was_taken_back_is_never_received() {
    for builder in builders() {
        let mut ranks = builder.local(2).unwrap();
        crate::support::run_each(&mut ranks, |comm| comm.barrier().unwrap());
        let pending = ranks[0].start_broadcast(vec![1u8; 64 << 20], 0).unwrap();
        std::thread::sleep(Duration::from_millis(20));
        ranks[0].abort_handle().abort();
        let mut taken_back = pending.wait().unwrap_err().buffers;
        taken_back.fill(2);
        assert_error(
            &ranks[1].broadcast(&mut vec![0u8; 64 << 20], 0).unwrap_err(),
            ErrorKind::Aborted,
            &["rank 0"],
        );
    }
}
