//! `IGNIS_ENCRYPT`.

use ignis::{Communicator, ErrorKind, Transport, UniqueId};

use crate::addresses::behind_relays;
use crate::job::{Job, all_say, as_rank, check_sum};

const CANARY: &[u8] = b"the caller's own data";

fn encrypted(size: usize) -> Job {
    Job::new(size).with("IGNIS_TRANSPORT", "tcp").with("IGNIS_ENCRYPT", " Yes ").with("IGNIS_TOKEN", "secret")
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[test]
fn data_is_on_the_wire_only_if_it_is_not_encrypted() {
    as_rank(|rank| {
        let mut comm = Communicator::from_env()?;
        for repeats in [1, 20_000] {
            let expected = CANARY.repeat(repeats);
            let mut data = if rank == 0 { expected.clone() } else { vec![0; expected.len()] };
            comm.broadcast(&mut data, 0)?;
            assert!(data == expected);
        }
        check_sum(&mut comm.split(Some(0), 0)?.unwrap(), 1000)
    });
    for encrypt in [false, true] {
        let (ranks, relays) = behind_relays(&encrypted(2).with("IGNIS_ENCRYPT", encrypt));
        all_say(&ranks, &["ok"]);
        let seen = relays.map(|relay| relay.seen()).concat();
        assert!(seen.len() > 20_000 * CANARY.len());
        assert_eq!(contains(&seen, CANARY), !encrypt);
        // Headers and control messages have runs of zeros, and so has the preamble of each handshake.
        let preambles = seen.windows(5).filter(|window| window == b"IGNIS").count();
        let zeros =
            seen.chunk_by(|one, other| one == other).filter(|run| run.len() >= 8 && run[0] == 0).count();
        assert_eq!(zeros <= preambles, encrypt, "{zeros} runs of zeros in {preambles} preambles");
    }
}

#[test]
fn a_job_that_cannot_be_encrypted_fails_on_every_rank() {
    as_rank(|_| Communicator::from_env().map(drop));
    for (name, value, words) in [
        ("IGNIS_TOKEN", "", "no secret to make keys from; set IGNIS_TOKEN"),
        ("IGNIS_TRANSPORT", "rdma", "RDMA is not encrypted"),
        ("IGNIS_ENCRYPT", "please", "use 1 or 0"),
    ] {
        all_say(&encrypted(2).with(name, value).start_all(), &["InvalidSetting", "IGNIS_ENCRYPT", words]);
    }
}

#[test]
fn a_unique_id_is_secret_enough() {
    let builder = Communicator::builder().interface("127.0.0.1").transport(Transport::Tcp).encrypt(true);
    let id = builder.unique_id().unwrap();
    std::thread::scope(|scope| {
        for rank in 0..2 {
            let (builder, id) = (&builder, &id);
            scope.spawn(move || check_sum(&mut builder.join(id, rank, 2).unwrap(), 100_000).unwrap());
        }
    });
}

#[test]
fn an_id_for_a_store_is_sealed_with_the_token() {
    let builder = Communicator::builder().interface("127.0.0.1").transport(Transport::Tcp).token("secret");
    let [plain, sealing] = [false, true].map(|encrypt| builder.clone().encrypt(encrypt));
    let error = sealing.clone().token("").dynamic().published_id().unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidSetting && error.to_string().contains("IGNIS_TOKEN"),
        "{error}"
    );

    let join = |builders: [&ignis::Builder; 2], text: &str| {
        std::thread::scope(|scope| {
            let join = |rank: usize| builders[rank].dynamic().join_published(text, rank, 2, None);
            [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|it| it.join().unwrap())
        })
        .map(|outcome| outcome.err().map(|error| error.kind()))
    };
    let text = sealing.dynamic().published_id().unwrap();
    assert!(text.parse::<UniqueId>().is_err() && !text.contains("49474944"), "{text}");
    assert_eq!(join([&sealing.clone().token("guess"); 2], &text), [Some(ErrorKind::Mismatch); 2]);
    assert_eq!(join([&sealing; 2], &text), [None; 2]);

    // Anyone can put an unsealed id in a store.
    let text = plain.dynamic().published_id().unwrap();
    assert_eq!(join([&plain, &sealing], &text), [Some(ErrorKind::Mismatch); 2]);
}
