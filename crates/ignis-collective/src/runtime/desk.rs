//! Where the endpoint thread answers `ignis status`.
//!
//! Other ranks are called on connections that last for one answer. So asking adds no heartbeats, and a
//! rank that does not answer is not given up for it.

use std::collections::BTreeMap;
use std::io;
use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::local::{self, Cookie, Listener};

use super::post::Post;
use crate::net::{Channel, Dial, PROTOCOL};
use crate::status::{Errand, Knock, NAME, RankStatus, Relayed, SPARE_NAME_STEP, Seat, Seats};

const MOST_VISITORS: usize = 16;
/// Ranks that one visitor has being called at a time.
const MOST_CALLS: usize = 64;
pub const LONGEST_VISIT: Duration = Duration::from_secs(150);
/// After a failure to accept, which would otherwise repeat at once.
const REST: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Desk {
    listener: Option<Listener>,
    resting_until: Option<Duration>,
    visitors: Vec<Visitor>,
}

struct Visitor {
    channel: Channel,
    until: Duration,
    /// Set once it has knocked.
    all_calls: Option<bool>,
    errand: Option<Errand>,
    calls: Vec<(String, Call)>,
}

enum Call {
    Dialing(Box<Dial>),
    Open(Channel),
}

impl Desk {
    /// Holds the name while some communicator has several ranks.
    pub fn keep_open_for(&mut self, posts: &BTreeMap<u64, Post>) {
        if !posts.values().any(|post| post.roster.places.len() > 1) {
            *self = Self::default();
        } else if self.listener.is_none() {
            let number = |spare| std::process::id().wrapping_add(spare * SPARE_NAME_STEP);
            self.listener =
                (0..16).find_map(|spare| Listener::bind(&format!("{NAME}{}", number(spare))).ok());
        }
    }

    pub fn serve(&mut self, posts: &BTreeMap<u64, Post>, now: Duration) {
        let Some(listener) = &self.listener else { return };
        self.resting_until = None;
        for accepted in std::iter::from_fn(|| listener.socket().accept().transpose()).take(MOST_VISITORS) {
            match accepted {
                Ok(socket) if local::is_other_user(&socket) => {}
                Ok(socket) => {
                    let (mut channel, until) = (Channel::new(socket), now + LONGEST_VISIT);
                    channel.send(&());
                    self.visitors.push(Visitor {
                        channel,
                        until,
                        all_calls: None,
                        errand: None,
                        calls: Vec::new(),
                    });
                }
                Err(_) => self.resting_until = Some(now + REST),
            }
        }
        self.visitors.retain_mut(|it| now < it.until && it.serve(listener.cookie(), posts, now).is_ok());
        self.visitors.drain(..self.visitors.len().saturating_sub(MOST_VISITORS));
    }

    pub fn watches(&self) -> Vec<Watch<'_>> {
        let listener = self.listener.iter().filter(|_| self.resting_until.is_none());
        let mut watches: Vec<_> = listener.map(|it| Watch::new(it.socket(), true, false)).collect();
        for visitor in &self.visitors {
            watches.push(visitor.channel.watch());
            for (_, call) in &visitor.calls {
                match call {
                    Call::Dialing(dial) => watches.extend(dial.watches()),
                    Call::Open(channel) => watches.push(channel.watch()),
                }
            }
        }
        watches
    }

    /// When to serve it even if no socket is ready.
    pub fn next_wake(&self) -> Duration {
        let dials =
            self.visitors.iter().flat_map(|visitor| &visitor.calls).filter_map(|(_, call)| match call {
                Call::Dialing(dial) => Some(dial.next_wake()),
                Call::Open(_) => None,
            });
        let visits = self.visitors.iter().map(|visitor| visitor.until);
        dials.chain(visits).chain(self.resting_until).min().unwrap_or(Duration::MAX)
    }
}

impl Visitor {
    /// An error ends the visit.
    fn serve(&mut self, cookie: Cookie, posts: &BTreeMap<u64, Post>, now: Duration) -> io::Result<()> {
        if self.all_calls.is_none() {
            let Some(knock) = self.channel.receive::<Knock>()? else { return Ok(()) };
            if knock.protocol != PROTOCOL {
                self.channel.send(&Seats::Err(PROTOCOL));
            }
            if knock.protocol != PROTOCOL || knock.cookie != cookie {
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            let shown =
                posts.values().filter(|post| post.roster.places.len() > 1 && post.membership.is_in_use());
            let seat = |post: &Post| Seat {
                communicator: post.roster.id(),
                size: post.roster.places.len(),
                status: post.status(knock.all_calls),
            };
            self.channel.send(&Seats::Ok(shown.map(seat).collect()));
            self.channel.raise_limit();
            self.all_calls = Some(knock.all_calls);
        }
        if let Some(errand) = self.channel.receive()? {
            self.errand = Some(errand);
        }
        self.run_errand(posts, now);
        Ok(())
    }

    fn run_errand(&mut self, posts: &BTreeMap<u64, Post>, now: Duration) {
        let Some(errand) = &mut self.errand else { return };
        self.calls.retain_mut(|(id, call)| match call.poll(now) {
            Poll::Pending => true,
            Poll::Ready(status) => {
                status.into_iter().for_each(|status| self.channel.send(&Relayed::Some((id.clone(), status))));
                false
            }
        });
        // Half, so that ranks that are out of reach leave time for those behind them.
        let deadline =
            now.saturating_add(errand.patience / if errand.ranks.len() > MOST_CALLS { 2 } else { 1 });
        while self.calls.len() < MOST_CALLS
            && let Some((id, rank)) = errand.ranks.pop()
        {
            let post = posts.values().find(|post| rank < post.roster.places.len() && post.roster.id() == id);
            let dial = post.map(|post| post.dial_for_status(rank, self.all_calls == Some(true), deadline));
            self.calls.extend(dial.map(|dial| (id, Call::Dialing(Box::new(dial)))));
        }
        if self.calls.is_empty() {
            self.channel.send(&Relayed::None);
            self.errand = None;
        }
    }
}

impl Call {
    fn poll(&mut self, now: Duration) -> Poll<Option<RankStatus>> {
        match self {
            Self::Dialing(dial) => match std::task::ready!(dial.poll(now)) {
                Ok((channel, _)) => {
                    *self = Self::Open(channel);
                    self.poll(now)
                }
                Err(_) => Poll::Ready(None),
            },
            Self::Open(channel) => {
                channel.receive().transpose().map_or(Poll::Pending, |it| Poll::Ready(it.ok()))
            }
        }
    }
}
