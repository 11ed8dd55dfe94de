//! Connections and links with no endpoint behind them, for the transports' own tests.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex, mpsc};
use std::task::Waker;
use std::time::{Duration, Instant};

use ignis_os::local;
use ignis_os::socket::Socket;

use super::{Connected, Connection, Control, Cursor, LinkSlot, LinkSpec, Setup, Transport, ZeroCopy};
use crate::base::lock;
use crate::model::topology::Topology;
use crate::net::Channel;

pub fn soon<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::yield_now();
    }
}

pub fn tcp_sockets() -> [Socket; 2] {
    let listener = Socket::listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let dialled = Socket::connect(listener.local_address().unwrap()).unwrap();
    [soon(|| listener.accept().unwrap()), dialled]
}

pub fn local_sockets() -> [Socket; 2] {
    let name = format!("ignis-test-{}", fastrand::u64(..));
    let listener = local::Listener::bind(&name).unwrap();
    let dialled = local::connect(&name).unwrap().0;
    [soon(|| listener.socket().accept().unwrap()), dialled]
}

/// Both ends of a connection that is being set up, with the control messages that wait for each.
#[derive(Default)]
pub struct Pair {
    pub ends: Vec<Arc<dyn Connection>>,
    mail: [Arc<Mutex<Vec<Vec<u8>>>>; 2],
    alive: Arc<()>,
    /// The NUMA node on which each end takes the other to be.
    pub peer_node: Option<u32>,
}

impl Pair {
    /// Begins the set-up of one end.
    pub fn begin(
        &self,
        end: usize,
        transport: Arc<dyn Transport>,
        socket: Socket,
    ) -> mpsc::Receiver<Connected> {
        let (mail, (sender, outcome)) = (Arc::clone(&self.mail[1 - end]), mpsc::channel());
        let control = Control {
            send: Arc::new(move |message| lock(&mail).push(message)),
            wake: Arc::new(|| ()),
            peer: Arc::downgrade(&self.alive),
        };
        let (channel, peer_process, peer_address) =
            (Channel::new(socket), std::process::id(), transport.address());
        let setup = Setup { channel, peer_process, peer_address, is_listener: end == 0, control };
        transport.connect(setup, Box::new(move |connected| drop(sender.send(connected))));
        outcome
    }

    pub fn connect(
        [one, other]: [Arc<dyn Transport>; 2],
        [accepted, dialled]: [Socket; 2],
    ) -> std::io::Result<Self> {
        let pair = Self::default();
        let [one, other] =
            [pair.begin(0, one, accepted), pair.begin(1, other, dialled)].map(|it| it.recv().unwrap());
        assert_eq!(one.is_ok(), other.is_ok(), "the ends came to different decisions");
        Ok(Self { ends: vec![one?, other?], ..pair })
    }

    /// Does what the two endpoint threads would.
    pub fn serve(&self) {
        for (connection, mail) in self.ends.iter().zip(&self.mail) {
            let messages = std::mem::take(&mut *lock(mail));
            messages.iter().for_each(|message| connection.receive(message));
            connection.poll();
        }
    }

    /// Opens both ends of a link, for a communicator of `ranks` ranks on one host.
    pub fn open(&self, id: u64, ranks: usize) -> [LinkSlot; 2] {
        let topology = Arc::new(Topology::uniform(1, ranks));
        let spec = || LinkSpec {
            id,
            peer_id: id,
            peer_node: self.peer_node,
            topology: Arc::clone(&topology),
            waker: Waker::noop().clone(),
        };
        let (mut openings, mut links) =
            ([0, 1].map(|end| Arc::clone(&self.ends[end]).open(spec())), [None, None]);
        soon(|| {
            self.serve();
            for (link, opening) in links.iter_mut().zip(&mut openings).filter(|(link, _)| link.is_none()) {
                *link = opening().unwrap();
            }
            links.iter().all(Option::is_some).then_some(())
        });
        links.map(Option::unwrap)
    }

    /// Sends a message whose header gives its length.
    pub fn send(&self, link: &mut LinkSlot, payload: &[u8]) {
        let mut cursor = Cursor::default();
        soon(|| self.try_send(link, payload, &mut cursor).then_some(()));
    }

    /// Sends some more of such a message. Returns whether it is done.
    pub fn try_send(&self, link: &mut LinkSlot, payload: &[u8], cursor: &mut Cursor) -> bool {
        self.serve();
        link.send(&[payload.len() as u64, 2, 3], payload, ZeroCopy::Never, cursor);
        assert!(!matches!(link, LinkSlot::Broken(_)));
        cursor.is_done(payload.len())
    }
}

pub fn receive(link: &mut LinkSlot) -> Vec<u8> {
    let [len, 2, 3] = soon(|| link.header()) else { panic!("another header") };
    let mut payload = Vec::new();
    while payload.len() < len as usize {
        let view = soon(|| Some(link.peek(1, len as usize - payload.len())).filter(|view| view.bytes > 0));
        // SAFETY: a view stays valid until the link's next call, and the peer has not failed.
        payload.extend_from_slice(unsafe { std::slice::from_raw_parts(view.start, view.bytes) });
        assert!(link.consume(view.bytes));
    }
    payload
}
