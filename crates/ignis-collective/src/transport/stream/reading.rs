//! Reads frames from the stream, and sorts them among the links.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ignis_os::limits;

use super::multiplexer::{ControlMessage, Shared};
use super::{FRAME_HEADER_BYTES, WINDOW, as_uninit, copy_to_uninit};
use crate::base::error::garbled;
use crate::transport::share;

/// Read along with a frame's header, so that a small message takes one system call.
const READ_AHEAD: usize = 8 << 10;
/// The most that one read moves into an inbox.
const LONGEST_READ: usize = 64 << 10;
/// How many reads one call makes for other links before it returns to its own work.
const MOST_READS: usize = 64;
/// A large frame is left this long for its own link, which saves a copy if that link is reading.
pub const LEAVE_FOR: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct Reader {
    /// Bytes read from the stream since it was opened.
    pub position: u64,
    /// The position that the peer has asked for, and when the last bytes came.
    pub drain: Option<(u64, Instant)>,
    /// The start of a frame header.
    header: Vec<u8>,
    /// The link that the current frame is for, and how many of its bytes are still in the stream.
    owner: u64,
    left: usize,
    /// When another link first found the current frame in its way, since its owner last read.
    left_since: Option<Instant>,
    buffer: Vec<u8>,
    is_garbled: bool,
}

/// A link's bytes that have left the stream but have not been asked for.
#[derive(Default)]
pub struct Inbox {
    bytes: VecDeque<u8>,
    /// Bytes that the link has taken since it was opened, and how many of them the sender is sure to learn of.
    pub consumed: u64,
    credited: u64,
}

impl Inbox {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        /// An inbox grows and shrinks all the time, so the limits are checked only when it gets larger than this.
        const UNCHECKED: usize = 256 << 10;
        let (needed, capacity) = (self.bytes.len() + bytes.len(), self.bytes.capacity());
        if needed > capacity.max(UNCHECKED) {
            limits::check_address_space(2 * capacity)?;
            limits::check_memory(capacity)?;
        }
        self.bytes.try_reserve(bytes.len()).map_err(|_| io::ErrorKind::OutOfMemory)?;
        self.bytes.extend(bytes);
        Ok(())
    }

    fn take(&mut self, into: &mut [MaybeUninit<u8>]) -> usize {
        if self.bytes.is_empty() {
            return 0;
        }
        let (front, back) = self.bytes.as_slices();
        let first = copy_to_uninit(front, into);
        let taken = first + copy_to_uninit(back, &mut into[first..]);
        self.bytes.drain(..taken);
        if self.bytes.is_empty() {
            self.bytes.shrink_to(2 * READ_AHEAD);
        }
        taken
    }
}

impl Shared {
    /// Fills the start of `into` with the next bytes of link `id`. It writes only initialised bytes.
    pub fn read(&mut self, id: u64, into: &mut [MaybeUninit<u8>]) -> io::Result<usize> {
        let link = self.link(id);
        if let Some(shortage) = &link.shortage {
            return Err(share(shortage));
        }
        let mut done = link.inbox.take(into);
        let outcome = self.read_stream(id, into, &mut done);
        let link = self.link(id);
        link.inbox.consumed += done as u64;
        if link.inbox.consumed - link.inbox.credited >= WINDOW / 2 {
            link.inbox.credited = link.inbox.consumed;
            let credit = ControlMessage::Credit(link.peer_id, link.inbox.consumed);
            self.tell_peer(&credit);
        }
        self.is_broken |= outcome.is_err();
        // What arrived before a failure is still good, and the failure shows again at the next read.
        if done > 0 { Ok(done) } else { outcome.map(|()| 0) }
    }

    fn read_stream(&mut self, id: u64, into: &mut [MaybeUninit<u8>], done: &mut usize) -> io::Result<()> {
        for _ in 0..MOST_READS {
            let rest = &mut into[*done..];
            if self.reader.owner == id {
                // The rest of this frame does not follow the bytes that the link has had.
                if self.link(id).shortage.is_some() {
                    break;
                }
                self.reader.left_since = None;
            }
            let own = if self.reader.owner == id { self.reader.left.min(rest.len()) } else { 0 };
            let may_have_more = if rest.is_empty() {
                false
            } else if own >= READ_AHEAD / 2 {
                let got = self.stream.read(&mut rest[..own])?;
                self.reader.position += got as u64;
                self.reader.left -= got;
                *done += got;
                got == own
            } else {
                let may_have_more = self.read_into_inboxes(Some(id))?;
                *done += self.link(id).inbox.take(rest);
                may_have_more
            };
            if !may_have_more {
                break;
            }
        }
        Ok(())
    }

    /// Whether the next bytes are a large frame of another link's, which that link may be about to read itself.
    pub fn leaves_frame(&mut self, reader: Option<u64>) -> bool {
        let Reader { owner, left, left_since, .. } = &mut self.reader;
        let keeps_up = self.links.get(owner).is_some_and(|link| link.inbox.bytes.len() <= READ_AHEAD);
        *left > READ_AHEAD
            && reader != Some(*owner)
            && keeps_up
            && left_since.get_or_insert_with(Instant::now).elapsed() < LEAVE_FOR
    }

    /// Makes one read on behalf of the link `reader`. Returns whether the stream may have more.
    fn read_into_inboxes(&mut self, reader: Option<u64>) -> io::Result<bool> {
        if self.reader.is_garbled {
            return Err(garbled("more than its credits allow"));
        } else if self.leaves_frame(reader) {
            return Ok(false);
        }
        let Reader { position, header, owner, left, left_since, buffer, is_garbled, .. } = &mut self.reader;
        let wanted =
            if reader == Some(*owner) { READ_AHEAD } else { (*left).clamp(READ_AHEAD, LONGEST_READ) };
        let has_room = buffer.try_reserve_exact(wanted.saturating_sub(buffer.len())).is_ok();
        let wanted = if has_room { wanted } else { READ_AHEAD };
        buffer.resize(buffer.len().max(wanted), 0);
        // SAFETY: a stream writes only initialised bytes.
        let got = self.stream.read(unsafe { as_uninit(&mut buffer[..wanted]) })?;
        *position += got as u64;
        let mut bytes = &buffer[..got];
        while !bytes.is_empty() {
            let is_header = *left == 0;
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(if is_header {
                FRAME_HEADER_BYTES - header.len()
            } else {
                *left
            }));
            if is_header {
                header.extend(part);
                if let Ok(words) = <[_; 5]>::try_from(header.as_chunks().0) {
                    let [id, length, consumed, acknowledged, _] = words.map(u64::from_le_bytes);
                    (*owner, *left, *left_since) = (id, length as usize, None);
                    header.clear();
                    if let Some(link) = self.links.get_mut(&id) {
                        link.acknowledge(consumed);
                        link.inbox.credited = link.inbox.credited.max(acknowledged.min(link.inbox.consumed));
                    }
                }
                continue;
            }
            *left -= part.len();
            // The frames of a link that has closed are dropped.
            if let Some(link) = self.links.get_mut(owner).filter(|link| link.shortage.is_none()) {
                link.shortage = link.inbox.put(part).err().map(Arc::new);
                *is_garbled |= link.inbox.bytes.len() as u64 > WINDOW;
                if reader != Some(*owner) || link.shortage.is_some() {
                    link.waker.wake_by_ref();
                }
            }
        }
        Ok(got == wanted)
    }

    /// Reads towards the position that the peer has asked for. Returns how soon to go on.
    pub fn drain(&mut self) -> Duration {
        let Some((target, mut moved)) = self.reader.drain.take() else { return Duration::MAX };
        let before = self.reader.position;
        let mut outcome = Ok(true);
        for _ in 0..MOST_READS {
            if self.reader.position >= target || !matches!(outcome, Ok(true)) {
                break;
            }
            outcome = self.read_into_inboxes(None);
        }
        if self.reader.position >= target || outcome.is_err() {
            let received = ControlMessage::Received(self.reader.position);
            self.tell_peer(if outcome.is_ok() { &received } else { &ControlMessage::Broken });
            return Duration::MAX;
        }
        if self.reader.position > before {
            moved = Instant::now();
        }
        self.reader.drain = Some((target, moved));
        (moved.elapsed() / 4).max(LEAVE_FOR)
    }

    /// Reads all that has arrived. Closing a socket that has unread input would reset the connection, and so
    /// discard what this end had yet to deliver.
    pub fn read_all(&mut self) {
        let end = self.reader.position + WINDOW;
        while self.reader.position < end
            && matches!(self.read_into_inboxes(Some(self.reader.owner)), Ok(true))
        {}
    }
}
