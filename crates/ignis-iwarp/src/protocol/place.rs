//! What each incoming frame may do, and where its payload goes.

#![forbid(unsafe_code)]

use ignis_os::raw_socket::IoVec;

use super::inbound::Frame;
use super::{ACK, HELLO, Peer, Protocol, Response};
use crate::grants::Table;
use crate::wire::{Fault, Header, ReadRequest, Terminate};
use crate::{Access, Remote, Status};

impl Protocol {
    /// Checks a frame before any of it is placed. Returns false if it must wait for a Receive.
    pub(super) fn admit(&mut self, frame: Frame) -> Result<bool, Terminate> {
        if self.peer == Peer::Unknown {
            self.peer = Peer::Other;
        }
        match frame.header {
            Header::Write { token, address, .. } => {
                if frame.len > 0 {
                    self.reach(&self.grants.read(), frame, Remote { token, address })?;
                }
                Ok(true)
            }
            Header::ReadResponse { token, address, last } => {
                self.admit_response(Remote { token, address }, frame.len, last).map(|()| true)
            }
            Header::Send { number, offset, .. } => self.admit_send(number, offset as usize, frame.len),
            Header::ReadRequest { .. } | Header::Terminate => Err(Fault::OPCODE),
        }
        .map_err(|fault| frame.refusal(fault))
    }

    fn admit_response(&self, to: Remote, len: usize, last: bool) -> Result<(), Fault> {
        let read = self.pending_reads.front().ok_or(Fault::OPCODE)?;
        if to.token != read.sink.token {
            return Err(Fault::TAGGED_TOKEN);
        }
        // Linux's soft-iWARP may answer an empty Read with stray bytes, which are discarded.
        let Some(request) = read.request.and_then(|number| self.queues.request(number)) else {
            return Ok(());
        };
        let end = read.received + len;
        let fits = if last { end == request.data.len } else { end <= request.data.len };
        let follows = to.address == read.sink.address + read.received as u64;
        if fits && follows { Ok(()) } else { Err(Fault::TAGGED_BOUNDS) }
    }

    fn admit_send(&mut self, number: u32, offset: usize, len: usize) -> Result<bool, Fault> {
        if number != self.inbox.sends.wrapping_add(1) {
            return Err(Fault::NUMBER);
        }
        if offset != self.inbox.send_offset {
            return Err(Fault::OFFSET);
        }
        if let (true, Some(shared)) = (self.queues.receives.is_empty(), &self.queues.shared) {
            let Some(receive) = shared.take(&mut self.callbacks) else { return Ok(false) };
            self.queues.receives.push_back(receive);
        }
        let receive = self.queues.receives.front().ok_or(Fault::NO_RECEIVE)?;
        let (status, fault) = if !receive.allowed {
            (Status::LocalAccess, Fault::LOCAL)
        } else if offset + len > receive.data.len {
            (Status::ReceiveTooSmall, Fault::TOO_LONG)
        } else {
            return Ok(true);
        };
        self.complete_receive(status, 0, false);
        Err(fault)
    }

    pub(super) fn admit_read(&mut self, number: u32, read: ReadRequest) -> Result<(), Terminate> {
        let response = Response { number, read };
        if number != self.inbox.reads.wrapping_add(1) {
            return Err(response.refusal(Fault::NUMBER));
        }
        self.inbox.reads = number;
        if self.peer == Peer::Unknown {
            self.peer = Peer::Other;
            if read.len == 0 {
                // This Read is the ready-to-receive message, which is answered whatever the read limit.
                let sink = Remote { token: read.sink_token, address: read.sink_address };
                if sink == HELLO {
                    self.peer = Peer::Ignis;
                    self.put_empty_write(HELLO);
                }
                let header = Header::ReadResponse { token: sink.token, address: sink.address, last: true };
                self.put_frame(header, &[]);
                return Ok(());
            }
        }
        if self.responses.len() >= usize::from(self.limits.inbound) {
            return Err(response.refusal(Fault::BROKEN_STREAM));
        }
        if read.len > 0 {
            self.source(&self.grants.read(), response)?;
        }
        self.responses.push_back(response);
        Ok(())
    }

    /// The memory that a peer's Read names. The pointer is good while `table` is locked.
    pub(super) fn source(&self, table: &Table, response: Response) -> Result<*mut u8, Terminate> {
        let ReadRequest { source_token, source_address, len, .. } = response.read;
        table
            .reach(self.id, source_token, source_address, len as usize, Access::REMOTE_READ)
            .map_err(|denial| response.refusal(self.fault_for(denial, Access::REMOTE_READ)))
    }

    fn reach(&self, table: &Table, frame: Frame, to: Remote) -> Result<*mut u8, Terminate> {
        table
            .reach(self.id, to.token, to.address, frame.len, Access::REMOTE_WRITE)
            .map_err(|denial| frame.refusal(self.fault_for(denial, Access::REMOTE_WRITE)))
    }

    /// Adds the place of an admitted frame's next `count` bytes, or returns false if they have none.
    /// A Write's token is looked up each time, since it may have been withdrawn meanwhile.
    pub(super) fn destination(
        &self,
        table: &Table,
        frame: Frame,
        count: usize,
        out: &mut Vec<IoVec>,
    ) -> Result<bool, Terminate> {
        match frame.header {
            Header::Write { token, address, .. } => {
                let start = self.reach(table, frame, Remote { token, address })?;
                out.push(IoVec::new(start.wrapping_add(frame.placed), count as u32));
            }
            Header::Send { offset, .. } => {
                self.queues.receives[0].data.io_vecs(offset as usize + frame.placed, count, out);
            }
            _ => {
                let read = &self.pending_reads[0];
                let Some(request) = read.request.and_then(|number| self.queues.request(number)) else {
                    return Ok(false);
                };
                request.data.io_vecs(read.received + frame.placed, count, out);
            }
        }
        Ok(true)
    }

    fn take_ack(&mut self, count: u32) -> Result<(), Fault> {
        let new = count.wrapping_sub(std::mem::replace(&mut self.inbox.acked, count));
        self.queues.unacknowledged =
            self.queues.unacknowledged.checked_sub(new).ok_or(Fault::BROKEN_STREAM)?;
        self.queues.acknowledged += new;
        Ok(())
    }

    /// Acts on a frame whose payload has been placed.
    pub(super) fn finish(&mut self, frame: Frame) -> Result<(), Terminate> {
        match frame.header {
            Header::Send { last: false, .. } => self.inbox.send_offset += frame.len,
            Header::Send { number, solicited, invalidate, .. } => {
                if let Some(token) = invalidate {
                    let mut table = self.grants.write();
                    if table.window_pair(token) != Some(self.id) {
                        return Err(frame.refusal(Fault::CANNOT_INVALIDATE));
                    }
                    table.remove(token);
                }
                let len = std::mem::take(&mut self.inbox.send_offset) + frame.len;
                self.inbox.sends = number;
                self.inbox.accepted = self.inbox.accepted.wrapping_add(1);
                self.complete_receive(Status::Success, len, solicited);
            }
            Header::ReadResponse { last: false, .. } => self.pending_reads[0].received += frame.len,
            Header::ReadResponse { .. } => match self.pending_reads.pop_front().and_then(|it| it.request) {
                Some(_) => self.queues.answered += 1,
                None if self.peer == Peer::Probed => self.peer = Peer::Other,
                None => {}
            },
            Header::Write { token, address, last: true } => {
                match (self.peer, frame.len, Remote { token, address }) {
                    (Peer::Probed, 0, HELLO) => self.peer = Peer::Ignis,
                    (Peer::Ignis, 0, _) if (Remote { token, address: address >> 32 << 32 }) == ACK => {
                        self.take_ack(address as u32).map_err(|fault| frame.refusal(fault))?;
                    }
                    _ => self.inbox.accepted = self.inbox.accepted.wrapping_add(1),
                }
            }
            _ => {}
        }
        self.retire();
        Ok(())
    }
}
