//! Where a program's ranks run, and what connects them.

use ignis::{LinkKind, Transport};

#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    pub ranks: usize,
    pub transport: Transport,
    /// Whether each rank is a process, rather than a thread.
    pub processes: bool,
    /// Ranks that may not make shared memory, so that each is a domain of its own.
    pub without_shared_memory: Vec<usize>,
    /// Ranks that may not read another process's memory, so that they refuse such zero-copy payloads.
    pub without_kernel_copy: Vec<usize>,
    /// Each rank's network namespace. It is empty if all are on this host.
    pub hosts: Vec<usize>,
}

/// Seeds take turns at this many kinds of layout.
pub const KINDS: u64 = 12;

impl Layout {
    pub fn threads(ranks: usize, transport: Transport) -> Self {
        let (without_shared_memory, without_kernel_copy, hosts) = Default::default();
        Self { ranks, transport, processes: false, without_shared_memory, without_kernel_copy, hosts }
    }

    pub fn processes(ranks: usize, transport: Transport) -> Self {
        Self { processes: true, ..Self::threads(ranks, transport) }
    }

    pub fn on_one_host(seed: u64) -> Self {
        use Transport::{Auto, Rdma, SharedMemory, Tcp};
        let (turn, mut rng) = (seed / KINDS, fastrand::Rng::with_seed(!seed));
        let many = 3 + ((seed + turn) % 6) as usize;
        let either = if turn.is_multiple_of(2) { Self::threads } else { Self::processes };
        // Only Linux can take a system call away from a rank.
        let mut some = |ranks: usize, most: usize| {
            let count = if cfg!(target_os = "linux") { rng.usize(1..=most) } else { 0 };
            (0..count).map(|_| rng.usize(..ranks)).collect()
        };
        match seed % KINDS {
            // Two ranks have a processor each on most machines, so they spin, and they alone answer in place.
            0 | 4 => Self::threads(2, SharedMemory),
            2 | 8 => Self::processes(2, SharedMemory),
            1 => Self::threads(many, SharedMemory),
            3 => either(2, Tcp),
            5 => either(2, Rdma),
            6 => either(many, Tcp),
            7 => either(many, Rdma),
            9 => Self { without_shared_memory: some(many, many - 2), ..Self::processes(many, Auto) },
            // With this many ranks the rings are small, so that large payloads on the heap are read in place.
            11 if turn % 4 == 1 => {
                Self { without_kernel_copy: some(17, 6), ..Self::processes(17, SharedMemory) }
            }
            _ => Self::processes(many, SharedMemory),
        }
    }

    #[cfg(target_os = "linux")]
    pub fn on_hosts(seed: u64, most_hosts: usize) -> Self {
        let mut rng = fastrand::Rng::with_seed(!seed);
        let (ranks, hosts) = (rng.usize(3..=8), rng.usize(2..=most_hosts));
        // Domains of equal size have algorithms of their own. The rendezvous is on the first host.
        let in_turn = rng.bool();
        let host = |rank| if in_turn || rank < 2 { rank % hosts } else { rng.usize(..hosts) };
        Self { hosts: (0..ranks).map(host).collect(), ..Self::processes(ranks, Transport::Auto) }
    }

    /// What must connect two different ranks.
    pub fn link_kind(&self, one: usize, other: usize) -> LinkKind {
        let apart = self.hosts.get(one) != self.hosts.get(other)
            || [one, other].iter().any(|rank| self.without_shared_memory.contains(rank));
        match self.transport {
            Transport::Rdma => LinkKind::Rdma,
            Transport::Tcp => LinkKind::Tcp,
            _ if apart => LinkKind::Tcp,
            _ => LinkKind::SharedMemory,
        }
    }
}
