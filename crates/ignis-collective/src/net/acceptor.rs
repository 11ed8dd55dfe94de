//! Accepts connections, and passes on those that prove a key. Each has its own deadline for that.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use ignis_os::doorbell::Watch;
use ignis_os::limits::is_exhaustion;
use ignis_os::liveness::LivenessWatch;
use ignis_os::local;
use ignis_os::socket::Socket;

use super::Channel;
use super::handshake::{Answer, Handshake, Hello, Key, MAGIC, PROTOCOL, Preamble, Reply};

/// A real rank that misses this deadline dials again.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const MOST_UNAUTHENTICATED: usize = 512;
/// How long to leave the listeners after a failure to accept, which would otherwise repeat at once.
const RETRY: Duration = Duration::from_millis(20);
/// A lack of descriptors or memory is reported once it has turned a dialer away this many times in a row.
const MOST_FAILURES: u32 = 3;

#[derive(Default)]
pub(crate) struct Listeners {
    pub local: Option<local::Listener>,
    pub tcp: Vec<Socket>,
}

impl Listeners {
    /// Each socket, with whether it is the local one.
    fn sockets(&self) -> impl Iterator<Item = (&Socket, bool)> {
        let local = self.local.iter().map(|listener| (listener.socket(), true));
        local.chain(self.tcp.iter().map(|socket| (socket, false)))
    }
}

struct Unauthenticated {
    channel: Channel,
    handshake: Handshake,
    is_local: bool,
    deadline: Duration,
}

pub(crate) struct Acceptor {
    listeners: Listeners,
    /// Whether local connections from other users are denied, because anyone can work out the key.
    own_user_only: bool,
    unauthenticated: VecDeque<Unauthenticated>,
    paused_until: Option<Duration>,
    /// How often in a row this process has lacked the means to accept a dialer, and the last error.
    exhaustion: Option<(u32, io::Error)>,
    /// Why the last dialer that runs Ignis was denied.
    pub last_denial: Option<String>,
}

/// A connection that has proved the key, and waits for a reply.
pub(crate) struct Incoming {
    pub hello: Hello,
    channel: Channel,
    handshake: Handshake,
}

impl Incoming {
    /// Whether what follows stays on this host, or is encrypted.
    pub fn is_private(&self) -> bool {
        self.channel.is_local || self.hello.is_encrypted
    }

    pub fn accept(mut self) -> Channel {
        let [own, far] = self.channel.socket.ports();
        self.channel.is_direct = self.hello.ports == [far, own];
        self.handshake.write_reply(
            &Reply::Accepted { process: std::process::id(), is_direct: self.channel.is_direct },
            &self.hello,
            &mut self.channel,
        );
        self.channel.trust()
    }

    /// Makes the dialer try again shortly.
    pub fn defer(mut self) {
        self.handshake.write_reply(&Reply::Busy, &self.hello, &mut self.channel);
    }

    pub fn deny(self) {
        deny(self.channel);
    }
}

fn deny(mut channel: Channel) {
    channel.send(&Vec::<u8>::new());
}

impl Acceptor {
    pub fn new(listeners: Listeners, own_user_only: bool) -> Self {
        Self {
            listeners,
            own_user_only,
            unauthenticated: VecDeque::new(),
            paused_until: None,
            exhaustion: None,
            last_denial: None,
        }
    }

    pub fn is_listening(&self) -> bool {
        self.listeners.sockets().next().is_some()
    }

    /// Whether a dialer is in its handshake, or could not be accepted just now.
    pub fn has_dialers(&self) -> bool {
        self.paused_until.is_some() || !self.unauthenticated.is_empty()
    }

    /// Closes the local listener if there is one for TCP.
    pub fn keep_one_kind_of_listener(&mut self) {
        if !self.listeners.tcp.is_empty() {
            self.listeners.local = None;
        }
    }

    /// What this process has run out of, if a dialer waits that it cannot accept. That dialer would blame it for silence.
    pub fn take_exhaustion(&mut self) -> Option<io::Error> {
        // Strangers may be what holds the descriptors, and they are dropped in time.
        let is_final =
            |(failures, _): &mut (u32, _)| *failures >= MOST_FAILURES && self.unauthenticated.is_empty();
        self.exhaustion.take_if(is_final).map(|(_, error)| error)
    }

    pub fn stop_listening(&mut self) {
        self.listeners = Listeners::default();
        self.unauthenticated.clear();
    }

    /// `key_of` finds the key that a dialer names.
    pub fn poll(&mut self, now: Duration, key_of: impl Fn(u32) -> Option<Key>) -> Vec<Incoming> {
        let mut incoming = Vec::new();
        for mut connection in std::mem::take(&mut self.unauthenticated) {
            match connection.channel.receive() {
                Ok(None) if now < connection.deadline => self.unauthenticated.push_back(connection),
                Ok(Some(answer)) => incoming.extend(self.authenticate(connection, answer, &key_of)),
                _ => {}
            }
        }
        let failures = self.exhaustion.take().map_or(0, |(failures, _)| failures);
        self.paused_until = None;
        for (listener, is_local) in self.listeners.sockets() {
            // Accepting in batches lets real ranks finish their handshakes before a flood pushes them out.
            for accepted in
                std::iter::from_fn(|| listener.accept().transpose()).take(MOST_UNAUTHENTICATED / 8)
            {
                let socket = match accepted {
                    Ok(socket) => socket,
                    // Linux looks for a free descriptor before it looks for a connection.
                    Err(_) if !listener.has_input() => break,
                    Err(error) => {
                        self.paused_until = Some(now + RETRY);
                        self.exhaustion = is_exhaustion(&error).then(|| (failures + 1, error));
                        break;
                    }
                };
                let (mut channel, mut handshake) = (Channel::new(socket), Handshake::new(true, is_local));
                channel.send(&Preamble::OURS);
                channel.send(&handshake.write(&()));
                let deadline = now + HANDSHAKE_TIMEOUT;
                self.unauthenticated.push_back(Unauthenticated { channel, handshake, is_local, deadline });
            }
        }
        self.unauthenticated.drain(..self.unauthenticated.len().saturating_sub(MOST_UNAUTHENTICATED));
        incoming
    }

    fn authenticate(
        &mut self,
        connection: Unauthenticated,
        Answer { preamble, proof }: Answer,
        key_of: impl Fn(u32) -> Option<Key>,
    ) -> Option<Incoming> {
        let Unauthenticated { mut channel, mut handshake, is_local, .. } = connection;
        if preamble.magic == MAGIC && preamble.protocol != PROTOCOL {
            self.last_denial = Some(format!("it speaks protocol {}, not {PROTOCOL}", preamble.protocol));
            return None;
        }
        let (key_id, message) = proof?;
        let is_excluded = self.own_user_only && is_local && local::is_other_user(&channel.socket);
        let hello: Option<Hello> = key_of(key_id).filter(|_| !is_excluded).and_then(|key| {
            handshake.set_key(&key);
            handshake.read(&message)
        });
        let Some(hello) = hello else {
            self.last_denial = Some("its secret differs".into());
            deny(channel);
            return None;
        };
        channel.is_local = is_local;
        if is_local {
            channel.follow(LivenessWatch::of_process(hello.process));
        }
        Some(Incoming { hello, channel, handshake })
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch<'_>> {
        let listeners = self.listeners.sockets().filter(|_| self.paused_until.is_none());
        let connections = self.unauthenticated.iter().map(|connection| connection.channel.watch());
        listeners.map(|(socket, _)| Watch::new(socket, true, false)).chain(connections)
    }

    /// When to poll again even if no socket is ready.
    pub fn next_wake(&self) -> Duration {
        let deadline = self.unauthenticated.front().map(|connection| connection.deadline);
        deadline.into_iter().chain(self.paused_until).min().unwrap_or(Duration::MAX)
    }
}
