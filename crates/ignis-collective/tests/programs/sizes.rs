//! Random sizes, most of them beside a threshold of the library.

use fastrand::Rng;
use ignis::raw::{Collective, modelled_times};

/// The bytes at which links, plans and the engine change what they do. Some depend on the number of ranks.
const THRESHOLDS: [usize; 15] = [
    0,
    32,        // inline in a frame
    64,        // a cache line
    2 << 10,   // prefetched by a repeat
    4 << 10,   // slices are cut for the vector units
    8 << 10,   // the least chunk, an RDMA bounce buffer, and TCP's read-ahead
    16 << 10,  // the least mapped zero-copy payload
    32 << 10,  // the least pulled zero-copy payload, and the largest message that is always eager
    64 << 10,  // a chunk among 5 to 8 ranks, and to oneself
    128 << 10, // a ping-pong buffer, and so a fragment and the longest message on the fast path
    256 << 10, // a step of a mapped zero-copy payload or of TCP, and what is staged
    512 << 10, // a fragment between hosts, and the largest ring
    1 << 20,   // a step of a pulled zero-copy payload
    2 << 20,   // all of a rank's rings
    4 << 20,   // scratch memory
];

/// A count of elements of `size` bytes, which fill at most `most_bytes`.
pub fn count(rng: &mut Rng, size: usize, ranks: usize, most_bytes: usize) -> usize {
    loop {
        let count = if rng.u8(..5) == 0 {
            (most_bytes as f64).powf(rng.f64()) as usize / size
        } else {
            let threshold = THRESHOLDS[rng.usize(..THRESHOLDS.len())] / size;
            // A threshold may apply to a rank's slice, to all blocks together, or to elements that are widened.
            let scaled = [threshold, threshold, threshold * ranks, threshold / ranks, threshold / 2];
            let scaled = scaled[rng.usize(..scaled.len())] * [1, 1, 1, 2, 3][rng.usize(..5)];
            beside(rng, scaled)
        };
        if count * size <= most_bytes {
            return count;
        }
    }
}

fn beside(rng: &mut Rng, count: usize) -> usize {
    let distance = [0, 1, 1, rng.usize(..10), 64, rng.usize(..=count / 4)][rng.usize(..6)];
    if rng.bool() { count + distance } else { count.saturating_sub(distance) }
}

/// As `count`, beside a size at which the cost model changes its algorithm, if there is one. That is the model
/// for `f32`, on one host or on a host for each rank, with a processor for each.
pub fn count_beside_algorithm_change(
    rng: &mut Rng,
    collective: Collective,
    size: usize,
    ranks: usize,
    most_bytes: usize,
) -> Option<usize> {
    let hosts = if rng.u8(..3) == 0 { ranks } else { 1 };
    let quickest = |count| {
        let times = modelled_times(collective, count, hosts, ranks / hosts);
        times.into_iter().min_by(|one, other| one.1.total_cmp(&other.1)).map(|(name, _)| name)
    };
    let (mut low, mut high) = (1 << rng.u32(..12), most_bytes / 4);
    let first = quickest(low);
    if low >= high || quickest(high) == first {
        return None;
    }
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if quickest(middle) == first { &mut low } else { &mut high }) = middle;
    }
    Some(beside(rng, high * 4 / size).min(most_bytes / size))
}
