use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use ignis::{Communicator, ErrorKind, UniqueId};

use crate::job::{Job, Rank, TIME_LIMIT, all_say, as_rank, check_sum, links, say};

pub fn join_and_sum() {
    as_rank(|_| check_sum(&mut Communicator::from_env()?, 100));
}

/// A loopback address of this test's own, so that its fixed port is free.
pub fn own_address() -> String {
    // macOS has only the loopback addresses that it is given, as docs/macos.md says.
    if cfg!(target_os = "macos") {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        return format!("127.0.0.{}", 2 + NEXT.fetch_add(1, Relaxed) % 253);
    }
    format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}

pub const PORT: u16 = 19_531;

pub fn over_tcp(size: usize, address: &str) -> Job {
    Job::new(size).with("MASTER_ADDR", address).with("MASTER_PORT", PORT)
}

pub fn connect(address: &str) -> TcpStream {
    let attempt = |_| {
        TcpStream::connect((address, PORT))
            .inspect_err(|_| std::thread::sleep(Duration::from_millis(10)))
            .ok()
    };
    let stream = (0..TIME_LIMIT.as_millis() / 10).find_map(attempt).unwrap();
    stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    stream
}

#[test]
fn a_process_joins_twice_and_looks_up_no_name_for_a_local_job() {
    as_rank(|_| {
        let (mut first, mut second) = (Communicator::from_env()?, Communicator::from_env()?);
        say(links(&first));
        check_sum(&mut second, 10).and(check_sum(&mut first, 20))
    });
    let job = Job::new(3).with("MASTER_ADDR", "nö such host").with("LOCAL_WORLD_SIZE", 3);
    for (transport, expected) in
        [(" Auto ", [".ss", "s.s", "ss."]), ("TCP", [".tt", "t.t", "tt."]), ("rdma", [".rr", "r.r", "rr."])]
    {
        let ranks = job.with("IGNIS_TRANSPORT", transport).start_all();
        assert_eq!([0, 1, 2].map(|rank| ranks[rank].line()), expected);
        all_say(&ranks, &["ok"]);
    }
}

#[test]
fn many_jobs_start_together() {
    let job = || {
        let builder = Communicator::builder().interface("127.0.0.1").timeout(TIME_LIMIT);
        let id = builder.unique_id().unwrap();
        let rank = |rank| check_sum(&mut builder.join(&UniqueId::from_bytes(&id.to_bytes())?, rank, 2)?, 3);
        std::thread::scope(|scope| {
            [0, 1]
                .map(|number| scope.spawn(move || rank(number)))
                .map(|thread| thread.join().unwrap().unwrap())
        });
    };
    std::thread::scope(|scope| (0..32).for_each(|_| _ = scope.spawn(job)));
}

/// Starts ranks 0 and 1. `relay` gets the connections to the rendezvous and to rank 1, and carries their bytes.
fn start_with_relay(size: usize, relay: fn(TcpStream, TcpStream)) -> [Rank; 2] {
    let (address, listener) = (own_address(), TcpListener::bind("127.0.0.1:0").unwrap());
    let job = over_tcp(size, &address);
    let relayed =
        job.with("MASTER_ADDR", "127.0.0.1").with("MASTER_PORT", listener.local_addr().unwrap().port());
    let ranks = [job.start(0), relayed.start(1)];
    std::thread::spawn(move || relay(connect(&address), listener.accept().unwrap().0));
    ranks
}

#[test]
fn a_rank_joins_although_the_rendezvous_is_not_seen_to_hang_up() {
    join_and_sum();
    let ranks = start_with_relay(2, |rendezvous, rank| {
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &rendezvous, &mut &rank));
            scope.spawn(|| std::io::copy(&mut &rank, &mut &rendezvous));
        });
    });
    all_say(&ranks, &["ok"]);
}

#[test]
fn a_rendezvous_that_ends_before_its_first_word_is_known_as_rank_0s() {
    join_and_sum();
    let ranks = start_with_relay(3, |mut rendezvous, mut rank| {
        let pass = |from: &mut TcpStream, to: &mut TcpStream| {
            let mut length = [0; 4];
            from.read_exact(&mut length).and_then(|()| to.write_all(&length)).unwrap();
            std::io::copy(&mut from.take(u32::from_le_bytes(length).into()), to).unwrap();
        };
        // The handshake's four messages, and then the rank's arrival, which gets no answer.
        pass(&mut rendezvous, &mut rank);
        pass(&mut rendezvous, &mut rank);
        pass(&mut rank, &mut rendezvous);
        pass(&mut rendezvous, &mut rank);
        pass(&mut rank, &mut rendezvous);
    });
    ranks[1].says(&["RankLost", "rank 0, which holds the rendezvous, died", "[0]"]);
}

#[test]
fn a_taken_port_fails_at_once_by_number() {
    join_and_sum();
    let held = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = held.local_addr().unwrap().port();
    let job = over_tcp(2, "127.0.0.1").with("MASTER_PORT", port).with("IGNIS_TIMEOUT", "none");
    job.start(0).says(&["Connection", &format!("port {port} is taken")]);
}

#[test]
fn strangers_are_dropped_and_delay_nobody() {
    join_and_sum();
    let address = own_address();
    let job = over_tcp(2, &address).with("IGNIS_TOKEN", "right");
    let mut ranks = vec![job.start(0)];
    drop(connect(&address));
    let (mut silent, mut huge, mut junk) = (connect(&address), connect(&address), connect(&address));
    huge.write_all(&u32::MAX.to_le_bytes()).unwrap();
    junk.write_all(b"\x05\0\0\0hello").unwrap();
    job.with("IGNIS_TOKEN", "wrong").start(1).says(&["Connection", "different secret", "IGNIS_TOKEN"]);
    for stranger in [&mut huge, &mut junk, &mut silent] {
        let mut heard = Vec::new();
        stranger.read_to_end(&mut heard).unwrap();
        assert_eq!(heard.len(), 26 + 53, "a stranger hears the challenge and nothing else");
    }
    let _waiting: Vec<_> = (0..20).map(|_| connect(&address)).collect();
    ranks.push(job.start(1));
    all_say(&ranks, &["ok"]);
    assert!(!ranks[0].log().contains("warning"), "a loopback job with a secret has nothing to warn of");
}

#[test]
fn another_version_is_a_clear_error_and_is_never_told_the_secret() {
    join_and_sum();
    for protocol in [99, 8, 9] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let job = over_tcp(2, "127.0.0.1")
            .with("MASTER_PORT", listener.local_addr().unwrap().port())
            .with("IGNIS_TOKEN", "hunter2");
        let rank = job.start(1);
        let (mut stream, _) = listener.accept().unwrap();
        // A preamble, and for today's protocol a challenge and an acceptance with a made-up proof.
        stream.write_all(&[&[22, 0, 0, 0][..], b"IGNIS", &[protocol], &[7; 16]].concat()).unwrap();
        if protocol == 9 {
            let pattern = "Noise_NNpsk2_25519_AESGCM_BLAKE2s".parse().unwrap();
            let (mut handshake, mut challenge) =
                (snow::Builder::new(pattern).build_initiator().unwrap(), [0; 48]);
            handshake.write_message(&[], &mut challenge).unwrap();
            stream
                .write_all(&[&[49, 0, 0, 0, 48][..], &challenge, &[21, 0, 0, 0, 20], &[0; 20]].concat())
                .unwrap();
            rank.says(&["different secret"]);
        } else {
            rank.says(&["Mismatch", "protocol 9", &format!("speaks {protocol}")]);
        }
        let mut heard = Vec::new();
        stream.read_to_end(&mut heard).unwrap();
        assert!(heard.len() > 22 && !heard.windows(7).any(|window| window == b"hunter2"));
    }
}

#[test]
fn a_deadline_lists_who_never_came() {
    join_and_sum();
    let job = Job::new(4);
    let host = job.start(0);
    let impatient = job.with("IGNIS_TIMEOUT", "8 s").start(2);
    all_say(&[host, impatient], &["Timeout", "rank 1, rank 3 did not join", "[1, 3]"]);
    job.with("IGNIS_TIMEOUT", "200ms").start(1).says(&["Timeout", "rank 0 did not join"]);
}

/// The ranks are threads that start together, so that none can miss the news by being late.
fn join_with(
    change: impl Fn(ignis::Builder, &UniqueId) -> ignis::Result<Communicator> + Sync,
    kind: ErrorKind,
    words: &[&str],
) {
    let builder =
        Communicator::builder().interface("127.0.0.1").timeout(TIME_LIMIT).transport(ignis::Transport::Tcp);
    let id = builder.unique_id().unwrap();
    std::thread::scope(|scope| {
        let others = [0, 1]
            .map(|rank| (&builder, &id, rank))
            .map(|(builder, id, rank)| scope.spawn(move || builder.join(id, rank, 3)));
        assert_eq!(change(builder.clone(), &id).unwrap_err().kind(), kind);
        for error in others.map(|thread| thread.join().unwrap().unwrap_err()) {
            assert!(
                error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)),
                "{error:?}"
            );
        }
    });
}

#[test]
fn every_rank_learns_why_one_could_not_join() {
    use ErrorKind::*;
    join_with(
        |builder, id| builder.interface("no-such-interface").join(id, 2, 3),
        InvalidSetting,
        &["rank 2", "IGNIS_INTERFACE"],
    );
    join_with(
        |builder, id| builder.peer_timeout(Duration::ZERO).join(id, 2, 3),
        InvalidSetting,
        &["rank 2", "IGNIS_PEER_TIMEOUT"],
    );
    join_with(
        |builder, id| builder.reproducible(true).join(id, 2, 3),
        Mismatch,
        &["rank 2", "IGNIS_REPRODUCIBLE=1"],
    );
    join_with(|builder, id| builder.join(id, 2, 4), Mismatch, &["rank 2 expects 4"]);
    join_with(|builder, id| builder.join(id, 1, 3), Mismatch, &["two processes joined as rank 1"]);
}

#[test]
fn an_unreadable_variable_is_named() {
    join_and_sum();
    for (name, value) in [
        ("IGNIS_TRANSPORT", "pigeon"),
        ("IGNIS_TIMEOUT", "soon"),
        ("IGNIS_REPRODUCIBLE", "2"),
        ("IGNIS_LOG", "a=b=c"),
    ] {
        Job::new(1).with(name, value).start(0).says(&["InvalidSetting", name, value]);
    }
}

#[test]
fn an_id_survives_as_text_is_checked_and_is_good_once() {
    let builder = Communicator::builder().interface("127.0.0.1");
    let id = builder.unique_id().unwrap();
    assert_eq!(format!("\u{feff} {}\r\n", id.to_string().to_uppercase()).parse::<UniqueId>().unwrap(), id);
    assert!(!format!("{id:?}").contains(&id.to_string()[20..40]));
    for (index, kind) in
        [(0, ErrorKind::InvalidArgument), (4, ErrorKind::Mismatch), (12, ErrorKind::InvalidArgument)]
    {
        let mut bytes = id.to_bytes();
        bytes[index] ^= 2;
        assert_eq!(UniqueId::from_bytes(&bytes).unwrap_err().kind(), kind);
    }
    check_sum(&mut builder.join(&id, 0, 1).unwrap(), 3).unwrap();
    assert!(builder.join(&id, 0, 1).unwrap_err().to_string().contains("good once"));
}
