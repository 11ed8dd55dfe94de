//! The smallest example of an algorithm: a broadcast in which each rank passes the data to the next.
//! It needs only this file and its entry in [`super::ALGORITHMS`].

use std::cell::Cell;

use super::{Algorithm, Collective, Estimate, Model, RankView, Schedule};

thread_local! {
    static FRAGMENTS_WRITTEN: Cell<usize> = const { Cell::new(0) };
}

pub(super) struct Relay;

impl Algorithm for Relay {
    fn name(&self) -> &'static str {
        "relay"
    }

    fn estimate(&self, model: &Model) -> Option<Estimate> {
        // With an infinite time, it runs only when it is forced.
        let estimate = Estimate { max_len: 4096, time: f64::INFINITY };
        (model.collective == Collective::Broadcast).then_some(estimate)
    }

    fn write(&self, view: &RankView, schedule: &mut Schedule) {
        FRAGMENTS_WRITTEN.set(FRAGMENTS_WRITTEN.get() + 1);
        let (rank, size, root) = (view.rank, view.size(), view.request.root);
        if rank != root {
            schedule.receive((rank + size - 1) % size, view.output());
        } else if !view.request.in_place {
            schedule.copy(view.input(), view.output());
        }
        schedule.end_round();
        if (rank + 1) % size != root {
            schedule.send((rank + 1) % size, view.output());
        }
    }
}

#[test]
fn it_runs_on_a_real_communicator_only_when_forced() {
    for (name, fragments) in [("Relay", 3), ("auto", 0)] {
        std::thread::scope(|scope| {
            for mut comm in crate::Communicator::builder().algorithm(name).local(4).unwrap() {
                scope.spawn(move || {
                    let data_of = |rank| Vec::from_iter((0..10_000).map(|index| index * 4 + rank as u32));
                    let mut buffer = data_of(comm.rank());
                    comm.broadcast(&mut buffer, 2).unwrap();
                    comm.barrier().unwrap();
                    assert_eq!((buffer, FRAGMENTS_WRITTEN.get()), (data_of(2), fragments));
                });
            }
        });
    }
}
