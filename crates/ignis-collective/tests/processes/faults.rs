use std::time::Duration;

use ignis::{Communicator, Op, UniqueId};

use crate::job::{Job, all_say, as_rank, check_sum, listen, say, transports};

/// No timeout is short enough to be what ends these.
#[test]
fn a_killed_rank_is_named_by_every_survivor() {
    as_rank(|_| {
        let mut comm =
            Communicator::builder().timeout(None).peer_timeout(Duration::from_secs(3600)).from_env()?;
        let count = std::env::var("COUNT").unwrap().parse().unwrap();
        check_sum(&mut comm, count)?;
        say("running");
        loop {
            check_sum(&mut comm, count)?;
        }
    });
    for transport in transports() {
        for (size, victim, count) in [(4, 2, 1), (4, 0, 1 << 18), (6, 3, 1000)] {
            let mut ranks =
                Job::new(size).with("IGNIS_TRANSPORT", &transport).with("COUNT", count).start_all();
            all_say(&ranks, &["running"]);
            drop(ranks.remove(victim));
            all_say(&ranks, &["RankLost", &format!("rank {victim}"), &format!("[{victim}]")]);
        }
    }
}

#[test]
fn a_rank_that_exits_after_its_last_call_fails_nobody() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        check_sum(&mut comm, 1)?;
        comm.broadcast(&mut [0u8], 0)?;
        if rank == 1 {
            listen();
        }
        let mut buffer = [rank as u8 + 5];
        comm.broadcast(&mut buffer, 0)?;
        assert_eq!(buffer, [5]);
        std::mem::forget(comm);
        Ok(())
    });
    for transport in transports() {
        let mut ranks = Job::new(2).with("IGNIS_TRANSPORT", transport).start_all();
        ranks[0].says(&["ok"]);
        ranks[0].child.wait().unwrap();
        ranks[1].tell("go");
        ranks[1].says(&["ok"]);
    }
}

#[test]
fn a_busy_rank_is_not_taken_for_lost() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        if rank == 1 {
            std::thread::sleep(Duration::from_secs(5));
        }
        check_sum(&mut comm, 1)
    });
    all_say(&Job::new(2).with("IGNIS_PEER_TIMEOUT", 3).start_all(), &["ok"]);
}

#[test]
fn survivors_shrink_and_take_a_replacement() {
    as_rank(|rank| {
        let builder = Communicator::builder().interface("127.0.0.1");
        if rank == 4 {
            return check_sum(&mut builder.join(&listen().parse::<UniqueId>()?, 2, 3)?, 50_000);
        }
        let mut comm = builder.from_env()?;
        say("running");
        while comm.all_reduce(&mut [1u8; 5000], Op::Max).is_ok() {}
        // Rank 1 is killed while the others wait for it to call shrink.
        if rank == 1 {
            say("failed");
            listen();
        }
        let shrunk = comm.shrink()?;
        assert_eq!(shrunk.new_ranks, [None, None, Some(0), Some(1)]);
        let (mut comm, id) = (shrunk.communicator, (rank == 3).then(|| builder.unique_id()).transpose()?);
        id.iter().for_each(say);
        check_sum(&mut comm.grow(id.as_ref(), 3)?, 50_000)
    });
    for transport in transports() {
        let job = Job::new(4).with("IGNIS_TRANSPORT", transport);
        let mut ranks = job.start_all();
        all_say(&ranks, &["running"]);
        drop(ranks.remove(0));
        ranks.remove(0).says(&["failed"]);
        let id = ranks[1].line();
        ranks.push(job.start(4));
        ranks[2].tell(id);
        all_say(&ranks, &["ok"]);
    }
}
