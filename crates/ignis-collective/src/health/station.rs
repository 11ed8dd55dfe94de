//! A caller's hold on its post in the health thread. Dropping it closes the post.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::membership::Event;
use super::message::View;
use super::post::LINGER;
use super::thread::{Command, Mailbox};
use super::{Node, Terms};
use crate::bootstrap::{Card, Doors, Site};
use crate::driver::Interrupted;
use crate::layout::Layout;
use crate::{Error, ErrorKind, Result};

pub(crate) struct Station {
    pub node: Arc<Node>,
    pub site: Arc<Site>,
}

impl Station {
    pub fn open(site: Site, doors: Doors) -> Result<Self> {
        let layout = Layout::new(site.places.clone(), site.settings.reproducible);
        let rdma = site.cards.iter().map(|card| (card.rdma && site.fabric.is_some()).into()).collect();
        let (node, site) = (Arc::new(Node::new(site.rank, layout, rdma, Mailbox::open()?)?), Arc::new(site));
        node.mailbox.send(Command::Open(Arc::clone(&node), Arc::clone(&site), doors.listeners));
        Ok(Self { node, site })
    }

    /// Waits until this rank has heard from its neighbours. After that, they would hear its goodbye.
    pub fn wait_until_ready(&self) -> Result<()> {
        let outcome = self.node.await_answer(Duration::MAX, |answers| {
            if answers.ready { Some(Ok(())) } else { self.node.fault().map(Err) }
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
        let (node, begun) = (&self.node, Instant::now());
        let aborts = node.answer(|answers| {
            answers.shrunk = None;
            answers.aborts
        });
        node.report(Event::Shrink(terms, card));
        loop {
            match node.await_answer(TICK, |answers| {
                answers.shrunk.take().map(Some).or((answers.aborts != aborts).then_some(None))
            }) {
                Some(Some(outcome)) => return outcome,
                None if !interrupted.is_some_and(|interrupted| interrupted()) => {}
                _ => {
                    node.report(Event::GiveUp(begun.elapsed()));
                    return Err(Error::about(
                        ErrorKind::Aborted,
                        [node.rank],
                        format!("rank {} aborted the shrink", node.rank),
                    ));
                }
            }
            if let Some(limit) = timeout.take_if(|limit| begun.elapsed() >= *limit) {
                node.report(Event::GiveUp(limit));
            }
        }
    }
}

impl Drop for Station {
    fn drop(&mut self) {
        self.node.report(Event::Close);
        self.node.await_answer(LINGER * 8, |answers| answers.closed.then_some(()));
    }
}
