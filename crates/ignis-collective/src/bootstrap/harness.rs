//! What a rank or a rendezvous may be sent while the ranks meet.

#![forbid(unsafe_code)]

use std::io::IoSlice;
use std::time::Duration;

use ignis_os::local;

use super::UniqueId;
use super::address::Role;
use super::connection::Connection;
use super::dialer::Dialer;
use super::protocol::{Numbered, Reply, round_count};
use super::rendezvous::{Rendezvous, Verdict};
use super::rounds::{Ports, RankInfo, Rounds};
use crate::Error;
use crate::base::{hex, random};
use crate::endpoint::InterfaceAddress;
use crate::harness::decode;
use crate::net::{
    Acceptor, Answer, Channel, Handshake, Hello, Key, Listeners, Preamble, SilenceLimits, encode,
};

/// Ids, the handshake and its framing, the rendezvous's rounds, and both sides of a session. The first byte chooses.
pub fn bootstrap(bytes: &[u8]) -> usize {
    let Some((choice, bytes)) = bytes.split_first() else { return 0 };
    match choice % 9 {
        0 => {
            let mut rendezvous = Rendezvous::new(Listeners::default(), Key::new(&[]), false, Role::RankZero);
            decode(bytes)
                .map(|(rank, request): (u8, _)| rendezvous.hear(rank.into(), request, Duration::ZERO))
                .count()
        }
        1 => rounds(bytes),
        2 => decode::<(Reply, InterfaceAddress)>(bytes)
            .inspect(|(reply, _)| {
                if let Reply::Failed(fault) = reply {
                    drop(Error::from(fault.clone()).to_string())
                }
            })
            .count(),
        3 => decode::<(Preamble, Vec<u8>, Answer)>(bytes)
            .inspect(|(_, message, _)| assert_eq!(Handshake::new(false, true).read::<u128>(message), None))
            .count(),
        4 => {
            let sealed = UniqueId::from_bytes(&UniqueId::seal(bytes));
            let ids = [sealed, UniqueId::from_bytes(bytes), String::from_utf8_lossy(bytes).parse()];
            ids.into_iter()
                .flatten()
                .map(|id| assert_eq!(id.to_string().parse::<UniqueId>().unwrap(), id))
                .count()
        }
        5 => {
            let (listener, sender) = send(bytes);
            let mut acceptor = Acceptor::new(Listeners { local: Some(listener), tcp: Vec::new() }, false);
            assert!(
                (0..2).all(|_| acceptor.poll(Duration::ZERO, |_| Some(Key::new(&[]))).is_empty()),
                "a stranger was let in"
            );
            drop(sender);
            0
        }
        7 => sessions(bytes),
        8 => replies(bytes),
        _ => {
            let (listener, _sender) = send(bytes);
            let Ok(Some(socket)) = listener.socket().accept() else { return 0 };
            let mut channel = Channel::new(socket).trust();
            std::iter::from_fn(|| channel.receive::<Reply>().ok()?).count()
        }
    }
}

/// Ranks say anything that can be read in the rounds.
fn rounds(bytes: &[u8]) -> usize {
    let mut payloads: [Vec<Vec<u8>>; 4] = Default::default();
    for (info, problem, unproven, ports) in decode::<(RankInfo, Option<String>, Vec<usize>, Ports)>(bytes) {
        let said = [encode(&info), encode(&problem), encode(&unproven), encode(&ports)];
        payloads.iter_mut().zip(said).for_each(|(round, payload)| round.push(payload));
    }
    let mut rounds = Rounds::default();
    let _ = payloads.iter().enumerate().try_for_each(|(round, said)| rounds.answer(round, said).map(drop));
    payloads[0].len()
}

/// Ranks dial, and send requests that may be repeated or out of order.
fn sessions(bytes: &[u8]) -> usize {
    let mut rendezvous = Rendezvous::new(Listeners::default(), Key::new(&[]), false, Role::RankZero);
    let step = |((rank, session, dial, purpose), is_encrypted, request): (
        (u8, u8, u8, u8),
        u8,
        Option<Numbered>,
    )| {
        let (from, connection, is_encrypted) = ((rank % 4).into(), (session % 2).into(), is_encrypted == 3);
        let hello = Hello { from, to: dial.into(), connection, purpose, is_encrypted, ..Hello::default() };
        if rendezvous.judge(&hello) == Verdict::Accept {
            rendezvous.accept(hello, None, Duration::ZERO);
        }
        if let Some(request) = request.and_then(|it| rendezvous.session(&hello)?.take(it, Duration::ZERO)) {
            rendezvous.hear(from as usize, request, Duration::ZERO);
        }
        rendezvous.turn(&mut rendezvous.ranks());
    };
    decode(bytes).map(step).count()
}

/// A rank takes no more replies than a join has, however often they are repeated.
fn replies(bytes: &[u8]) -> usize {
    let limits = SilenceLimits { peer_timeout: Duration::from_secs(30), pause_timeout: None };
    let dialer = Dialer::new(Vec::new(), Key::new(&[]), Hello::default(), limits.peer_timeout);
    let mut connection = Connection::new(dialer, 2, None, limits, Default::default());
    let count = decode(bytes).map(|reply| (connection.take(reply), connection.serve())).count();
    let replies = &connection.replies;
    assert!(replies.len() <= round_count(2) && replies.iter().rev().skip(1).all(Result::is_ok));
    count
}

/// A listener of our own, with a connection waiting that has sent the bytes.
fn send(bytes: &[u8]) -> (local::Listener, ignis_os::socket::Socket) {
    let name = format!("ignis-harness-{}", hex(&random::<12>()));
    let listener = local::Listener::bind(&name).unwrap();
    let (socket, _) = local::connect(&name).unwrap();
    // Windows may still be connecting, and the receiver then just gets nothing.
    let _ = socket.send(&[IoSlice::new(bytes)]);
    (listener, socket)
}
