//! Sends, receives, and groups of them.

use std::marker::PhantomData;

use crate::dynamic::{ElementType, Fit, Message, Route, Work};
use crate::{
    Communicator, Data, DataMut, Failed, OwnedData, Pending, Received, Result, Scope, Scoped, Source, Tag,
};

fn sending<B: Data + ?Sized>(buffer: &B, to: usize, tag: u32) -> Message {
    Message::new(Route::To(to), tag, ElementType::of::<B::Plain>(), buffer.region())
}

fn receiving<B: DataMut + ?Sized>(buffer: &mut B, from: Source, tag: impl Into<Tag>) -> Message {
    Message::new(Route::From(from), tag, ElementType::of::<B::Plain>(), buffer.region_mut())
}

fn receiving_up_to<B: DataMut + ?Sized>(buffer: &mut B, from: Source, tag: Tag) -> Message {
    Message { fit: Fit::UpTo, ..receiving(buffer, from, tag) }
}

/// A receive takes the oldest of a sender's messages that it matches. A rank may send to itself.
impl Communicator {
    /// Sends a buffer, and returns when it may be reused. That may be only once the peer receives it,
    /// so ranks that send to each other use a [`group`](Self::group).
    pub fn send<B: Data + ?Sized>(&self, buffer: &B, to: usize, tag: u32) -> Result<()> {
        // SAFETY: the buffer is borrowed until the call has ended.
        unsafe { self.inner.run_message(sending(buffer, to, tag), None) }.map(drop)
    }

    /// Receives a message of exactly the buffer's length and type, from a rank or from [`Source::Any`].
    /// If none comes in time, the communicator stays usable.
    pub fn receive<B: DataMut + ?Sized>(
        &self,
        buffer: &mut B,
        from: impl Into<Source>,
        tag: u32,
    ) -> Result<Received> {
        // SAFETY: the buffer is borrowed until the call has ended.
        unsafe { self.inner.run_message(receiving(buffer, from.into(), tag), None) }
    }

    /// Receives a message of the buffer's type and at most its length, with one tag or with [`Tag::Any`].
    /// The result says how many elements came, and the rest of the buffer is unchanged.
    ///
    /// A message that is longer or of another type is a [`Mismatch`](crate::ErrorKind::Mismatch) for this call alone.
    /// It stays for another receive, and the communicator stays usable.
    pub fn receive_up_to<B: DataMut + ?Sized>(
        &self,
        buffer: &mut B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Received> {
        // SAFETY: the buffer is borrowed until the call has ended.
        unsafe { self.inner.run_message(receiving_up_to(buffer, from.into(), tag.into()), None) }
    }

    /// Starts [`send`](Self::send), and returns at once.
    pub fn start_send<B: OwnedData>(&self, buffer: B, to: usize, tag: u32) -> Result<Pending<B>, Failed<B>> {
        // SAFETY: the message's memory is that of `buffer`, whose elements stay put when it moves.
        unsafe { self.start(buffer, |buffer| Work::message(sending(buffer, to, tag)), |buffer, _| buffer) }
    }

    /// Starts [`receive`](Self::receive), and returns at once.
    pub fn start_receive<B: OwnedData + DataMut>(
        &self,
        buffer: B,
        from: impl Into<Source>,
        tag: u32,
    ) -> Result<Pending<B, (B, Received)>, Failed<B>> {
        let work = |buffer: &mut B| Work::message(receiving(buffer, from.into(), tag));
        // SAFETY: the message's memory is that of `buffer`, whose elements stay put when it moves.
        unsafe { self.start(buffer, work, |buffer, received| (buffer, received)) }
    }

    /// Starts [`receive_up_to`](Self::receive_up_to), and returns at once.
    pub fn start_receive_up_to<B: OwnedData + DataMut>(
        &self,
        buffer: B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Pending<B, (B, Received)>, Failed<B>> {
        let work = |buffer: &mut B| Work::message(receiving_up_to(buffer, from.into(), tag.into()));
        // SAFETY: the message's memory is that of `buffer`, whose elements stay put when it moves.
        unsafe { self.start(buffer, work, |buffer, received| (buffer, received)) }
    }

    /// Collects sends and receives that run together, so that their order cannot deadlock.
    pub fn group(&self) -> Group<'_> {
        Group { communicator: self, messages: Vec::new(), buffers: PhantomData }
    }
}

/// A receive in a scope, which hands back its buffer with what it took.
type ScopedReceive<'scope, B> = Scoped<'scope, &'scope mut B, (&'scope mut B, Received)>;

impl<'scope> Scope<'scope, '_> {
    /// Starts [`Communicator::send`], and returns at once.
    pub fn send<B: Data + ?Sized>(
        &'scope self,
        buffer: &'scope B,
        to: usize,
        tag: u32,
    ) -> Result<Scoped<'scope, ()>> {
        // SAFETY: the message's memory is borrowed for `'scope`.
        unsafe { self.start((), |()| Work::message(sending(buffer, to, tag)), |(), _| ()) }
    }

    /// Starts [`Communicator::receive`], and returns at once.
    pub fn receive<B: DataMut + ?Sized>(
        &'scope self,
        buffer: &'scope mut B,
        from: impl Into<Source>,
        tag: u32,
    ) -> Result<ScopedReceive<'scope, B>> {
        let work = |buffer: &mut &mut B| Work::message(receiving(*buffer, from.into(), tag));
        // SAFETY: the message's memory is what `buffer` borrows.
        unsafe { self.start(buffer, work, |buffer, received| (buffer, received)) }
    }

    /// Starts [`Communicator::receive_up_to`], and returns at once.
    pub fn receive_up_to<B: DataMut + ?Sized>(
        &'scope self,
        buffer: &'scope mut B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<ScopedReceive<'scope, B>> {
        let work = |buffer: &mut &mut B| Work::message(receiving_up_to(*buffer, from.into(), tag.into()));
        // SAFETY: the message's memory is what `buffer` borrows.
        unsafe { self.start(buffer, work, |buffer, received| (buffer, received)) }
    }
}

/// Sends and receives that have not begun. See [`Communicator::group`].
#[derive(Debug)]
#[must_use = "nothing is sent until `run`"]
pub struct Group<'a> {
    communicator: &'a Communicator,
    messages: Vec<Message>,
    buffers: PhantomData<&'a mut [u8]>,
}

impl<'a> Group<'a> {
    /// Adds a [`send`](Communicator::send).
    pub fn send<B: Data + ?Sized>(mut self, buffer: &'a B, to: usize, tag: u32) -> Self {
        self.messages.push(sending(buffer, to, tag));
        self
    }

    /// Adds a [`receive`](Communicator::receive).
    pub fn receive<B: DataMut + ?Sized>(
        mut self,
        buffer: &'a mut B,
        from: impl Into<Source>,
        tag: u32,
    ) -> Self {
        self.messages.push(receiving(buffer, from.into(), tag));
        self
    }

    /// Adds a [`receive_up_to`](Communicator::receive_up_to).
    pub fn receive_up_to<B: DataMut + ?Sized>(
        mut self,
        buffer: &'a mut B,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Self {
        self.messages.push(receiving_up_to(buffer, from.into(), tag.into()));
        self
    }

    /// Runs them all, and returns what each receive took. One bad argument refuses the whole group.
    pub fn run(self) -> Result<Vec<Received>> {
        let mut all = Vec::new();
        let note = &mut |message: &Message, received| all.extend((!message.is_send()).then_some(received));
        // SAFETY: the buffers are borrowed until every message has ended.
        unsafe { self.communicator.inner.run_messages(&self.messages, None, note) }.map(|()| all)
    }
}
