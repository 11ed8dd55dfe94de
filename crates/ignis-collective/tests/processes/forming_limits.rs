//! A rank that meets a limit while a communicator forms tells the others, even if it then exits at once.

use ignis::{Communicator, Result, UniqueId};

use crate::forming::report_wait_for;
use crate::job::{Job, Rank, as_rank, listen, say};
use crate::joining::{over_tcp, own_address};
use crate::limits::{THREAD_LIMIT, leave_room};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    LocalSocket,
    Tcp,
    /// Rank 0 makes the id.
    Id,
    /// Rank 0 makes the id, and grows with rank 1 to take in rank 2.
    Grow,
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap()
}

fn lower_limit() {
    leave_room(&variable("RESOURCE"), variable("ROOM").parse().unwrap());
}

fn join_as(rank: usize) -> Result<()> {
    let (way, short) = (variable("WAY"), variable("SHORT").parse::<usize>().unwrap());
    let mut old = (way == "Grow" && rank < 2).then(Communicator::from_env).transpose()?;
    // This opens the links that the grow's exchange uses.
    old.as_mut().map(|old| old.split(None, 0)).transpose()?;
    let id = match (way.as_str(), rank) {
        ("Id" | "Grow", 0) => Some(UniqueId::new().inspect(|id| say(id))?),
        ("Id" | "Grow", _) => Some(listen().parse()?),
        _ => None,
    };
    if rank == short {
        listen();
        lower_limit();
    } else {
        report_wait_for([&[0], &[1], &[2]][short]);
    }
    let joined = match (&mut old, &id) {
        (Some(old), _) => old.grow(id.as_ref(), 3),
        (None, Some(id)) => Communicator::join(id, rank, 3),
        (None, None) => Communicator::from_env(),
    };
    say(joined.as_ref().map_or_else(|error| format!("{error:?}"), |_| "ok".into()));
    if joined.is_ok() {
        listen();
    }
    // SAFETY: it takes no pointer. No exit handler runs that could give the others more time.
    unsafe { libc::_exit(1) }
}

/// What three ranks say, of which `short` has only so much room, and joins once the others wait for it.
fn outcomes(way: Way, short: usize, resource: &str, room: u64) -> Vec<String> {
    let job = match way {
        Way::Tcp => over_tcp(3, &own_address()),
        _ => Job::new(if way == Way::Grow { 2 } else { 3 }),
    };
    let job = job.with("IGNIS_TIMEOUT", "none").with("IGNIS_INTERFACE", "127.0.0.1");
    let job = job
        .with("WAY", format!("{way:?}"))
        .with("SHORT", short)
        .with("RESOURCE", resource)
        .with("ROOM", room);
    let mut ranks: Vec<_> = (0..3).map(|rank| job.start(rank)).collect();
    if matches!(way, Way::Id | Way::Grow) {
        let id = ranks[0].line();
        ranks[1..].iter_mut().for_each(|rank| rank.tell(&id));
    }
    (0..3).filter(|&rank| rank != short).for_each(|rank| ranks[rank].says(&["waiting"]));
    ranks[short].tell("go");
    ranks.iter().map(Rank::line).collect()
}

fn names(limit: &str) -> impl Fn(&String) -> bool {
    move |line| line.starts_with("System") && line.contains(limit)
}

/// A launched rank 0 needs its listener and one connection at a time. Another rank needs an event and its connection.
/// On the POSIX back end, an event takes two descriptors.
fn check_descriptors(way: Way, short: usize) {
    for room in 2 + u64::from(ignis_os::IS_PORTABLE)..22 {
        let lines = outcomes(way, short, "descriptors", room);
        let all_joined = room > 2 && lines.iter().all(|line| line == "ok");
        assert!(
            all_joined || lines.iter().all(names("ulimit -n")),
            "{way:?}, rank {short} with {room}: {lines:#?}"
        );
    }
}

#[test]
fn the_rank_that_holds_the_rendezvous_has_too_few_descriptors() {
    as_rank(join_as);
    [Way::LocalSocket, Way::Tcp, Way::Id].into_iter().for_each(|way| check_descriptors(way, 0));
}

#[test]
fn another_rank_has_too_few_descriptors() {
    as_rank(join_as);
    check_descriptors(Way::LocalSocket, 1);
    check_descriptors(Way::Grow, 2);
}

#[test]
fn a_rank_can_start_no_thread() {
    as_rank(join_as);
    for (way, short) in
        [(Way::LocalSocket, 0), (Way::Tcp, 0), (Way::Id, 0), (Way::LocalSocket, 1), (Way::Grow, 2)]
    {
        let lines = outcomes(way, short, "threads", 0);
        assert!(lines.iter().all(names(THREAD_LIMIT)), "{way:?}, rank {short}: {lines:#?}");
    }
}

/// The peer timeout is longer than the wait for the answer, so it cannot be what ends the join.
#[test]
fn ranks_that_are_threads_have_too_few_descriptors() {
    as_rank(|_| {
        lower_limit();
        Communicator::local(8).map(drop)
    });
    for room in 6..20 {
        let job = Job::new(1).with("IGNIS_TIMEOUT", "none").with("IGNIS_PEER_TIMEOUT", 1000);
        job.with("RESOURCE", "descriptors").with("ROOM", room).start(0).says(&["System", "ulimit -n"]);
    }
}
