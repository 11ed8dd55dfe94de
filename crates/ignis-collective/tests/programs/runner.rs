//! Runs one rank's part of a program, and checks each call against the model as soon as it has ended.
//!
//! Collectives go through the untyped calls that every front uses, since they take any type in any memory.

use std::collections::{HashMap, HashSet};
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ignis::dynamic::{Pending, Work};
use ignis::raw::{self, Regions, Route};
use ignis::{Communicator, DataType, Received, Source};

use crate::buffers::{Buffer, Pool};
use crate::model::{self, Contents};
use crate::program::{Action, Call, Choice, Counts, Message, Position, Posting, Program, Wait};

/// The call that went wrong, and how.
pub type Failure = (Position, String);

/// A call whose buffers are filled.
struct Prepared {
    at: Position,
    choice: Choice,
    /// They are leaked if the rank fails, as the call may still be using them.
    buffers: ManuallyDrop<Vec<Buffer>>,
    route: Option<Route>,
}

struct InFlight {
    call: Prepared,
    started: Pending,
    /// How many calls the rank will have made when it waits for this one.
    due: usize,
}

pub struct Runner<'a> {
    program: &'a Program,
    /// Whether inputs must reduce to the same bits in any order.
    exact: bool,
    /// The call that this rank is making or waiting for.
    progress: &'a Mutex<Position>,
    communicators: HashMap<usize, Communicator>,
    pool: Pool,
    calls_made: usize,
    in_flight: Vec<InFlight>,
    /// Each step and sender whose message a receive from any source has taken.
    heard: HashSet<(usize, usize)>,
}

impl<'a> Runner<'a> {
    pub fn new(program: &'a Program, exact: bool, pool: Pool, progress: &'a Mutex<Position>) -> Self {
        let (communicators, in_flight, heard) = Default::default();
        Self { program, exact, progress, communicators, pool, calls_made: 0, in_flight, heard }
    }

    pub fn run(mut self, world: Communicator) -> Result<(), Failure> {
        let world_rank = world.rank();
        self.communicators.insert(0, world);
        for (index, step) in self.program.steps.iter().enumerate() {
            let members = &self.program.communicators[step.communicator];
            let Some(rank) = members.iter().position(|&member| member == world_rank) else { continue };
            let at = Position { step: index, call: 0 };
            self.enter(at);
            match &step.action {
                Action::Collectives(calls) => self.collectives(index, calls, rank)?,
                Action::Messages(messages, postings) => {
                    self.messages(index, messages, postings[rank], rank)?
                }
                Action::Split(wishes) => self.split(at, wishes, rank)?,
                Action::Close => {
                    self.communicators.remove(&step.communicator).unwrap().close().map_err(failed(at))?
                }
            }
        }
        self.wait_until(usize::MAX)
    }

    fn enter(&self, at: Position) {
        *self.progress.lock().unwrap() = at;
    }

    fn communicator(&self, at: Position) -> &Communicator {
        &self.communicators[&self.program.steps[at.step].communicator]
    }

    fn prepare(&mut self, at: Position, choice: Choice, size: usize, contents: Vec<Contents>) -> Prepared {
        let take = |(contents, memory)| self.pool.take(memory, choice.offset * size, contents);
        let buffers = ManuallyDrop::new(contents.into_iter().zip(choice.memory).map(take).collect());
        Prepared { at, choice, buffers, route: None }
    }

    fn collectives(&mut self, step: usize, calls: &[Call], rank: usize) -> Result<(), Failure> {
        let prepare = |(index, call): (usize, &Call)| {
            let (at, contents) = (Position { step, call: index }, model::collective(call, rank, self.exact));
            let mut prepared = self.prepare(at, call.choices[rank], call.shape.data_type.size(), contents);
            (describe(call, rank, &mut prepared.buffers), prepared)
        };
        for (call, prepared) in calls.iter().enumerate().map(prepare).collect::<Vec<_>>() {
            self.make(
                prepared,
                // SAFETY: `prepared` owns the call's memory, and nothing touches it until the call has ended.
                |comm, _| unsafe { comm.raw().run(&call, None) }.map(|()| None),
                // SAFETY: `make` keeps `prepared` untouched until the call has ended, or leaks its memory.
                |comm, _| unsafe { comm.dynamic().queue(Work::Collective(call.clone())) },
            )?;
        }
        Ok(())
    }

    fn messages(
        &mut self,
        step: usize,
        messages: &[Message],
        posting: Posting,
        rank: usize,
    ) -> Result<(), Failure> {
        let mut own = Vec::new();
        for (index, message) in messages.iter().enumerate() {
            let source = if message.any_source { Source::Any } else { message.from.into() };
            let sides: [(_, _, fn(_) -> _); 2] = [
                (message.from, Route::To(message.to), Contents::input),
                (message.to, Route::From(source), Contents::output),
            ];
            for ((owner, route, contents), choice) in sides.into_iter().zip(message.choices) {
                if owner == rank {
                    let contents = vec![contents(model::payload(message.data, message.bytes))];
                    let prepared = self.prepare(Position { step, call: index }, choice, 1, contents);
                    own.push((route, message.tag, Prepared { route: Some(route), ..prepared }));
                }
            }
        }
        if let Posting::Group(order) | Posting::Started(order) = posting {
            // The sort is stable, so messages with one sender, receiver and tag keep their order.
            own.sort_by_key(|(route, tag, _)| {
                Rng::with_seed(order ^ u64::from(*tag) << 1 ^ u64::from(matches!(route, Route::To(_))))
                    .u64(..)
            });
        }
        match posting {
            Posting::InOrder => own.into_iter().try_for_each(|(route, tag, it)| self.message(route, tag, it)),
            Posting::Group(_) => self.group(Position { step, call: 0 }, own),
            Posting::Started(_) => {
                // Out of the program's order, a rank may wait for none of these before it has posted all.
                let count = own.len();
                own.into_iter().try_for_each(|(route, tag, mut prepared)| {
                    prepared.choice.wait = Wait::After(count + prepared.choice.offset);
                    self.message(route, tag, prepared)
                })
            }
        }
    }

    fn message(&mut self, route: Route, tag: u32, prepared: Prepared) -> Result<(), Failure> {
        let way = prepared.choice.offset;
        self.make(
            prepared,
            |comm, buffers| match route {
                Route::To(peer) => comm.send(buffers[0].bytes(), peer, tag).map(|()| None),
                Route::From(source) => receive(comm, buffers[0].bytes(), source, tag, way).map(Some),
            },
            |comm, buffers| {
                let (data_type, region) = (DataType::U8, buffers[0].region());
                // SAFETY: `make` keeps the buffer untouched until the call has ended, or leaks it.
                unsafe {
                    comm.dynamic().queue(Work::message(raw::Message::new(route, tag, data_type, region)))
                }
            },
        )
    }

    fn group(&mut self, at: Position, mut own: Vec<(Route, u32, Prepared)>) -> Result<(), Failure> {
        let mut group = self.communicator(at).group();
        for (route, tag, prepared) in &mut own {
            pause(prepared.choice.delay);
            group = match *route {
                Route::To(peer) => group.send(prepared.buffers[0].bytes(), peer, *tag),
                Route::From(source) => group.receive(prepared.buffers[0].bytes(), source, *tag),
            };
        }
        let mut received = group.run().map_err(failed(at))?.into_iter();
        own.into_iter().try_for_each(|(route, _, prepared)| {
            self.check(prepared, if let Route::From(_) = route { received.next() } else { None })
        })
    }

    fn split(&mut self, at: Position, wishes: &[(i64, Option<usize>)], rank: usize) -> Result<(), Failure> {
        let (key, color) = wishes[rank];
        let parent = self.communicators.get_mut(&self.program.steps[at.step].communicator).unwrap();
        let child = parent.split(color.map(|color| color as u64), key).map_err(failed(at))?;
        let found = child.as_ref().map(|child| (Some(child.rank()), child.size()));
        let members = color.map(|color| model::split(wishes, color));
        let expected = members.map(|members| (members.iter().position(|&it| it == rank), members.len()));
        if found != expected {
            return Err((at, format!("its new rank and size are {found:?}, not {expected:?}")));
        }
        self.communicators.extend(color.zip(child));
        Ok(())
    }

    /// Makes a call by `block` or by `start`, as its choice says, and then waits for the calls that are due.
    fn make(
        &mut self,
        mut call: Prepared,
        block: impl FnOnce(&Communicator, &mut [Buffer]) -> ignis::Result<Option<Received>>,
        start: impl FnOnce(&Communicator, &mut [Buffer]) -> ignis::Result<Pending>,
    ) -> Result<(), Failure> {
        let Prepared { at, choice, .. } = call;
        if choice.wait == Wait::Alone {
            self.wait_until(usize::MAX)?;
        }
        self.enter(at);
        pause(choice.delay);
        self.calls_made += 1;
        let comm = self.communicator(at);
        if let Wait::After(later) | Wait::PolledAfter(later) = choice.wait {
            let started = start(comm, &mut call.buffers).map_err(failed(at))?;
            comm.dynamic().start_progress();
            self.in_flight.push(InFlight { call, started, due: self.calls_made + later });
        } else {
            let received = block(comm, &mut call.buffers).map_err(failed(at))?;
            self.check(call, received)?;
        }
        self.wait_until(self.calls_made)
    }

    /// Waits for the calls that are due by then, the latest first.
    fn wait_until(&mut self, calls_made: usize) -> Result<(), Failure> {
        while let Some(index) = self.in_flight.iter().rposition(|call| call.due <= calls_made) {
            let InFlight { call, started, .. } = self.in_flight.remove(index);
            self.enter(call.at);
            while matches!(call.choice.wait, Wait::PolledAfter(_)) && !started.is_done() {
                std::thread::sleep(Duration::from_micros(20));
            }
            let received = started.wait(None).map_err(failed(call.at))?;
            self.check(call, Some(received))?;
        }
        Ok(())
    }

    /// Compares the buffers of a call that has ended with the model's, and gives them back.
    fn check(&mut self, call: Prepared, received: Option<Received>) -> Result<(), Failure> {
        let (at, mut buffers) = (call.at, ManuallyDrop::into_inner(call.buffers));
        if let (Some(Route::From(wanted)), Action::Messages(messages, _)) =
            (call.route, &self.program.steps[at.step].action)
        {
            let source = received.ok_or((at, "the group left a receive out".into()))?.source;
            let sent = match wanted {
                Source::Rank(rank) => Some(&messages[at.call]).filter(|_| rank == source),
                Source::Any => messages
                    .iter()
                    .find(|it| it.from == source)
                    .filter(|_| self.heard.insert((at.step, source))),
            };
            let sent =
                sent.ok_or_else(|| (at, format!("it received from rank {source}, which owed it nothing")))?;
            buffers[0].expected = model::payload(sent.data, sent.bytes);
        }
        for (index, buffer) in buffers.into_iter().enumerate() {
            buffer
                .check()
                .map_err(|fault| (at, format!("buffer {index} is not as the model says: {fault}")))?;
            self.pool.give_back(buffer, call.choice.reuses_memory);
        }
        Ok(())
    }
}

/// Makes a blocking receive in one of the ways that must all take the same message.
fn receive(
    comm: &Communicator,
    buffer: &mut [u8],
    source: Source,
    tag: u32,
    way: usize,
) -> ignis::Result<Received> {
    match way {
        1 => comm.receive_up_to(buffer, source, tag),
        3 => comm
            .probe(source, tag)
            .and_then(|found| comm.receive(&mut buffer[..found.count], found.source, tag)),
        7 => {
            let dropped = comm.receive_async::<u8>(source, tag);
            std::thread::yield_now();
            drop(dropped);
            let (bytes, received) = comm.receive_vec(source, tag)?;
            buffer.copy_from_slice(&bytes);
            Ok(received)
        }
        _ => comm.receive(buffer, source, tag),
    }
}

/// A rank's collective, as the library takes it.
fn describe(call: &Call, rank: usize, buffers: &mut [Buffer]) -> raw::Call {
    let regions = match buffers {
        [input, output] => Regions::Apart(input.region(), output.region()),
        _ => Regions::InPlace(buffers[0].region()),
    };
    let (shape, [counts, receive_counts]) = (&call.shape, call.shape.counts.blocks(rank, call.choices.len()));
    let is_uneven = !matches!(shape.counts, Counts::Even(_));
    raw::Call {
        op: shape.op,
        root: shape.root,
        uneven: is_uneven.then(|| Box::new(raw::Counts { counts, receive_counts })),
        ..raw::Call::new(shape.collective, shape.data_type, regions)
    }
}

fn failed(at: Position) -> impl Fn(ignis::Error) -> Failure {
    move |error| (at, format!("{:?}: {error}", error.kind()))
}

/// Short delays are spun, as a sleep would last far longer.
fn pause(delay: Duration) {
    if delay >= Duration::from_millis(1) {
        std::thread::sleep(delay);
    } else if !delay.is_zero() {
        let begun = Instant::now();
        while begun.elapsed() < delay {
            std::hint::spin_loop();
        }
    }
}
