//! The agents and the memory with which a test takes one path.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

use ignis::rdma::Provider;
use ignis::transfer::{Access, Agent, Path, Piece, RemoteRegion, Transfer};
use ignis::{Builder, Communicator, ErrorKind, Result, Transport};
use ignis_cuda_stand_in::harness::{self, eventually};

use crate::buffer::{Buffer, Kind, pattern};
use crate::job::{TIME_LIMIT, as_rank};

/// Gives a peer in a network namespace its interface.
pub const INTERFACE: &str = "TEST_INTERFACE";
/// A transfer of this many bytes in one piece always takes the best path.
pub const BULK: usize = (256 << 10) + 13;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Read,
    Write,
}

pub const BOTH: [Direction; 2] = [Direction::Read, Direction::Write];

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Local,
    /// On one host, where the kernel refuses to copy between processes.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Ring,
    Tcp,
    Encrypted,
    Soft,
    /// Whatever `auto` chooses, or the environment says.
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    Any,
    /// RDMA on the adapter that the environment names.
    Provider,
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub link: Link,
    pub owner: Kind,
    pub user: Kind,
}

impl Setup {
    /// Runs `test`, in a process of its own if the path needs one. In a peer's process it runs the peer instead.
    pub fn run(self, test: fn(Self) -> Result<()>) {
        as_rank(|_| crate::peer::obey(self));
        if self.link == Link::Ring || self.has_gpu() { self.alone(test) } else { test(self).unwrap() }
    }

    /// Runs `test` in a process of its own, with the stand-in as its driver.
    pub fn alone(self, test: impl FnOnce(Self) -> Result<()>) {
        harness::isolated("", || {
            #[cfg(target_os = "linux")]
            if self.link == Link::Ring {
                crate::seccomp::forbid(libc::SYS_process_vm_readv, libc::EPERM);
            }
            test(self).unwrap();
            // An agent's thread ends just after the agent.
            eventually("the release of GPU objects", || {
                harness::on_gpu() || harness::audit().live.is_empty()
            });
        });
    }

    pub fn has_gpu(self) -> bool {
        self.owner.is_gpu() || self.user.is_gpu()
    }

    pub fn builder(self) -> Builder {
        let variable = if self.link == Link::Provider { "IGNIS_RDMA_ADDR" } else { INTERFACE };
        let interface = std::env::var(variable).unwrap_or("127.0.0.1".into());
        let builder =
            Communicator::builder().interface(interface).timeout(TIME_LIMIT).peer_timeout(TIME_LIMIT);
        match self.link {
            Link::Local | Link::Ring => builder.transport(Transport::Auto),
            Link::Tcp | Link::Encrypted => {
                builder.transport(Transport::Tcp).encrypt(self.link == Link::Encrypted)
            }
            Link::Soft => builder.transport(Transport::Rdma).rdma_provider(Provider::Soft),
            Link::Provider => builder.transport(Transport::Rdma),
            Link::Any => builder,
        }
    }

    pub fn agent(self, name: &str) -> Result<Agent> {
        self.builder().agent(name)
    }

    /// Less of a count, where the processor or the system is emulated.
    pub fn scaled(self, count: usize) -> usize {
        match self.link {
            Link::Provider => count.div_ceil(20),
            _ if std::env::var_os("IGNIS_TEST_FEW_RANKS").is_some() => count.div_ceil(10),
            _ => count,
        }
    }

    /// The best path.
    pub fn path(self, direction: Direction) -> Path {
        match (self.link, if direction == Direction::Read { self.owner } else { self.user }) {
            (Link::Tcp | Link::Encrypted, _) => Path::Tcp,
            (Link::Soft | Link::Provider, _) => Path::Rdma,
            (_, Kind::Shared) => Path::Mapped,
            (_, Kind::ShareableGpu) => Path::Vmm,
            (Link::Ring, _) | (_, Kind::Gpu) => Path::SharedMemory,
            _ if ignis_os::IS_PORTABLE => Path::SharedMemory,
            _ => Path::Kernel,
        }
    }

    /// Waits for a transfer of short pieces, which on one host may go through the ring buffer instead.
    #[track_caller]
    pub fn finish(self, direction: Direction, transfer: &Transfer) {
        let (path, best) = (transfer.wait().unwrap(), self.path(direction));
        assert!(path == best || self.link == Link::Local && path == Path::SharedMemory, "{path}, not {best}");
    }

    /// The size of the regions of an [`endless`](Self::endless) list.
    pub fn large(self) -> usize {
        if self.link == Link::Provider { BULK } else { 2 << 20 }
    }

    /// Copies the first `bytes` over and over, for far longer than a test takes to interrupt it.
    pub fn endless(self, bytes: usize) -> Vec<Piece> {
        vec![Piece::new(0, 0, bytes); if self.link == Link::Local { 25_000 } else { 8000 }]
    }

    /// Two agents with a region each, whose bytes differ.
    pub fn pair(self, size: usize) -> Result<Pair> {
        let (owner, user) = (self.agent("owner")?, self.agent("user")?);
        let theirs = Buffer::new(&owner, self.owner, &pattern(THEIRS, size), Access::ReadWrite)?;
        let mine = Buffer::new(&user, self.user, &pattern(MINE, size), Access::Local)?;
        Ok(Pair { remote: user.open(&theirs.ticket())?, theirs, mine, owner, user })
    }

    /// Shows that all of a remote region can be written and read back, on the best paths.
    #[track_caller]
    pub fn round_trip(self, mine: &Buffer, remote: &RemoteRegion) -> Result<()> {
        let bytes = pattern(fastrand::u64(..), remote.size());
        mine.set(&bytes);
        assert_eq!(mine.start(Direction::Write, remote, None, None)?.wait()?, self.path(Direction::Write));
        mine.set(&vec![0; bytes.len()]);
        assert_eq!(mine.start(Direction::Read, remote, None, None)?.wait()?, self.path(Direction::Read));
        assert!(mine.bytes() == bytes, "other bytes came back");
        Ok(())
    }
}

/// The seeds of the bytes that the regions of a pair begin with.
pub const THEIRS: u64 = 1;
pub const MINE: u64 = 2;

pub struct Pair {
    pub remote: RemoteRegion,
    pub theirs: Buffer,
    pub mine: Buffer,
    pub owner: Agent,
    pub user: Agent,
}

impl Pair {
    pub fn start(&self, direction: Direction, pieces: &[Piece]) -> Result<Transfer> {
        self.mine.start(direction, &self.remote, Some(pieces), None)
    }

    pub fn run(&self, direction: Direction, pieces: &[Piece]) -> Result<Path> {
        self.start(direction, pieces)?.wait()
    }

    /// Starts a transfer from offset 0 to offset 0, and returns once its first bytes have landed.
    pub fn under_way(&self, direction: Direction, pieces: &[Piece]) -> Result<Transfer> {
        let (source, destination) = if direction == Direction::Read {
            (&self.theirs, &self.mine)
        } else {
            (&self.mine, &self.theirs)
        };
        source.set(&pattern(fastrand::u64(..), 8));
        destination.until_changed(|| self.start(direction, pieces))
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let size = self.remote.size();
        assert!(self.theirs.bytes() == pattern(THEIRS, size) && self.mine.bytes() == pattern(MINE, size));
    }
}

/// Asserts that `outcome` is an error of this kind, whose message has these words.
#[track_caller]
pub fn fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = outcome else { panic!("it succeeded, instead of failing with {kind:?}") };
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?}, {words:?}: {error:?}"
    );
}

/// Polls a future only when it has been woken.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        let parked = Instant::now();
        thread::park_timeout(TIME_LIMIT);
        assert!(parked.elapsed() < TIME_LIMIT, "the future was not woken");
    }
}
