//! Wakers and log subscribers are the user's code. They may panic or call Ignis, and must not break it.

use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use ignis::{Communicator, ErrorKind, Op, Pending};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{self, Layer, SubscriberExt};

use crate::support::{TIME_LIMIT, builders, run_each};

/// A waker or a subscriber that calls a function.
struct Calls<F>(F);

impl<F: Fn() + Send + Sync> Wake for Calls<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

impl<S: Subscriber, F: Fn() + 'static> Layer<S> for Calls<F> {
    fn on_event(&self, _: &Event<'_>, _: layer::Context<'_, S>) {
        self.0();
    }
}

fn when_woken<B: Send, T>(pending: &mut Pending<B, T>, wake: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(Calls(wake)));
    assert!(Pin::new(pending).poll(&mut Context::from_waker(&waker)).is_pending());
}

fn with_subscriber<T>(on_event: impl Fn() + Send + Sync + 'static, work: impl FnOnce() -> T) -> T {
    tracing::subscriber::with_default(tracing_subscriber::registry().with(Calls(on_event)), work)
}

/// The subscriber panics just as a new plan takes the place of the oldest cached one. Unwinding from there left
/// the old plan to run on an earlier call's freed buffers.
#[test]
fn a_subscriber_that_panics_leaves_the_calls_intact() {
    for builder in builders() {
        run_each(&mut builder.local(5).unwrap(), |comm| {
            let gather = |comm: &mut Communicator, count: usize| {
                let mut all = vec![0u8; 5 * count];
                comm.all_gather((&vec![comm.rank() as u8; count], &mut all)).unwrap();
                assert!(all.chunks(count).zip(0..).all(|(block, rank)| block.iter().all(|&it| it == rank)));
            };
            [300_000].into_iter().chain(1..=16).for_each(|count| gather(comm, count));
            let (panicked, panics) = mpsc::channel();
            let on_event = move || {
                panicked.send(()).unwrap();
                panic!("a subscriber's own bug");
            };
            with_subscriber(on_event, || gather(comm, 17));
            assert!(panics.try_recv().is_ok(), "the call logged nothing");

            let (rank, mut got) = (comm.rank(), [0u8]);
            comm.group()
                .send(&[rank as u8], (rank + 1) % 5, 0)
                .receive(&mut got, (rank + 4) % 5, 0)
                .run()
                .unwrap();
            assert_eq!(got, [(rank as u8 + 4) % 5]);
            gather(comm, 300_000);
        });
    }
}

#[test]
fn a_subscriber_may_call_the_communicator_that_logs() {
    let mut ranks = Communicator::local(1).unwrap();
    let (executor, (logged, lines)) = (Arc::clone(ranks[0].raw()), mpsc::channel());
    let on_event = move || logged.send(executor.finish().is_ok()).unwrap();
    with_subscriber(on_event, || ranks[0].all_reduce(&mut [1u8; 3], Op::Sum)).unwrap();
    assert_eq!(lines.try_recv(), Ok(true));
}

#[test]
fn a_waker_may_drop_the_communicator() {
    for builder in builders() {
        let mut ranks = builder.local(2).unwrap();
        let mut receive = ranks[1].start_receive(vec![0u8], 0, 0).unwrap();
        let other = ranks[1].start_receive(vec![0u8], 0, 1).unwrap();
        let (task, (dropped, has_dropped)) = (Mutex::new(ranks.pop()), mpsc::channel());
        when_woken(&mut receive, move || {
            drop(task.lock().unwrap().take());
            dropped.send(()).unwrap();
        });
        ranks[0].send(&[7u8], 1, 0).unwrap();
        has_dropped.recv_timeout(TIME_LIMIT).expect("the drop hangs");
        assert_eq!(receive.wait().unwrap().0, [7]);
        assert_eq!(other.wait().unwrap_err().error.kind(), ErrorKind::Aborted);
    }
}

#[test]
fn a_waker_that_panics_loses_no_other_wake_up_and_harms_no_communicator() {
    for (builder, aborts) in
        builders().into_iter().flat_map(|builder| [(builder.clone(), false), (builder, true)])
    {
        let (ranks, (woken, wake_ups)) = (builder.local(2).unwrap(), mpsc::channel());
        let mut receives: Vec<_> =
            (0..4).map(|tag| ranks[1].start_receive(vec![0u32], 0, tag).unwrap()).collect();
        for (receive, woken) in receives.iter_mut().zip(std::iter::repeat(woken)) {
            when_woken(receive, move || {
                woken.send(()).unwrap();
                panic!("a waker's own bug");
            });
        }
        // An abort ends all the calls in one step.
        if aborts {
            ranks[0].abort_handle().abort();
        } else {
            (0..4).for_each(|tag| ranks[0].send(&[tag], 1, tag).unwrap());
        }
        (0..4).for_each(|_| wake_ups.recv_timeout(TIME_LIMIT).expect("a wake-up was lost"));
        for (receive, tag) in receives.into_iter().zip(0..) {
            let outcome = receive.wait().map(|(got, _)| got[0]).map_err(|failed| failed.error.kind());
            assert_eq!(outcome, if aborts { Err(ErrorKind::Aborted) } else { Ok(tag) });
        }
        assert_eq!(ranks[1].error().is_some(), aborts);
    }
}
