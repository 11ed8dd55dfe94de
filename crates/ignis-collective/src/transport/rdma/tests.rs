use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use ignis_rdma::{Adapter, Provider, RemoteRegion};

use super::Rdma;
use super::adapter::{Adapters, Options};
use super::connect::Offer;
use crate::net::Channel;
use crate::transport::tcp::Tcp;
use crate::transport::testing::{Pair, receive, soon, tcp_sockets};
use crate::transport::{Cursor, LinkSlot, Transport};

fn soft() -> Adapter {
    Adapter::builder().provider(Provider::Soft).address(Ipv4Addr::LOCALHOST.into()).open().unwrap()
}

fn transport(adapter: Adapter, is_required: bool) -> Arc<dyn Transport> {
    Arc::new(Rdma {
        adapters: Adapters::new(Some(adapter)),
        is_required,
        ring_bytes: 128 << 10,
        tcp: Tcp::new(2),
    })
}

fn connect(adapters: [Adapter; 2], is_required: bool) -> std::io::Result<Pair> {
    Pair::connect(adapters.map(|adapter| transport(adapter, is_required)), tcp_sockets())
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
    let chosen = |adapters: &[_], options: &Options, is_required, advertised: usize| {
        let found = options.choose(adapters, is_required, &all[advertised].addresses);
        found.and_then(|(_, address)| all.iter().position(|adapter| adapter.addresses == [address]))
    };
    let verbs = Options { provider: Some(Provider::Verbs), ..Options::default() };
    assert_eq!(
        [0, 1, 3].map(|advertised| chosen(&all, &verbs, false, advertised)),
        [Some(2), Some(2), Some(3)]
    );
    assert_eq!(chosen(&all[..2], &verbs, false, 0), None);
    assert_eq!(chosen(&all[..2], &Options::default(), true, 0), None);
    assert_eq!(chosen(&all[..2], &verbs, true, 0), Some(1));
    assert_eq!(chosen(&all, &Options { address: Some(all[3].addresses[0]), ..verbs }, false, 2), Some(3));

    let soft_named = Options { provider: Some(Provider::Soft), ..Options::default() };
    assert!(Adapters::open(&soft_named, false, &all[0].addresses, 128 << 10).unwrap().is_none());
}

#[test]
fn when_one_end_has_no_rdma_both_take_tcp_or_both_fail() {
    for broken in 0..2 {
        let adapters = [soft(), soft()];
        adapters[broken].close().unwrap();
        let pair = connect(adapters.clone(), false).unwrap();
        assert!(pair.ends.iter().all(|end| end.transport() == "tcp"));
        let [mut one, mut other] = pair.open(1, 2);
        pair.send(&mut one, b"over TCP");
        assert_eq!(receive(&mut other), b"over TCP");
        assert!(connect(adapters, true).is_err_and(|error| error.to_string().contains("closed")));
    }
}

#[test]
fn a_queue_pair_that_fails_in_mid_message_is_replaced_by_tcp() {
    for broken in 0..2 {
        let adapters = [soft(), soft()];
        let pair = connect(adapters.clone(), false).unwrap();
        let ([mut sender, mut reader], mut payload) = (pair.open(1, 2), vec![0; 3 << 20]);
        fastrand::Rng::with_seed(5).fill(&mut payload);
        let mut cursor = Cursor::default();
        soon(|| (pair.try_send(&mut sender, &payload, &mut cursor), cursor.bytes > 0).1.then_some(()));
        assert!(pair.ends.iter().all(|end| end.transport() == "rdma"));

        adapters[broken].close().unwrap();
        soon(|| {
            assert!(!pair.try_send(&mut sender, &payload, &mut cursor));
            pair.ends.iter().all(|end| end.demand().unwrap().paths.is_empty()).then_some(())
        });
        for (end, socket) in pair.ends.iter().zip(tcp_sockets()) {
            let mut channel = Channel::new(socket);
            channel.id = 1;
            assert!(end.add_path(channel).is_some_and(|cause| !cause.is_empty()));
            assert_eq!(end.transport(), "tcp");
        }
        std::thread::scope(|scope| {
            scope.spawn(|| soon(|| pair.try_send(&mut sender, &payload, &mut cursor).then_some(())));
            assert!(receive(&mut reader) == payload);
        });
    }
}

#[test]
fn a_peer_that_leaves_halfway_is_not_taken_for_a_failure_of_rdma() {
    for is_required in [true, false] {
        let ([accepted, dialled], pair) = (tcp_sockets(), Pair::default());
        let (mut peer, dialler) =
            (Channel::new(accepted), pair.begin(1, transport(soft(), is_required), dialled));
        let listener = soft().listen(0).unwrap();
        let (ring, address) = (RemoteRegion::new(0, 0, 0).to_bytes(), Some(listener.local_addr()));
        peer.send(&Ok::<_, String>(Offer { ring, address, secret: [0; 16] }));
        peer.send(&Ok::<_, String>(()));
        drop(listener.next_request(Duration::from_secs(120)).unwrap());
        assert!(soon(|| peer.receive::<Result<Offer, String>>().unwrap()).is_ok());
        assert!(soon(|| peer.receive::<Result<(), String>>().unwrap()).is_err());
        drop(peer);
        let error = dialler.recv().unwrap().err().expect("no connection");
        assert_ne!(error.kind(), std::io::ErrorKind::Unsupported, "{error}");
    }
}

#[test]
fn credits_hold_back_a_sender_and_what_it_sent_outlives_it() {
    let mut pair = connect([soft(), soft()], true).unwrap();
    let ([mut one, mut other], mut random) = (pair.open(1, 2), fastrand::Rng::with_seed(3));
    let sizes = (0..300).map(|index| random.usize(..[1, 100, 9000, 300_000][index % 4]));
    let payloads: Vec<Vec<u8>> =
        sizes.chain([70_000, 8]).enumerate().map(|(index, len)| vec![index as u8; len]).collect();
    let (most, last) = payloads.split_at(300);
    std::thread::scope(|scope| {
        scope.spawn(|| most.iter().for_each(|payload| pair.send(&mut one, payload)));
        std::thread::sleep(Duration::from_millis(30));
        most.iter().for_each(|payload| assert!(receive(&mut other) == *payload));
    });
    last.iter().for_each(|payload| pair.send(&mut one, payload));
    drop(one);
    pair.ends.remove(0);
    last.iter().for_each(|payload| assert!(receive(&mut other) == *payload));
    soon(|| (other.header().is_none() && matches!(other, LinkSlot::Broken(_))).then_some(()));
}
