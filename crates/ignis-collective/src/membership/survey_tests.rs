//! Closes real detectors on one thread, over a network that takes a millisecond and loses nothing.

use std::time::Duration;

use super::detector::{Input, Membership, Output};
use crate::model::recorder::FlightRecorder;
use crate::model::signature::Signature;
use crate::{Error, ErrorKind};

const LIMIT: Duration = Duration::from_secs(3);

/// What a rank's program does, each at some millisecond.
#[derive(Clone, Copy, Default)]
struct Program {
    calls: u64,
    /// The count of its one call.
    count: u64,
    closes: Option<u64>,
    drops: Option<u64>,
}

const CLOSES: Program = Program { calls: 10, count: 0, closes: Some(10), drops: None };

/// When a rank closed, and with what result.
type Closed = (u64, Result<(), Error>);

/// For each rank: when and how its close ended, and how many ranks it has contacted that are not its neighbours.
fn run(size: usize, program: impl Fn(usize) -> Program) -> Vec<(Option<Closed>, usize)> {
    let new =
        |rank| (Membership::new(rank, size, 10 * LIMIT, 2 * LIMIT), FlightRecorder::new(), Duration::ZERO);
    let (mut ranks, mut outcomes) = (Vec::from_iter((0..size).map(new)), vec![None; size]);
    let mut inboxes = Vec::from_iter((0..size).map(|_| Vec::new()));
    for time in 0..5000 {
        let (now, mut sent) = (Duration::from_millis(time), Vec::new());
        for (rank, (membership, recorder, wake)) in ranks.iter_mut().enumerate() {
            let (program, inbox) = (program(rank), &mut inboxes[rank]);
            membership.start(now);
            if time == program.calls {
                recorder.complete(
                    recorder.collectives.enter(Signature { code: 0, count: program.count }).sequence,
                );
            }
            inbox.extend((program.closes == Some(time)).then_some(Input::Verify(LIMIT)));
            inbox.extend((program.drops == Some(time)).then_some(Input::Leave));
            if inbox.is_empty() && now < *wake {
                continue;
            }
            inbox.drain(..).for_each(|input| membership.handle(input, now, recorder));
            *wake = membership.advance(now, recorder);
            for output in membership.outputs.drain(..) {
                outcomes[rank] = match output {
                    Output::Verified => Some((time, Ok(()))),
                    Output::Failed(error, _) => Some((time, Err(error))),
                    _ => continue,
                };
                inbox.push(Input::Leave);
            }
            sent.extend(
                membership.contacts.outbox.drain(..).map(|(to, message)| (to, Input::Message(rank, message))),
            );
        }
        sent.into_iter().for_each(|(to, input)| inboxes[to].push(input));
    }
    let strangers = ranks.iter().map(|(it, ..)| it.contacts.known.len() - it.contacts.neighbours.len());
    outcomes.into_iter().zip(strangers).collect()
}

#[test]
fn closing_contacts_only_neighbours_and_waits_for_the_last_rank() {
    for size in [8, 13, 64, 100] {
        let late = Program { calls: 500, closes: Some(510), ..CLOSES };
        for (outcome, strangers) in run(size, |rank| if rank == size / 3 { late } else { CLOSES }) {
            assert!(
                matches!(outcome, Some((500..900, Ok(())))) && strangers == 0,
                "{size}: {outcome:?}, {strangers}"
            );
        }
    }
}

#[test]
fn a_rank_can_close_alone() {
    let (outcome, strangers) =
        run(50, |rank| Program { closes: (rank == 7).then_some(10), ..CLOSES }).swap_remove(7);
    assert!(matches!(outcome, Some((..100, Ok(())))) && strangers == 0, "{outcome:?}, {strangers}");
}

#[test]
fn ranks_that_have_left_hold_nobody_up() {
    let drops = Program { closes: None, drops: Some(10), ..CLOSES };
    for (outcome, _) in run(40, |rank| if rank % 3 == 0 { CLOSES } else { drops }).into_iter().step_by(3) {
        assert!(matches!(outcome, Some((..100, Ok(())))), "{outcome:?}");
    }
}

#[test]
fn no_rank_closes_well_if_one_differs_or_never_makes_the_call() {
    let absent = Program { calls: u64::MAX, closes: None, ..CLOSES };
    for (odd, kind) in [(Program { count: 1, ..CLOSES }, ErrorKind::Mismatch), (absent, ErrorKind::Timeout)] {
        for (outcome, _) in run(37, |rank| if rank == 21 { odd } else { CLOSES }) {
            let error = outcome.unwrap().1.unwrap_err();
            assert!(error.kind() == kind && error.ranks().contains(&21), "{error}");
        }
    }
}
