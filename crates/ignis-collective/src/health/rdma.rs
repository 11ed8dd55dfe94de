//! Opens an RDMA link on a thread of its own: providers block while they connect, and the health thread must not.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ignis_os::bell::Bell;

use super::{Lane, Node};
use crate::link::Link;
use crate::link::rdma::{Fabric, Opening};
use crate::net::Channel;
use crate::{Error, ErrorKind};

pub fn open(
    node: &Arc<Node>,
    fabric: Arc<Fabric>,
    peer: usize,
    lane: Lane,
    channel: Channel,
) -> io::Result<()> {
    let (rank, weak) = (node.rank, Arc::downgrade(node));
    let watched = weak.clone();
    let opening = Opening {
        channel,
        fabric,
        listens: rank < peer,
        ranks: node.layout.size(),
        bell: Bell::from_handle(node.bell.handle().try_clone()?),
        is_wanted: Box::new(move || watched.upgrade().is_some_and(|node| node.fault().is_none())),
    };
    let finish = move || {
        let outcome = opening.finish();
        let Some(node) = weak.upgrade() else { return };
        let mut link = Link::Requested;
        match outcome {
            Ok((opened, trouble)) => {
                if let Some(trouble) = trouble {
                    tracing::warn!(rank, peer, "using TCP, because RDMA failed: {trouble}");
                    node.rdma[peer].store(false, Relaxed);
                }
                link = opened;
            }
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let message =
                    format!("rank {rank} cannot reach rank {peer} with IGNIS_TRANSPORT=rdma: {error}");
                node.fail(Error::about(ErrorKind::Connection, [rank, peer], message));
            }
            Err(error) => link.fail(error),
        }
        node.deliver(|inbox| inbox.links.push((peer, lane, link)));
    };
    std::thread::Builder::new().name("ignis-connect".into()).spawn(finish).map(drop)
}
