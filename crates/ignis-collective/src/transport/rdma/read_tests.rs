//! Payloads that the receiver reads from the sender's memory, and the bytes that are copied meanwhile.

use std::mem::MaybeUninit;
use std::sync::Arc;

use ignis_memory::RegisteredMemory;
use ignis_os::registrable::{Extent, Registration};

use super::tests::{Ends, cards, random_bytes};
use crate::transport::stream::copy_to_uninit;
use crate::transport::testing::soon;
use crate::transport::{Cursor, LinkSlot, ZeroCopy};

const BYTES: usize = (3 << 20) + 24;
/// More than the headers and replies of one message.
const HEADERS: u64 = 32 << 10;

/// One message on its way, which a single thread moves at both ends.
struct Message<'a> {
    ends: &'a Ends,
    cursor: Cursor,
    has_header: bool,
    received: usize,
}

impl<'a> Message<'a> {
    fn new(ends: &'a Ends) -> Self {
        Self { ends, cursor: Cursor::default(), has_header: false, received: 0 }
    }

    fn send(&mut self, link: &mut LinkSlot, payload: &[u8]) -> bool {
        self.ends.pair.serve();
        if !self.cursor.is_done(payload.len()) {
            link.send(&[1, 2, 3], payload, ZeroCopy::Mapped, &mut self.cursor);
        }
        assert!(!matches!(link, LinkSlot::Broken(_)));
        self.cursor.is_done(payload.len())
    }

    fn receive(&mut self, link: &mut LinkSlot, into: &mut [u8], peeks: bool) -> bool {
        self.ends.pair.serve();
        self.has_header = self.has_header || link.header().inspect(|it| assert_eq!(*it, [1, 2, 3])).is_some();
        // SAFETY: links write only initialised bytes.
        let rest = unsafe { &mut *(&raw mut into[self.received..] as *mut [MaybeUninit<u8>]) };
        if self.has_header && !rest.is_empty() && peeks {
            let view = link.peek(8, rest.len());
            // SAFETY: a view stays valid until the link's next call.
            let bytes =
                copy_to_uninit(unsafe { std::slice::from_raw_parts(view.start, view.bytes / 8 * 8) }, rest);
            assert!(link.consume(bytes));
            self.received += bytes;
        } else if self.has_header && !rest.is_empty() {
            self.received += link.receive(rest, false);
        }
        assert!(!matches!(link, LinkSlot::Broken(_)));
        self.received == into.len()
    }

    /// Returns whether both ends are done.
    fn step(
        &mut self,
        [sender, receiver]: &mut [LinkSlot; 2],
        payload: &[u8],
        into: &mut [u8],
        peeks: bool,
    ) -> bool {
        self.send(sender, payload) & self.receive(receiver, into, peeks)
    }

    /// Goes on until the first bytes have been received.
    fn begin(&mut self, links: &mut [LinkSlot; 2], payload: &[u8], into: &mut [u8], peeks: bool) {
        soon(|| (!self.step(links, payload, into, peeks) && self.received > 0).then_some(()));
    }

    fn finish(&mut self, links: &mut [LinkSlot; 2], payload: &[u8], into: &mut [u8], peeks: bool) {
        soon(|| self.step(links, payload, into, peeks).then_some(()));
        assert!(payload == into);
    }
}

fn registered(seed: u64) -> RegisteredMemory {
    RegisteredMemory::new(random_bytes(BYTES, seed))
}

/// Moves a message. Returns how many times it was copied at the sender, copied at the receiver, and read.
fn passes(ends: &Ends, links: &mut [LinkSlot; 2], payload: &[u8], into: &mut [u8], peeks: bool) -> [u64; 3] {
    let count = || {
        let sum =
            |end, field: fn(super::CardTraffic) -> u64| ends.traffic(end).into_iter().map(field).sum::<u64>();
        [sum(0, |it| it.copied_in), sum(1, |it| it.copied_out), sum(1, |it| it.read)]
    };
    let before = count();
    Message::new(ends).finish(links, payload, into, peeks);
    let after = count();
    std::array::from_fn(|index| {
        let bytes = after[index] - before[index];
        assert!(bytes % (BYTES as u64) < HEADERS || ends.may_decline, "{bytes} bytes");
        bytes / BYTES as u64
    })
}

#[test]
fn only_memory_that_is_not_registered_is_copied() {
    for (count, is_required) in [(1, true), (1, false), (2, true), (2, false)] {
        let ends = Ends::connect([cards(count, is_required), cards(count, is_required)]).unwrap();
        let (mut links, plain) = (ends.pair.open(1, 2), || random_bytes(BYTES, 9));
        let mut passes =
            |payload: &[u8], into: &mut [u8], peeks| passes(&ends, &mut links, payload, into, peeks);
        assert_eq!(passes(&registered(1), &mut registered(2), false), [0, 0, 1]);
        assert_eq!(passes(&registered(3), &mut plain(), true), [0, 0, 1]);
        assert_eq!(passes(&registered(4), &mut plain(), false), [0, 1, 1]);
        assert_eq!(passes(&plain(), &mut registered(5), false), [1, 1, 0]);
        for (sender, receiver) in ends.traffic(0).into_iter().zip(ends.traffic(1)) {
            assert!(sender.copied_in.min(receiver.read) > BYTES as u64 / 4, "a card was left idle");
        }
    }
}

#[test]
fn a_payload_whose_sender_has_failed_never_arrives_whole() {
    let ends = Ends::connect([cards(1, true), cards(1, true)]).unwrap();
    let ([mut sender, mut receiver], mut message) = (ends.pair.open(1, 2), Message::new(&ends));
    let (mut payload, mut into) = (registered(1), registered(2));
    soon(|| (message.send(&mut sender, &payload), message.cursor.begun).1.then_some(()));
    sender.link().unwrap().revoke();
    payload.fill(0);
    let has_read_all = || ends.traffic(1)[0].read == BYTES as u64;
    soon(|| (assert!(!message.receive(&mut receiver, &mut into, false)), has_read_all()).1.then_some(()));
    assert!((0..100).all(|_| !message.receive(&mut receiver, &mut into, false)));
}

#[test]
fn nothing_lands_once_a_receive_is_revoked_and_other_links_go_on() {
    let ends = Ends::connect([cards(2, true), cards(2, true)]).unwrap();
    let (mut links, mut message) = (ends.pair.open(1, 2), Message::new(&ends));
    let (payload, mut into) = (registered(1), registered(2));
    message.begin(&mut links, &payload, &mut into, false);
    links[1].link().unwrap().revoke();
    into.fill(0);
    // Each queue pair completes its reads in order, so any that had been left would land before these.
    Message::new(&ends).finish(&mut ends.pair.open(2, 2), &payload, &mut registered(3), false);
    assert!(into.iter().all(|&byte| byte == 0));
}

#[test]
fn a_read_that_fails_in_mid_message_leaves_the_rest_to_the_stream_and_reads_resume() {
    for peeks in [false, true] {
        let mut ends = Ends::connect([cards(2, true), cards(2, true)]).unwrap();
        ends.may_decline = true;
        let (mut links, mut message) = (ends.pair.open(1, 2), Message::new(&ends));
        let (payload, mut into) = (registered(1), registered(2));
        soon(|| (message.send(&mut links[0], &payload), message.cursor.begun).1.then_some(()));
        // The second card's token stops working, so its queue pair fails while the first's pieces land.
        ends.card(0, 1).register(&Extent::containing(payload.as_ptr(), BYTES).unwrap()).close();
        message.finish(&mut links, &payload, &mut into, peeks);
        assert!(ends.traffic(0).iter().map(|it| it.copied_in).sum::<u64>() > HEADERS);

        let before = ends.traffic(1)[1].read;
        soon(|| {
            (passes(&ends, &mut links, &payload, &mut into, peeks), ends.traffic(1)[1].read > before)
                .1
                .then_some(())
        });
    }
}

#[test]
fn a_card_that_fails_in_mid_read_leaves_the_rest_to_tcp() {
    for broken in 0..2 {
        let ends = Ends::connect([cards(1, false), cards(1, false)]).unwrap();
        let (mut links, mut message) = (ends.pair.open(1, 2), Message::new(&ends));
        let (payload, mut into) = (registered(1), registered(2));
        message.begin(&mut links, &payload, &mut into, false);
        ends.card(broken, 0).adapter.close().unwrap();
        soon(|| {
            assert!(!message.step(&mut links, &payload, &mut into, false));
            ends.pair.ends.iter().all(|end| end.demand().unwrap().paths.is_empty()).then_some(())
        });
        ends.fall_back_to_tcp();
        message.finish(&mut links, &payload, &mut into, false);
    }
}

#[test]
fn freed_memory_is_deregistered_and_registrations_do_not_keep_a_card_open() {
    let rdma = cards(1, true);
    let card = rdma.adapters.at(rdma.adapters.listed[0].address.unwrap()).unwrap();
    let register = |memory: &[u8]| card.register(&Extent::containing(memory.as_ptr(), memory.len()).unwrap());
    let (shared, mut pinned) = (
        ignis_memory::SharedMemory::new(1 << 16).unwrap(),
        ignis_memory::PinnedMemory::locked(1 << 16).unwrap(),
    );
    let (taken_back, kept) = (registered(1), registered(2));
    let all = [&shared[..], &pinned, &taken_back, &kept].map(register);
    assert!(Arc::ptr_eq(&all[3], &register(&kept[8..])));
    let _elements = (drop(shared), pinned.free(), taken_back.into_vec());
    assert_eq!(all.each_ref().map(|it| it.is_closed()), [true, true, true, false]);
    drop((card, rdma));
    assert!(all[3].is_closed());
}
