//! One agent and very many peers.

use ignis::ErrorKind::{Connection, InvalidUsage};
use ignis::Result;
use ignis::transfer::{Access, Agent, MOST_PEERS, MOST_REGIONS};
use ignis_cuda_stand_in::harness::eventually;

use crate::buffer::Buffer;
use crate::job::{Job, TIME_LIMIT, as_rank};
use crate::peer::{Peer, from_text, obey, to_text};
use crate::process::resources;
use crate::setup::{Setup, fails};

/// So many agents need no more descriptors than a process usually may have.
const PER_PROCESS: usize = 64;

/// Runs `test` in a process of its own, which may have as many descriptors as the system allows. The processes of
/// its peers take turns with `paths`.
fn with_room(paths: &[Setup], test: fn(Setup) -> Result<()>) {
    as_rank(|index| obey(paths[index % paths.len()]));
    crate::kernel::SETUP.alone(|setup| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is a live local.
        unsafe {
            assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit), 0);
            limit.rlim_cur = limit.rlim_max;
            assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
        }
        test(setup)
    });
}

/// Starts `count` agents that open `ticket`. Returns their processes, and a ticket of each agent's own.
fn gather(count: usize, ticket: &[u8]) -> (Vec<Peer>, Vec<Vec<u8>>) {
    let start = |index: usize| {
        let mut peer = Peer(Job::new(1).start(index));
        peer.0.tell(format!("crowd {} {}", PER_PROCESS.min(count - index * PER_PROCESS), to_text(ticket)));
        peer
    };
    let (mut peers, mut tickets) = (Vec::new(), Vec::new());
    // If all started at once, each would take as long to answer as all together.
    for wave in Vec::from_iter(0..count.div_ceil(PER_PROCESS)).chunks(4) {
        for peer in Vec::from_iter(wave.iter().copied().map(start)) {
            tickets.extend(peer.0.line().split(' ').map(from_text));
            peers.push(peer);
        }
    }
    (peers, tickets)
}

fn serve_a_thousand(setup: Setup) -> Result<()> {
    let (owner, count) = (setup.agent("owner")?, setup.scaled(1000));
    let board = Buffer::new(&owner, setup.owner, &vec![0; count * 8], Access::Write)?;
    let (mut peers, _) = gather(count, &board.ticket());
    // With so many peers, the owner stops watching those that are quiet, as they are before each round.
    for _ in 0..2 {
        board.set(&vec![0xff; count * 8]);
        peers
            .iter_mut()
            .enumerate()
            .for_each(|(index, peer)| peer.0.tell(format!("visit {}", index * PER_PROCESS)));
        peers.iter().for_each(|peer| peer.0.says(&["done"]));
        let mut notes: Vec<_> =
            (0..count).map(|_| owner.next_notification(TIME_LIMIT).unwrap().data).collect();
        notes.sort_by_key(|note| usize::from_le_bytes(note[..].try_into().unwrap()));
        let expected: Vec<u8> = (0..count).flat_map(usize::to_le_bytes).collect();
        assert!(notes.concat() == expected && board.bytes() == expected);
        // The endpoint's thread, and the agent's.
        eventually("two threads", || resources()[0] == 2);
    }
    Ok(())
}

#[test]
fn one_agent_serves_a_thousand_peers_on_its_host_and_over_tcp_with_two_threads() {
    with_room(&[crate::kernel::SETUP, crate::tcp::SETUP], serve_a_thousand);
}

/// Takes the place of a peer that has left, as soon as the agent has noticed that.
fn opens_in_the_end(agent: &Agent, ticket: &[u8]) {
    eventually("room for one more", || agent.open(ticket).is_ok());
}

#[test]
#[ignore = "starts thousands of threads; .ci/suites/extremes runs it"]
fn one_peer_too_many_is_refused_until_another_leaves() {
    with_room(&[crate::kernel::SETUP], |setup| {
        let (pair, full) = (setup.pair(8)?, setup.agent("full")?);
        let region = full.register(vec![0u8; 8], Access::Read)?;
        let (mut peers, tickets) = gather(MOST_PEERS, &region.ticket());
        fails(pair.user.open(&region.ticket()), Connection, &format!("serves {MOST_PEERS} peers"));
        let _remotes: Vec<_> = tickets.iter().map(|ticket| full.open(ticket)).collect::<Result<_>>()?;
        fails(full.open(&pair.theirs.ticket()), InvalidUsage, &format!("at most {MOST_PEERS} peers"));
        peers.pop();
        opens_in_the_end(&pair.user, &region.ticket());
        opens_in_the_end(&full, &pair.theirs.ticket());
        Ok(())
    });
}

#[test]
#[ignore = "is slow; .ci/suites/extremes runs it"]
fn one_open_ticket_too_many_is_refused_until_another_is_dropped() -> Result<()> {
    let pair = crate::kernel::SETUP.pair(8)?;
    let (ticket, mut remotes) = (pair.theirs.ticket(), Vec::new());
    while remotes.len() + 1 < MOST_REGIONS {
        let batch = (remotes.len() + 1..MOST_REGIONS).take(64).map(|_| pair.user.start_open(&ticket));
        for (remote, opening) in batch.collect::<Result<Vec<_>>>()? {
            remotes.push(opening.wait().map(|_| remote)?);
        }
    }
    fails(pair.user.open(&ticket), InvalidUsage, &format!("{MOST_REGIONS} tickets"));
    remotes.pop();
    pair.user.open(&ticket).map(drop)
}
