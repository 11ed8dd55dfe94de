//! Makes a program from a seed.

use std::time::Duration;

use fastrand::Rng;
use ignis::raw::Collective;
use ignis::{DataType, Op};

use crate::program::{Action, Call, Choice, Counts, Memory, Message, Posting, Program, Shape, Step, Wait};
use crate::{model, sizes};

/// More than the plans and the recipes that an engine keeps.
const MANY_SHAPES: usize = 20;
/// More than a ring's frames, and than the buffers that a peer keeps mapped.
const MANY_CALLS: usize = 80;
const MOST_COMMUNICATORS: usize = 5;

pub fn generate(seed: u64, ranks: usize) -> Program {
    let program = Program { communicators: vec![(0..ranks).collect()], steps: Vec::new() };
    let mut generator = Generator { rng: Rng::with_seed(seed), program, open: vec![0], shapes: Vec::new() };
    // Each step costs more with more ranks.
    for _ in 0..8 + 64 / ranks {
        generator.add_step();
    }
    let Generator { mut program, open, .. } = generator;
    program.steps.extend(open.into_iter().map(|communicator| Step { communicator, action: Action::Close }));
    program
}

struct Generator {
    rng: Rng,
    program: Program,
    /// The communicators that have not been closed. The first never is.
    open: Vec<usize>,
    /// Earlier shapes, with their communicators.
    shapes: Vec<(usize, Shape)>,
}

impl Generator {
    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.rng.usize(..among.len())]
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.rng.usize(..times) == 0
    }

    fn add_step(&mut self) {
        let index = if self.rng.bool() { 0 } else { self.rng.usize(..self.open.len()) };
        let communicator = self.open[index];
        let ranks = self.program.communicators[communicator].len();
        let action = match self.rng.u8(..32) {
            0 | 1 if self.program.communicators.len() < MOST_COMMUNICATORS => self.split(communicator),
            2 if index > 0 => {
                self.open.remove(index);
                Action::Close
            }
            3..=7 => self.messages(ranks),
            8 | 9 if ranks > 1 => self.messages_from_any_source(ranks),
            10 => {
                let shapes: Vec<Shape> = (0..MANY_SHAPES).map(|_| self.shape(ranks, 4 << 10)).collect();
                // Going backwards first finds the shapes that are still kept, and then those that are not.
                self.calls(shapes.iter().chain(shapes.iter().rev()).cloned().collect(), ranks)
            }
            11 | 12 => {
                let shape = self.shape(ranks, 80 << 10);
                // Each shared buffer holds a descriptor, and the ranks may be threads of one process.
                self.calls(vec![shape; MANY_CALLS.min(4 * MANY_CALLS / ranks)], ranks)
            }
            13 => {
                // Results bypass the cache once the buffers of all ranks outgrow it.
                let shape = self.shape(ranks, (24 << 20) / ranks);
                self.calls(vec![shape], ranks)
            }
            14 if ranks <= 4 => self.many_shared_buffers(ranks),
            _ => self.repeats(communicator, ranks),
        };
        self.program.steps.push(Step { communicator, action });
    }

    /// Lends one shared buffer after another, all of them alive, so that peers must replace their mappings.
    fn many_shared_buffers(&mut self, ranks: usize) -> Action {
        let (collective, data_type) =
            (self.pick(&[Collective::Broadcast, Collective::AllGather]), DataType::U8);
        let counts = Counts::Even(self.rng.usize(16 << 10..20 << 10));
        let shape = Shape { collective, data_type, op: Op::Sum, root: self.rng.usize(..ranks), counts };
        let mut action = self.calls(vec![shape; MANY_CALLS], ranks);
        if let Action::Collectives(calls) = &mut action {
            for choice in calls.iter_mut().flat_map(|call| &mut call.choices) {
                (choice.memory[0], choice.wait) = (Memory::Shared, Wait::After(MANY_CALLS));
            }
        }
        action
    }

    /// A few calls of one or two shapes, which may have been used before.
    fn repeats(&mut self, communicator: usize, ranks: usize) -> Action {
        let mut shapes = Vec::new();
        for _ in 0..self.rng.usize(1..=2) {
            let earlier = self.shapes.iter().filter(|(used_on, _)| *used_on == communicator);
            let earlier = self.rng.choice(earlier.map(|(_, shape)| shape.clone()).collect::<Vec<_>>());
            let most_bytes = self.pick(&[1 << 20, 2 << 20, 6 << 20]) / ranks;
            let shape = earlier.filter(|_| self.one_in(4)).unwrap_or_else(|| self.shape(ranks, most_bytes));
            self.shapes.push((communicator, shape.clone()));
            shapes.push(shape);
        }
        let calls = self.rng.usize(1..=6);
        self.calls(shapes.into_iter().cycle().take(calls).collect(), ranks)
    }

    /// A shape whose buffers hold at most about `most_bytes`.
    fn shape(&mut self, ranks: usize, most_bytes: usize) -> Shape {
        // All-reduce has the most algorithms and shortcuts, so it comes most often.
        let collective = self.pick(&[&[Collective::AllReduce; 3][..], &Collective::ALL].concat());
        let data_type = self.pick(&DataType::ALL);
        if collective == Collective::Barrier {
            return Shape {
                collective,
                data_type: DataType::U8,
                op: Op::Sum,
                root: 0,
                counts: Counts::Even(0),
            };
        }
        let ops: Vec<Op> = Op::ALL
            .into_iter()
            .filter(|&op| op.supports(data_type) && !(op == Op::Avg && collective.scans()))
            .collect();
        let op = if self.one_in(3) { Op::Sum } else { self.pick(&ops) };
        let (has_blocks, size) = (model::has_blocks(collective), data_type.size());
        let most_bytes = if has_blocks { most_bytes / ranks } else { most_bytes };
        let (is_uneven, is_symmetric) = (has_blocks && self.one_in(3), self.rng.bool());
        let rng = &mut self.rng;
        let row = |rng: &mut Rng| (0..ranks).map(|_| sizes::count(rng, size, ranks, most_bytes)).collect();
        let counts = if is_uneven && collective == Collective::AllToAll {
            let rows: Vec<Vec<usize>> = (0..ranks).map(|_| row(rng)).collect();
            // Only symmetric counts let a rank work in place.
            let mirrored = |from: usize| (0..ranks).map(|to| rows[from.min(to)][from.max(to)]).collect();
            Counts::Pairs(if is_symmetric { (0..ranks).map(mirrored).collect() } else { rows })
        } else if is_uneven {
            Counts::Uneven(row(rng))
        } else {
            let at_change = (rng.u8(..4) == 0)
                .then(|| sizes::count_beside_algorithm_change(rng, collective, size, ranks, most_bytes));
            Counts::Even(at_change.flatten().unwrap_or_else(|| sizes::count(rng, size, ranks, most_bytes)))
        };
        Shape { collective, data_type, op, root: self.rng.usize(..ranks), counts }
    }

    fn calls(&mut self, shapes: Vec<Shape>, ranks: usize) -> Action {
        // The fastest paths run only for a rank that repeats itself without a pause, so half of them do.
        let mut steady = || {
            let choice = Choice { delay: Duration::ZERO, wait: Wait::Alone, ..self.choice() };
            self.rng.bool().then_some(choice)
        };
        let steady: Vec<Option<Choice>> = (0..ranks).map(|_| steady()).collect();
        let call = |shape: Shape| {
            let choice = |rank: usize| {
                let choice = steady[rank].unwrap_or_else(|| self.choice());
                let [before, after] = shape.counts.blocks(rank, ranks);
                Choice { in_place: choice.in_place && before == after, ..choice }
            };
            Call { choices: (0..ranks).map(choice).collect(), data: self.rng.u64(..), shape }
        };
        Action::Collectives(shapes.into_iter().map(call).collect())
    }

    fn choice(&mut self) -> Choice {
        let memory = [Memory::Heap, Memory::Heap, Memory::Shared, Memory::Shared, Memory::Pinned];
        // A waiting peer spins for 20 µs, yields for 1 ms, sleeps, and after 100 ms asks what this rank is doing.
        let microseconds = match self.rng.u32(..3000) {
            0 => 120_000,
            1..=60 => self.rng.u64(1000..3000),
            61..=600 => self.rng.u64(..100),
            _ => 0,
        };
        let later = self.pick(&[0, 1, 2, 3, 5, 12]);
        let waits =
            [Wait::Blocking, Wait::Alone, Wait::After(later), Wait::After(later), Wait::PolledAfter(later)];
        Choice {
            in_place: self.rng.bool(),
            memory: [self.pick(&memory), self.pick(&memory)],
            offset: self.pick(&[0, 0, 1, 3, 7]),
            reuses_memory: !self.one_in(4),
            delay: Duration::from_micros(microseconds),
            wait: self.pick(&waits),
        }
    }

    fn message(&mut self, from: usize, to: usize, tag: u32, bytes: usize, any_source: bool) -> Message {
        let mut choices = [self.choice(), self.choice()];
        // A rank cannot wait for a send to itself before it has posted the receive.
        if from == to {
            choices[0].wait = Wait::After(self.rng.usize(1..4));
            choices[1].wait = self.pick(&[Wait::Blocking, Wait::After(0), Wait::PolledAfter(2)]);
        }
        Message { from, to, tag, bytes, any_source, data: self.rng.u64(..), choices }
    }

    fn post(&mut self, messages: Vec<Message>, ranks: usize) -> Action {
        let posting = |_| {
            let order = self.rng.u64(..);
            self.pick(&[Posting::InOrder, Posting::InOrder, Posting::Group(order), Posting::Started(order)])
        };
        Action::Messages(messages, (0..ranks).map(posting).collect())
    }

    /// There are few tags, so that messages which must keep their order are common.
    fn messages(&mut self, ranks: usize) -> Action {
        let count = self.rng.usize(1..=12);
        let message = |_| {
            let from = self.rng.usize(..ranks);
            let to = if self.rng.bool() { (from + 1) % ranks } else { self.rng.usize(..ranks) };
            let (tag, most_bytes) =
                (self.pick(&[0, 1, u32::MAX]), self.pick(&[64 << 10, 512 << 10, 3 << 20]));
            let bytes = sizes::count(&mut self.rng, 1, 1, most_bytes);
            self.message(from, to, tag, bytes, false)
        };
        let messages = (0..count).map(message).collect();
        self.post(messages, ranks)
    }

    /// The tag is this step's alone, so that its receives cannot take another step's messages.
    fn messages_from_any_source(&mut self, ranks: usize) -> Action {
        let (to, tag) = (self.rng.usize(..ranks), 2 + self.program.steps.len() as u32);
        let bytes = sizes::count(&mut self.rng, 1, 1, 300 << 10);
        let mut senders: Vec<usize> = (0..ranks).filter(|&rank| rank != to).collect();
        self.rng.shuffle(&mut senders);
        senders.truncate(self.rng.usize(1..ranks));
        let messages = senders.into_iter().map(|from| self.message(from, to, tag, bytes, true)).collect();
        self.post(messages, ranks)
    }

    fn split(&mut self, parent: usize) -> Action {
        let (members, first) = (self.program.communicators[parent].clone(), self.program.communicators.len());
        let colors = first..first + self.rng.usize(1..=2);
        let wish = |_| (self.rng.i64(-2..3), (!self.one_in(8)).then(|| self.rng.usize(colors.clone())));
        let wishes: Vec<_> = members.iter().map(wish).collect();
        for color in colors {
            let child: Vec<usize> =
                model::split(&wishes, color).into_iter().map(|rank| members[rank]).collect();
            self.open.extend((!child.is_empty()).then_some(color));
            self.program.communicators.push(child);
        }
        Action::Split(wishes)
    }
}
