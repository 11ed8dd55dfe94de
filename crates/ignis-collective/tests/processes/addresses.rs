//! `IGNIS_PORTS`, `IGNIS_ADVERTISE` and `IGNIS_INTERFACE`.

use std::net::TcpListener;

use ignis::{Communicator, ErrorKind, Transport};

use crate::job::{Job, Rank, all_say, as_rank, check_sum, listen, say};
use crate::joining::own_address;
use crate::relay::Relay;

/// Below the ports that the system gives to connections.
const FIRST: u16 = 19_600;

fn over_tcp(size: usize, address: &str, ports: u16) -> Job {
    let job = Job::new(size).with("IGNIS_TRANSPORT", "tcp").with("IGNIS_INTERFACE", address);
    job.with("IGNIS_PORTS", format!(" {FIRST} - {}", FIRST + ports - 1))
}

/// Starts two ranks that reach each other only through the relays.
pub fn behind_relays(job: &Job) -> ([Rank; 2], [Relay; 2]) {
    let addresses = [own_address(), own_address()];
    let relays = addresses.each_ref().map(|address| Relay::to(address, FIRST));
    let job = job.with("IGNIS_TRANSPORT", "tcp").with("IGNIS_PORTS", FIRST);
    let start = |rank: usize| {
        job.with("IGNIS_INTERFACE", &addresses[rank])
            .with("IGNIS_ADVERTISE", relays[rank].address)
            .start(rank)
    };
    ([0, 1].map(start), relays)
}

#[test]
fn the_ranks_of_a_host_and_their_restarts_share_the_range() {
    as_rank(|_| {
        let (mut first, mut second) = (Communicator::from_env()?, Communicator::from_env()?);
        check_sum(&mut first, 1000).and(check_sum(&mut second, 1000))?;
        say("joined");
        listen();
        Ok(())
    });
    let address = own_address();
    let _other_program = TcpListener::bind((&address[..], FIRST + 1)).unwrap();
    for _restart in 0..2 {
        let ranks = over_tcp(3, &address, 4).start_all();
        all_say(&ranks, &["joined"]);
        assert!((FIRST..FIRST + 4).all(|port| TcpListener::bind((&address[..], port)).is_err()));
    }
}

#[test]
fn every_rank_hears_that_the_range_is_used_up() {
    as_rank(|_| Communicator::from_env().map(drop));
    for rank in over_tcp(3, &own_address(), 2).start_all() {
        let line = rank.line();
        let words = ["InvalidSetting", "IGNIS_PORTS", "19600-19601", "every port is taken"];
        assert!(words.iter().all(|word| line.contains(word)) && !line.contains("MASTER_PORT"), "{line}");
    }
}

#[test]
fn peers_dial_the_advertised_address() {
    as_rank(|_| check_sum(&mut Communicator::from_env()?, 100_000));
    let (ranks, relays) = behind_relays(&Job::new(2));
    all_say(&ranks, &["ok"]);
    assert!(relays.iter().map(|relay| relay.seen().len()).sum::<usize>() > 800_000);
}

#[test]
fn a_unique_id_takes_a_port_of_the_range_and_leaves_it_to_a_rank() {
    let address = own_address();
    let builder = Communicator::builder().interface(&address).transport(Transport::Tcp);
    let builder = builder.ports(format!("{FIRST}-{}", FIRST + 1));
    let id = builder.unique_id().unwrap();
    assert!(format!("{id:?}").contains(&format!("[{address}:{FIRST}]")), "{id:?}");
    std::thread::scope(|scope| {
        for rank in 0..2 {
            let (builder, id) = (&builder, &id);
            scope.spawn(move || check_sum(&mut builder.join(id, rank, 2).unwrap(), 10).unwrap());
        }
    });

    let forwarded = builder.interface(own_address()).advertise("127.0.0.9:40000").unique_id().unwrap();
    assert!(format!("{forwarded:?}").contains("[127.0.0.9:40000]"), "{forwarded:?}");
}

#[test]
fn a_bad_value_is_refused_with_the_name_of_its_variable() {
    let builder = Communicator::builder().interface("127.0.0.1");
    for (builder, name) in [
        (builder.clone().ports("30003-30000"), "IGNIS_PORTS"),
        (builder.clone().advertise("127.0.0.9:40000"), "IGNIS_ADVERTISE"),
        (builder.interface("=l,no-such"), "IGNIS_INTERFACE"),
    ] {
        let error = builder.unique_id().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidSetting);
        assert!(error.to_string().starts_with(&format!("cannot use {name}=")), "{error}");
    }
}

#[test]
fn the_variable_of_another_library_stands_in_and_is_named_in_errors() {
    as_rank(|_| {
        let options = ignis::dynamic::Options::default().or_interface_from("NCCL_SOCKET_IFNAME");
        options.join(None, None).map(drop)
    });
    let job = Job::new(2).with("NCCL_SOCKET_IFNAME", "no-such");
    all_say(&job.start_all(), &["InvalidSetting", "cannot use NCCL_SOCKET_IFNAME="]);
    all_say(&job.with("IGNIS_JOB", fastrand::u64(..)).with("IGNIS_INTERFACE", "lo").start_all(), &["ok"]);
    all_say(&Job::new(2).with("NCCL_SOCKET_IFNAME", "^lo,docker").start_all(), &["ok"]);
}
