//! Prints what the planner's model expects of an all-reduce on clusters of 8-rank hosts. Nothing is measured.

use ignis::raw::{Collective, modelled_times};

fn main() {
    println!("| ranks | 8 B | 64 KiB | 4 MiB | 256 MiB |\n|---|---|---|---|---|");
    for hosts in [1, 3, 8, 64, 100, 512] {
        let cells = [8, 64 << 10, 4 << 20, 256 << 20].map(|bytes: usize| {
            let times = modelled_times(Collective::AllReduce, bytes / 4, hosts, 8);
            let quickest = times.into_iter().min_by(|one, other| one.1.total_cmp(&other.1));
            quickest
                .map_or(String::new(), |(algorithm, microseconds)| format!("{microseconds:.0} ({algorithm})"))
        });
        println!("| {} | {} |", hosts * 8, cells.join(" | "));
    }
}
