//! What a rank has sent arrives however it leaves, and a call that waits behind moving data does not time out.

use ignis::Communicator;

use crate::job::{Job, as_rank, check_sum, listen, say, transports};

/// Few enough for the sender's socket to hold, and more than the receiver's does.
pub const MESSAGES: u8 = if cfg!(windows) { 1 } else { 12 };
/// The most that is always sent before its receive is posted.
pub const EAGER_BYTES: usize = 32 << 10;

/// Opens the links between two ranks.
pub fn greet(comm: &mut Communicator) -> ignis::Result<()> {
    check_sum(comm, 1)?;
    if comm.rank() == 0 { comm.send(&[0u8], 1, 0) } else { comm.receive(&mut [0u8], 0, 0).map(drop) }
}

pub fn send_all(comm: &mut Communicator) -> ignis::Result<()> {
    (0..MESSAGES).try_for_each(|index| comm.send(&[index; EAGER_BYTES], 1, 0))
}

pub fn receive_all(comm: &mut Communicator) -> ignis::Result<()> {
    for index in 0..MESSAGES {
        let mut buffer = [u8::MAX; EAGER_BYTES];
        comm.receive(&mut buffer, 0, 0)?;
        assert!(buffer == [index; EAGER_BYTES]);
    }
    Ok(())
}

/// Makes Linux's TCP as unforgiving as that of Windows, which Wine does not show.
#[cfg(target_os = "linux")]
pub mod like_windows {
    pub fn tcp_sockets() -> impl Iterator<Item = i32> {
        (3..256).filter(|&descriptor| {
            let (mut protocol, mut size) = (0i32, 4);
            let into = (&raw mut protocol).cast();
            // SAFETY: the pointer and the size describe `protocol`.
            unsafe { libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_PROTOCOL, into, &mut size) };
            protocol == libc::IPPROTO_TCP
        })
    }

    /// Closing a socket then resets its connection, and discards what it had yet to send.
    pub fn reset_on_close() {
        let linger = libc::linger { l_onoff: 1, l_linger: 0 };
        for socket in tcp_sockets() {
            let (value, size) = ((&raw const linger).cast(), size_of_val(&linger) as _);
            // SAFETY: the pointer and the size describe `linger`.
            unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_LINGER, value, size) };
        }
    }

    /// Discards the unread input of every connection that has been reset.
    pub fn discard_after_reset() {
        for fd in tcp_sockets() {
            let (mut watch, mut bytes) = (libc::pollfd { fd, events: 0, revents: 0 }, [0u8; 4096]);
            // SAFETY: the pointers and the sizes describe `watch` and `bytes`.
            unsafe {
                while libc::poll(&mut watch, 1, 0) == 1
                    && libc::recv(fd, bytes.as_mut_ptr().cast(), bytes.len(), libc::MSG_DONTWAIT) > 0
                {
                }
            }
        }
    }
}

#[test]
fn messages_outlive_their_sender_however_it_leaves() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        greet(&mut comm)?;
        if rank == 1 {
            // The sender never reads this, so closing its socket resets the connection on any system.
            comm.send(&[1u8], 0, 9)?;
            say("sent");
            listen();
            #[cfg(target_os = "linux")]
            like_windows::discard_after_reset();
            return receive_all(&mut comm).and_then(|()| comm.close());
        }
        listen();
        send_all(&mut comm)?;
        #[cfg(target_os = "linux")]
        like_windows::reset_on_close();
        match &*std::env::var("LEAVES_BY").unwrap() {
            "close" => comm.close()?,
            "drop" => drop(comm),
            "exit" => std::mem::forget(comm),
            _ => {
                // Nothing can be delivered if the exit ends that thread in the middle of its work.
                ignis::raw::park_endpoint_thread()?;
                std::process::exit(0)
            }
        }
        Ok(())
    });
    for transport in transports() {
        // `ExitProcess` ends an RDMA provider's threads before any handler runs.
        let abruptly = (cfg!(windows) && transport != "rdma").then_some("ExitProcess");
        for way in ["close", "drop", "exit"].into_iter().chain(abruptly) {
            let mut ranks =
                Job::new(2).with("IGNIS_TRANSPORT", &transport).with("LEAVES_BY", way).start_all();
            ranks[1].says(&["sent"]);
            ranks[0].tell("go");
            assert!(ranks[0].child.wait().unwrap().success());
            ranks[1].tell("go");
            assert_eq!(ranks[1].line(), "ok", "{transport}, {way}");
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_stopped_receiver_does_not_hold_up_a_sender_whose_message_its_host_has() {
    use crate::linux::signal;
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        greet(&mut comm)?;
        say("ready");
        listen();
        let mut buffer = [7 * (1 - rank as u8)];
        if rank == 0 {
            comm.send(&buffer, 1, 0)?
        } else {
            comm.receive(&mut buffer, 0, 0).map(drop)?
        }
        assert_eq!(buffer, [7]);
        comm.close()
    });
    let mut ranks = Job::new(2).with("IGNIS_TRANSPORT", "tcp").start_all();
    crate::job::all_say(&ranks, &["ready"]);
    signal(&ranks[1], libc::SIGSTOP);
    ranks[0].tell("go");
    ranks[0].says(&["ok"]);
    signal(&ranks[1], libc::SIGCONT);
    ranks[1].tell("go");
    ranks[1].says(&["ok"]);
}

#[cfg(target_os = "linux")]
#[test]
fn time_in_which_the_job_is_stopped_does_not_count() {
    use std::time::Duration;

    use crate::linux::signal;
    const TIMEOUT: Duration = Duration::from_secs(3);
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        greet(&mut comm)?;
        comm.set_timeout(TIMEOUT);
        say("ready");
        let is_collective = std::env::var("CALL").unwrap() == "barrier";
        if rank == 1 {
            listen();
        }
        match (is_collective, rank) {
            (true, _) => comm.barrier(),
            (false, 0) => comm.receive(&mut [0u8], 1, 0).map(drop),
            (false, _) => comm.send(&[0u8], 0, 0),
        }
    });
    let mut ranks = Vec::from_iter(
        ["barrier", "receive"].map(|call| Job::new(2).with("CALL", call).start_all()).into_iter().flatten(),
    );
    crate::job::all_say(&ranks, &["ready"]);
    for (wait, which) in [(TIMEOUT / 20, libc::SIGSTOP), (TIMEOUT, libc::SIGCONT)] {
        std::thread::sleep(wait);
        ranks.iter().for_each(|rank| signal(rank, which));
    }
    // The waiting ranks look at their clocks within this time.
    std::thread::sleep(TIMEOUT / 5);
    ranks.iter_mut().skip(1).step_by(2).for_each(|rank| rank.tell("go"));
    crate::job::all_say(&ranks, &["ok"]);
}

#[test]
fn two_roots_that_drop_their_communicators_are_warned() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1)?;
        comm.broadcast(&mut [0u8], rank)?;
        say("sent");
        listen();
        Ok(())
    });
    for waits_for_the_first in [true, false] {
        let mut ranks = Job::new(2).start_all();
        crate::job::all_say(&ranks, &["sent"]);
        ranks[0].tell("go");
        if waits_for_the_first {
            ranks[0].child.wait().unwrap();
        }
        ranks[1].tell("go");
        let log = ranks[0].log() + &ranks[1].log();
        assert!(log.contains("left without close()") && log.contains("root of call 2"), "{log}");
    }
}
