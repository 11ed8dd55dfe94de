//! What the links to one peer process share: a multiplexed stream, and queue pairs for reads.

#![forbid(unsafe_code)]

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::card::Card;
use super::link::RdmaLink;
use super::reads::Reads;
use crate::net::{Channel, encode};
use crate::transport::{Connection, Control, Demand, LINK_ID_BITS, LinkSlot, LinkSpec, Opening};

/// What the ends say to each other over the control connection.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// For the multiplexer.
    Stream(Vec<u8>),
    /// Asks for a queue pair on which the sender can read, between the two cards with this index.
    Connect {
        card: usize,
        address: SocketAddr,
        secret: [u8; 16],
    },
    Refuse {
        card: usize,
    },
}

pub struct RdmaConnection {
    pub stream: Arc<dyn Connection>,
    pub reads: Arc<Reads>,
}

impl RdmaConnection {
    /// `multiplex` starts the stream, with the control that it is to use.
    pub fn start(
        cards: Vec<Arc<Card>>,
        control: Control,
        is_required: bool,
        multiplex: impl FnOnce(Control) -> Arc<dyn Connection>,
    ) -> Arc<dyn Connection> {
        let send = Arc::clone(&control.send);
        let send = Arc::new(move |message| send(encode(&Message::Stream(message))));
        let stream = multiplex(Control { send, ..control.clone() });
        Arc::new(Self { stream, reads: Reads::new(cards, control, is_required) })
    }
}

impl Connection for RdmaConnection {
    fn transport(&self) -> &'static str {
        self.stream.transport()
    }

    fn open(self: Arc<Self>, spec: LinkSpec) -> Opening {
        let mut openings = [0, 1 << LINK_ID_BITS].map(|flag| {
            let (topology, waker) = (Arc::clone(&spec.topology), spec.waker.clone());
            let spec = LinkSpec {
                id: spec.id | flag,
                peer_id: spec.peer_id | flag,
                peer_node: None,
                topology,
                waker,
            };
            Arc::clone(&self.stream).open(spec)
        });
        Box::new(move || {
            // The multiplexer gives its links at once.
            let (Some(LinkSlot::Other(data)), Some(LinkSlot::Other(replies))) =
                (openings[0]()?, openings[1]()?)
            else {
                return Ok(None);
            };
            Ok(Some(LinkSlot::Other(Box::new(RdmaLink::new(Arc::clone(&self), &spec, data, replies)))))
        })
    }

    fn is_broken(&self) -> bool {
        self.stream.is_broken()
    }

    fn receive(&self, message: &[u8]) {
        match postcard::from_bytes(message) {
            Ok(Message::Stream(message)) => self.stream.receive(&message),
            Ok(Message::Connect { card, address, secret }) => self.reads.serve(card, address, secret),
            Ok(Message::Refuse { card }) => self.reads.hear_refusal(card),
            // The multiplexer cannot read this either, and counts as broken from then on.
            Err(_) => self.stream.receive(&[]),
        }
    }

    fn poll(&self) -> Duration {
        self.stream.poll()
    }

    fn demand(&self) -> Option<Demand> {
        self.stream.demand()
    }

    fn add_path(&self, channel: Channel) -> Option<String> {
        self.stream.add_path(channel)
    }
}
