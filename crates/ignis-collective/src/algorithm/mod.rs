//! The collective algorithms, and the planner that chooses one for each call. Nothing here does I/O.
//!
//! A call is cut into *fragments*, so that scratch memory is bounded and data is used while it is in
//! the cache. A fragment is a list of *rounds*. All transfers of a round advance together, so a plan
//! needs no buffering to be free of deadlock. A round has at most one message each way per pair.

#![forbid(unsafe_code)]

mod bruck;
mod chain;
mod combining_tree;
mod compressed;
mod cost;
mod direct;
mod hierarchical;
#[cfg(test)]
mod many_cores_tests;
mod recursive_doubling;
mod recursive_halving;
mod reduce_broadcast;
mod reduce_scatter_gather;
mod ring;
mod scan;
mod schedule;
mod shared_buffer;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod toy;
mod tree;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use cost::{Estimate, Model};
use schedule::RankView;
pub(crate) use schedule::{Area, Conversion, Operand, Receive, Round, Schedule, Span};

use crate::Result;
use crate::base::settings::Settings;
use crate::model::compression::Compression;
use crate::model::request::Request;
use crate::model::signature::Collective;
use crate::model::topology::Topology;
use crate::transport::Capabilities;

/// Each rank's slice of a fragment is a multiple of this many elements, for the vector units.
const FRAGMENT_GRAIN: usize = 64;

/// Every exact algorithm. Of two with the same modelled time, the planner takes the earlier.
const ALGORITHMS: &[&dyn Algorithm] = &[
    &direct::Direct,
    &reduce_scatter_gather::ReduceScatterGather,
    &shared_buffer::SharedBuffer,
    &reduce_broadcast::ReduceBroadcast,
    &tree::BinomialTree,
    &combining_tree::CombiningTree,
    &chain::Chain,
    &ring::FlatRing,
    &recursive_doubling::RECURSIVE_DOUBLING,
    &recursive_halving::RECURSIVE_HALVING,
    &ring::HIERARCHICAL_RING,
    &bruck::Bruck,
    &scan::Sliced,
    &scan::RecursiveDoubling,
    #[cfg(test)]
    &toy::Relay,
];

trait Algorithm: Sync {
    /// What `IGNIS_ALGORITHM` calls it, in lower case. Variants of one algorithm share a name.
    fn name(&self) -> &'static str;

    /// Returns `None` unless the algorithm gives the result that the call asks for. All ranks must get the same answer.
    fn estimate(&self, model: &Model) -> Option<Estimate>;

    /// Adds one rank's rounds for one fragment of a call that `estimate` accepted. The caller ends the last.
    fn write(&self, view: &RankView, schedule: &mut Schedule);
}

impl fmt::Debug for dyn Algorithm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Plan {
    algorithm: &'static dyn Algorithm,
    /// Elements of a block in each fragment.
    pub fragment_len: usize,
    pub fragments: usize,
}

impl Plan {
    pub fn name(&self) -> &'static str {
        self.algorithm.name()
    }
}

/// Checks `IGNIS_ALGORITHM`. Returns the name of the algorithm that it forces, or `auto`.
pub(crate) fn check(settings: &Settings) -> Result<&'static str> {
    let names = || ALGORITHMS.iter().map(|algorithm| algorithm.name());
    let letters = |text: &str| text.to_lowercase().replace([' ', '-', '_'], "");
    let find = |text: &str| {
        names().chain(["auto"]).find(|name| letters(name) == letters(text)).ok_or_else(|| {
            format!("use auto or one of {}", Vec::from_iter(BTreeSet::from_iter(names())).join(", "))
        })
    };
    Ok(settings.parse("IGNIS_ALGORITHM", find)?.unwrap_or("auto"))
}

/// A plan from each algorithm that applies, with its modelled time in microseconds.
pub(crate) fn candidates(
    request: &Request,
    topology: &Topology,
    links: [Capabilities; 2],
) -> impl Iterator<Item = (Plan, f64)> {
    let model = Model::new(request, topology, links);
    // Compression applies only between domains. Its blocks must not straddle fragments.
    let (algorithms, grain) = match request.compression.filter(|_| topology.domains.len() > 1) {
        Some(Compression::Int8) => (&[&compressed::COMPRESSED as &dyn Algorithm][..], ignis_reduce::BLOCK),
        None => (ALGORITHMS, FRAGMENT_GRAIN * topology.size()),
    };
    algorithms.iter().filter_map(move |&algorithm| {
        let Estimate { max_len, time } = algorithm.estimate(&model)?;
        // Fragments are of equal length. After a short one, a link would reuse memory that the peer caches.
        let count = model.count;
        let balanced = || count.div_ceil(count.div_ceil(max_len)).next_multiple_of(grain).min(max_len);
        let fragment_len = if count > max_len { balanced() } else { max_len };
        Some((Plan { algorithm, fragment_len, fragments: count.div_ceil(fragment_len).max(1) }, time))
    })
}

/// Plans the calls of one communicator. Every rank's planner makes the same choices.
pub(crate) struct Planner {
    topology: Arc<Topology>,
    /// The links within a domain, and those between domains.
    pub links: [Capabilities; 2],
    forced: Option<&'static str>,
}

impl Planner {
    /// The settings have passed [`check`].
    pub fn new(topology: Arc<Topology>, links: [Capabilities; 2], settings: &Settings) -> Self {
        Self { topology, links, forced: check(settings).ok().filter(|&name| name != "auto") }
    }

    /// The forced algorithm's plan if that applies, and otherwise the plan with the least modelled time.
    pub fn choose(&self, request: &Request) -> Plan {
        let is_forced = |plan: &Plan| self.forced.is_some_and(|name| name == plan.name());
        let best =
            candidates(request, &self.topology, self.links).min_by(|(one, one_time), (other, other_time)| {
                is_forced(other).cmp(&is_forced(one)).then(one_time.total_cmp(other_time))
            });
        best.expect("every collective has an algorithm that always applies").0
    }

    /// Replaces `into` with what `rank` does in one fragment of a plan.
    pub fn write(&self, plan: &Plan, request: &Request, rank: usize, fragment: usize, into: &mut Schedule) {
        let (start, count) = (fragment * plan.fragment_len, request.blocks.of(0, false).len());
        let fragment = start..count.min(start.saturating_add(plan.fragment_len));
        into.clear();
        plan.algorithm.write(&RankView { request, topology: &self.topology, rank, fragment }, into);
        into.end_round();
    }
}
