//! Opens an RDMA link on a thread of its own: providers block while they connect, and the endpoint thread must not.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ignis_os::doorbell::Doorbell;

use super::{Lane, State};
use crate::net::Channel;
use crate::transport::Link;
use crate::transport::rdma::{Fabric, Opening};
use crate::{Error, ErrorKind};

pub fn open(
    state: &Arc<State>,
    fabric: Arc<Fabric>,
    peer: usize,
    lane: Lane,
    channel: Channel,
) -> io::Result<()> {
    let (rank, weak) = (state.rank, Arc::downgrade(state));
    let watched = weak.clone();
    let opening = Opening {
        channel,
        fabric,
        listens: rank < peer,
        ranks: state.topology.size(),
        doorbell: Doorbell::from_handle(state.doorbell.handle().try_clone()?),
        is_wanted: Box::new(move || watched.upgrade().is_some_and(|state| state.fault().is_none())),
    };
    let finish = move || {
        let outcome = opening.finish();
        let Some(state) = weak.upgrade() else { return };
        let mut link = Link::Requested;
        match outcome {
            Ok((opened, trouble)) => {
                if let Some(trouble) = trouble {
                    tracing::warn!(rank, peer, "using TCP, because RDMA failed: {trouble}");
                    state.rdma[peer].store(false, Relaxed);
                }
                link = opened;
            }
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let message =
                    format!("rank {rank} cannot reach rank {peer} with IGNIS_TRANSPORT=rdma: {error}");
                state.fail(Error::about(ErrorKind::Connection, [rank, peer], message));
            }
            Err(error) => link.fail(error),
        }
        state.deliver(|inbox| inbox.links.push((peer, lane, link)));
    };
    std::thread::Builder::new().name("ignis-connect".into()).spawn(finish).map(drop)
}
