//! The ranks that this one talks to, and which of them are gone.
//!
//! A rank always talks to its *neighbours*, those a power of two away, so news reaches everyone in
//! O(log N) steps at O(log N) messages each. Any other rank becomes a contact when there is a reason.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::message::{Message, View};

/// The longest wait for the answer to a ping.
const LONGEST_PING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Absence {
    /// It has closed while this rank heard from it, so it cannot have gone on without this rank.
    Exited,
    /// Its port is closed. It has exited, or else gone on without this rank and dropped the communicator.
    Refused,
    /// It may be running still, out of reach.
    Silent,
    /// It has closed, but after a silence in which it may have gone on without this rank.
    ExitedLate,
}

/// A reason not to take a closed port for an exit. A later variant rules out more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Doubt {
    #[default]
    None,
    /// Some rank has been silent for long, so ranks may have gone on without others.
    Silence,
    /// A rank that seemed to have closed is alive. A firewall may be rejecting connections.
    FalseExit,
}

#[derive(Default)]
pub struct Contact {
    /// When it was last heard from, or else first contacted.
    pub heard: Duration,
    /// When its host last answered, which a host does for a stopped process too.
    pub host_answered: Duration,
    pub has_spoken: bool,
    pub first_heard: Duration,
    /// Whether this rank has sent it anything.
    is_greeted: bool,
    /// Whether it has said that it ignores this rank.
    pub ignores_us: bool,
    /// Whether it knows, or need not be told, that this rank ignores it.
    pub is_told: bool,
    /// Whether this rank has itself found it closed.
    pub has_closed: bool,
    /// Whether it is in a long silence.
    pub is_quiet: bool,
    /// After a long silence, only what is heard from this time on shows that it has not given this rank up.
    pub trusted_from: Duration,
    /// When the last ping that it has answered was sent.
    pub answered_ping: Option<Duration>,
    /// What another rank takes it for, and when it was pinged to test that.
    pub suspicion: Option<(Absence, Duration)>,
    /// Never changes once set, so that two sides of a partition stay apart.
    pub absence: Option<Absence>,
    /// The calls that it had completed, if it has said goodbye.
    pub left_after: Option<u64>,
    /// When it was found absent, or said goodbye.
    pub since: Duration,
    /// The addresses that were tried, if it could not be reached.
    pub tried: String,
}

impl Contact {
    pub fn hear(&mut self, time: Duration, heartbeat: Duration) {
        if time > self.heard && std::mem::take(&mut self.is_quiet) {
            // What comes first may have waited in a buffer since the silence began.
            self.trusted_from = time.saturating_add(heartbeat);
        }
        self.heard = self.heard.max(time);
    }

    pub fn has_answered_ping(&self, sent: Duration) -> bool {
        self.answered_ping >= Some(sent)
    }
}

pub struct Contacts {
    pub rank: usize,
    pub size: usize,
    pub now: Duration,
    /// The earliest time at which something is due.
    pub wake: Duration,
    /// A fifth of the shortest peer timeout of all ranks.
    pub heartbeat: Duration,
    pub doubt: Doubt,
    pub neighbours: BTreeSet<usize>,
    pub known: BTreeMap<usize, Contact>,
    pub outbox: Vec<(usize, Message)>,
}

impl Contacts {
    pub fn new(rank: usize, size: usize, heartbeat: Duration) -> Self {
        let distances = (0..).map(|power| 1 << power).take_while(|&distance| distance < size);
        let neighbours = distances
            .flat_map(|distance| [(rank + distance) % size, (rank + size - distance) % size])
            .collect();
        let (now, wake, doubt, known, outbox) = Default::default();
        Self { rank, size, now, wake, heartbeat, doubt, neighbours, known, outbox }
    }

    /// Whether `time` has come. If not, the detector asks to be called then.
    pub fn is_due(&mut self, time: Duration) -> bool {
        if time > self.now {
            self.wake = self.wake.min(time);
        }
        time <= self.now
    }

    /// A peer that has been silent for this long may have gone on without this rank.
    pub fn long_silence(&self) -> Duration {
        self.heartbeat * 3
    }

    /// Whether a peer that this rank has given up can no longer take this rank's end for an exit. It has either
    /// said so, or found this rank silent for long. The two ends' silences can differ by a heartbeat and its delay.
    pub fn is_parted_from(&mut self, peer: usize) -> bool {
        let wait = self.long_silence() + self.heartbeat * 3 / 2;
        let &mut Contact { has_spoken, has_closed, ignores_us, heard, .. } = self.entry(peer);
        !has_spoken || has_closed || ignores_us || self.is_due(heard.saturating_add(wait))
    }

    /// Unlike other messages, a ping also goes to a rank that is absent.
    pub fn ping(&mut self, peer: usize) {
        self.entry(peer).is_greeted = true;
        self.outbox.push((peer, Message::Ping(self.now)));
    }

    /// Whether a ping that was `sent` then has had its time.
    pub fn is_ping_overdue(&mut self, sent: Duration) -> bool {
        self.is_due(sent + self.heartbeat.min(LONGEST_PING))
    }

    pub fn raise(&mut self, doubt: Doubt) {
        self.doubt = self.doubt.max(doubt);
    }

    pub fn entry(&mut self, peer: usize) -> &mut Contact {
        self.known.entry(peer).or_insert_with(|| Contact { heard: self.now, ..Contact::default() })
    }

    pub fn absence(&self, peer: usize) -> Option<Absence> {
        self.known.get(&peer)?.absence
    }

    pub fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.rank).chain(self.rank + 1..self.size)
    }

    pub fn view(&self) -> View {
        let absences = self.known.iter().filter_map(|(&peer, contact)| Some((peer, contact.absence?)));
        View { absences: absences.collect(), doubt: self.doubt }
    }

    /// From now on, the peer's silence or exit is noticed.
    pub fn send(&mut self, peer: usize, message: Message) {
        if peer != self.rank && self.entry(peer).absence.is_none() {
            self.entry(peer).is_greeted = true;
            self.outbox.push((peer, message));
        }
    }

    /// Makes a contact of the peer, if it is not one.
    pub fn watch(&mut self, peer: usize) {
        if self.known.get(&peer).is_none_or(|contact| !contact.is_greeted) {
            self.send(peer, Message::Hello);
        }
    }

    pub fn tell_all(&mut self, message: &Message) {
        let present = self.known.iter().filter(|(_, contact)| contact.absence.is_none());
        self.outbox.extend(present.map(|(&peer, _)| (peer, message.clone())));
    }

    /// Returns whether this is news.
    pub fn mark(&mut self, peer: usize, absence: Absence) -> bool {
        let now = self.now;
        let contact = self.entry(peer);
        let is_news = contact.absence.is_none();
        if is_news {
            contact.absence = Some(absence);
            contact.since = if contact.left_after.is_some() { contact.since } else { now };
            if matches!(absence, Absence::Silent | Absence::ExitedLate) {
                self.raise(Doubt::Silence);
            }
        }
        is_news
    }

    /// Heartbeats belong to the process, so a peer that this rank has given up would otherwise wait for it for ever.
    pub fn tell_the_ignored(&mut self) {
        for (&peer, contact) in &mut self.known {
            // A peer that has not spoken may have had this rank's greeting all the same.
            let is_in_touch = contact.has_spoken || contact.is_greeted;
            if let Some(absence) = contact.absence.filter(|_| is_in_touch && !contact.is_told) {
                contact.is_told = true;
                self.outbox.push((peer, Message::Ignoring(absence)));
            }
        }
    }

    /// Whether the peer has said goodbye or is absent.
    pub fn is_gone(&self, peer: usize) -> bool {
        self.known.get(&peer).is_some_and(|contact| contact.absence.is_some() || contact.left_after.is_some())
    }
}
