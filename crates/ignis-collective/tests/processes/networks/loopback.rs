//! The faults that a process can bring on itself, with no privileges.

use std::net::{Shutdown, TcpStream};
use std::os::fd::FromRawFd;
use std::thread::sleep;
use std::time::Duration;

use ignis::Communicator;

use super::traffic::Traffic;
use crate::delivery::like_windows::tcp_sockets;
use crate::job::{Job, all_say, as_rank, listen, say};
use crate::linux::{signal, status_kib};

/// A second descriptor for each of this process's TCP connections.
pub fn own_connections() -> impl Iterator<Item = TcpStream> {
    let copy = |descriptor| {
        // SAFETY: it takes no pointer. The copy stays the same socket even if Ignis closes the original.
        let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 256) };
        // SAFETY: the copy is open, and nothing else owns it.
        (copy >= 0).then(|| unsafe { TcpStream::from_raw_fd(copy) })
    };
    tcp_sockets().filter_map(copy).filter(|socket| socket.peer_addr().is_ok())
}

fn over_tcp(size: usize) -> Job {
    Job::new(size).with("IGNIS_TRANSPORT", "tcp")
}

#[test]
fn calls_carry_on_through_broken_connections_and_a_death_is_then_still_noticed() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        let (mut traffic, mut rng) = (Traffic::new(&comm), fastrand::Rng::with_seed(rank as u64));
        let mut broken = 0;
        for round in 0..12 {
            let delay = Duration::from_micros(rng.u64(..10_000));
            let strike = move || {
                sleep(delay);
                own_connections().filter(|socket| socket.shutdown(Shutdown::Both).is_ok()).count()
            };
            let striker = (round % comm.size() == rank).then(|| std::thread::spawn(strike));
            traffic.round(&mut comm)?;
            broken += striker.map_or(0, |striker| striker.join().unwrap());
        }
        assert!(broken > 0, "no connection was broken");
        traffic.round(&mut comm)?;
        say("running");
        loop {
            traffic.round(&mut comm)?;
        }
    });
    let mut ranks = over_tcp(3).with("IGNIS_PEER_TIMEOUT", 3600).start_all();
    all_say(&ranks, &["running"]);
    drop(ranks.remove(1));
    all_say(&ranks, &["RankLost", "rank 1 died", "[1]"]);
}

#[test]
fn what_is_kept_for_resending_is_bounded_while_the_receiver_is_stopped() {
    const MESSAGE_MIB: usize = 128;
    const MOST_KEPT_MIB: usize = 64;
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        let (mut buffer, expected) = (vec![rank as u8 + 1; MESSAGE_MIB << 20], [1; 1 << 16]);
        comm.barrier()?;
        let before = status_kib("VmHWM:");
        if rank == 0 {
            listen();
            comm.send(&buffer, 1, 0)?;
        } else {
            let pending = comm.start_receive(buffer, 0, 0)?;
            say("receiving");
            (buffer, _) = pending.wait()?;
        }
        let grown_mib = status_kib("VmHWM:").saturating_sub(before) >> 10;
        assert!(grown_mib < MOST_KEPT_MIB, "rank {rank} grew by {grown_mib} MiB");
        assert!(buffer.chunks(expected.len()).all(|chunk| chunk == expected), "wrong message");
        comm.close()
    });
    let mut ranks = over_tcp(2).start_all();
    ranks[1].says(&["receiving"]);
    ranks[0].tell("go");
    // A large send begins only when its receiver has answered, so the receiver runs in short steps.
    for _ in 0..4 {
        sleep(Duration::from_millis(5));
        signal(&ranks[1], libc::SIGSTOP);
        sleep(Duration::from_millis(250));
        signal(&ranks[1], libc::SIGCONT);
    }
    all_say(&ranks, &["ok"]);
}
