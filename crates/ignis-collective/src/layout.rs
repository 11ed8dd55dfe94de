//! Where the ranks are. Every rank of a communicator holds the same layout.

/// One rank's place.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Place {
    /// Equal for ranks that use shared memory with each other.
    pub island: usize,
    /// Equal for ranks of one host, whatever they use.
    pub host: usize,
    /// The job's ranks for each processor that they have on that host, rounded up.
    pub crowding: usize,
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub places: Vec<Place>,
    /// Each island's ranks, rising. Islands are in the order of their first ranks.
    pub islands: Vec<Vec<usize>>,
    /// For each rank, its island and its index there.
    pub seats: Vec<(usize, usize)>,
    /// All ranks, island by island.
    pub tour: Vec<usize>,
    /// Where each island starts in `tour`, and then its length.
    pub tour_starts: Vec<usize>,
    pub smallest_island: usize,
    pub largest_island: usize,
    pub one_host: bool,
    /// Whether floating-point reductions must add the ranks in order.
    pub serial: bool,
}

impl Layout {
    pub fn new(places: Vec<Place>, reproducible: bool) -> Self {
        let mut numbers = std::collections::HashMap::new();
        let mut islands: Vec<Vec<usize>> = Vec::new();
        let mut seats = Vec::with_capacity(places.len());
        for (rank, place) in places.iter().enumerate() {
            let island = *numbers.entry(place.island).or_insert(islands.len());
            islands.resize(islands.len().max(island + 1), Vec::new());
            seats.push((island, islands[island].len()));
            islands[island].push(rank);
        }
        let mut tour_starts = vec![0];
        for island in &islands {
            tour_starts.push(tour_starts[tour_starts.len() - 1] + island.len());
        }
        let one_host = places.iter().all(|place| place.host == places[0].host);
        Self {
            tour: islands.concat(),
            tour_starts,
            smallest_island: islands.iter().map(Vec::len).min().unwrap_or(0),
            largest_island: islands.iter().map(Vec::len).max().unwrap_or(0),
            serial: reproducible || one_host,
            one_host,
            places,
            islands,
            seats,
        }
    }

    /// `hosts` hosts with `ranks_per_host` ranks each, and processors for all.
    pub fn uniform(hosts: usize, ranks_per_host: usize) -> Self {
        let place = |rank| Place { island: rank / ranks_per_host, host: rank / ranks_per_host, crowding: 1 };
        Self::new((0..hosts * ranks_per_host).map(place).collect(), false)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.places.len()
    }

    pub fn share_memory(&self, one: usize, other: usize) -> bool {
        self.seats[one].0 == self.seats[other].0
    }

    /// The bytes that a shared-memory link holds in each direction. A rank's links share a fixed budget.
    pub fn ring_bytes(&self) -> usize {
        const BUDGET: usize = 2 << 20;
        // A ring that outgrows a core's own cache is refilled without taking lines back from its reader.
        // Only a pair can afford one.
        let shares = if self.largest_island > 2 { self.largest_island.next_power_of_two() } else { 1 };
        (BUDGET / shares).max(16 << 10)
    }
}
