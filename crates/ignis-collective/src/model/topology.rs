//! Where the ranks are. Every rank of a communicator holds the same topology.

#![forbid(unsafe_code)]

use std::sync::OnceLock;

use super::rank_tree::RankTree;

/// One rank's place.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Place {
    /// Equal for ranks that use shared memory with each other.
    pub domain: usize,
    /// Equal for ranks of one host, whatever they use.
    pub host: usize,
    /// The job's ranks for each processor that they have on that host, rounded up.
    pub oversubscription: usize,
    /// Whether the ranks outnumber the processors that a CPU quota pays for.
    pub is_throttled: bool,
    /// Its index among the job's ranks on that host.
    pub index_on_host: usize,
    /// Its NUMA node and its L3 cache, if it is bound within one.
    pub node: Option<u32>,
    pub cache: Option<u32>,
}

impl Place {
    /// A rank on `host` that has a processor of its own, and shares memory with the host's other ranks.
    pub fn on_host(host: usize) -> Self {
        Self { domain: host, host, oversubscription: 1, ..Self::default() }
    }
}

#[derive(Debug)]
pub(crate) struct Topology {
    pub places: Vec<Place>,
    /// Each domain's ranks, rising. Domains are in the order of their first ranks.
    pub domains: Vec<Vec<usize>>,
    /// For each rank, its domain and its index there.
    pub positions: Vec<(usize, usize)>,
    /// All ranks, domain by domain.
    pub ring_order: Vec<usize>,
    /// Where each domain starts in `ring_order`, and then its length.
    pub domain_starts: Vec<usize>,
    pub smallest_domain: usize,
    pub largest_domain: usize,
    pub one_host: bool,
    /// Whether floating-point reductions must add the ranks in order.
    pub serial: bool,
    tree: OnceLock<RankTree>,
}

impl Topology {
    pub fn new(places: Vec<Place>, reproducible: bool) -> Self {
        let mut numbers = std::collections::HashMap::new();
        let mut domains: Vec<Vec<usize>> = Vec::new();
        let mut positions = Vec::with_capacity(places.len());
        for (rank, place) in places.iter().enumerate() {
            let domain = *numbers.entry(place.domain).or_insert(domains.len());
            domains.resize(domains.len().max(domain + 1), Vec::new());
            positions.push((domain, domains[domain].len()));
            domains[domain].push(rank);
        }
        let mut domain_starts = vec![0];
        for domain in &domains {
            domain_starts.push(domain_starts[domain_starts.len() - 1] + domain.len());
        }
        let one_host = places.iter().all(|place| place.host == places[0].host);
        Self {
            ring_order: domains.concat(),
            domain_starts,
            smallest_domain: domains.iter().map(Vec::len).min().unwrap_or(0),
            largest_domain: domains.iter().map(Vec::len).max().unwrap_or(0),
            serial: reproducible || one_host,
            one_host,
            places,
            domains,
            positions,
            tree: OnceLock::new(),
        }
    }

    /// `hosts` hosts with `ranks_per_host` ranks each, and processors for all.
    pub fn uniform(hosts: usize, ranks_per_host: usize) -> Self {
        Self::new(
            (0..hosts * ranks_per_host).map(|rank| Place::on_host(rank / ranks_per_host)).collect(),
            false,
        )
    }

    /// The ranks as a tree, for a topology of one domain.
    pub fn tree(&self) -> &RankTree {
        self.tree.get_or_init(|| RankTree::new(&self.places))
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.places.len()
    }

    pub fn share_memory(&self, one: usize, other: usize) -> bool {
        self.positions[one].0 == self.positions[other].0
    }
}
