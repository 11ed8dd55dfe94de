use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_rdma::{Adapter, Provider, RemoteRegion};

use super::adapter::Adapters;
use super::card::Card;
use super::connect::Offer;
use super::options::Options;
use super::pairing::Listed;
use super::rings::{LARGE_RING, SMALL_RING};
use super::{CardTraffic, Rdma};
use crate::base::lock;
use crate::base::settings::HostRanks;
use crate::net::Channel;
use crate::transport::testing::{Pair, receive, soon, tcp_sockets};
use crate::transport::{Cursor, LinkSlot};

pub fn soft() -> Adapter {
    Adapter::builder().provider(Provider::Soft).address(Ipv4Addr::LOCALHOST.into()).open().unwrap()
}

/// The provider and addresses of two cards. `IGNIS_TEST_CARDS` gives those of verbs devices.
fn two_cards() -> (Provider, Vec<IpAddr>) {
    let (provider, text) = match std::env::var("IGNIS_TEST_CARDS") {
        Ok(text) => (Provider::Verbs, text),
        Err(_) => (Provider::Soft, "127.0.0.1,127.0.0.2".into()),
    };
    (provider, text.split(',').map(|address| address.parse().unwrap()).collect())
}

/// A rank that has `count` cards of its own, and the rest of two as spares.
pub fn cards(count: usize, is_required: bool) -> Rdma {
    let (provider, addresses) = two_cards();
    let list = |(index, &address)| Listed { address: Some(address), is_own: index < count, is_proven: false };
    let options = Options { is_required, peer_timeout: Duration::from_secs(30), ..Options::default() };
    Rdma::new(Adapters::new(options, provider, addresses.iter().enumerate().map(list).collect()), 2)
}

/// A rank that has one `soft` adapter.
pub fn one_adapter(is_required: bool) -> Rdma {
    let listed = vec![Listed { address: Some(Ipv4Addr::LOCALHOST.into()), is_own: true, is_proven: true }];
    Rdma::new(Adapters::new(Options { is_required, ..Options::default() }, Provider::Soft, listed), 2)
}

pub fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    // The length of the pattern is prime, so a piece that lands in the wrong place shows.
    let mut pattern = vec![0; 65_521];
    fastrand::Rng::with_seed(seed).fill(&mut pattern);
    let mut bytes = pattern.repeat(len / pattern.len() + 1);
    bytes.truncate(len);
    bytes
}

fn card(rdma: &Rdma, index: usize) -> Arc<Card> {
    rdma.adapters.at(rdma.adapters.listed[index].address.unwrap()).unwrap()
}

pub struct Ends {
    pub pair: Pair,
    ranks: [Arc<Rdma>; 2],
    /// Whether a message may be partly read and partly copied.
    pub may_decline: bool,
}

impl Ends {
    pub fn connect(ranks: [impl Into<Arc<Rdma>>; 2]) -> std::io::Result<Self> {
        let ranks = ranks.map(Into::into);
        let pair = Pair::connect(ranks.clone().map(|rdma| rdma as _), tcp_sockets())?;
        Ok(Self { pair, ranks, may_decline: false })
    }

    pub fn card(&self, end: usize, index: usize) -> Arc<Card> {
        card(&self.ranks[end], index)
    }

    /// Does what the endpoints would for a connection that has lost its path.
    pub fn fall_back_to_tcp(&self) {
        for (end, socket) in self.pair.ends.iter().zip(tcp_sockets()) {
            let mut channel = Channel::new(socket);
            channel.id = 1;
            assert!(end.add_path(channel).is_some_and(|cause| !cause.is_empty()));
            assert_eq!(end.transport(), "tcp");
        }
    }

    /// That of each of an end's own cards.
    pub fn traffic(&self, end: usize) -> Vec<CardTraffic> {
        let own = self.ranks[end].adapters.listed.iter().filter(|card| card.is_own).count();
        (0..own).map(|index| self.card(end, index).traffic()).collect()
    }
}

#[test]
fn auto_does_not_take_soft() {
    let options = Options { provider: Some(Provider::Soft), ..Options::default() };
    assert!(Adapters::open(options, &HostRanks::alone(), &[[192, 0, 2, 1].into()]).unwrap().is_none());
}

#[test]
fn when_one_end_has_no_rdma_both_take_tcp_or_both_fail() {
    for broken in 0..2 {
        let connect = |is_required| {
            let ranks = [one_adapter(is_required), one_adapter(is_required)];
            card(&ranks[broken], 0).adapter.close().unwrap();
            Ends::connect(ranks).map(|ends| ends.pair)
        };
        let pair = connect(false).unwrap();
        assert!(pair.ends.iter().all(|end| end.transport() == "tcp"));
        let [mut one, mut other] = pair.open(1, 2);
        pair.send(&mut one, b"over TCP");
        assert_eq!(receive(&mut other), b"over TCP");
        assert!(connect(true).is_err_and(|error| error.to_string().contains("closed")));
    }
}

#[test]
fn a_spare_card_stands_in_for_one_that_is_broken_or_has_failed_before() {
    for is_remembered in [false, true] {
        let (ranks, address) = ([cards(1, true), cards(1, true)], two_cards().1[0]);
        match is_remembered {
            true => lock(&ranks[1].history).note([address; 2], false, Instant::now()),
            false => card(&ranks[0], 0).adapter.close().unwrap(),
        }
        let ends = Ends::connect(ranks).unwrap();
        let [mut one, mut other] = ends.pair.open(1, 2);
        ends.pair.send(&mut one, b"by the spare");
        assert_eq!(receive(&mut other), b"by the spare");
        assert_eq!([0, 1].map(|index| ends.card(0, index).traffic().copied_in > 0), [false, true]);
    }
}

#[test]
fn a_late_connection_has_a_small_ring_until_it_carries_large_messages() {
    let ranks = [cards(1, true), cards(1, true)].map(Arc::new);
    let mut all: Vec<_> = (0..5).map(|_| Ends::connect(ranks.clone()).unwrap()).collect();
    let payload = random_bytes(3 << 20, 7);
    // How far a sender gets while its receiver does not read. Credits that are owed may keep it from half its ring.
    let window = |ends: &Ends, id, least| {
        let ([mut sender, mut receiver], mut cursor) = (ends.pair.open(id, 2), Cursor::default());
        (0..50).for_each(|_| assert!(!ends.pair.try_send(&mut sender, &payload, &mut cursor)));
        soon(|| {
            (ends.pair.try_send(&mut sender, &payload, &mut cursor), cursor.bytes > least).1.then_some(())
        });
        let window = cursor.bytes;
        std::thread::scope(|scope| {
            scope.spawn(|| soon(|| ends.pair.try_send(&mut sender, &payload, &mut cursor).then_some(())));
            assert!(receive(&mut receiver) == payload);
        });
        window
    };
    let late = all.pop().unwrap();
    assert!(window(&all[3], 1, LARGE_RING / 2) <= LARGE_RING);
    assert!(window(&late, 1, SMALL_RING / 2) <= SMALL_RING);
    assert!(window(&late, 2, 2 * SMALL_RING) <= LARGE_RING);
}

#[test]
fn a_queue_pair_that_fails_in_mid_message_is_replaced_by_tcp() {
    for (broken, count) in [(0, 1), (1, 1), (0, 2)] {
        let ends = Ends::connect([cards(count, false), cards(count, false)]).unwrap();
        let (pair, payload) = (&ends.pair, random_bytes(3 << 20, 5));
        let ([mut sender, mut reader], mut cursor) = (pair.open(1, 2), Cursor::default());
        soon(|| (pair.try_send(&mut sender, &payload, &mut cursor), cursor.bytes > 0).1.then_some(()));
        assert!(pair.ends.iter().all(|end| end.transport() == "rdma"));

        ends.card(broken, count - 1).adapter.close().unwrap();
        soon(|| {
            assert!(!pair.try_send(&mut sender, &payload, &mut cursor));
            pair.ends.iter().all(|end| end.demand().unwrap().paths.is_empty()).then_some(())
        });
        ends.fall_back_to_tcp();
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
            (Channel::new(accepted), pair.begin(1, Arc::new(one_adapter(is_required)), dialled));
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
    let mut pair = Ends::connect([one_adapter(true), one_adapter(true)]).unwrap().pair;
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

#[test]
fn the_rank_with_the_fewest_cards_prices_the_links_between_hosts() {
    use crate::transport::{TRANSPORTS, capabilities};
    let addresses = |cards: usize| {
        let card = super::Listed { address: Some([192, 0, 2, 1].into()), is_own: true, is_proven: true };
        Vec::from_iter(TRANSPORTS.iter().map(|factory| match factory.name() {
            "rdma" => (cards > 0).then(|| postcard::to_allocvec(&vec![card; cards]).unwrap()),
            _ => Some(Vec::new()),
        }))
    };
    let topology = super::Topology::uniform(2, 1);
    let bytes_per_microsecond = |cards: [usize; 2]| {
        let [_, remote] = capabilities(&topology, cards.map(addresses).iter().map(Vec::as_slice));
        remote.per_byte.recip().round()
    };
    assert_eq!([[2, 2], [2, 1], [2, 0]].map(bytes_per_microsecond), [24_000.0, 12_000.0, 3_000.0]);
}
