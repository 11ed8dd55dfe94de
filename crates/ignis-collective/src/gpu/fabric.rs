//! Finds out which ranks can read each other's GPU memory, and maps it.
//!
//! A *domain* is a set of ranks that all can. Ranks of different domains stage through the host.

use std::sync::{Arc, Once};

use ignis_cuda::step::MAX_SPANS;
use ignis_memory::cuda::Device;
use serde::{Deserialize, Serialize};

use super::plan::Sizes;
use super::window::{Door, View, Window};
use super::{DevicePath, DeviceTuning};
use crate::base::Interrupted;
use crate::base::error::name_ranks;
use crate::runtime::HostCommunicator;
use crate::{Error, ErrorKind, Result};

/// A rank tries to read only this many of its host's, which bounds what it must tell the others.
const MOST_NEIGHBOURS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Card {
    gpu: Option<[u8; 16]>,
    door: Option<Door>,
    wanted: Option<DevicePath>,
}

pub(super) struct Fabric {
    pub rank: usize,
    pub size: usize,
    pub sizes: Sizes,
    /// This rank's domain, rising, with each one's window. Empty if the rank is alone in it.
    pub domain: Vec<(usize, View)>,
    pub domain_count: usize,
    /// Whether any rank reads through a legacy IPC handle.
    pub has_legacy: bool,
    /// Whether floating-point reductions must add the ranks in order.
    pub serial: bool,
    /// The ranks on this rank's GPU, itself included.
    pub sharers: Vec<usize>,
    window: Option<Arc<Window>>,
}

impl Fabric {
    /// Every rank calls this together. One with no `device` will stage.
    pub fn connect(
        host: &HostCommunicator,
        device: Option<Device>,
        tuning: DeviceTuning,
        interrupted: Interrupted<'_>,
    ) -> Result<Self> {
        let (rank, size, wanted) = (host.rank(), host.size(), DevicePath::forced(host.settings())?);
        let (topology, sizes) = (host.topology(), Sizes { chunk: tuning.chunk });
        let on_host: Vec<usize> =
            (0..size).filter(|&other| topology.places[other].host == topology.places[rank].host).collect();
        let neighbours =
            on_host.chunks(MOST_NEIGHBOURS).find(|chunk| chunk.contains(&rank)).unwrap_or_default();
        let gpu = device.map(Device::info).transpose()?.map(|info| info.uuid);
        let sharing = device.filter(|_| neighbours.len() > 1 && wanted != Some(DevicePath::Staging));
        let made = sharing.map(|device| Window::new(device, sizes.window(), wanted)).transpose();
        let (window, door, _offer) = match made {
            Ok(Some((window, door, offer))) => (Some(window), Some(door), offer),
            Ok(None) => (None, None, None),
            Err(error) if wanted.is_some() => return Err(error),
            Err(error) => {
                tracing::warn!("rank {rank} stages GPU data through the host: {error}");
                (None, None, None)
            }
        };
        let cards: Vec<Card> = host.exchange(&Card { gpu, door, wanted }, interrupted)?;
        if let Some(other) = cards.iter().position(|card| card.wanted != wanted) {
            let message =
                format!("rank {rank} and rank {other} differ in IGNIS_CUDA_PATH; set it alike on all");
            return Err(Error::about(ErrorKind::Mismatch, [rank, other], message));
        }

        let mut views = Vec::new();
        for other in (0..size).filter(|_| cards.iter().any(|card| card.gpu.is_some())) {
            let door = cards[other].door.as_ref().filter(|_| window.is_some() && neighbours.contains(&other));
            let opened = match device.zip(door) {
                Some((device, door)) => door.open(device, sizes.window()),
                None => Err(Error::new(ErrorKind::System, "they have no GPUs on one host")),
            };
            match (opened, wanted) {
                (Ok(view), Some(path)) if ![path, DevicePath::PeerAccess].contains(&view.path()) => {
                    return Err(refusal(path, [rank, other], "they are different processes"));
                }
                (Ok(view), _) => views.push((other, view)),
                (Err(why), Some(path)) if path != DevicePath::Staging && other != rank => {
                    return Err(refusal(path, [rank, other], why));
                }
                (Err(why), _) if door.is_some() => {
                    tracing::info!("rank {rank} cannot read rank {other}'s GPU memory: {why}")
                }
                (Err(_), _) => {}
            }
        }
        let sharers: Vec<usize> =
            on_host.iter().copied().filter(|&other| gpu.is_some() && cards[other].gpu == gpu).collect();
        if sharers.len() > 1 && sharers[0] == rank {
            static TOLD: Once = Once::new();
            TOLD.call_once(|| {
                eprintln!("ignis: notice: {} share one GPU, and take turns on it", name_ranks(&sharers))
            });
        }

        let mut fabric = Self {
            rank,
            size,
            sizes,
            domain: Vec::new(),
            domain_count: size,
            has_legacy: false,
            serial: topology.serial && !tuning.as_several_hosts,
            sharers,
            window,
        };
        if cards.iter().any(|card| card.door.is_some()) {
            fabric.settle(host, views, interrupted)?;
        }
        Ok(fabric)
    }

    /// Agrees on the domains, and keeps only the views that they need.
    fn settle(
        &mut self,
        host: &HostCommunicator,
        mut views: Vec<(usize, View)>,
        interrupted: Interrupted<'_>,
    ) -> Result<()> {
        let is_legacy = views.iter().any(|(_, view)| view.path() == DevicePath::LegacyIpc);
        let readable: Vec<usize> = views.iter().map(|(rank, _)| *rank).collect();
        let (readable, legacy): (Vec<_>, Vec<bool>) =
            host.exchange(&(readable, is_legacy), interrupted)?.into_iter().unzip();
        let domains = domains(&readable);
        let own = domains.iter().find(|domain| domain.contains(&self.rank)).expect("every rank is on one");
        views.retain(|(rank, _)| own.len() > 1 && own.contains(rank));
        self.window.take_if(|_| own.len() == 1);
        (self.domain, self.domain_count, self.has_legacy) = (views, domains.len(), legacy.contains(&true));
        Ok(())
    }

    /// Whether there are several domains, and reducing within them first would save anything.
    pub fn has_leaders(&self) -> bool {
        self.domain_count > 1 && self.domain_count < self.size
    }

    /// Whether this is the first rank of its domain.
    pub fn is_leader(&self) -> bool {
        self.domain.first().is_none_or(|(first, _)| *first == self.rank)
    }

    /// Where this rank's GPU finds `rank`'s window.
    pub fn window_of(&self, rank: usize) -> Option<u64> {
        self.view_of(rank).map(View::address)
    }

    pub fn path_to(&self, rank: usize) -> DevicePath {
        let unmapped = if rank == self.rank { DevicePath::PeerAccess } else { DevicePath::Staging };
        self.view_of(rank).map_or(unmapped, View::path)
    }

    fn view_of(&self, rank: usize) -> Option<&View> {
        self.domain.iter().find(|(member, _)| *member == rank).map(|(_, view)| view)
    }

    /// Keeps the window from being reused while a peer might still read it.
    pub fn abandon(&self) {
        self.window.as_ref().filter(|_| self.has_legacy).inspect(|window| window.abandon());
    }
}

fn refusal(path: DevicePath, ranks: [usize; 2], why: impl std::fmt::Display) -> Error {
    let [one, other] = ranks;
    let message = format!("IGNIS_CUDA_PATH={path} cannot join rank {one} to rank {other}: {why}; use auto");
    Error::about(ErrorKind::InvalidSetting, ranks, message)
}

/// Puts each rank on the first domain whose members it reads and is read by. One step takes the whole of it.
fn domains(readable: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let mut domains: Vec<Vec<usize>> = Vec::new();
    for (rank, reads) in readable.iter().enumerate() {
        let mutual = |other: &usize| reads.contains(other) && readable[*other].contains(&rank);
        match domains.iter_mut().find(|domain| domain.len() < MAX_SPANS && domain.iter().all(mutual)) {
            Some(domain) => domain.push(rank),
            None => domains.push(vec![rank]),
        }
    }
    domains
}

#[cfg(test)]
mod tests {
    use super::domains;

    #[test]
    fn an_domain_needs_every_pair_both_ways() {
        let readable = [vec![0, 1, 2, 3], vec![0, 1], vec![0, 2, 3], vec![2, 3], vec![0, 1, 4]];
        assert_eq!(domains(&readable), [vec![0, 1], vec![2, 3], vec![4]]);
    }

    #[test]
    fn an_domain_has_at_most_sixteen_ranks() {
        let sizes: Vec<_> = domains(&vec![(0..20).collect(); 20]).iter().map(Vec::len).collect();
        assert_eq!(sizes, [16, 4]);
    }
}
