//! Runs the rounds for made-up jobs.

use std::net::IpAddr;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::protocol::ProcessKey;
use super::rounds::{Placement, Ports, RankInfo, Rounds};
use super::table::ROOTS;
use crate::endpoint::InterfaceAddress;
use crate::net::{SilenceLimits, encode};

/// A rank whose host has the hint `hint`, and the address `source`.
fn info(hint: usize, source: usize, numa_node: Option<u32>) -> RankInfo {
    let address = |number: usize| IpAddr::from((0xc612_0000 + number as u32).to_be_bytes());
    RankInfo {
        nonce: [0; 16],
        host: (hint as u128).to_le_bytes(),
        process: ProcessKey::default(),
        sharing: Ok([0; 12]),
        required: None,
        processors: vec![0xff; 16],
        numa_node,
        cache: None,
        quotas: Default::default(),
        route: Some((address(source), address(0))),
        shared_settings: Default::default(),
        limits: SilenceLimits { peer_timeout: Duration::from_secs(30), pause_timeout: None },
    }
}

#[derive(Default)]
struct Job {
    rounds: Rounds,
    round: usize,
    /// The bytes of all answers so far.
    sent: usize,
}

impl Job {
    fn round<T: DeserializeOwned>(&mut self, said: impl Iterator<Item = impl Serialize>) -> Vec<T> {
        let answers = self.rounds.answer(self.round, &Vec::from_iter(said.map(|it| encode(&it)))).unwrap();
        (self.round, self.sent) = (self.round + 1, self.sent + answers.concat().len());
        answers.iter().map(|answer| postcard::from_bytes(answer).unwrap()).collect()
    }

    /// A leader can read the memory of the followers that have its address.
    fn place(&mut self, infos: &[RankInfo]) -> Vec<Placement> {
        self.round::<()>(infos.iter());
        let followers: Vec<Vec<usize>> = self.round(infos.iter().map(|_| None::<String>));
        self.round(followers.into_iter().zip(infos).map(|(followers, leader)| {
            Vec::from_iter(followers.into_iter().filter(|&rank| infos[rank].route != leader.route))
        }))
    }
}

/// All that the rendezvous sends, in bytes for each rank.
fn bytes_for_each_rank(size: usize, info: impl Fn(usize) -> RankInfo) -> usize {
    let mut job = Job::default();
    job.place(&Vec::from_iter((0..size).map(info)));
    let address = InterfaceAddress { id: u128::MAX, ..InterfaceAddress::default() };
    job.round::<()>((0..size).map(|_| Ports { address: address.clone(), communicator: 0, table: Some(1) }));
    (job.sent + ROOTS * job.rounds.table.unwrap().len()) / size
}

#[test]
fn the_rendezvous_sends_about_as_much_for_each_of_4096_ranks_as_for_each_of_256() {
    type Layout = fn(usize) -> RankInfo;
    let layouts: [(&str, Layout); 4] = [
        ("one host", |rank| info(0, 0, Some(rank as u32 % 2))),
        ("8 ranks on a host", |rank| info(rank / 8, rank / 8, None)),
        ("a host for each rank", |rank| info(rank, rank, None)),
        ("clones of one machine", |rank| info(0, rank / 8, None)),
    ];
    for (name, layout) in layouts {
        let [few, many] = [256, 4096].map(|size| bytes_for_each_rank(size, layout));
        assert!(many < few * 5 / 4, "{name}: {few} and {many} bytes");
    }
}

#[test]
fn a_rank_learns_which_nodes_the_ranks_on_either_side_of_it_have() {
    let nodes = [Some(1), None, Some(0), Some(1), Some(1), Some(0)];
    let infos = Vec::from_iter(nodes.iter().flat_map(|&node| [info(0, 0, node), info(1, 1, Some(7))]));
    let sorted = |nodes: &[Option<u32>]| {
        let mut nodes = nodes.to_vec();
        nodes.sort();
        nodes
    };
    for (index, placement) in Job::default().place(&infos).iter().step_by(2).enumerate() {
        let host = placement.host_ranks(nodes[index]);
        assert_eq!((host.index, host.nodes[index]), (index, nodes[index]));
        assert_eq!(sorted(&host.nodes[..index]), sorted(&nodes[..index]));
        assert_eq!(sorted(&host.nodes[index + 1..]), sorted(&nodes[index + 1..]));
    }
}
