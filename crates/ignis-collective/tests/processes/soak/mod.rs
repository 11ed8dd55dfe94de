//! Jobs that are struck by one fault after another.
//!
//! `SOAK_FAULTS` sets how many faults each setup gets, and `SOAK_SEED` repeats their order.

mod elastic;
mod phases;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use crate::job::Job;
use crate::namespaces::Network;

const SIZE: usize = 5;
/// `IGNIS_TRANSPORT`, and the host of each process.
const SETUPS: [(&str, [usize; SIZE]); 4] =
    [("shm", [0; SIZE]), ("auto", [0, 0, 1, 1, 2]), ("tcp", [0, 1, 2, 3, 4]), ("rdma", [0, 1, 2, 3, 4])];

/// The longest black hole or flap that must fail nothing. TCP's retries stretch it to three times that.
const LONGEST_OUTAGE: Duration = Duration::from_secs(1);

type Counts = BTreeMap<&'static str, u64>;

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().expect("soak settings are whole numbers"))
}

/// A queue pair ends with its connection, and a job that asks for RDMA has nothing to fall back to.
fn outlives_resets(job: &Job) -> bool {
    job.variable("IGNIS_TRANSPORT") != Some("rdma")
}

/// Cuts a host off for a short time, by a "flap" of its interface or else by a black hole.
fn interrupt(network: &Network, host: usize, outage: &str, rng: &mut Rng) {
    let time = LONGEST_OUTAGE.mul_f64(rng.f64());
    if outage == "flap" {
        return network.flap(host, time);
    }
    network.cut_off(&[host]);
    std::thread::sleep(time);
    network.heal();
}

/// Runs `soak` for all setups at once, with the job, its hosts, a generator and the number of faults.
fn on_each_setup(soak: fn(Job, [usize; SIZE], Rng, u64) -> Counts) {
    let (seed, faults) = (setting("SOAK_SEED", fastrand::u64(..)), setting("SOAK_FAULTS", 8));
    println!("SOAK_SEED={seed}");
    let test = std::thread::current();
    std::thread::scope(|scope| {
        for (index, (transport, hosts)) in SETUPS.into_iter().enumerate() {
            let job = Job::new(SIZE)
                .with("IGNIS_TRANSPORT", transport)
                .with("IGNIS_RDMA_PROVIDER", "soft")
                .with("IGNIS_INTERFACE", "eth0")
                .with("IGNIS_PEER_TIMEOUT", setting("SOAK_PEER_TIMEOUT", 5))
                // No timeout may be what ends a wait.
                .with("IGNIS_TIMEOUT", "none");
            let rng = Rng::with_seed(seed.wrapping_add(index as u64));
            let soak = move || println!("{transport}: {:?}", soak(job, hosts, rng, faults));
            // Ranks run the test that their starter's thread is named for.
            std::thread::Builder::new().name(test.name().unwrap().into()).spawn_scoped(scope, soak).unwrap();
        }
    });
}
