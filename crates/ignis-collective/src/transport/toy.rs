//! A toy transport, which shows that a new one takes one file and one line in `TRANSPORTS`.
//!
//! It joins ranks of one process through queues in memory, and finds the peer's queue by the peer's address.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::stream::{Multiplexer, Stream, copy_to_uninit};
use super::{Connected, Direction, OpenOptions, Setup, Transport, TransportFactory, WaitSet};
use crate::base::{lock, random};
use crate::model::call::{Call, Region, Regions};
use crate::model::signature::Collective;
use crate::{DataType, Result};

/// The bytes in flight from one address to another, and the waker of their reader.
type Queue = Arc<Mutex<(VecDeque<u8>, Option<Waker>)>>;

static QUEUES: Mutex<BTreeMap<[Vec<u8>; 2], Queue>> = Mutex::new(BTreeMap::new());

pub struct Factory;

impl TransportFactory for Factory {
    fn name(&self) -> &'static str {
        "toy"
    }

    fn open(&self, options: &OpenOptions<'_>) -> Result<Option<Arc<dyn Transport>>> {
        Ok(options.is_required.then(|| Arc::new(Toy(random())) as _))
    }
}

struct Toy([u8; 8]);

impl Transport for Toy {
    fn address(&self) -> Vec<u8> {
        self.0.into()
    }

    fn connect(self: Arc<Self>, setup: Setup, done: Box<dyn FnOnce(Connected) + Send>) {
        let queue =
            |from: &[u8], to: &[u8]| Arc::clone(lock(&QUEUES).entry([from.into(), to.into()]).or_default());
        let stream = ToyStream {
            outgoing: queue(&self.0, &setup.peer_address),
            incoming: queue(&setup.peer_address, &self.0),
        };
        done(Ok(Multiplexer::start(Factory.name(), Box::new(stream), setup.control)));
    }
}

struct ToyStream {
    outgoing: Queue,
    incoming: Queue,
}

impl Stream for ToyStream {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (bytes, reader) = &mut *lock(&self.outgoing);
        if let Some(reader) = reader.take() {
            reader.wake();
        }
        bytes.write_vectored(parts)
    }

    fn read(&mut self, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let (bytes, _) = &mut *lock(&self.incoming);
        let copied = copy_to_uninit(bytes.make_contiguous(), into);
        bytes.drain(..copied);
        Ok(copied)
    }

    fn arm(&mut self, _: Direction, waker: &Waker, _: &mut WaitSet) {
        let (bytes, reader) = &mut *lock(&self.incoming);
        if bytes.is_empty() { *reader = Some(waker.clone()) } else { waker.wake_by_ref() }
    }
}

#[test]
fn collectives_and_subgroups_run_over_the_toy_transport() {
    let mut choices = crate::base::settings::Choices::default();
    choices.named.insert("IGNIS_TRANSPORT", "Toy".into());
    let ranks = crate::runtime::HostCommunicator::local(3, choices.resolve().0).unwrap();
    std::thread::scope(|scope| {
        for host in ranks {
            scope.spawn(move || {
                let part = host.split(Some(0), 0, None).unwrap().unwrap();
                let mut values = vec![part.rank() as u32 + 1; 300_000];
                let regions = Regions::InPlace(Region::new(values.as_mut_ptr().cast(), 4 * values.len()));
                // SAFETY: the vector outlives the call.
                unsafe {
                    part.executor().run(&Call::new(Collective::AllReduce, DataType::U32, regions), None)
                }
                .unwrap();
                assert!(values.iter().all(|&value| value == 6));
                assert!(part.status().1.links.iter().map(|link| &link.kind).eq(["toy", "toy"]));
            });
        }
    });
}
