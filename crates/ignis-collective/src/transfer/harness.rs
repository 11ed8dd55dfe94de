//! Gives both ends of a session arbitrary messages, for the fuzzer and the property tests.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::time::Duration;

use ignis_os::fork::ForkSafe;
use serde::Deserialize;

use super::agent::closed;
use super::catalog::Catalog;
use super::completion::Completion;
use super::initiator::{Initiator, TransferState};
use super::owner::Owner;
use super::pieces::{Piece, Pieces};
use super::place::Place;
use super::region::{Access, RegionState};
use super::remote::RemoteState;
use super::session::Session;
use super::ticket::{Contact, Ticket, proof_key};
use super::wire::{Envelope, Message, Opened, Profile, Refusal, Request, Route, Verb};
use super::worker::Worker;
use crate::base::lock;
use crate::endpoint::{InterfaceAddress, PortWaker};
use crate::harness::decode;
use crate::transport::{Cursor, Header, Link, LinkSlot, View, ZeroCopy};

const SIZE: usize = 16;
const UNTOUCHED: u8 = 0xa5;

#[derive(Deserialize)]
enum Step {
    /// A request to the owner that is in turn, with so many of its bytes.
    Request(u8, Verb, Vec<Piece>, u8),
    /// A message for one end's link: its number, its outcome, and so many bytes.
    Data(bool, u8, Option<Result<(), Refusal>>, u8),
    Start(bool, bool, Vec<Piece>),
    Cancel,
    Control(bool, Message),
    Link(bool, Header, Vec<u8>),
    Ticket(Vec<u8>),
}

type Messages = Arc<Mutex<VecDeque<(Header, Vec<u8>)>>>;

/// A link that drops what is sent, and gives what the input says.
struct Scripted(Messages, VecDeque<u8>);

impl Link for Scripted {
    fn send(&mut self, _: &Header, payload: &[u8], _: ZeroCopy, cursor: &mut Cursor) -> io::Result<()> {
        *cursor = Cursor::at(std::hint::black_box(payload.to_vec()).len());
        Ok(())
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        Ok(lock(&self.0).pop_front().map(|(header, payload)| (self.1.extend(payload), header).1))
    }

    fn peek(&mut self, _: usize, _: usize) -> io::Result<View> {
        Ok(View::of(self.1.as_slices().0))
    }

    fn consume(&mut self, bytes: usize) -> io::Result<()> {
        self.1.drain(..bytes);
        Ok(())
    }
}

/// Its thread has ended, so only the harness makes passes.
fn stopped_worker() -> &'static Arc<Worker> {
    static WORKER: ForkSafe<OnceLock<Arc<Worker>>> = ForkSafe::new(OnceLock::new());
    WORKER.get_or_init(|| Worker::start().inspect(|worker| worker.stop()).unwrap())
}

/// No message may make an end panic, or change a byte that no ticket lets it write.
pub fn transfers(bytes: &[u8]) -> usize {
    // A gap, a writable region whose second half is viewed, a readable region, a gap, the initiator's region, a gap.
    let mut memory = [UNTOUCHED; 6 * SIZE];
    let (start, catalog) = (memory.as_mut_ptr(), Arc::new(Catalog::new(None).unwrap()));
    let regions = [(1, Access::ReadWrite), (2, Access::Read), (4, Access::Local)].map(|(index, access)| {
        // SAFETY: the memory is left alone until the regions have been revoked.
        let place = unsafe { Place::new(start.add(index * SIZE), SIZE, true, None) };
        catalog.register(index as u64, place, access).unwrap()
    });
    let _view = regions[0].claim(SIZE / 2..SIZE, false).unwrap();
    let count = converse(&catalog, &regions, bytes);
    regions.iter().for_each(|region| catalog.revoke(region).unwrap());
    let may_change = |offset| (SIZE..SIZE + SIZE / 2).contains(&offset) || offset / SIZE == 4;
    assert!(memory.iter().enumerate().all(|(offset, &byte)| byte == UNTOUCHED || may_change(offset)));
    count
}

fn converse(catalog: &Arc<Catalog>, regions: &[Arc<RegionState>; 3], bytes: &[u8]) -> usize {
    let (name, gate) = (String::new, catalog.gates.take().unwrap());
    let new = |mailbox| Owner::new(Arc::clone(catalog), mailbox, (0, "".into()), Route::Tcp);
    let owner = Session::new(stopped_worker(), PortWaker::detached(), name(), new);
    let initiator = Session::new(stopped_worker(), PortWaker::detached(), name(), |it| {
        Initiator::new(it, 0, gate, Arc::default(), None)
    });
    let (mailboxes, links) = ([&owner.mailbox, &initiator.mailbox], <[Messages; 2]>::default());
    for (mailbox, link) in mailboxes.iter().zip(&links) {
        mailbox.deliver(|mail| {
            mail.link = Some(LinkSlot::Other(Box::new(Scripted(Arc::clone(link), VecDeque::new()))))
        });
    }
    let tell =
        |end: bool, message| mailboxes[usize::from(end)].deliver(|mail| mail.messages.push_back(message));
    for (handle, region) in (0..).zip(regions) {
        let (grant, secret) = catalog.grant(region);
        tell(false, Message::Open { handle, grant, proof: proof_key(&secret, 0).sign(&handle) });
    }
    let profile = Profile {
        name: name(),
        host: [0; 16],
        peer_timeout: Duration::MAX,
        encrypts: false,
        has_rdma: false,
    };
    let contact = Arc::new(Contact { address: InterfaceAddress::default(), port: 0, key: [0; 32], profile });
    let (grant, secret) = catalog.grant(&regions[0]);
    let remote =
        RemoteState::new(Weak::new(), Ticket { contact, grant, secret }, 0, Arc::new(Arc::clone(&initiator)));
    initiator.change(|it| it.open(Arc::clone(&remote), Completion::new(Arc::clone(&initiator), 0)));
    tell(
        true,
        Message::Opened {
            handle: 0,
            outcome: Ok(Opened { lease: None, offer: None, descriptor: Err(name()) }),
        },
    );

    let send = |end: bool, envelope: Envelope, mut payload: Vec<u8>| {
        payload.resize(payload.len() + envelope.data_bytes, 0);
        lock(&links[usize::from(end)]).push_back((envelope.to_header(), payload));
    };
    let (mut count, mut requests, mut started) = (0, 0, Vec::new());
    for step in decode::<Step>(bytes) {
        count += 1;
        match step {
            Step::Request(handle, verb, pieces, data_bytes) => {
                let payload =
                    crate::net::encode(&(Request { handle: handle.into(), verb, note: Some(&[1]) }, pieces));
                requests += 1;
                let (request_bytes, data_bytes) = (payload.len(), data_bytes.into());
                send(false, Envelope { number: requests, request_bytes, data_bytes, outcome: None }, payload);
            }
            Step::Data(end, number, outcome, bytes) => send(
                end,
                Envelope { number: number.into(), request_bytes: 0, data_bytes: bytes.into(), outcome },
                Vec::new(),
            ),
            Step::Start(writes, has_note, pieces) => {
                let Ok(pieces) = Pieces::new(&pieces, [SIZE; 2]) else { continue };
                let completion = Completion::new(Arc::clone(&initiator), count as u64);
                let usage = regions[2].begin(pieces, !writes, Some(Arc::clone(&completion))).unwrap();
                started.push(Arc::clone(&completion));
                let transfer = TransferState::new(
                    Arc::clone(&remote),
                    completion,
                    usage,
                    writes,
                    has_note.then(Vec::new),
                );
                initiator.change(|it| it.start(transfer));
            }
            Step::Cancel => started.last().into_iter().for_each(|completion| completion.cancel()),
            Step::Control(end, message) => tell(end, message),
            Step::Link(end, header, payload) => lock(&links[usize::from(end)]).push_back((header, payload)),
            Step::Ticket(body) => drop([Ticket::from_bytes(&body), Ticket::from_bytes(&Ticket::seal(&body))]),
        }
        (0..3).for_each(|_| _ = (owner.try_pass(), initiator.try_pass()));
    }
    assert!(
        !mailboxes.iter().filter_map(|it| it.cause()).any(|cause| cause.to_string().contains("panicked"))
    );
    owner.close(&closed(), mpsc::channel().0);
    initiator.close(&closed(), mpsc::channel().0);
    assert!(started.iter().all(|completion| completion.outcome().is_some()));
    count
}
