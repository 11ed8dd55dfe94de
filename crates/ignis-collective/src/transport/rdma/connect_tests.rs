use std::sync::{Arc, mpsc};

use ignis_rdma::QueuePairOptions;

use super::*;
use crate::net::Channel;
use crate::transport::rdma::tests::{one_adapter, soft};
use crate::transport::testing::{Pair, soon, tcp_sockets};

const TIMEOUT: Duration = Duration::from_secs(120);

/// A real end that listens, and the test in the place of the end that connects.
struct Script {
    peer: Channel,
    outcome: mpsc::Receiver<Connected>,
    rdma: Arc<Rdma>,
    _pair: Pair,
}

impl Script {
    fn start(is_required: bool) -> Self {
        let ([accepted, dialled], pair) = (tcp_sockets(), Pair::default());
        let rdma = Arc::new(one_adapter(is_required));
        let outcome = pair.begin(0, rdma.clone(), accepted);
        Self { peer: Channel::new(dialled), outcome, rdma, _pair: pair }
    }

    fn exchange<T: Serialize + DeserializeOwned>(&mut self, ours: T) -> T {
        self.peer.send(&ours);
        soon(|| self.peer.receive().unwrap())
    }

    fn offer(&mut self) -> Offer {
        let ours = Offer { ring: RemoteRegion::new(0, 0, 0).to_bytes(), address: None, secret: [0; 16] };
        self.exchange(Ok::<_, String>(ours)).unwrap()
    }

    /// Reads the listener's answer, and leaves without completing the connection.
    fn abort(&mut self) -> Verdict {
        use std::io::{Read, Write};
        let offer = self.offer();
        let mut socket = std::net::TcpStream::connect(offer.address.unwrap()).unwrap();
        // An MPA request of revision 2 that promises a first message, and the secret as private data.
        socket
            .write_all(&[&b"MPA ID Req Frame\x10\x02\x00\x14\x80\x01\x40\x01"[..], &offer.secret].concat())
            .unwrap();
        socket.read_exact(&mut [0; 24]).unwrap();
        drop(socket);
        assert!(soon(|| self.peer.receive::<Result<(), String>>().unwrap()).is_err());
        self.peer.send(&Ok::<_, String>(()));
        self.exchange(Verdict::Indifferent)
    }
}

#[test]
fn an_aborted_set_up_is_repeated_with_a_new_queue_pair() {
    let (mut script, card) = (Script::start(true), one_adapter(true).adapters.at(soft().address()).unwrap());
    assert_eq!([script.abort(), script.abort()], [Verdict::TryAgain; 2]);
    let (offer, stream) = (script.offer(), RdmaStream::new(&card).unwrap());
    card.adapter
        .create_connector()
        .unwrap()
        .connect(&stream.qp, offer.address.unwrap(), &offer.secret)
        .unwrap();
    assert_eq!(script.exchange(Ok::<_, String>(())), Ok(()));
    assert_eq!(script.outcome.recv_timeout(TIMEOUT).unwrap().unwrap().transport(), "rdma");
}

#[test]
fn a_set_up_that_is_always_aborted_ends_in_tcp_and_is_not_tried_again() {
    let mut script = Script::start(false);
    assert_eq!(
        [(); 3].map(|()| script.abort()),
        [Verdict::TryAgain, Verdict::TryAgain, Verdict::Indifferent]
    );
    assert_eq!(script.outcome.recv_timeout(TIMEOUT).unwrap().unwrap().transport(), "tcp");

    let next = Pair::connect([script.rdma, Arc::new(one_adapter(false))], tcp_sockets()).unwrap();
    assert!(next.ends.iter().all(|end| end.transport() == "tcp"));
}

#[test]
fn a_peer_that_is_out_of_resources_is_reported_as_that() {
    let mut script = Script::start(true);
    assert!(script.exchange(Err::<Offer, _>(String::from("raise `ulimit -v`"))).is_ok());
    script.exchange(Verdict::Exhausted);
    let error = script.outcome.recv_timeout(TIMEOUT).unwrap().err().unwrap();
    assert_eq!((error.kind(), &*error.to_string()), (io::ErrorKind::ResourceBusy, "raise `ulimit -v`"));
}

#[test]
fn a_connect_that_times_out_is_repeated_for_as_long_as_a_peer_may_be_silent() {
    let adapter = soft();
    let (cq, unserved) = (adapter.create_completion_queue(1).unwrap(), adapter.listen(0).unwrap());
    let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default()).unwrap();
    let connector = adapter.create_connector().unwrap().timeout(Duration::ZERO);
    let timeout = connector.connect(&qp, unserved.local_addr(), &[]).unwrap_err();
    let judge = |is_required, attempts, seconds| {
        let mut rdma = one_adapter(is_required);
        rdma.adapters.options.peer_timeout = Duration::from_secs(600);
        rdma.judge(&timeout, is_required, attempts, Duration::from_secs(seconds))
    };
    assert_eq!([judge(true, 19, 570), judge(true, 1, 9000)], [Verdict::TryAgain; 2]);
    assert_eq!([judge(true, 20, 600), judge(false, 1, 30)], [Verdict::Indifferent; 2]);
}
