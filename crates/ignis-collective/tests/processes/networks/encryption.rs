//! What `IGNIS_ENCRYPT` hides from the network, and what it keeps from the caller.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::traffic::{MARK, advance, as_busy_rank, finish};
use super::{job, reset_all, shaped_network, wait_until};
use crate::hosts::{side_by_side, spread};
use crate::job::{as_rank, listen, say};

/// Reads the packets that enter or leave its host. When told to, it says how many bytes they had, and how many of them held the mark.
fn tap() -> ! {
    static BYTES: AtomicUsize = AtomicUsize::new(0);
    static MARKED: AtomicUsize = AtomicUsize::new(0);
    let every_protocol = i32::from((libc::ETH_P_ALL as u16).to_be());
    // SAFETY: it takes no pointer.
    let descriptor = unsafe { libc::socket(libc::AF_PACKET, libc::SOCK_RAW, every_protocol) };
    assert!(descriptor >= 0, "{}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is open, and nothing else owns it.
    let mut socket = unsafe { File::from_raw_fd(descriptor) };
    std::thread::spawn(move || {
        let mut packet = vec![0; 1 << 17];
        while let Ok(length) = socket.read(&mut packet) {
            // Loopback has no hardware address, and what it carries stays on the host.
            if packet[..6] == [0; 6] {
                continue;
            }
            // SAFETY: each pointer comes with a length that lies within its buffer.
            let found =
                unsafe { libc::memmem(packet.as_ptr().cast(), length, MARK.as_ptr().cast(), MARK.len()) };
            if !found.is_null() && MARKED.fetch_add(1, Relaxed) < 3 {
                eprintln!("{length} bytes: {}", packet[..length.min(200)].escape_ascii());
            }
            BYTES.fetch_add(length, Relaxed);
        }
    });
    loop {
        say(format!("{} {}", BYTES.load(Relaxed), MARKED.load(Relaxed)));
        listen();
    }
}

/// The mark is in the data, and as the hosts' name also in what the ranks tell each other when they join.
#[test]
#[ignore = "needs root"]
fn an_encrypted_job_outlives_resets_and_sends_nothing_in_the_clear() {
    if std::env::var_os("IS_TAP").is_some() {
        as_rank(|_| tap());
    }
    as_busy_rank();
    // The job without encryption shows that the tap can see the mark.
    side_by_side(&[true, false], |&is_encrypted| {
        let (network, job) = (shaped_network(2), job(2).with("IGNIS_ENCRYPT", u8::from(is_encrypted)));
        let mut tap = network.on(0, &job.with("IS_TAP", 1), "").start(0);
        tap.says(&[" 0"]);
        let named = format!("echo {MARK} >/proc/sys/kernel/hostname");
        let mut ranks = [0, 1].map(|host| network.on(host, &job, &named).start(host));
        let mut seen = || {
            tap.tell("count");
            Vec::from_iter(tap.line().split(' ').map(|count| count.parse::<usize>().unwrap()))
        };
        for host in [0, 1, 0, 1] {
            advance(&mut ranks);
            reset_all(&network, host);
        }
        wait_until("the tap has read several rounds", || seen()[0] > 10 << 20);
        finish(&mut ranks);
        let marked = seen()[1];
        tap.child.kill().unwrap();
        assert_eq!(marked == 0, is_encrypted, "{marked} packets held the mark:\n{}", tap.log());
    });
}

/// Linux does not check the sums of packets that never left the machine, so TCP passes these on.
#[test]
#[ignore = "needs root"]
fn altered_bytes_never_reach_the_caller_of_an_encrypted_job() {
    as_busy_rank();
    let network = shaped_network(2);
    let mut ranks = spread(&network, &job(2).with("IGNIS_ENCRYPT", 1), &[0, 1]);
    for _ in 0..3 {
        advance(&mut ranks);
        network.filter(1, "meta l4proto tcp meta length > 1000 limit rate 2/second burst 1 packets @th,1600,32 set 0x0badf00d counter");
        wait_until("a packet has been altered", || {
            !network.output(1, "nft list ruleset").contains("counter packets 0 ")
        });
        network.shell(1, "nft flush ruleset");
    }
    finish(&mut ranks);
}
