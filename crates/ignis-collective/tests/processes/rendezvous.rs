//! Connections to the rendezvous, and to torchrun's store, that fail while their ends live.

use std::collections::{HashMap, HashSet};
use std::io::{self, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignis::Communicator;
use ignis_os::socket::Socket;

use crate::job::{Job, Rank, TIME_LIMIT, all_say, as_rank, check_sum};
use crate::joining::{PORT, connect, join_and_sum, over_tcp, own_address};

/// How many messages the handshake has, and the first byte of a round's reply.
const HANDSHAKE: usize = 4;
const ROUND: u8 = 1;
/// The first byte of the reply with the table, and the last of the request for it.
const TABLE: u8 = 4;
const WANT_TABLE: u8 = 6;

pub fn join_twice() {
    as_rank(|_| (0..2).try_for_each(|_| check_sum(&mut Communicator::from_env()?, 100)));
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Pass,
    Reset,
    /// Only this message is left out.
    Skip,
    /// Nothing passes from then on, not even the end of the connection.
    Silence,
}

struct Message<'a> {
    /// The rank's end of its connection.
    source: Option<SocketAddr>,
    /// How many came before it on its connection.
    index: usize,
    is_reply: bool,
    body: &'a [u8],
}

/// One connection through the relay: the rank's socket and the rendezvous's, each with its unfinished message.
struct Relayed([(Socket, Vec<u8>); 2], usize);

impl Relayed {
    fn carry(&mut self, fate_of: &mut impl FnMut(Message<'_>) -> Fate) -> io::Result<Fate> {
        for from in 0..2 {
            let mut buffer = [0; 4096];
            let count = self.0[from].0.receive(&mut buffer)?;
            self.0[from].1.extend(&buffer[..count]);
            while let Some(length) =
                self.0[from].1.first_chunk().map(|it| 4 + u32::from_le_bytes(*it) as usize)
                && length <= self.0[from].1.len()
            {
                let bytes: Vec<u8> = self.0[from].1.drain(..length).collect();
                let source = self.0[0].0.peer_address();
                match fate_of(Message { source, index: self.1, is_reply: from == 1, body: &bytes[4..] }) {
                    Fate::Pass => assert_eq!(self.0[1 - from].0.send(&[IoSlice::new(&bytes)])?, length),
                    Fate::Skip => {}
                    fate => return Ok(fate),
                }
                self.1 += 1;
            }
        }
        Ok(Fate::Pass)
    }
}

/// Runs two ranks, of which rank 1 reaches the rendezvous through a relay, and checks what both say.
fn run_with_relay(
    job: impl Fn(Job, usize) -> Job,
    fate_of: impl FnMut(Message<'_>) -> Fate + Send,
    words: &[&str],
) {
    run_some_with_relay(2, &[1], job, fate_of, words)
}

/// Like a router, the relay passes on a refusal.
fn run_some_with_relay(
    size: usize,
    relayed: &[usize],
    job: impl Fn(Job, usize) -> Job,
    mut fate_of: impl FnMut(Message<'_>) -> Fate + Send,
    words: &[&str],
) {
    let (far, near) = (own_address(), own_address());
    let [to, from] = [&far, &near].map(|host| SocketAddr::new(host.parse().unwrap(), PORT));
    let (first, mut listener) = (job(over_tcp(size, &far), 0), Some(Socket::listen(from).unwrap()));
    let mut ranks = vec![first.start(0)];
    drop(connect(&far));
    let address = |rank| if relayed.contains(&rank) { &near } else { &far };
    ranks.extend((1..size).map(|rank| job(first.with("MASTER_ADDR", address(rank)), rank).start(rank)));
    let (running, stopped) = std::sync::mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let (mut live, mut silent) = (Vec::new(), Vec::new());
            while stopped.recv_timeout(Duration::from_millis(1))
                == Err(std::sync::mpsc::RecvTimeoutError::Timeout)
            {
                if let Some(rank) = listener.as_ref().and_then(|listener| listener.accept().ok()?) {
                    live.extend(
                        Socket::connect(to).map(|far| Relayed([rank, far].map(|it| (it, Vec::new())), 0)),
                    );
                }
                for mut relayed in std::mem::take(&mut live) {
                    match relayed.carry(&mut fate_of) {
                        Ok(Fate::Pass) => live.push(relayed),
                        Ok(Fate::Silence) => silent.push(relayed),
                        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => listener = None,
                        _ => relayed.0.into_iter().for_each(|(socket, _)| socket.abort()),
                    }
                }
            }
        });
        let _running = running;
        all_say(&ranks, words);
    });
}

/// Resets the connection in place of each message that it has not seen before. Handshakes differ, so only the
/// place of their messages counts.
fn lose_each_once(seen: &mut HashSet<(bool, Vec<u8>)>) -> impl FnMut(Message<'_>) -> Fate + Send {
    |Message { index, is_reply, body, .. }| {
        let name = if index < HANDSHAKE { vec![u8::MAX, index as u8] } else { body.to_vec() };
        if seen.insert((is_reply, name)) { Fate::Reset } else { Fate::Pass }
    }
}

/// No timeout may be what ends a wait.
fn patient(job: Job, _rank: usize) -> Job {
    job.with("IGNIS_TIMEOUT", "none").with("IGNIS_PEER_TIMEOUT", 1000)
}

#[test]
fn a_join_outlasts_a_reset_in_place_of_each_of_its_messages() {
    join_and_sum();
    let mut seen = HashSet::new();
    run_with_relay(patient, lose_each_once(&mut seen), &["ok"]);
    assert_eq!(seen.iter().filter(|(is_reply, body)| *is_reply && body[0] == ROUND).count(), 5);
}

/// The rendezvous sends the table of addresses to ranks 0 to 15. Rank 17's parent is rank 1.
#[test]
fn a_high_rank_gets_the_table_from_its_parent() {
    join_and_sum();
    let fate_of = |message: Message<'_>| {
        let is_table = message.index >= HANDSHAKE && message.is_reply && message.body[0] == TABLE;
        if is_table { Fate::Reset } else { Fate::Pass }
    };
    run_some_with_relay(18, &[17], patient, fate_of, &["ok"]);
}

#[test]
fn a_rank_whose_parent_has_no_table_gets_it_from_the_rendezvous() {
    join_and_sum();
    let (mut child, mut has_child_got_it) = (None, false);
    let fate_of = |Message { source, index, is_reply, body }: Message<'_>| {
        if index >= HANDSHAKE && !is_reply && body[1..] == [WANT_TABLE] {
            child = source;
        }
        let is_table = index >= HANDSHAKE && is_reply && body[0] == TABLE;
        has_child_got_it |= is_table && child.is_some() && child == source;
        if is_table && !has_child_got_it { Fate::Reset } else { Fate::Pass }
    };
    run_some_with_relay(18, &[1, 17], patient, fate_of, &["ok"]);
    assert!(has_child_got_it);
}

#[test]
fn a_rank_that_waits_for_the_table_is_not_taken_for_lost() {
    const PEER_TIMEOUT: Duration = Duration::from_secs(6);
    join_and_sum();
    let (mut since, mut deprived) = (None, HashSet::new());
    let fate_of = |Message { source, index, is_reply, body }: Message<'_>| {
        let is_table = index >= HANDSHAKE && is_reply && body[0] == TABLE;
        let is_over = since.is_some_and(|since: Instant| since.elapsed() > PEER_TIMEOUT * 5 / 4);
        if is_table && !is_over {
            since.get_or_insert_with(Instant::now);
            deprived.insert(source);
            return Fate::Skip;
        }
        // The rendezvous sends the table again on the next connection.
        if is_over && deprived.remove(&source) { Fate::Reset } else { Fate::Pass }
    };
    let job = |job: Job, _| job.with("IGNIS_PEER_TIMEOUT", PEER_TIMEOUT.as_secs());
    run_some_with_relay(18, &[1, 17], job, fate_of, &["ok"]);
    assert!(since.is_some());
}

#[test]
fn the_cause_of_a_failed_join_outlasts_resets() {
    join_and_sum();
    for culprit in [0, 1] {
        let job = |job, rank| patient(job, rank).with("IGNIS_REPRODUCIBLE", u8::from(rank == culprit));
        run_with_relay(job, lose_each_once(&mut HashSet::new()), &["Mismatch", "IGNIS_REPRODUCIBLE"]);
    }
}

#[test]
fn a_connection_that_goes_silent_is_replaced() {
    join_and_sum();
    let (mut in_handshake, mut in_round) = (true, true);
    let fate_of = |message: Message<'_>| {
        let is_cut = match message.index {
            ..HANDSHAKE => message.index == HANDSHAKE - 1 && std::mem::take(&mut in_handshake),
            _ => {
                message.is_reply && message.body[..].starts_with(&[ROUND, 4]) && std::mem::take(&mut in_round)
            }
        };
        if is_cut { Fate::Silence } else { Fate::Pass }
    };
    run_with_relay(|job, _| job.with("IGNIS_PEER_TIMEOUT", 6), fate_of, &["ok"]);
    assert!(!in_handshake && !in_round);
}

#[test]
fn ranks_that_disagree_on_encryption_are_told_and_get_no_payload() {
    join_and_sum();
    for encrypted in [0, 1] {
        let job = |job: Job, rank| {
            job.with("IGNIS_TOKEN", "secret").with("IGNIS_ENCRYPT", u8::from(rank == encrypted))
        };
        let fate_of = |message: Message<'_>| {
            let is_readable = encrypted == 0 && message.index >= HANDSHAKE;
            assert!(!(is_readable && message.is_reply && message.body[0] == ROUND));
            Fate::Pass
        };
        let on = format!("rank {encrypted} has IGNIS_ENCRYPT=1");
        let words = ["Mismatch", &on, "IGNIS_ENCRYPT=0", "[0, 1]"];
        match encrypted {
            0 => run_with_relay(job, fate_of, &words),
            // The relay cannot tell encrypted messages apart.
            _ => {
                let base = over_tcp(2, &own_address());
                all_say(&[0, 1].map(|rank| job(base.clone(), rank).start(rank)), &words);
            }
        }
    }
}

#[test]
fn a_process_joins_twice_on_one_port() {
    join_twice();
    all_say(&over_tcp(3, &own_address()).start_all(), &["ok"]);
}

type Table = Mutex<(HashMap<Vec<u8>, Vec<u8>>, HashSet<Vec<Vec<u8>>>)>;

/// Serves one connection as torchrun's store would, but hangs up on each request that it has not had before.
fn serve_store(stream: &TcpStream, table: &Table) -> io::Result<()> {
    let bytes = |count: usize| {
        let mut bytes = vec![0; count];
        (&*stream).read_exact(&mut bytes).map(|()| bytes)
    };
    let number = |bytes: &[u8]| u64::from_le_bytes(bytes.try_into().unwrap());
    let text = || bytes(number(&bytes(8)?) as usize);
    assert_eq!(bytes(5)?[0], 0, "a connection begins with its validation");
    loop {
        let kind = bytes(1)?;
        let request = match kind[0] {
            1 => vec![kind, text()?, text()?],
            3 => vec![kind, text()?],
            4 => vec![kind, text()?, bytes(8)?],
            _ => vec![kind, bytes(8).and_then(|_| text())?],
        };
        let (values, seen) = &mut *table.lock().unwrap();
        if seen.insert(request.clone()) {
            return Ok(());
        }
        let key = request[1].clone();
        let reply = match request[0][0] {
            1 => (values.insert(key, request[2].clone()), Vec::new()).1,
            3 => [&(values[&key].len() as u64).to_le_bytes()[..], &values[&key]].concat(),
            4 => {
                let sum = values.get(&key).map_or(0, |it| number(it)) + number(&request[2]);
                values.insert(key, sum.to_le_bytes().into());
                sum.to_le_bytes().into()
            }
            _ => vec![u8::from(!values.contains_key(&key))],
        };
        Write::write_all(&mut &*stream, &reply)?;
    }
}

#[test]
fn the_exchange_with_torchruns_store_outlasts_the_loss_of_each_request() {
    join_twice();
    let (store, table) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Table>::default());
    let job = over_tcp(3, "127.0.0.1").with("MASTER_PORT", store.local_addr().unwrap().port());
    let ranks: Vec<Rank> = job.with("TORCHELASTIC_USE_AGENT_STORE", "True").start_all();
    let (begun, owner) = (Instant::now(), Arc::downgrade(&table));
    store.set_nonblocking(true).unwrap();
    std::thread::spawn(move || {
        while let Some(table) = owner.upgrade().filter(|_| begun.elapsed() < TIME_LIMIT) {
            if let Ok((stream, _)) = store.accept() {
                std::thread::spawn(move || {
                    stream.set_nonblocking(false).and_then(|()| serve_store(&stream, &table))
                });
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    all_say(&ranks, &["ok"]);
    let kinds: HashSet<u8> = table.lock().unwrap().1.iter().map(|request| request[0][0]).collect();
    assert_eq!(kinds, [1, 3, 4, 5].into());
}
