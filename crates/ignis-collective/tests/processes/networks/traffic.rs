//! Ranks that run rounds of collectives and sends until they are told to stop, and check every bit.

use std::sync::mpsc::channel;
use std::thread::sleep;
use std::time::Duration;

use ignis::{Communicator, Op, Result};

use crate::job::{Rank, as_rank, links, listen, say};

/// Every kibibyte of a message holds these bytes, so that they can be looked for on the wire.
pub const MARK: &str = "sent-as-it-stood";
const COUNTS: [usize; 4] = [1, 700, 20_011, 300_007];
/// Each call takes its data from another of this many offsets, so that no stale bytes pass for new ones.
const OFFSETS: usize = 4093;

/// Random words, the same on all ranks, from which calls take their data without computing any.
pub struct Traffic {
    words: Vec<u32>,
    own_terms: Vec<u32>,
    sums: Vec<u32>,
    calls: usize,
}

impl Traffic {
    pub fn new(comm: &Communicator) -> Self {
        let mut words = vec![0u32; COUNTS[3] + OFFSETS];
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
        blake3::Hasher::new().finalize_xof().fill(bytes);
        bytes.chunks_exact_mut(1024).for_each(|chunk| chunk[..MARK.len()].copy_from_slice(MARK.as_bytes()));
        let times = |factor: usize| words.iter().map(|word| word.wrapping_mul(factor as u32)).collect();
        let (own_terms, sums) = (times(comm.rank() + 1), times((1..=comm.size()).sum()));
        Self { words, own_terms, sums, calls: 0 }
    }

    pub fn round(&mut self, comm: &mut Communicator) -> Result<()> {
        COUNTS.into_iter().try_for_each(|count| self.exchange(comm, count))
    }

    /// An all-reduce, a message to the next rank, and a broadcast, each of `count` words.
    pub fn exchange(&mut self, comm: &mut Communicator, count: usize) -> Result<()> {
        self.calls += 1;
        let (rank, size, calls) = (comm.rank(), comm.size(), self.calls);
        let part = |salt: usize| (calls * 61 + salt) % OFFSETS..(calls * 61 + salt) % OFFSETS + count;
        let mut output = vec![0; count];
        comm.all_reduce((&self.own_terms[part(0)], &mut output), Op::Sum)?;
        assert!(output == self.sums[part(0)], "wrong sum of {count}");
        let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
        comm.group().send(&self.words[part(rank + 1)], to, 0).receive(&mut output, from, 0).run()?;
        assert!(output == self.words[part(from + 1)], "wrong message of {count}");
        comm.broadcast((&self.words[part(0)], &mut output), calls / COUNTS.len() % size)?;
        assert!(output == self.words[part(0)], "wrong broadcast of {count}");
        Ok(())
    }
}

/// In a rank's process, runs rounds. After an error it says that error, shrinks, and says how many ranks are left.
pub fn as_busy_rank() {
    as_rank(|_| {
        let mut comm = Communicator::from_env()?;
        let Err(error) = follow_orders(&mut comm) else { return comm.close() };
        say(format!("{error:?} {:?}", error.ranks()));
        let mut survivors = comm.shrink()?.communicator;
        Traffic::new(&survivors).round(&mut survivors)?;
        say(format!("{} left", survivors.size()));
        survivors.close()
    });
}

/// An order is carried out after a whole round that every rank began with an order.
fn follow_orders(comm: &mut Communicator) -> Result<()> {
    let (sender, orders) = channel();
    std::thread::spawn(move || while sender.send(listen()).is_ok() {});
    let (mut traffic, mut order) = (Traffic::new(comm), None);
    loop {
        order = order.or_else(|| orders.try_recv().ok());
        let mut all_have_one = [u8::from(order.is_some())];
        traffic.round(comm)?;
        comm.all_reduce(&mut all_have_one, Op::Min)?;
        match order.take_if(|_| all_have_one == [1]).as_deref() {
            None => sleep(Duration::from_millis(50)),
            Some("close") => return Ok(()),
            Some(order) => {
                say(format!("running {}", links(comm)));
                if order == "rest" {
                    orders.recv().unwrap();
                }
            }
        }
    }
}

/// Gives each rank its order, and asserts that every answer begins with `expected`.
#[track_caller]
pub fn order(ranks: &mut [Rank], order_of: impl Fn(usize) -> &'static str, expected: &str) {
    ranks.iter_mut().enumerate().for_each(|(number, rank)| rank.tell(order_of(number)));
    let lines: Vec<String> = ranks.iter_mut().map(Rank::line_or_fate).collect();
    assert!(lines.iter().all(|line| line.starts_with(expected)), "expected {expected:?}, got {lines:#?}");
}

/// Waits until the ranks have begun and ended another round.
#[track_caller]
pub fn advance(ranks: &mut [Rank]) {
    order(ranks, |_| "report", "running");
}

/// Has the ranks run a last round, and close.
#[track_caller]
pub fn finish(ranks: &mut [Rank]) {
    order(ranks, |_| "close", "ok");
}
