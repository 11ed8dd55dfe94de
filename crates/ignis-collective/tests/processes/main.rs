//! Ranks as real processes. Each test starts copies of this program, which run that same test as a rank.

mod addresses;
#[cfg(target_os = "linux")]
mod cloned_hosts;
#[cfg(target_os = "linux")]
mod cost;
mod delivery;
mod encryption;
#[cfg(target_os = "linux")]
#[path = "../suite/error_bound.rs"]
mod error_bound;
mod faults;
#[cfg(target_os = "linux")]
mod forks;
mod forming;
#[cfg(target_os = "linux")]
mod forming_limits;
#[cfg(target_os = "linux")]
mod hosts;
mod job;
mod joining;
mod launchers;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod limits;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod namespaces;
#[cfg(target_os = "linux")]
mod networks;
mod rdma;
mod relay;
mod rendezvous;
#[cfg(target_os = "linux")]
mod rendezvous_networks;
#[cfg(target_os = "linux")]
mod seccomp;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod soak;
#[cfg(windows)]
mod windows;
