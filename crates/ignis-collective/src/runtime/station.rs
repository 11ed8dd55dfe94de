//! A caller's hold on its post in the endpoint thread. Dropping it closes the post.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::State;
use super::post::LINGER;
use super::thread::{Command, Mailbox};
use crate::base::Interrupted;
use crate::bootstrap::{Card, Doors, Roster};
use crate::membership::Terms;
use crate::membership::detector::Event;
use crate::membership::message::View;
use crate::model::topology::Topology;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Station {
    pub state: Arc<State>,
    pub roster: Arc<Roster>,
}

impl Station {
    pub fn open(roster: Roster, doors: Doors) -> Result<Self> {
        let topology = Topology::new(roster.places.clone(), roster.settings.reproducible);
        let rdma = roster.cards.iter().map(|card| (card.rdma && roster.fabric.is_some()).into()).collect();
        let (state, roster) = (
            Arc::new(State::new(roster.rank, topology.into(), &roster.settings, rdma, Mailbox::open()?)?),
            Arc::new(roster),
        );
        state.mailbox.send(Command::Open(Arc::clone(&state), Arc::clone(&roster), doors.listeners));
        Ok(Self { state, roster })
    }

    /// Waits until this rank has heard from its neighbours. After that, they would hear its goodbye.
    pub fn wait_until_ready(&self) -> Result<()> {
        let outcome = self.state.await_answer(Duration::MAX, |answers| {
            if answers.ready { Some(Ok(())) } else { self.state.fault().map(Err) }
        });
        outcome.unwrap_or(Ok(()))
    }

    /// Agrees with the other survivors on who they are.
    pub fn agree(
        &self,
        terms: Terms,
        card: Card,
        mut timeout: Option<Duration>,
        interrupted: Interrupted<'_>,
    ) -> Result<View> {
        const TICK: Duration = Duration::from_millis(50);
        let (state, begun) = (&self.state, Instant::now());
        let aborts = state.answer(|answers| {
            answers.shrunk = None;
            answers.aborts
        });
        state.report(Event::Shrink(terms, card));
        loop {
            match state.await_answer(TICK, |answers| {
                answers.shrunk.take().map(Some).or((answers.aborts != aborts).then_some(None))
            }) {
                Some(Some(outcome)) => return outcome,
                None if !interrupted.is_some_and(|interrupted| interrupted()) => {}
                _ => {
                    state.report(Event::GiveUp(begun.elapsed()));
                    return Err(Error::about(
                        ErrorKind::Aborted,
                        [state.rank],
                        format!("rank {} aborted the shrink", state.rank),
                    ));
                }
            }
            if let Some(limit) = timeout.take_if(|limit| begun.elapsed() >= *limit) {
                state.report(Event::GiveUp(limit));
            }
        }
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.state.report(Event::Close);
        self.state.await_answer(LINGER * 8, |answers| answers.closed.then_some(()));
    }
}
