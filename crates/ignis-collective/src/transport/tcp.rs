//! TCP: the authenticated socket itself is the byte stream.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::stream::{Multiplexer, socket};
use super::{Connected, Connection, Control, OpenOptions, Setup, Transport, TransportFactory};
use crate::Result;
use crate::net::Channel;

pub struct Factory;

impl TransportFactory for Factory {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn open(&self, _: &OpenOptions<'_>) -> Result<Option<Arc<dyn Transport>>> {
        Ok(Some(Arc::new(Self)))
    }
}

impl Transport for Factory {
    fn connect(self: Arc<Self>, setup: Setup, done: Box<dyn FnOnce(Connected) + Send>) {
        done(Ok(connection(setup.channel, setup.control)));
    }
}

pub fn connection(channel: Channel, control: Control) -> Arc<dyn Connection> {
    Multiplexer::start(Factory.name(), socket::over(channel).0, control)
}
