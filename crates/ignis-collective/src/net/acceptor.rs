//! Accepts connections, and passes on those that prove the key. Each stranger has its own deadline.

use std::collections::VecDeque;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::local;
use ignis_os::socket::Socket;

use super::Channel;
use super::handshake::{Answer, Intro, Key, MAGIC, PROTOCOL, Preamble, Transcript, Verdict};

/// A real rank that misses this just calls again.
const PATIENCE: Duration = Duration::from_secs(5);
const MOST_STRANGERS: usize = 512;

#[derive(Default)]
pub(crate) struct Listeners {
    pub local: Option<local::Listener>,
    pub tcp: Vec<Socket>,
}

impl Listeners {
    fn sockets(&self) -> impl Iterator<Item = &Socket> {
        self.local.iter().map(local::Listener::socket).chain(&self.tcp)
    }
}

struct Stranger {
    channel: Channel,
    challenge: Preamble,
    deadline: Duration,
}

pub(crate) struct Acceptor {
    listeners: Listeners,
    key: Key,
    /// For a key that anyone can work out.
    own_user_only: bool,
    strangers: VecDeque<Stranger>,
    /// After a failure to accept, which would otherwise repeat at once.
    resting_until: Option<Duration>,
    /// The last reason for which a caller that runs Ignis was turned away.
    pub turned_away: Option<String>,
}

/// A connection that has proved the key, and waits for an answer.
pub(crate) struct Caller {
    pub intro: Intro,
    channel: Channel,
    signature: [u8; 32],
}

impl Caller {
    pub fn accept(mut self) -> Channel {
        self.channel.send(&Verdict::Accepted { signature: self.signature, process: std::process::id() });
        self.channel.trust()
    }

    pub fn put_off(mut self) {
        self.channel.send(&Verdict::Busy);
    }

    pub fn deny(mut self) {
        self.channel.send(&Verdict::Denied);
    }
}

impl Acceptor {
    pub fn new(listeners: Listeners, key: Key, own_user_only: bool) -> Self {
        Self {
            listeners,
            key,
            own_user_only,
            strangers: VecDeque::new(),
            resting_until: None,
            turned_away: None,
        }
    }

    pub fn stop_listening(&mut self) {
        self.listeners = Listeners::default();
        self.strangers.clear();
    }

    pub fn poll(&mut self, now: Duration) -> Vec<Caller> {
        let mut callers = Vec::new();
        for mut stranger in std::mem::take(&mut self.strangers) {
            match stranger.channel.receive() {
                Ok(None) if now < stranger.deadline => self.strangers.push_back(stranger),
                Ok(Some(answer)) => callers.extend(self.judge(stranger, answer)),
                _ => {}
            }
        }
        self.resting_until = None;
        for listener in self.listeners.sockets() {
            // In batches, so that real callers are heard before a flood pushes them out.
            for accepted in std::iter::from_fn(|| listener.accept().transpose()).take(MOST_STRANGERS / 8) {
                let Ok(socket) = accepted else {
                    self.resting_until = Some(now + Duration::from_millis(50));
                    break;
                };
                let mut stranger = Stranger {
                    channel: Channel::new(socket),
                    challenge: Preamble::new(),
                    deadline: now + PATIENCE,
                };
                stranger.channel.send(&stranger.challenge);
                self.strangers.push_back(stranger);
            }
        }
        self.strangers.drain(..self.strangers.len().saturating_sub(MOST_STRANGERS));
        callers
    }

    fn judge(&mut self, stranger: Stranger, answer: Answer) -> Option<Caller> {
        let Stranger { mut channel, challenge, .. } = stranger;
        let Answer { preamble, proof } = answer;
        if preamble.magic == MAGIC && preamble.protocol != PROTOCOL {
            self.turned_away = Some(format!("it speaks protocol {}, not {PROTOCOL}", preamble.protocol));
            return None;
        }
        let (intro, signature) = proof?;
        let transcript = Transcript { challenge, answer: preamble, intro, by_listener: false };
        let is_local = channel.socket.peer_address().is_none();
        if !self.key.verify(&transcript, signature)
            || self.own_user_only && is_local && local::is_other_user(&channel.socket)
        {
            self.turned_away = Some("its secret differs".into());
            channel.send(&Verdict::Denied);
            return None;
        }
        Some(Caller {
            intro,
            channel,
            signature: self.key.sign(&Transcript { by_listener: true, ..transcript }),
        })
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        let listeners = self.listeners.sockets().filter(|_| self.resting_until.is_none());
        listeners
            .map(|socket| Watch::new(socket, true, false))
            .chain(self.strangers.iter().map(|stranger| stranger.channel.watch()))
    }

    /// When to poll again even if no socket is ready.
    pub fn next_wake(&self) -> Duration {
        self.strangers
            .front()
            .map(|stranger| stranger.deadline)
            .into_iter()
            .chain(self.resting_until)
            .min()
            .unwrap_or(Duration::MAX)
    }
}
