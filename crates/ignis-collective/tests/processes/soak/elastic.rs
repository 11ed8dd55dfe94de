//! A job of five processes that is struck again and again, and each time shrinks and takes replacements.
//! Between those faults come resets, black holes and flaps, which must fail no call.

use std::sync::mpsc::{Receiver, channel};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ignis::{Communicator, ErrorKind, Op, Result};

use super::{Counts, SIZE, interrupt, on_each_setup, outlives_resets, setting};
use crate::job::{Job, Rank, TIME_LIMIT, as_rank, listen, say};
use crate::linux::signal;
use crate::namespaces::Network;

#[test]
#[ignore = "needs root"]
fn a_job_outlives_kills_stops_and_partitions() {
    as_rank(|_| work());
    on_each_setup(|job, hosts, rng, faults| {
        let mut soak = Soak::start(job, hosts, rng);
        (0..faults).for_each(|_| soak.strike());
        soak.finish()
    });
}

struct Soak {
    /// Each with its host, in the order of their ranks.
    ranks: Vec<(usize, Rank)>,
    network: Network,
    job: Job,
    rng: Rng,
    counts: Counts,
}

impl Soak {
    fn start(job: Job, hosts: [usize; SIZE], rng: Rng) -> Self {
        let network = Network::ipv4(hosts[SIZE - 1] + 1);
        let mut soak = Self { ranks: Vec::new(), network, job, rng, counts: Counts::new() };
        soak.add(hosts[0]).tell("found");
        soak.replenish(hosts[1..].to_vec());
        soak
    }

    fn add(&mut self, host: usize) -> &mut Rank {
        self.ranks.push((host, self.network.on(host, &self.job, "").start(self.ranks.len())));
        &mut self.ranks.last_mut().unwrap().1
    }

    /// Waits until just the ranks that are listed are left, and adds one on each of `hosts`.
    fn replenish(&mut self, hosts: Vec<usize>) {
        self.ranks.iter_mut().for_each(|(_, rank)| rank.tell("grow"));
        for (number, (_, rank)) in self.ranks.iter().enumerate() {
            assert_eq!(rank.line(), format!("rank {number} of {}", self.ranks.len()));
        }
        let id = self.ranks[0].1.line();
        hosts.into_iter().for_each(|host| self.add(host).tell(&id));
        self.ranks.iter().for_each(|(_, rank)| rank.says(&["running"]));
    }

    fn take_any(&mut self) -> (usize, Rank) {
        self.ranks.remove(self.rng.usize(..self.ranks.len()))
    }

    fn strike(&mut self) {
        sleep(Duration::from_micros(self.rng.u64(..30_000)));
        let spans_hosts = self.ranks.iter().any(|(host, _)| *host != 0);
        if spans_hosts {
            self.disturb();
        }
        let kind = match self.rng.u8(..if spans_hosts { 8 } else { 6 }) {
            0..3 => self.kill(1),
            3 => self.kill(2),
            4 | 5 => self.stop(),
            _ => self.cut(),
        };
        *self.counts.entry(kind).or_default() += 1;
    }

    /// Brings one fault that is too short to cost a rank.
    fn disturb(&mut self) {
        let host = self.ranks[self.rng.usize(..SIZE)].0;
        let faults = ["black hole", "flap", "reset", "reset"];
        let fault = faults[self.rng.usize(..if outlives_resets(&self.job) { 4 } else { 2 })];
        if fault == "reset" {
            assert!(self.network.reset(host, "") > 0, "`ss -K` reset nothing");
        } else {
            interrupt(&self.network, host, fault, &mut self.rng);
        }
        self.ranks.iter_mut().for_each(|(_, rank)| rank.tell("errors"));
        for (_, rank) in &mut self.ranks {
            assert_eq!(rank.line_or_fate(), "[]", "after a {fault} on host {host}");
        }
        *self.counts.entry(fault).or_default() += 1;
    }

    /// A second kill is likely to land within the shrink.
    fn kill(&mut self, victims: usize) -> &'static str {
        let mut hosts = Vec::new();
        for _ in 0..victims {
            sleep(Duration::from_micros(self.rng.u64(..10_000)));
            hosts.push(self.take_any().0);
        }
        self.replenish(hosts);
        if victims == 1 { "kills" } else { "double kills" }
    }

    /// The victim wakes when the others have long dropped the communicator that it knows.
    fn stop(&mut self) -> &'static str {
        let (host, victim) = self.take_any();
        signal(&victim, libc::SIGSTOP);
        self.replenish(vec![host]);
        signal(&victim, libc::SIGCONT);
        self.see_off(victim, "NoMajority");
        "stops"
    }

    fn cut(&mut self) -> &'static str {
        let mut hosts: Vec<usize> = (0..2).map(|_| self.ranks[self.rng.usize(..SIZE)].0).collect();
        hosts.dedup();
        if self.ranks.iter().filter(|(host, _)| hosts.contains(host)).count() > SIZE / 2 {
            hosts.pop();
        }
        self.network.cut_off(&hosts);
        let minority: Vec<_> = self.ranks.extract_if(.., |(host, _)| hosts.contains(host)).collect();
        self.ranks.iter_mut().for_each(|(_, rank)| rank.tell("report"));
        self.ranks.iter().for_each(|(_, rank)| rank.says(&["rank", &format!("of {}", self.ranks.len())]));
        let vacant = minority.iter().map(|(host, _)| *host).collect();
        minority.into_iter().for_each(|(_, rank)| self.see_off(rank, "NoMajority"));
        self.network.heal();
        self.replenish(vacant);
        "partitions"
    }

    fn see_off(&mut self, mut rank: Rank, last_word: &str) {
        let line = rank.line_or_fate();
        let calls = line.strip_prefix("nothing left after ").unwrap_or_else(|| panic!("{line}"));
        *self.counts.entry("checked calls of ranks that ended").or_default() += calls.parse::<u64>().unwrap();
        *self.counts.entry("ranks checked for leaks").or_default() += 1;
        rank.says(&[last_word]);
        // Waiting would close its input, which it takes as an order to exit with 1.
        let _input = rank.child.stdin.take();
        assert!(rank.child.wait().unwrap().success());
    }

    fn finish(mut self) -> Counts {
        self.ranks.iter_mut().for_each(|(_, rank)| rank.tell("finish"));
        std::mem::take(&mut self.ranks).into_iter().for_each(|(_, rank)| self.see_off(rank, "ok"));
        assert_eq!(self.network.processes(), "", "processes were left behind");
        self.counts
    }
}

/// Descriptors, threads, shared mappings, and bytes of heap.
fn holdings() -> ([usize; 3], usize) {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    // SAFETY: it only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    ([count("/proc/self/fd"), count("/proc/self/task"), mappings], heap.uordblks + heap.hblkhd)
}

fn work() -> Result<()> {
    /// What the allocator keeps for each thread, and Ignis for the process.
    const HEAP_SLACK: usize = 512 << 10;
    let (sender, orders) = channel();
    std::thread::spawn(move || while sender.send(listen()).is_ok() {});
    let (before, mut calls) = (holdings(), 0);
    let outcome = take_part(&orders, &mut calls);
    let (ended, is_clean) =
        (Instant::now(), |now: ([usize; 3], usize)| now.0 == before.0 && now.1 < before.1 + HEAP_SLACK);
    while !is_clean(holdings()) {
        assert!(ended.elapsed() < TIME_LIMIT / 4, "held {before:?} before, and {:?} after", holdings());
        sleep(Duration::from_millis(10));
    }
    say(format!("nothing left after {calls}"));
    outcome
}

fn take_part(orders: &Receiver<String>, calls: &mut u64) -> Result<()> {
    let mut comm = match orders.recv().unwrap().as_str() {
        "found" => Communicator::join(&ignis::UniqueId::new()?, 0, 1)?,
        id => {
            let comm = Communicator::join(&id.parse()?, setting("RANK", 0) as usize, SIZE)?;
            say("running");
            comm
        }
    };
    // The errors are those since the last order.
    let (mut order, mut round, mut errors) = (None, 0, Vec::new());
    loop {
        order = order.or_else(|| orders.try_recv().ok());
        match checked_call(&mut comm, round, order.is_some()) {
            Ok(false) => (round, *calls) = (round + 1, *calls + 1),
            Ok(true) => {
                let order = order.take().unwrap();
                if order == "finish" {
                    return comm.close();
                }
                let errors = std::mem::take(&mut errors);
                match &*order {
                    "errors" => say(format!("{errors:?}")),
                    _ => say(format!("rank {} of {}", comm.rank(), comm.size())),
                }
                if order == "grow" {
                    let id = (comm.rank() == 0).then(ignis::UniqueId::new).transpose()?;
                    id.iter().for_each(say);
                    (comm, round) = (comm.grow(id.as_ref(), SIZE)?, 0);
                    say("running");
                }
            }
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::RankLost | ErrorKind::Aborted | ErrorKind::Connection
                ) =>
            {
                eprintln!("{error:?}");
                errors.push(error.to_string());
                (comm, round) = (comm.shrink()?.communicator, 0);
            }
            Err(error) => return Err(error),
        }
        sleep(Duration::from_millis(1));
    }
}

/// Returns whether every rank has an order.
fn checked_call(comm: &mut Communicator, round: usize, has_order: bool) -> Result<bool> {
    let (count, size) = ([2, 3000, 100_000, 40][round % 4], comm.size());
    let filled = |value: usize, last: usize| [vec![value as u32; count - 1], vec![last as u32]].concat();
    let own = filled(round + (1 << comm.rank()), has_order.into());
    let (input, mut output) = (own.clone(), vec![0; count]);
    let outcome = comm.all_reduce((&input, &mut output), Op::Sum);
    assert!(input == own, "the input was changed");
    outcome?;
    let with_orders = output[count - 1] as usize;
    assert!(
        with_orders <= size && output == filled(size * round + (1 << size) - 1, with_orders),
        "wrong sum"
    );
    Ok(with_orders == size)
}
