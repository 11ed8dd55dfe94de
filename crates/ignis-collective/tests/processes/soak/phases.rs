//! Short jobs that join, split, grow, send and close. Each is struck once, at a random moment of one of those phases.
//!
//! Every survivor must end with right results, or with an error that names the victim and nobody else. Those that
//! still have a communicator must then be able to shrink it together. Packet loss, a reset, a short black hole and
//! a flap must fail nothing.

use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::{Arc, Barrier};
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use ignis::{Communicator, ErrorKind, Op, Result, ShrinkOptions, UniqueId};

use super::{Counts, SIZE, interrupt, on_each_setup, outlives_resets, setting};
use crate::forming::await_arrival;
use crate::job::{Job, Rank, as_rank, check_sum, listen, say};
use crate::namespaces::Network;
use crate::networks::loopback::own_connections;

/// The rank that the job grows by. Rank 0 makes both ids.
const NEWCOMER: usize = SIZE - 1;
const PHASES: [&str; 4] = ["join", "split", "grow", "close"];
const OUTAGES: [&str; 2] = ["black hole", "flap"];
/// Each limit, with what an error must call it.
const LIMITS: [(&str, &str); 3] =
    [("descriptors", "ulimit -n"), ("address space", "ulimit -v"), ("threads", "ulimit -u")];

#[test]
#[ignore = "needs root"]
fn a_fault_in_any_phase_is_blamed_on_its_victim() {
    as_rank(work);
    on_each_setup(|job, hosts, mut rng, faults| {
        let (network, mut counts, mut struck) = (Network::ipv4(hosts[NEWCOMER] + 1), Counts::new(), 0);
        while struck < faults {
            let strike = Strike::choose(&mut rng, hosts, outlives_resets(&job));
            // A victim that has ended its work before the fault comes does not count.
            if strike.run(&job, &network, hosts) {
                struck += 1;
                let names =
                    [strike.fault, strike.phase].into_iter().chain(strike.is_lossy.then_some("lossy"));
                names.for_each(|name| *counts.entry(name).or_default() += 1);
            }
        }
        assert_eq!(network.processes(), "", "processes were left behind");
        counts
    });
}

#[derive(Debug)]
struct Strike {
    fault: &'static str,
    phase: &'static str,
    victim: usize,
    /// In microseconds, from the start of the phase.
    delay: u64,
    /// Whether the network drops one packet in twenty.
    is_lossy: bool,
    seed: u64,
}

impl Strike {
    fn choose(rng: &mut Rng, hosts: [usize; SIZE], outlives_resets: bool) -> Self {
        let phase = rng.usize(..PHASES.len());
        let victim = rng.usize(..if phase < 2 { NEWCOMER } else { SIZE });
        let is_alone = hosts.iter().filter(|&&host| host == hosts[victim]).count() == 1;
        let spans_hosts = hosts[NEWCOMER] > 0;
        let fault = match rng.u8(..21) {
            0 | 1 => "stop",
            2 if is_alone => "power cut",
            3..6 if spans_hosts => "loss alone",
            6..11 => LIMITS[rng.usize(..LIMITS.len())].0,
            16..19 if spans_hosts && outlives_resets => "reset",
            19 | 20 if spans_hosts => OUTAGES[rng.usize(..OUTAGES.len())],
            _ => "kill",
        };
        let is_lossy = fault == "loss alone" || fault == "kill" && spans_hosts && rng.u8(..4) == 0;
        let longest = 100 << rng.u32(..if is_lossy { 14 } else { 10 });
        Self { fault, phase: PHASES[phase], victim, delay: rng.u64(..longest), is_lossy, seed: rng.u64(..) }
    }

    /// Whether every rank must get to the end.
    fn is_harmless(&self) -> bool {
        ["loss alone", "reset"].contains(&self.fault) || OUTAGES.contains(&self.fault)
    }

    /// Returns whether the fault came in time.
    fn run(&self, job: &Job, network: &Network, hosts: [usize; SIZE]) -> bool {
        let mut job = job.with("PHASE", self.phase).with("VICTIM", self.victim).with("FAULT", self.fault);
        job = job.with("DELAY", self.delay).with("SEED", self.seed);
        let switch = hosts[NEWCOMER] + 1;
        if self.is_lossy {
            // TCP waits twice as long after each loss, so a few in a row are a silence of seconds.
            job = job.with("IGNIS_PEER_TIMEOUT", 60);
            let chain =
                "type filter hook forward priority 0; meta l4proto tcp numgen random mod 20 == 0 drop;";
            network.shell(switch, &format!("nft 'add table bridge loss {{ chain forward {{ {chain} }}; }}'"));
        }
        let mut ranks: Vec<Rank> =
            (0..SIZE).map(|rank| network.on(hosts[rank], &job, "").start(rank)).collect();
        let ids = ranks[0].line();
        ranks[1..].iter_mut().for_each(|rank| rank.tell(&ids));
        for rank in &mut ranks {
            assert_eq!(rank.line_or_fate(), "ready", "{self:?}");
        }
        let has_struck = std::thread::scope(|scope| {
            // The victim could end in the middle of an outage, so this process makes it.
            if OUTAGES.contains(&self.fault) {
                scope.spawn(|| {
                    sleep(Duration::from_micros(self.delay));
                    interrupt(network, hosts[self.victim], self.fault, &mut Rng::with_seed(self.seed));
                });
            }
            ranks.iter_mut().for_each(|rank| rank.tell("go"));
            self.judge(ranks)
        });
        if self.is_lossy {
            network.shell(switch, "nft delete table bridge loss");
        } else if self.fault == "power cut" {
            network.shell(hosts[self.victim], "ip link set eth0 up");
            network.forget_neighbours();
        }
        has_struck
    }

    fn judge(&self, ranks: Vec<Rank>) -> bool {
        let limit = LIMITS.iter().find(|limit| limit.0 == self.fault).map(|limit| limit.1);
        let victim_lives = limit.is_some() || self.is_harmless();
        let (mut ended, mut silent, mut has_grown) = (Vec::new(), Vec::new(), false);
        for (number, mut rank) in ranks.into_iter().enumerate() {
            // Nobody can tell a newcomer of a job that fails before it calls grow.
            if number == self.victim && !victim_lives || number == NEWCOMER && !has_grown {
                silent.push(rank);
                continue;
            }
            let line = rank.line_or_fate();
            has_grown |= !line.starts_with("join") && !line.starts_with("split");
            ended.push((number, line, rank));
        }
        let report: Vec<_> = ended.iter().map(|(number, line, _)| format!("rank {number}: {line}")).collect();
        for (number, line, _) in &ended {
            assert!(self.allows(*number, line, limit), "rank {number} is wrong after {self:?}: {report:#?}");
        }
        let has_failed = ended.iter().any(|(_, line, _)| line != "done");
        drop(silent);
        ended.retain(|(number, line, _)| *number != self.victim && line.contains("can shrink"));
        ended.iter_mut().for_each(|(.., rank)| rank.tell("shrink"));
        let expected = format!("{} left", ended.len());
        for (number, _, rank) in &mut ended {
            assert_eq!(rank.line_or_fate(), expected, "rank {number} after {self:?}: {report:#?}");
        }
        has_failed || victim_lives
    }

    /// Whether a rank may end with this line.
    fn allows(&self, rank: usize, line: &str, limit: Option<&str>) -> bool {
        let is = |kind: &str, ranks: &[usize]| line.contains(&format!(" failed: {kind} {ranks:?} "));
        let victim = &[self.victim];
        match limit {
            _ if line == "done" => true,
            _ if self.is_harmless() => false,
            Some(_) if line.starts_with("split failed: Aborted") => true,
            Some(limit) => {
                // A rendezvous gives its process where it does not know its rank.
                let may_lack_rank =
                    rank == self.victim || self.victim == 0 && line.contains("at the rendezvous");
                (is("System", victim) || may_lack_rank && is("System", &[])) && line.contains(limit)
            }
            // A host that vanishes before a first connection looks like a firewall.
            None if self.fault == "power cut" && is("Connection", victim) => true,
            // A rank that has not yet reached the rendezvous cannot know whose it was.
            None if self.victim == 0
                && ["rendezvous", "maker of the unique id"].iter().any(|words| line.contains(words))
                && (is("Connection", &[]) || is("RankLost", &[])) =>
            {
                true
            }
            // The victim need not be in the group whose split it spoilt.
            None if line.contains("earlier failure") && is("RankLost", &[]) => {
                line.contains(&format!("[rank {}:", self.victim))
            }
            None => is("RankLost", victim),
        }
    }
}

/// Says that this process is ready, and waits to be let go. The victim then starts the wait for its fault.
#[derive(Clone)]
struct Gate(Option<Arc<Barrier>>);

impl Gate {
    fn new(rank: usize) -> Self {
        let start = (rank as u64 == setting("VICTIM", 0)).then(|| Arc::new(Barrier::new(2)));
        if let Some(start) = start.clone() {
            std::thread::spawn(move || {
                start.wait();
                sleep(Duration::from_micros(setting("DELAY", 0)));
                strike_this_process(&std::env::var("FAULT").unwrap());
            });
        }
        Self(start)
    }

    fn pass(&self) {
        say("ready");
        listen();
        self.0.iter().for_each(|start| _ = start.wait());
    }

    /// Passes on another thread, once this one waits at the rendezvous with all ranks that are not `absent`.
    fn pass_while_joining(&self, absent: Vec<usize>) -> std::thread::JoinHandle<()> {
        let gate = self.clone();
        std::thread::spawn(move || {
            await_arrival(|awaited| !awaited.is_empty() && awaited.iter().all(|rank| absent.contains(rank)));
            gate.pass();
        })
    }
}

fn strike_this_process(fault: &str) {
    let mut rng = Rng::with_seed(setting("SEED", 0));
    let set_limit = |resource, value| {
        let limit = libc::rlimit { rlim_cur: value, rlim_max: value };
        // SAFETY: the structure lives through the call, which only reads it.
        assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
    };
    match fault {
        "loss alone" | "black hole" | "flap" => {}
        "reset" => own_connections().for_each(|socket| {
            // Connecting to no address resets a connection, and is prompter than starting `ss -K`.
            let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
            // SAFETY: the pointer and the size describe `nowhere`.
            unsafe { libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) };
        }),
        "descriptors" => set_limit(
            libc::RLIMIT_NOFILE,
            std::fs::read_dir("/proc/self/fd").unwrap().count() as u64 + rng.u64(..6),
        ),
        "address space" => {
            let pages: u64 = std::fs::read_to_string("/proc/self/statm")
                .unwrap()
                .split(' ')
                .next()
                .unwrap()
                .parse()
                .unwrap();
            set_limit(libc::RLIMIT_AS, pages * 4096 + rng.u64(4 << 20..16 << 20));
        }
        "threads" => {
            set_limit(libc::RLIMIT_NPROC, 1);
            // SAFETY: it takes no pointer. Root has no limit on threads.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
        }
        _ => {
            if fault == "power cut" {
                assert!(Command::new("ip").args(["link", "set", "eth0", "down"]).status().unwrap().success());
            }
            // SAFETY: it takes no pointer.
            unsafe {
                libc::kill(libc::getpid(), if fault == "stop" { libc::SIGSTOP } else { libc::SIGKILL })
            };
        }
    }
}

struct Worker {
    rank: usize,
    gate: Gate,
    phase: &'static str,
    /// The latest communicator of the whole job, until it is closed.
    comm: Option<Communicator>,
    /// Others are kept too. Dropping one after an error would make this rank a second loss.
    kept: Vec<Communicator>,
    side_thread: Option<std::thread::JoinHandle<()>>,
}

fn work(rank: usize) -> Result<()> {
    let ids = if rank == 0 { format!("{} {}", UniqueId::new()?, UniqueId::new()?) } else { listen() };
    if rank == 0 {
        say(&ids);
    }
    let ids = ids.split(' ').map(str::parse).collect::<Result<Vec<UniqueId>>>()?;
    let mut worker =
        Worker { rank, gate: Gate::new(rank), phase: "", comm: None, kept: Vec::new(), side_thread: None };
    let outcome = worker.run(&ids[0], &ids[1]);
    worker.side_thread.take().into_iter().for_each(|thread| thread.join().unwrap());
    // A limit that is met in a part fails only that part, so the other ranks would wait for this one.
    if worker.phase == "split" && outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::System) {
        worker.comm.iter().for_each(|comm| comm.abort_handle().abort());
    }
    match outcome {
        Ok(()) => say("done"),
        Err(error) => {
            let next = if worker.comm.is_some() { "can shrink" } else { "has no communicator" };
            say(format!(
                "{} failed: {:?} {:?} {error}; {next}",
                worker.phase,
                error.kind(),
                error.global_ranks()
            ));
        }
    }
    listen();
    let options = ShrinkOptions::default().allow_minority(true);
    let mut survivors = worker.comm.take().unwrap().shrink_with(options)?.communicator;
    check_sum(&mut survivors, 1000)?;
    say(format!("{} left", survivors.size()));
    survivors.close()
}

impl Worker {
    fn enter(&mut self, phase: &'static str) {
        self.phase = phase;
        let (struck, victim) = (std::env::var("PHASE").unwrap(), setting("VICTIM", 0) as usize);
        // One rank is held back, so that the victim is at the rendezvous when its time begins to run.
        let late = if victim == 1 { 2 } else { 1 };
        match (phase, self.rank) {
            ("grow", NEWCOMER) if struck != "close" => {
                self.side_thread = Some(self.gate.pass_while_joining((0..NEWCOMER).collect()))
            }
            _ if phase != struck => {}
            ("join", rank) if rank != late => {
                self.side_thread = Some(self.gate.pass_while_joining(vec![late]))
            }
            _ => self.gate.pass(),
        }
    }

    fn run(&mut self, first: &UniqueId, second: &UniqueId) -> Result<()> {
        let (rank, mut rng) = (self.rank, Rng::with_seed(setting("SEED", 0)));
        let message = Vec::from_iter((0..rng.u32(1..60_000)).map(|it| it ^ 0x5a5a));
        let grown = if rank == NEWCOMER {
            self.enter("grow");
            Communicator::join(second, rank, SIZE)?
        } else {
            self.enter("join");
            check_sum(self.comm.insert(Communicator::join(first, rank, NEWCOMER)?), 3)?;
            self.enter("split");
            for color in [0, rank % 2, 0] {
                self.kept.extend(self.comm.as_mut().unwrap().split(color as u64, -(rank as i64))?);
                check_sum(self.kept.last_mut().unwrap(), [2, 3000, 50_000][rng.usize(..3)])?;
            }
            // A rank whose last call succeeded would not know that the others have stopped here.
            self.comm.as_mut().unwrap().barrier()?;
            self.enter("grow");
            self.comm.as_mut().unwrap().grow(Some(second), SIZE)?
        };
        self.kept.extend(self.comm.replace(grown));
        let comm = self.comm.as_mut().unwrap();
        let sums = comm.start_all_reduce(vec![1u32; 1000], Op::Sum)?.wait()?;
        assert!(sums == [SIZE as u32; 1000], "wrong sum");

        self.enter("close");
        // Each message is its sender's last word, so only the close can see to its delivery.
        let comm = self.comm.as_mut().unwrap();
        if rank % 2 == 0 {
            [1, 3].into_iter().try_for_each(|to| comm.send(&message, to, 0))?;
        } else {
            for from in [0, 2, 4] {
                let mut received = vec![0; message.len()];
                comm.receive(&mut received, from, 0)?;
                assert!(received == message, "wrong message");
            }
        }
        self.kept.clear();
        self.comm.take().unwrap().close()
    }
}
