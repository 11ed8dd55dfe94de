use std::io::IoSlice;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::harness::{Pipe, PipeEnd, stream};
use super::rate::Rate;
use super::{Multipath, PathMessage};
use crate::base::lock;
use crate::transport::stream::{Stream, as_uninit};
use crate::transport::testing::soon;

const LIMIT: u64 = 300_000;

/// Both ends of a stream. Each writes `data`, and checks what it reads against it.
struct Network {
    ends: [(Multipath, Arc<Mutex<Vec<PathMessage>>>); 2],
    /// For each path, the pipe that each end writes to.
    paths: Vec<[Arc<Mutex<Pipe>>; 2]>,
    added: u64,
    data: Vec<u8>,
    peer: Arc<()>,
}

impl Network {
    fn new(bytes: usize) -> Self {
        let (peer, mut data) = (Arc::default(), vec![0; bytes]);
        fastrand::Rng::with_seed(1).fill(&mut data);
        Self { ends: [stream(LIMIT, &peer), stream(LIMIT, &peer)], paths: Vec::new(), added: 0, data, peer }
    }

    fn add_path(&mut self, capacity: usize) {
        let pipes = [(); 2].map(|()| Arc::new(Mutex::new(Pipe { capacity, ..Pipe::default() })));
        self.added += 1;
        for end in 0..2 {
            let (outgoing, incoming) = (Arc::clone(&pipes[end]), Arc::clone(&pipes[1 - end]));
            self.ends[end].0.add_stream(self.added, Box::new(PipeEnd { incoming, outgoing }));
        }
        self.paths.push(pipes);
    }

    fn reset(&mut self, path: usize) {
        self.paths.swap_remove(path).iter().for_each(|pipe| lock(pipe).is_broken = true);
    }

    /// Lets up to so many more of an end's bytes arrive.
    fn carry(&self, path: usize, end: usize, bytes: usize) {
        let mut pipe = lock(&self.paths[path][end]);
        pipe.arrived = pipe.bytes.len().min(pipe.arrived.saturating_add(bytes));
    }

    fn write(&mut self, end: usize, most: usize) {
        let stream = &mut self.ends[end].0;
        let rest = &self.data[stream.sent as usize..];
        let (first, second) = rest[..most.min(rest.len())].split_at(most.min(rest.len()) / 3);
        stream.write(&[IoSlice::new(first), IoSlice::new(second)]).unwrap();
        stream.flush().unwrap();
    }

    fn read(&mut self, end: usize, most: usize) {
        let (stream, mut bytes) = (&mut self.ends[end].0, vec![0; most]);
        let start = stream.received as usize;
        // SAFETY: a stream writes only initialised bytes.
        let got = stream.read(unsafe { as_uninit(&mut bytes) }).unwrap();
        assert!(bytes[..got] == self.data[start..start + got]);
        assert_eq!(stream.received as usize, start + got);
    }

    /// Does what an end's endpoint thread would.
    fn serve(&mut self, end: usize) {
        let messages = std::mem::take(&mut *lock(&self.ends[1 - end].1));
        messages.into_iter().for_each(|message| self.ends[end].0.hear(message));
        self.ends[end].0.poll();
    }

    fn has_all(&self, end: usize) -> bool {
        self.ends[end].0.received as usize == self.data.len()
    }
}

#[test]
fn every_byte_arrives_once_and_in_order_while_paths_come_and_go() {
    for seed in 0..60 {
        let (mut random, mut network) = (fastrand::Rng::with_seed(seed), Network::new(1_500_000));
        for step in 0.. {
            assert!(step < 200_000, "seed {seed} has stalled");
            let (end, paths) = (random.usize(..2), network.paths.len());
            let bytes = random.usize(1..[30, 3000, 200_000][step % 3]);
            match random.u8(..60) {
                0..3 if paths < 1 + seed as usize % 4 => {
                    network.add_path([100, 20_000, 400_000][random.usize(..3)])
                }
                3 if paths > 0 => network.reset(random.usize(..paths)),
                4..25 if paths > 0 => network.carry(random.usize(..paths), end, bytes),
                25..40 => network.write(end, bytes),
                40..55 => network.read(end, bytes),
                _ => network.serve(end),
            }
            let [kept, set_aside] = network.ends[end].0.held();
            assert!(kept <= LIMIT && set_aside <= LIMIT, "seed {seed}: {kept} and {set_aside} bytes");
            if network.has_all(0) && network.has_all(1) {
                break;
            }
        }
    }
}

#[test]
fn resets_do_not_make_memory_grow_while_nobody_reads() {
    let mut network = Network::new(1_000_000);
    for round in 0..50 {
        network.add_path(1 << 20);
        (0..8).for_each(|_| network.write(0, 70_000 + round));
        network.carry(0, 0, 250_000 + 1000 * round);
        network.reset(0);
        [0, 1, 0].into_iter().for_each(|end| network.serve(end));
    }
    assert_eq!(network.ends[0].0.held(), [LIMIT, 0]);
    assert!(network.ends[1].0.held()[1] <= LIMIT);
}

#[test]
fn a_path_that_delivers_nothing_is_dropped_but_not_one_whose_reader_is_late() {
    let mut network = Network::new(1000);
    network.add_path(1 << 20);
    network.write(0, 1000);
    network.add_path(1 << 20);
    // The other direction's bytes arrive, but are not read.
    network.ends[1].0.preferred = 2;
    network.write(1, 1000);
    network.carry(1, 1, usize::MAX);
    soon(|| {
        std::thread::sleep(Duration::from_millis(5));
        [0, 1].into_iter().for_each(|end| network.serve(end));
        network.carry(1, 0, usize::MAX);
        network.read(1, 1000);
        network.has_all(1).then_some(())
    });
    assert!(network.ends.iter().all(|(stream, _)| stream.paths.iter().map(|path| path.id).eq([2])));
    network.read(0, 1000);
    assert!(network.has_all(0));
}

#[test]
fn what_has_arrived_outlives_its_path_and_the_peer() {
    let mut network = Network::new(50_000);
    network.add_path(1 << 20);
    network.write(0, 50_000);
    network.carry(0, 0, usize::MAX);
    network.reset(0);
    // The failure shows in a write first.
    network.write(1, 10);
    network.peer = Arc::default();
    network.read(1, 60_000);
    assert!(network.has_all(1));
    assert!(network.ends[1].0.read(&mut [std::mem::MaybeUninit::uninit()]).is_err());
}

#[test]
fn bytes_that_are_gone_for_good_give_an_error() {
    let mut network = Network::new(1000);
    network.add_path(1 << 20);
    network.write(0, 1000);
    (network.ends[0].0.paths[0].safe_until, network.ends[1].0.paths[0].shares_kernel) = (500, true);
    network.reset(0);
    network.read(0, 1);
    network.serve(1);
    let error = network.ends[1].0.read(&mut [std::mem::MaybeUninit::uninit()]).unwrap_err();
    assert!(error.to_string().contains("discarded"), "{error}");
}

#[test]
fn each_path_gets_a_share_in_proportion_to_its_rate() {
    let mut network = Network::new(LIMIT as usize * 40);
    for (index, rate) in [300e6, 100e6, 1e6].into_iter().enumerate() {
        network.add_path(1 << 30);
        network.ends[0].0.paths[index].rate = Rate::guess(rate);
    }
    let stream = &mut network.ends[0].0;
    // With no sample, the rates and the queues stay as they are.
    (stream.limit, stream.sampled) = (u64::MAX, stream.sampled + Duration::from_secs(3600));
    (0..80).for_each(|_| network.write(0, 100_000));
    let segments = network.ends[0].0.paths.iter().map(|path| path.unacknowledged.len());
    assert_eq!(Vec::from_iter(segments), [60, 20, 0]);
}

#[test]
fn a_rate_follows_a_busy_path_down_but_an_idle_one_only_up() {
    let (mut rate, step) = (Rate::guess(100e6), Duration::from_millis(10));
    (0..50).for_each(|_| rate.record(1000, step, false));
    assert_eq!(rate.get().round(), 100e6);
    (0..100).for_each(|_| rate.record(100_000, step, true));
    assert!((10e6..10.1e6).contains(&rate.get()));
    rate.rest(Duration::from_secs(1), 100e6);
    assert!((20e6..20.2e6).contains(&rate.get()));
}
