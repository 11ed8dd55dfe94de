//! Which transports work, found by trying each between two threads.

use std::collections::BTreeMap;
use std::time::Duration;

use ignis::{Communicator, Transport};
use serde_json::{Value, json};

use super::{Facts, availability};

pub fn facts() -> Facts {
    vec![
        ("shm", availability(probe(Transport::SharedMemory))),
        ("tcp", availability(probe(Transport::Tcp))),
        ("rdma", availability(probe(Transport::Rdma))),
        ("interfaces", interfaces()),
    ]
}

pub fn probe(transport: Transport) -> ignis::Result<()> {
    let mut ranks = Communicator::builder().transport(transport).timeout(Duration::from_secs(20)).local(2)?;
    let barriers: Vec<_> = ranks.iter_mut().map(Communicator::start_barrier).collect();
    barriers.into_iter().try_for_each(|barrier| Ok(barrier?.wait()?))
}

fn interfaces() -> Value {
    let found = match ignis::raw::interfaces() {
        Ok(found) => found,
        failed => return availability(failed),
    };
    let mut addresses = BTreeMap::<_, Vec<_>>::new();
    for (name, address) in found {
        addresses.entry(name).or_default().push(address);
    }
    json!(addresses)
}
