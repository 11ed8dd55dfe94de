use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ignis_os::doorbell::Doorbell;
use ignis_os::socket::Socket;
use ignis_rdma::{Adapter, Provider, RemoteRegion};

use super::Options as Settings;
use super::adapter::choose;
use super::connect::Offer;
use super::{Fabric, Opening};
use crate::Transport;
use crate::net::Channel;
use crate::transport::{Cursor, Link, ZeroCopy};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn soft() -> Adapter {
    Adapter::builder().provider(Provider::Soft).address(LOOPBACK).open().unwrap()
}

fn settings(transport: Transport, rdma_provider: Option<Provider>) -> Settings {
    Settings { transport, rdma_provider, rdma_address: None, nd_provider: None }
}

fn soon<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(120));
        std::thread::yield_now();
    }
}

type Opened = std::io::Result<(Link, Option<String>)>;

fn channels() -> [Channel; 2] {
    let listener = Socket::listen((LOOPBACK, 0).into()).unwrap();
    let dialled = Socket::connect(listener.local_address().unwrap()).unwrap();
    [soon(|| listener.accept().unwrap()), dialled].map(Channel::new)
}

fn begin(channel: Channel, adapter: Adapter, listens: bool, is_required: bool) -> JoinHandle<Opened> {
    let opening = Opening {
        channel,
        fabric: Arc::new(Fabric::new(Some(adapter), is_required)),
        listens,
        ranks: 64,
        doorbell: Doorbell::new().unwrap(),
        is_wanted: Box::new(|| true),
    };
    std::thread::spawn(|| opening.finish())
}

fn open([one, other]: [Adapter; 2], is_required: bool) -> [Opened; 2] {
    let [accepted, dialled] = channels();
    [begin(accepted, one, true, is_required), begin(dialled, other, false, is_required)]
        .map(|thread| thread.join().unwrap())
}

fn send(link: &mut Link, payload: &[u8]) {
    let mut cursor = Cursor::default();
    soon(|| {
        link.send(&[payload.len() as u64, 2, 3], payload, ZeroCopy::Never, &mut cursor);
        assert!(!matches!(link, Link::Broken(_)));
        cursor.is_done(payload.len()).then_some(())
    });
}

fn receive(link: &mut Link) -> Vec<u8> {
    let [len, 2, 3] = soon(|| link.header()) else { panic!("another header") };
    let mut payload = Vec::new();
    while payload.len() < len as usize {
        let lent = soon(|| Some(link.borrow(1, len as usize - payload.len())).filter(|lent| lent.bytes > 0));
        // SAFETY: the link has lent them, and its peer is sound.
        payload.extend_from_slice(unsafe { std::slice::from_raw_parts(lent.start, lent.bytes) });
        assert!(link.release(lent.bytes));
    }
    payload
}

#[test]
fn auto_takes_only_cards_and_prefers_the_proven_network() {
    let adapter = |provider, is_hardware, host| {
        let mut info = soft().info().clone();
        (info.provider, info.is_hardware, info.addresses) =
            (provider, is_hardware, vec![IpAddr::from([192, 0, 2, host])]);
        info
    };
    let all = [
        adapter(Provider::Soft, false, 1),
        adapter(Provider::Verbs, false, 2),
        adapter(Provider::Verbs, true, 3),
        adapter(Provider::Verbs, true, 4),
    ];
    let chosen = |adapters: &[_], settings: &Settings, advertised: usize| {
        let found = choose(adapters, settings, &all[advertised].addresses);
        found.and_then(|(_, address)| all.iter().position(|adapter| adapter.addresses == [address]))
    };
    let auto = settings(Transport::Auto, Some(Provider::Verbs));
    assert_eq!([0, 1, 3].map(|advertised| chosen(&all, &auto, advertised)), [Some(2), Some(2), Some(3)]);
    assert_eq!(chosen(&all[..2], &auto, 0), None);
    assert_eq!(chosen(&all[..2], &settings(Transport::Rdma, None), 0), None);
    assert_eq!(chosen(&all[..2], &settings(Transport::Rdma, Some(Provider::Verbs)), 0), Some(1));
    assert_eq!(chosen(&all, &Settings { rdma_address: Some(all[3].addresses[0]), ..auto }, 2), Some(3));

    let soft_named = settings(Transport::Auto, Some(Provider::Soft));
    assert!(Fabric::open(&soft_named, &all[0].addresses, 2).unwrap().is_none());
}

#[test]
fn when_one_end_has_no_rdma_both_take_tcp_or_both_fail() {
    for broken in 0..2 {
        let adapters = [soft(), soft()];
        adapters[broken].close().unwrap();
        let [(mut one, why), (mut other, why_too)] = open(adapters.clone(), false).map(Result::unwrap);
        assert!([why, why_too].iter().all(|why| why.as_ref().unwrap().contains("closed")));
        send(&mut one, b"over TCP");
        assert_eq!(receive(&mut other), b"over TCP");
        assert!(
            open(adapters, true)
                .iter()
                .all(|end| end.as_ref().is_err_and(|it| it.to_string().contains("closed")))
        );
    }
}

#[test]
fn a_peer_that_leaves_halfway_is_not_taken_for_a_failure_of_rdma() {
    for is_required in [true, false] {
        let [mut peer, dialled] = channels();
        let dialler = begin(dialled, soft(), false, is_required);
        let listener = soft().listen(0).unwrap();
        let (ring, address) = (RemoteRegion::new(0, 0, 0).to_bytes(), Some(listener.local_addr()));
        peer.send(&Ok::<_, String>(Offer { ring, address, secret: [0; 16] }));
        peer.send(&Ok::<_, String>(()));
        drop(listener.next_request(Duration::from_secs(120)).unwrap());
        assert!(soon(|| peer.receive::<Result<Offer, String>>().unwrap()).is_ok());
        assert!(soon(|| peer.receive::<Result<(), String>>().unwrap()).is_err());
        drop(peer);
        let error = dialler.join().unwrap().err().expect("no link");
        assert_ne!(error.kind(), std::io::ErrorKind::Unsupported, "{error}");
    }
}

#[test]
fn credits_hold_back_a_sender_and_what_it_sent_outlives_it() {
    let [(mut one, _), (mut other, _)] = open([soft(), soft()], true).map(Result::unwrap);
    let mut random = fastrand::Rng::with_seed(3);
    let sizes = (0..300).map(|index| random.usize(..[1, 100, 9000, 300_000][index % 4]));
    let payloads: Vec<Vec<u8>> =
        sizes.chain([70_000, 8]).enumerate().map(|(index, len)| vec![index as u8; len]).collect();
    let (most, last) = payloads.split_at(300);
    std::thread::scope(|scope| {
        scope.spawn(|| most.iter().for_each(|payload| send(&mut one, payload)));
        std::thread::sleep(Duration::from_millis(30));
        most.iter().for_each(|payload| assert!(receive(&mut other) == *payload));
    });
    last.iter().for_each(|payload| send(&mut one, payload));
    drop(one);
    last.iter().for_each(|payload| assert!(receive(&mut other) == *payload));
    soon(|| (other.header().is_none() && matches!(other, Link::Broken(_))).then_some(()));
}
