//! Transfers on networks that misbehave or listen. Those that need root are ignored, and `.ci/suites/hosts` runs them.

use ignis::Result;
use ignis::transfer::Access;
use ignis_cuda_stand_in::harness::eventually;

use crate::buffer::{Buffer, Kind};
use crate::job::{Job, as_rank};
use crate::namespaces::Network;
use crate::peer::{Peer, obey, to_text};
use crate::relay::Relay;
use crate::setup::{BOTH, INTERFACE, Link, Setup};

/// Below the ports that the system gives to connections.
const PORT: u16 = 19_640;

#[test]
fn nothing_is_on_the_wire_in_the_clear_if_either_end_encrypts() -> Result<()> {
    const MARK: &str = "sent-as-it-stood";
    for encrypts in [[false, false], [true, false], [false, true], [true, true]] {
        let [owner, user] = encrypts.map(|encrypts| {
            let address = format!("127.{}.{}.{}", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
            let relay = Relay::to(&address, PORT);
            let builder = crate::tcp::SETUP.builder().interface(address).ports(PORT).encrypt(encrypts);
            (builder.advertise(relay.address.to_string()).agent(MARK).unwrap(), relay)
        });
        let bytes = MARK.repeat(5000).into_bytes();
        let theirs = Buffer::new(&owner.0, Kind::Heap, &bytes, Access::ReadWrite)?;
        let (mine, remote) =
            (Buffer::new(&user.0, Kind::Heap, &bytes, Access::Local)?, user.0.open(&theirs.ticket())?);
        for direction in BOTH {
            mine.start(direction, &remote, None, Some(MARK.as_bytes()))?.wait()?;
        }
        assert!(mine.bytes() == bytes && theirs.bytes() == bytes);
        let seen = [owner.1.seen(), user.1.seen()].concat();
        assert!(seen.len() > 2 * bytes.len());
        assert_eq!(String::from_utf8_lossy(&seen).contains(MARK), encrypts == [false; 2], "{encrypts:?}");
    }
    Ok(())
}

/// An owner on host 0, and a peer on host 1 that writes its region and reads it back, over slow links.
struct Busy {
    _owner: Peer,
    user: Peer,
    network: Network,
}

impl Busy {
    fn start(job: Job) -> Self {
        let (network, job) = (Network::ipv4(2), job.with(INTERFACE, "eth0").with("IGNIS_PORTS", PORT));
        let [mut owner, mut user] = [0, 1].map(|host| {
            network.shape(host, "eth0", 200);
            Peer(network.on(host, &job, "").start(0))
        });
        assert_eq!(user.ask(format!("keep-busy {}", to_text(&owner.serve(3 << 20)))), "started");
        Self { _owner: owner, user, network }
    }

    /// Resets a host's connections as soon as it is seen to be sending.
    fn reset(&self, host: usize) {
        let before = self.network.sent_bytes(host, "eth0");
        eventually("more traffic", || self.network.sent_bytes(host, "eth0") > before + (256 << 10));
        eventually("a reset", || self.network.reset(host, "") > 0);
    }
}

fn as_peer() {
    as_rank(|_| obey(Setup { link: Link::Any, ..crate::tcp::SETUP }));
}

#[test]
#[ignore = "needs root"]
fn transfers_over_tcp_carry_on_through_resets() {
    as_peer();
    for encrypts in [false, true] {
        let mut busy =
            Busy::start(Job::new(1).with("IGNIS_TRANSPORT", "auto").with("IGNIS_ENCRYPT", encrypts));
        [0, 1, 1, 0, 0, 1].into_iter().for_each(|host| busy.reset(host));
        assert_eq!(busy.user.ask("paths"), "tcp tcp");
    }
}

/// The `soft` provider runs over TCP, so a reset breaks its queue pair, and a firewall can keep it broken.
#[test]
#[ignore = "needs root"]
fn rdma_connects_again_and_else_falls_back_to_tcp_under_auto() {
    as_peer();
    let job = Job::new(1).with("IGNIS_TRANSPORT", "auto").with("IGNIS_TEST_SOFT_UNDER_AUTO", 1);
    let mut busy = Busy::start(job.with("IGNIS_LOG", "warn"));
    for host in [0, 1] {
        busy.reset(host);
        assert_eq!(busy.user.ask("paths"), "rdma rdma");
    }
    busy.network.filter(0, &format!("iif eth0 ct state new tcp dport != {PORT} reject with tcp reset"));
    busy.reset(1);
    assert_eq!(busy.user.ask("paths"), "tcp tcp");
    busy.user.0.child.kill().unwrap();
    let log = busy.user.0.log();
    assert!(log.contains("using TCP to agent \"far\""), "{log}");
}
