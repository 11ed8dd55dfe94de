//! Makes a rank's first connection to the rendezvous, or says why there is none.

#![forbid(unsafe_code)]

use std::task::Poll;
use std::time::Duration;

use ignis_os::doorbell::Doorbell;

use super::address::are_own;
use super::connection::{TICK, Wire};
use super::dialer::{Dialer, Failure};
use super::lookup::Lookup;
use super::{Applicant, RendezvousAddress};
use crate::base::clock::RunningClock;
use crate::net::{Address, DialError, PROTOCOL, Reason, SilenceLimits};
use crate::{Error, ErrorKind, Result};

/// Dials until the rendezvous answers, is known to be lost, or has not opened within `timeout`.
pub fn reach(
    rendezvous: &RendezvousAddress,
    &Applicant { rank, stop, lease, .. }: &Applicant<'_, '_>,
    dialer: &mut Dialer,
    doorbell: &Doorbell,
    limits: SilenceLimits,
    timeout: Duration,
) -> Result<Wire> {
    let known = rendezvous.addresses.iter().filter_map(tcp).collect();
    let mut lookup = rendezvous.name.clone().map(|name| Lookup::new(name, known));
    let (mut clock, mut last) = (RunningClock::new(), None::<DialError>);
    // Since when the rendezvous should have answered.
    let mut due = Duration::ZERO;
    loop {
        let now = clock.now();
        if let Some(lookup) = &mut lookup
            && lookup.poll(Duration::ZERO)?
        {
            let local = rendezvous.addresses.iter().filter(|address| tcp(address).is_none()).cloned();
            dialer.addresses = lookup.addresses.iter().copied().map(Address::Tcp).chain(local).collect();
            dialer.cancel();
        }
        match dialer.poll(now) {
            Poll::Pending => {}
            Poll::Ready(Ok(channel)) => match Wire::new(channel) {
                Some(wire) => return Ok(wire),
                None => continue,
            },
            Poll::Ready(Err(failure)) => {
                if is_final(rendezvous, &failure, dialer) {
                    return Err(explain(rendezvous, rank, failure.error, limits, None));
                } else if !rendezvous.is_open && failure.error.reason != Reason::Unresponsive {
                    due = now;
                }
                last = Some(failure.error);
            }
        }

        // What takes connections at a name's old address need not be rank 0.
        let is_silent = lookup.is_none() && last.as_ref().is_some_and(|it| it.reason == Reason::Unresponsive);
        // The wait ends a little before other ranks count the holder as silent, since it can say what was tried.
        let patience = limits.deadline(due, dialer.host_answered) - limits.peer_timeout / 20;
        if (now >= timeout || (rendezvous.is_open || is_silent) && now >= patience)
            && let Some(error) = last.take().or_else(|| dialer.cut_short(now))
        {
            let unresolved = lookup.and_then(|mut lookup| lookup.never_resolved(timeout));
            let timeout = (now >= timeout).then_some(timeout);
            return Err(unresolved.unwrap_or_else(|| explain(rendezvous, rank, error, limits, timeout)));
        }

        let limit = dialer.next_wake().min(timeout).saturating_sub(now).min(TICK);
        doorbell.sleep(&mut dialer.watches().collect::<Vec<_>>(), limit);
        clock.advance(TICK * 2);
        // The rendezvous may be in this process, and unable to accept for the same lack. Ending the endpoint
        // thread then frees enough descriptors to tell the others.
        if lease.is_some() && clock.now() >= TICK / 2 {
            Doorbell::new().map_err(|error| Error::system("connect to the rendezvous", error))?;
        }
        stop().map_or(Ok(()), Err)?;
    }
}

pub fn tcp(address: &Address) -> Option<std::net::SocketAddr> {
    if let Address::Tcp(address) = address { Some(*address) } else { None }
}

/// Whether another dial could not end differently. If one could, this leaves out the addresses that are of no use.
fn is_final(rendezvous: &RendezvousAddress, failure: &Failure, dialer: &mut Dialer) -> bool {
    match failure.error.reason {
        _ if failure.error.exhaustion.is_some() => true,
        Reason::Version(_) | Reason::Denied => true,
        Reason::Refused | Reason::Unreachable if rendezvous.is_open => {
            // This host's refusals say nothing of a rendezvous on another, and only a network fails for a while.
            let is_own = are_own();
            let is_remote =
                |it: &&Address| rendezvous.holder.is_none() && tcp(it).is_some_and(|it| !is_own(it.ip()));
            let remote: Vec<Address> = dialer.addresses.iter().filter(is_remote).cloned().collect();
            let is_refused = failure.error.reason == Reason::Refused && remote == dialer.addresses;
            if remote.is_empty() || is_refused {
                return !failure.was_cut_short;
            }
            dialer.addresses = remote;
            false
        }
        _ => false,
    }
}

/// `timeout` is given if it is what ended the wait.
fn explain(
    rendezvous: &RendezvousAddress,
    rank: usize,
    DialError { reason, tried, exhaustion }: DialError,
    limits: SilenceLimits,
    timeout: Option<Duration>,
) -> Error {
    if let Some(error) = exhaustion {
        return Error::system("connect to the rendezvous", error);
    }
    let advice = &rendezvous.advice;
    match (reason, timeout) {
        (Reason::Version(theirs), _) => {
            let remedy = "use one version of Ignis for all ranks";
            let message =
                format!("rank {rank} speaks protocol {PROTOCOL}, but the job speaks {theirs}; {remedy}");
            Error::new(ErrorKind::Mismatch, message)
        }
        (Reason::Denied, _) => {
            let remedy = "give all ranks the same IGNIS_TOKEN, and each job its own port";
            Error::new(ErrorKind::Connection, format!("rank {rank} was turned away: tried {tried}; {remedy}"))
        }
        (Reason::Unresponsive, None) => {
            let silence = limits.describe(true);
            let (who, holder) = match rendezvous.is_rank_zeros() {
                true => ("rank 0, which holds the rendezvous,", Some(0)),
                false => ("the maker of the unique id", None),
            };
            let message =
                format!("{who} is lost: rank {rank} has had no answer from it {silence}; tried {tried}");
            Error::about(ErrorKind::RankLost, holder, message)
        }
        (_, Some(timeout)) if !rendezvous.is_open => {
            let message = format!(
                "rank 0 did not join within {timeout:?}: tried {tried}; {advice}; or it may have failed before this rank came, so see its output"
            );
            Error::about(ErrorKind::Timeout, [0], message)
        }
        _ => {
            let message = format!("rank {rank} cannot reach the rendezvous: tried {tried}; {advice}");
            Error::new(ErrorKind::Connection, message)
        }
    }
}
