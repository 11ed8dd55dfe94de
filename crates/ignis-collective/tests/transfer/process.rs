//! What agents leave in their process, and in its children.

use ignis::ErrorKind::InvalidUsage;
use ignis::Result;
use ignis::transfer::Access;
use ignis_cuda_stand_in::harness::eventually;

use crate::buffer::Buffer;
use crate::setup::Direction::Read;
use crate::setup::{BULK, Setup, fails};

/// The threads that Ignis has started, the descriptors, and the mappings of shared memory.
pub fn resources() -> [usize; 3] {
    let is_ours = |task: &std::fs::DirEntry| {
        std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name.starts_with("ignis"))
    };
    [
        std::fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_ours).count(),
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
        std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count(),
    ]
}

#[track_caller]
fn falls_to(most: [usize; 3]) {
    eventually(&format!("{most:?} threads, descriptors and mappings"), || {
        resources().iter().zip(most).all(|(&now, most)| now <= most)
    });
}

pub fn agents_come_and_go_and_leave_nothing(setup: Setup) -> Result<()> {
    setup.alone(|setup| {
        let visit = |host: &ignis::transfer::Agent, [theirs, mine]: [&Buffer; 2]| {
            let guest = setup.agent("guest")?;
            let own = Buffer::new(&guest, setup.user, &[0; BULK], Access::Local)?;
            setup.round_trip(&own, &guest.open(&theirs.ticket())?)?;
            let own = Buffer::new(&guest, setup.owner, &[0; BULK], Access::ReadWrite)?;
            setup.round_trip(mine, &host.open(&own.ticket())?)
        };
        let live = |visits| {
            let host = setup.agent("host")?;
            let theirs = Buffer::new(&host, setup.owner, &[0; BULK], Access::ReadWrite)?;
            let mine = Buffer::new(&host, setup.user, &[0; BULK], Access::Local)?;
            // The first visit may start what all later ones share.
            visit(&host, [&theirs, &mine])?;
            let after_one = resources();
            (0..visits).try_for_each(|_| visit(&host, [&theirs, &mine]))?;
            falls_to(after_one);
            Ok(()) as Result<()>
        };
        let before = resources();
        live(setup.scaled(3))?;
        // A driver keeps a few descriptors once it has been used.
        falls_to(if setup.link == crate::setup::Link::Provider {
            [before[0], before[1] + 3, before[2]]
        } else {
            before
        });
        Ok(())
    });
    Ok(())
}

#[test]
fn a_forked_child_leaves_its_parents_agent_alone_and_can_have_its_own() {
    crate::kernel::SETUP.alone(|_| {
        for setup in [crate::kernel::SETUP, crate::mapped::SETUP, crate::tcp::SETUP, crate::soft::SETUP] {
            let pair = setup.pair(BULK)?;
            let (ticket, done) = (pair.theirs.ticket(), pair.mine.start(Read, &pair.remote, None, None)?);
            done.wait()?;
            // SAFETY: the child uses only Ignis and the allocator before it exits.
            let child = unsafe { libc::fork() };
            if child == 0 {
                let in_child = std::panic::AssertUnwindSafe(move || {
                    fails(pair.mine.start(Read, &pair.remote, None, None), InvalidUsage, "fork");
                    fails(pair.user.open(&ticket), InvalidUsage, "fork");
                    fails(pair.theirs.view(0..1), InvalidUsage, "fork");
                    fails(pair.owner.next_notification(None), InvalidUsage, "fork");
                    fails(done.wait(), InvalidUsage, "fork");
                    pair.owner.close();
                    drop((pair, done));
                    let agent = setup.agent("child")?;
                    let mine = Buffer::new(&agent, setup.user, &[7; BULK], Access::Local)?;
                    mine.start(crate::setup::Direction::Write, &agent.open(&ticket)?, None, None)?.wait()
                });
                // SAFETY: neither call takes a pointer.
                unsafe {
                    libc::alarm(100);
                    libc::_exit(i32::from(std::panic::catch_unwind(|| { in_child }.0().unwrap()).is_err()));
                }
            }
            let mut status = -1;
            // SAFETY: `status` is a live local.
            assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
            assert!(pair.theirs.bytes() == [7; BULK]);
            setup.round_trip(&pair.mine, &pair.remote)?;
        }
        Ok(())
    });
}
