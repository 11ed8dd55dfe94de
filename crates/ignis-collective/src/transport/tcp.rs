//! TCP: the authenticated socket is the first path of a stream that outlives it.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::stream::Multiplexer;
use super::stream::multipath::{Multipath, SparePool, resend_limit};
use super::{Connected, Connection, OpenOptions, Setup, Transport, TransportFactory};
use crate::Result;

pub struct Factory;

pub struct Tcp {
    resend_limit: u64,
    spare: SparePool,
}

impl TransportFactory for Factory {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn open(&self, options: &OpenOptions<'_>) -> Result<Option<Arc<dyn Transport>>> {
        Ok(Some(Arc::new(Tcp::new(options.ranks))))
    }
}

impl Tcp {
    pub fn new(ranks: usize) -> Self {
        Self { resend_limit: resend_limit(ranks), spare: SparePool::default() }
    }

    /// A stream with no path yet. The peer's address ends with that of its own `Tcp`.
    pub fn multipath(&self, setup: &Setup) -> Multipath {
        let theirs = setup.peer_address.last().and_then(|&power| 1u64.checked_shl(power.into()));
        let limit = theirs.unwrap_or(u64::MAX).clamp(resend_limit(usize::MAX >> 1), self.resend_limit);
        Multipath::new(setup.control.clone(), limit, self.spare.clone())
    }

    pub fn connection(&self, setup: Setup) -> Arc<dyn Connection> {
        let mut stream = self.multipath(&setup);
        stream.add_channel(setup.channel);
        Multiplexer::start(Factory.name(), Box::new(stream), setup.control)
    }
}

impl Transport for Tcp {
    fn address(&self) -> Vec<u8> {
        vec![self.resend_limit.ilog2() as u8]
    }

    fn connect(self: Arc<Self>, setup: Setup, done: Box<dyn FnOnce(Connected) + Send>) {
        done(Ok(self.connection(setup)));
    }
}
