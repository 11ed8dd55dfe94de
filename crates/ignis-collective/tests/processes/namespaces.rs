//! Test hosts: network namespaces on a bridge that lies in another, so nothing reaches the real network.

use std::process::Command;

use crate::job::Job;

pub struct Network {
    prefix: String,
    hosts: usize,
}

impl Network {
    /// Host `h` gets the interface `eth0`, with the addresses that `addresses(h)` gives.
    pub fn new(hosts: usize, addresses: impl Fn(usize) -> Vec<String>) -> Self {
        let network = Self { prefix: format!("ignis-{:08x}", fastrand::u32(..)), hosts };
        let switch = network.name(hosts);
        (0..=hosts).for_each(|host| drop(run(&["ip", "netns", "add", &network.name(host)])));
        network.shell(hosts, "ip link add bridge0 type bridge mcast_snooping 0 && ip link set bridge0 up");
        for host in 0..hosts {
            let flags = |address: &str| if address.contains(':') { "nodad" } else { "" };
            let assignments: String = addresses(host)
                .iter()
                .map(|it| format!("ip address add {it} dev eth0 {} && ", flags(it)))
                .collect();
            network.shell(host, &format!("ip link add eth0 index 50 type veth peer name port{host} netns {switch} && {assignments} ip link set eth0 up && ip link set lo up"));
            network.shell(hosts, &format!("ip link set port{host} master bridge0 up"));
        }
        network
    }

    pub fn ipv4(hosts: usize) -> Self {
        Self::new(hosts, |host| vec![format!("192.0.2.{}/24", host + 1)])
    }

    fn name(&self, host: usize) -> String {
        format!("{}-{host}", self.prefix)
    }

    pub fn shell(&self, host: usize, script: &str) {
        run(&["ip", "netns", "exec", &self.name(host), "sh", "-c", script]);
    }

    /// Drops all traffic between these hosts and the others, with no word to either side.
    pub fn cut_off(&self, hosts: &[usize]) {
        let ports = hosts.iter().map(|host| format!("port{host}")).collect::<Vec<_>>().join(", ");
        let rules = format!(
            "iifname {{ {ports} }} oifname != {{ {ports} }} drop; oifname {{ {ports} }} iifname != {{ {ports} }} drop;"
        );
        self.shell(self.hosts, &format!("nft 'add table bridge cut {{ chain forward {{ type filter hook forward priority 0; {rules} }}; }}'"));
    }

    /// Undoes `cut_off`, and makes the hosts forget that their neighbours did not answer.
    pub fn heal(&self) {
        self.shell(self.hosts, "nft delete table bridge cut");
        (0..self.hosts).for_each(|host| self.shell(host, "ip neighbour flush all"));
    }

    /// The ids of the processes on all hosts, one a line.
    pub fn processes(&self) -> String {
        (0..self.hosts).map(|host| run(&["ip", "netns", "pids", &self.name(host)])).collect()
    }

    /// The job as it runs on one host, after `script` has run with that process's own mounts and host name.
    pub fn on(&self, host: usize, job: &Job, script: &str) -> Job {
        job.under(&[
            "ip",
            "netns",
            "exec",
            &self.name(host),
            "unshare",
            "--uts",
            "sh",
            "-ec",
            &format!("{script}\nexec \"$@\""),
            "sh",
        ])
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        (0..=self.hosts)
            .for_each(|host| drop(Command::new("ip").args(["netns", "delete", &self.name(host)]).status()));
    }
}

fn run(words: &[&str]) -> String {
    let output =
        Command::new(words[0]).args(&words[1..]).output().expect("these tests need iproute2 and nftables");
    assert!(
        output.status.success(),
        "{words:?} failed (these tests need root): {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}
