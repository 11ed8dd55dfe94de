//! Messages on a socket: four bytes of length, little-endian, then that many of `postcard`.
//!
//! On an encrypted connection those bytes travel in records, and each message begins a new one.

use std::io::{self, Read};

use ignis_os::doorbell::Watch;
use ignis_os::liveness::LivenessWatch;
use ignis_os::socket::Socket;
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::TransportState;

use super::{Buffer, Records};
use crate::base::error::garbled;

/// The longest message from a peer that has not proved the secret.
const UNTRUSTED_LIMIT: usize = 256;
/// The longest message from a peer that has. It is enough for a table of the most ranks.
const TRUSTED_LIMIT: usize = 64 << 20;
/// Memory is taken only as bytes arrive, this many at a time.
const STEP: usize = 64 << 10;

/// A socket that carries messages. It never reads past a message, so its socket can be put to other use after any of them.
pub(crate) struct Channel {
    pub socket: Socket,
    /// The same at both ends once the handshake is over, and different for each connection.
    pub id: u64,
    /// Whether it was made through a local listener, and so not over a network.
    pub is_local: bool,
    /// Whether both ends see the same TCP ports, so that no proxy stands between them.
    pub is_direct: bool,
    inbound: Vec<u8>,
    outbound: Buffer,
    records: Option<Box<Records>>,
    /// Linux reports a reset only once, and from then on as if the connection had ended in an orderly way.
    send_failure: Option<io::Error>,
    limit: usize,
    /// Follows the other end, where its socket could outlive it.
    liveness: Option<LivenessWatch>,
}

impl Channel {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            id: 0,
            is_local: false,
            is_direct: false,
            inbound: Vec::new(),
            outbound: Buffer::default(),
            records: None,
            send_failure: None,
            limit: UNTRUSTED_LIMIT,
            liveness: None,
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.records.is_some()
    }

    /// Encrypts all further messages, in both directions.
    pub fn encrypt(&mut self, session: TransportState) {
        self.records = Some(Box::new(Records::new(session)));
    }

    /// The socket, and, if it is encrypted, the session and the records that have yet to be sent.
    pub fn into_parts(self) -> (Socket, Option<(Box<Records>, Buffer)>) {
        (self.socket, self.records.map(|records| (records, self.outbound)))
    }

    pub fn trust(mut self) -> Self {
        self.raise_limit();
        self
    }

    pub fn raise_limit(&mut self) {
        self.limit = TRUSTED_LIMIT;
    }

    /// Takes the end of the watched process for the end of the stream, unless another is watched already.
    /// That wakes nobody, so call `receive` from time to time.
    pub fn follow(&mut self, liveness: Option<LivenessWatch>) {
        self.liveness = self.liveness.take().or(liveness);
    }

    pub fn peer_has_died(&self) -> bool {
        self.liveness.as_ref().is_some_and(LivenessWatch::has_ended)
    }

    /// Sends what fits, and keeps the rest. A failure shows in `receive`, after what the peer had sent.
    pub fn send(&mut self, message: &impl Serialize) {
        let body = super::encode(message);
        let framed = [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
        match &mut self.records {
            Some(records) => records.seal(&framed, &mut self.outbound),
            None => self.outbound.extend(&framed),
        }
        self.flush();
    }

    /// Returns whether nothing is left to send.
    pub fn flush(&mut self) -> bool {
        self.outbound.send_on(&self.socket).unwrap_or_else(|error| {
            self.outbound = Buffer::default();
            self.send_failure.get_or_insert(error);
            true
        })
    }

    /// Whether all that was sent has reached the other end's host, as far as the system can tell.
    pub fn is_delivered(&mut self) -> bool {
        self.flush() && self.socket.unacknowledged().unwrap_or(0) == 0
    }

    /// The next message, if all of it has come. Bytes after those that `T` needs are ignored.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        match self.receive_from_socket()? {
            // The second read finds what the peer sent between the first and its death.
            None if self.peer_has_died() => {
                self.receive_from_socket()?.map(Some).ok_or(io::ErrorKind::UnexpectedEof.into())
            }
            message => Ok(message),
        }
    }

    fn receive_from_socket<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.flush();
        loop {
            let length = self.inbound.first_chunk().map(|prefix| u32::from_le_bytes(*prefix) as usize);
            if length.is_some_and(|length| length > self.limit) {
                return Err(garbled("a message longer than the limit"));
            }
            let (have, need) = (self.inbound.len(), 4 + length.unwrap_or(0));
            if have == need {
                let message = postcard::from_bytes(&std::mem::take(&mut self.inbound)[4..]);
                return message.map(Some).map_err(|_| garbled("a message that cannot be read"));
            }
            self.inbound.resize(need.min(have + STEP), 0);
            let got = self.read_from(have);
            self.inbound.truncate(have + got.as_ref().map_or(0, |&got| got));
            // A broken pipe is the result of sending after an orderly end.
            let cause = |error| {
                self.send_failure.take_if(|it| it.kind() != io::ErrorKind::BrokenPipe).unwrap_or(error)
            };
            if got.map_err(cause)? == 0 {
                return Ok(None);
            }
        }
    }

    /// Fills some of `inbound` from `start` on.
    fn read_from(&mut self, start: usize) -> io::Result<usize> {
        let into = &mut self.inbound[start..];
        let Some(records) = &mut self.records else { return self.socket.receive(into) };
        let count = records.peek(|room| self.socket.receive(room))?.read(into)?;
        records.consume(count);
        Ok(count)
    }

    pub fn watch(&self) -> Watch<'_> {
        Watch::new(&self.socket, true, !self.outbound.bytes().is_empty())
    }
}
