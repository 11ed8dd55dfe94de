//! Test hosts: network namespaces on a bridge that lies in another, so nothing reaches the real network.

use std::process::Command;
use std::time::Duration;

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
        self.output(host, script);
    }

    pub fn output(&self, host: usize, script: &str) -> String {
        run(&["ip", "netns", "exec", &self.name(host), "sh", "-c", script])
    }

    /// Joins two hosts directly. Each gets the interface `eth1`, with 198.51.100.1 for host 0, and so on.
    pub fn add_cable(&self, ends: [usize; 2]) {
        self.shell(
            ends[0],
            &format!(
                "ip link add eth1 index 60 type veth peer name eth1 index 61 netns {}",
                self.name(ends[1])
            ),
        );
        for host in ends {
            self.shell(
                host,
                &format!("ip address add 198.51.100.{}/24 dev eth1 && ip link set eth1 up", host + 1),
            );
        }
    }

    /// Limits what a host sends through an interface.
    pub fn shape(&self, host: usize, interface: &str, mbit: u32) {
        self.shell(
            host,
            &format!("tc qdisc replace dev {interface} root tbf rate {mbit}mbit burst 128k latency 30ms"),
        );
    }

    pub fn sent_bytes(&self, host: usize, interface: &str) -> usize {
        self.output(host, &format!("cat /sys/class/net/{interface}/statistics/tx_bytes"))
            .trim()
            .parse()
            .unwrap()
    }

    /// Adds an nftables rule for the packets that a host receives.
    pub fn filter(&self, host: usize, rule: &str) {
        self.shell(host, &format!("nft 'add table inet host {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}'"));
    }

    /// The local and the remote port of each of a host's TCP connections.
    pub fn connections(&self, host: usize) -> Vec<[u16; 2]> {
        let ports = |line: &str| {
            let columns: Vec<_> = line.split_whitespace().collect();
            [2, 3].map(|column| columns[column].rsplit(':').next().unwrap().parse().unwrap())
        };
        self.output(host, "ss -Hnt state established").lines().map(ports).collect()
    }

    /// Resets a host's connections, or those that match a filter of `ss`. Returns how many there were.
    pub fn reset(&self, host: usize, filter: &str) -> usize {
        self.output(host, &format!("ss -HKnt state established {filter}")).lines().count()
    }

    /// Takes a host's `eth0` down for a time.
    pub fn flap(&self, host: usize, time: Duration) {
        self.shell(host, "ip link set eth0 down");
        std::thread::sleep(time);
        self.shell(host, "ip link set eth0 up");
        self.forget_neighbours();
    }

    /// Drops the packets of a host's present connections, and passes those of new ones.
    pub fn swallow_connections(&self, host: usize) {
        let connections = self.connections(host);
        assert!(!connections.is_empty());
        let pairs: Vec<_> =
            connections.iter().map(|[own, far]| format!("{own} . {far}, {far} . {own}")).collect();
        self.drop_on_bridge(&format!("tcp sport . tcp dport {{ {} }} drop;", pairs.join(", ")));
    }

    fn drop_on_bridge(&self, rules: &str) {
        self.shell(self.hosts, &format!("nft 'add table bridge cut {{ chain forward {{ type filter hook forward priority 0; {rules} }}; }}'"));
    }

    /// Drops all traffic between these hosts and the others, with no word to either side.
    pub fn cut_off(&self, hosts: &[usize]) {
        let ports = hosts.iter().map(|host| format!("port{host}")).collect::<Vec<_>>().join(", ");
        let rules = format!(
            "iifname {{ {ports} }} oifname != {{ {ports} }} drop; oifname {{ {ports} }} iifname != {{ {ports} }} drop;"
        );
        self.drop_on_bridge(&rules);
    }

    /// Undoes `cut_off`.
    pub fn heal(&self) {
        self.shell(self.hosts, "nft delete table bridge cut");
        self.forget_neighbours();
    }

    /// Makes the hosts forget that their neighbours did not answer.
    pub fn forget_neighbours(&self) {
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
